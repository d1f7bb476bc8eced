/* The handles of libraries that keep a stream in them, of which each thread needs its own. */
#ifndef TY_CUDA_HANDLES_H
#define TY_CUDA_HANDLES_H

#include "cuda/gpu.h"

typedef enum { TY_CUDNN_HANDLE, TY_CUBLAS_HANDLE, TY_CUSOLVER_HANDLE, TY_HANDLE_KINDS } ty_handle_kind;

/* Makes the GPU current, and gives this thread's handle for it, which `create` makes on first use. */
ty_status ty_cuda_own_handle(ty_device *device, ty_handle_kind kind, ty_status (*create)(void **),
                             void **handle);

#endif
