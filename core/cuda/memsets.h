#ifndef TY_CUDA_MEMSETS_H
#define TY_CUDA_MEMSETS_H

#include "cuda/gpu.h"

/* Turns the small memsets of a captured graph into kernels. */
ty_status ty_cuda_replace_memsets(ty_device *device, CUgraph graph);

#endif
