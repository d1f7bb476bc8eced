/* cuDNN: operation graphs, and the plans that run them.
 *
 * A problem is a key and a function that builds a graph from that key alone. The graph's real tensors name
 * slots, and each run binds an address to every slot. Plans are chosen once and kept in memory and on disk.
 */
#ifndef TY_CUDA_DNN_DNN_H
#define TY_CUDA_DNN_DNN_H

#include "cuda/abi/cudnn.h"
#include "cuda/gpu.h"

#define TY_DNN_MAX_SLOTS 24
#define TY_DNN_MAX_KEY 1024

typedef struct ty_dnn_graph ty_dnn_graph;

typedef struct {
    int rank;
    int64_t size[5], stride[5];
} ty_dnn_shape;

typedef struct {
    void *descriptor; /* the graph's to free; NULL in TY_DNN_NONE */
    ty_dnn_shape shape;
} ty_dnn_tensor;

#define TY_DNN_NONE ((ty_dnn_tensor){0})

typedef struct {
    const char *name; /* with a version, as in "convolution 1": raise it whenever `build` changes */
    void (*build)(ty_dnn_graph *, const void *key);
    const void *key; /* compared byte for byte and saved: no pointers, and zeroed padding */
    size_t key_bytes;
    bool exact_float32;  /* the operands are float32, and must not be rounded to TF32 */
    bool deterministic;  /* also turns timing off, since its winner varies from run to run */
    int tries;           /* how many plans to time; 0 or 1 takes the first that fits */
    const ty_task *task; /* for timing only: slot i is its operand i */
} ty_dnn_problem;

/* Loads cuDNN, for work that can do without it. Leaves no failure of its own. */
bool ty_dnn_is_present(void);
/* Whether cuDNN has a plan. If the library is missing or fails, false with a failure pending. */
bool ty_dnn_supports(ty_device *device, const ty_dnn_problem *problem);
/* Queues the plan, with its workspace from ty_scratch; in a warm-up it only prepares. `addresses` has an
 * entry for each slot up to the last that the graph uses. */
ty_status ty_dnn_run(const ty_dnn_problem *problem, void *const *addresses, ty_execution *execution);

/* ---- Building. A step that cuDNN refuses makes the problem unsupported; TYCHO_LOG=debug says why. ---- */

/* Device memory at `slot`, aligned to `alignment` bytes. Several tensors cannot share a slot. */
ty_dnn_tensor ty_dnn_real(ty_dnn_graph *graph, int slot, ty_dtype dtype, ty_dnn_shape shape, int alignment);
ty_dnn_tensor ty_dnn_virtual(ty_dnn_graph *graph, ty_dtype dtype, ty_dnn_shape shape);
/* A [1, 1, 1, 1] float32 passed by value: its slot is bound to a float in host memory. */
ty_dnn_tensor ty_dnn_scalar(ty_dnn_graph *graph, int slot);

/* Each operation returns its output, which comes last. Arithmetic is float32 unless stated. */
typedef struct {
    int mode;      /* CUDNN_POINTWISE_... */
    ty_dtype math; /* TY_NO_DTYPE for float32 */
    int64_t axis;  /* of GEN_INDEX */
    ty_dnn_tensor x, b, condition;
} ty_dnn_elementwise;

ty_dnn_tensor ty_dnn_pointwise(ty_dnn_graph *graph, ty_dnn_elementwise how, ty_dnn_tensor y);
ty_dnn_tensor ty_dnn_matmul(ty_dnn_graph *graph, ty_dnn_tensor a, ty_dnn_tensor b, ty_dnn_tensor c);
ty_dnn_tensor ty_dnn_reduce(ty_dnn_graph *graph, int mode, ty_dnn_tensor x, ty_dnn_tensor y);
ty_dnn_tensor ty_dnn_reshape(ty_dnn_graph *graph, ty_dnn_tensor x, ty_dnn_tensor y);
/* One of the three convolution kernels. The tensors are in their forward roles, whichever is written. */
void ty_dnn_convolution(ty_dnn_graph *graph, ty_kernel kernel, const ty_conv_parameters *how, ty_dtype math,
                        ty_dnn_tensor x, ty_dnn_tensor weight, ty_dnn_tensor y);

/* ---- For the calls outside the graph interface, such as recurrent layers ---- */

extern ty_cuda_library ty_cudnn_library;

/* The calling thread's cudnnHandle_t, set to the stream. Ask in the warm-up too: the first call allocates.
 */
ty_status ty_dnn_handle(ty_device *device, ty_stream *stream, void **handle);
/* TY_OK for status 0; otherwise a failure with cuDNN's own words. */
ty_status ty_dnn_check(int status, const char *what);
int ty_dnn_data_type(ty_dtype dtype);

/* From now on ty_dnn_supports answers for the GPU that this JSON describes, as cuDNN writes it, and ignores
 * its `device`. It needs no GPU, and nothing can run. */
ty_status ty_dnn_assume_device(const char *description);

#endif
