/* Named ranges for NVIDIA's profilers; ty_cuda_mark_range is in device/device.h. */
#ifndef TY_CUDA_NVTX_H
#define TY_CUDA_NVTX_H

#include "cuda/library.h"

extern ty_cuda_library ty_nvtx_library;

#endif
