/* The GPU backend's tables. */
#ifndef TY_CUDA_BACKEND_H
#define TY_CUDA_BACKEND_H

#include "cuda/gpu.h"

extern const ty_backend ty_cuda_backend;
extern ty_cuda_library *const ty_cuda_libraries[]; /* ends with NULL */

#endif
