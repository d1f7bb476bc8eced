/* Kernels that slide a window over images. Every operand has rank 4 or 5 ([N, C, H, W] or [N, C, D, H, W];
 * operators give 1-D inputs a height of 1), is dense and channels-last, and is not empty. Arrays have one
 * entry for each spatial dimension. */
#ifndef TY_BACKEND_WINDOW_KERNELS_H
#define TY_BACKEND_WINDOW_KERNELS_H

#include "tycho/tycho.h"

/* CONV: x, weight[out, in / groups, ...], bias or absent -> y
 * CONV_INPUT_GRAD: dy, weight -> dx
 * CONV_WEIGHT_GRAD: dy, x -> dweight
 * All have one dtype. Backends take float32 and float64; ask ty_supports about half precision and bias. */
typedef struct {
    int64_t stride[3], pad_before[3], pad_after[3], dilation[3];
    int64_t groups;
    bool tf32, deterministic;
} ty_conv_parameters;

/* POOL: x -> y, choice (maximum only, and optional)
 * POOL_GRAD: dy, choice (maximum only) -> dx
 * `choice` has y's shape and holds, as uint8 or int32, the row-major number within its window of the first
 * maximum, or of a NaN. Any float dtype. The outputs' sizes say how many windows there are. An adaptive
 * window i of n covers [floor(i * size / n), ceil((i + 1) * size / n)); its choices count within its own
 * extents. */
typedef struct {
    int64_t window[3], stride[3], pad[3], dilation[3];
    int64_t divisor; /* of an average; 0 for the window's element count */
    bool maximum, adaptive, count_padding;
} ty_pool_parameters;

#endif
