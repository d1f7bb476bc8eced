/* Quantised tensors. They are always contiguous, and tasks and the tape see only their bytes. */
#ifndef TY_BACKEND_QUANTIZED_H
#define TY_BACKEND_QUANTIZED_H

#include "backend/task.h"

/* x's memory as uint8, with the bytes of each row along the last dimension. */
ty_tensor *ty_blocks_of(const ty_tensor *x);
/* The reverse, over the same memory if it is contiguous and starts at a whole block. */
ty_tensor *ty_from_blocks(ty_tensor *bytes, ty_dtype dtype);
/* ty_copy_elements for tensors of one shape, of which one or both are quantised. */
ty_status ty_copy_quantized(ty_tensor *to, ty_tensor *from);

#endif
