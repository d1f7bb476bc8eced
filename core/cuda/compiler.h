/* Turns kernel source into code for a GPU, with NVRTC or from the disk cache. */
#ifndef TY_CUDA_COMPILER_H
#define TY_CUDA_COMPILER_H

#include "base/text.h"
#include "cuda/gpu.h"

/* The whole source of the entry point `entry`, which calls `function` of `text`, with every #include of
 * kernels/ written out. For free(); NULL on failure. */
char *ty_cuda_whole_source(const char *text, const char *function, const char *entry, int threads);

/* Makes a module of `source` in the current context. */
ty_status ty_cuda_build(const ty_device *device, const char *source, const char *entry, CUmodule *out);

#endif
