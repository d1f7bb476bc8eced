/* Moving elements between the host and tensors, outside the tape. */
#ifndef TY_BACKEND_TRANSFER_H
#define TY_BACKEND_TRANSFER_H

#include "backend/task.h"

/* A row-major tensor holding a copy of host memory. In a recording it is a constant of the step. */
ty_tensor *ty_from_host(ty_device *device, ty_dtype dtype, const int64_t *size, int rank, const void *data);
/* x's elements, row-major on the CPU, ready to read: x itself if they already are. Waits for the device.
 * Refused in a recording, where nothing has a value yet. */
ty_tensor *ty_on_host(ty_tensor *x);
/* The value of a one-element tensor. */
ty_value ty_item(ty_tensor *x);
/* The program that stores its one input, of the given dtype. NULL on failure. */
const ty_program *ty_copy_program(ty_dtype source);
/* Copies between tensors of one shape, whatever their dtypes, strides and devices. */
ty_status ty_copy_elements(ty_tensor *to, ty_tensor *from);

#endif
