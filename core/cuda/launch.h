/* Compiles and launches our own kernels.
 *
 * A kernel is a function `DEVICE void name(const Arguments &)` in a file of kernels/, which sees
 * prelude.cuh and may include the folder's other files; a header there can declare Arguments for both sides.
 * Each variant is compiled alone, with THREADS and its defines as macros, and kept on disk. A line
 *     // sample: pool_forward THREADS=256 DTYPE=TY_BFLOAT16 WINDOW=3
 * in the file names a variant for tool/compile-kernels to compile. */
#ifndef TY_CUDA_LAUNCH_H
#define TY_CUDA_LAUNCH_H

#include "base/text.h"
#include "cuda/gpu.h"

#define TY_CUDA_MAX_DEFINES 24

/* Static: its address keys the cache. */
typedef struct {
    const char *file;     /* "pool.cu" */
    const char *function; /* "pool_forward" */
    const char *defines;  /* "DTYPE WINDOW", or NULL */
} ty_cuda_source;

typedef struct {
    int64_t blocks[3];   /* a 0 after the first counts as 1; no blocks, no launch */
    int threads;         /* of a block, which has one dimension */
    size_t shared_bytes; /* for dynamic_shared(); up to the GPU's shared_bytes */
    bool cooperative;    /* all blocks run at once, so they may wait for each other */
    bool clustered;      /* the blocks along z, up to 8, form a cluster; needs compute capability 9.0 */
} ty_cuda_grid;

/* Queues the variant in which the defines have `values`. In a warm-up it only notes what to compile. */
ty_status ty_cuda_launch(ty_execution *execution, const ty_cuda_source *source, const int64_t *values,
                         const ty_cuda_grid *grid, const void *arguments);

/* ---- Generated kernels ---- */

typedef struct ty_cuda_kernel ty_cuda_kernel;

/* The kernel `function` of `text`, not yet compiled; it lives as long as the process. NULL on failure. */
ty_cuda_kernel *ty_cuda_kernel_from(ty_device *device, const char *text, const char *function, int threads);
/* The same for a variant of a file, with generated text in front of it. */
ty_cuda_kernel *ty_cuda_specialise(ty_device *device, const ty_cuda_source *source, const int64_t *values,
                                   int threads, const char *preamble);
/* Builds it, for a launch by other means. It stays loaded. */
ty_status ty_cuda_load_kernel(ty_cuda_kernel *kernel, CUfunction *code);
int ty_cuda_define_count(const ty_cuda_source *source);
ty_status ty_cuda_launch_kernel(ty_execution *execution, ty_cuda_kernel *kernel, const ty_cuda_grid *grid,
                                const void *arguments);

ty_status ty_cuda_finish_warm_up(ty_device *device);

#endif
