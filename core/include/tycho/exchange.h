/* Tensors over memory that something else owns, and Tycho's memory for others: nothing here copies. */
#ifndef TYCHO_EXCHANGE_H
#define TYCHO_EXCHANGE_H

#include "tycho.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Of <dlpack/dlpack.h>. */
struct DLManagedTensor;
struct DLManagedTensorVersioned;

/* Memory of the host program, on the CPU or on a GPU. */
typedef struct {
    void *data; /* the first element, aligned to its size */
    ty_dtype dtype;
    int rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements, none negative; NULL for row-major */
    const char *device;     /* NULL for "cpu" */
    bool read_only;
    /* If given, runs once the last view has gone and its work is done, on any thread. Not after a failure. */
    void (*release)(void *owner);
    void *owner;
} ty_memory;

/* Waits for all work on a GPU, so that what was queued there to fill the memory is done. */
ty_status ty_tensor_wrap(const ty_memory *memory, ty_tensor **out);

/* As ty_tensor_wrap. On success Tycho owns `managed` and calls its deleter; after a failure the caller does.
 */
ty_status ty_tensor_from_dlpack(struct DLManagedTensor *managed, ty_tensor **out);
/* Waits for the work queued on the tensor's device. The elements last until the consumer calls the deleter,
 * which it may do on any thread once its own work on them is done. */
ty_status ty_tensor_to_dlpack(ty_tensor *tensor, struct DLManagedTensor **out);

/* The same for the struct of DLPack 1.x, which can also say that a tensor is read-only. */
ty_status ty_tensor_from_dlpack_versioned(struct DLManagedTensorVersioned *managed, ty_tensor **out);
ty_status ty_tensor_to_dlpack_versioned(ty_tensor *tensor, struct DLManagedTensorVersioned **out);

#ifdef __cplusplus
}
#endif
#endif
