/* Describing tensors to the copy engine of compute capability 9.0, for kernels/boxes.cuh. */
#ifndef TY_CUDA_BOXES_H
#define TY_CUDA_BOXES_H

#include "backend/task.h"

#include <stdalign.h>

#include "cuda/kernels/box_map.h"

/* Whether the GPU has that engine, and the matmul instructions that come with it. */
bool ty_cuda_has_wgmma(const ty_device *device);
/* `x` has up to four dimensions, and halves that are neighbours along the last. A box is 64 of them from each
 * of `lines` rows, swizzled as the tensor cores read it. */
ty_status ty_cuda_map_boxes(ty_box_map *map, const ty_operand *x, int lines);

#endif
