/* Turns kernel source into code for a GPU, with NVRTC or from the disk cache. */
#ifndef TY_CUDA_COMPILER_H
#define TY_CUDA_COMPILER_H

#include "base/text.h"
#include "cuda/gpu.h"

#include <pthread.h>

/* The whole source of the entry point `entry`, which calls `function` of `text`, with every #include of
 * kernels/ written out. For free(); NULL on failure. */
char *ty_cuda_whole_source(const char *text, const char *function, const char *entry, int threads);

/* The text of a file of kernels/, or NULL. */
const char *ty_cuda_file(const char *name);

#define TY_CUDA_MAX_OPTIONS 64

typedef struct {
    const char *source, *entry;
    /* A user's source gets all of CUDA and its headers, and its entry is a name in C++. */
    bool is_users, skips_cache;
    const char *const *options; /* the source must change with them, for the cache's sake */
    int option_count;
} ty_cuda_request;

/* Held while a module is loaded, which stalls other threads' launches. */
extern pthread_mutex_t ty_cuda_loading;

/* Makes a module in the current context. */
ty_status ty_cuda_build(const ty_device *device, const ty_cuda_request *request, CUmodule *module,
                        CUfunction *entry);

#endif
