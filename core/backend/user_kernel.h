/* Kernels that a user wrote in CUDA C++. cuda/ provides them. */
#ifndef TY_BACKEND_USER_KERNEL_H
#define TY_BACKEND_USER_KERNEL_H

#include "backend/task.h"

#define TY_MAX_KERNEL_PARAMETERS 64

typedef struct {
    /* Of the value, or of what a pointer leads to: 'b'ool, 'i'nteger, 'u'nsigned, 'f'loat, 'h'alf,
     * 'B'float16, or '?' for any other type, whose `bytes` are its alignment. */
    int kind, bytes;
    int access; /* 0 for a value; 'r' for a pointer to const, and 'w' for any other */
} ty_kernel_parameter;

/* It lives as long as the process. */
typedef struct {
    ty_device *device;
    int count;
    ty_kernel_parameter parameter[TY_MAX_KERNEL_PARAMETERS + 1];
} ty_user_kernel;

typedef struct {
    int64_t blocks[3], threads[3], shared_bytes;
} ty_launch_shape;

/* `name` is as C++ would write it, such as "scale<float>", and `options` are NVRTC's. NULL on failure. */
ty_user_kernel *ty_cuda_user_kernel(ty_device *device, const char *source, const char *name,
                                    const char *const *options, int option_count);
/* Runs or records a launch. An argument is a number of the parameter's kind, memory, or absent for NULL. */
ty_status ty_cuda_run_user_kernel(ty_user_kernel *kernel, const ty_launch_shape *shape,
                                  const ty_operand *arguments);

#endif
