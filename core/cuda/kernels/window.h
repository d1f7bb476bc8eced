/* The arguments of the kernels that slide windows over channels-last images. Arrays are for depth, height and
 * width; an image without depth has one layer. */
#ifndef TY_CUDA_KERNELS_WINDOW_H
#define TY_CUDA_KERNELS_WINDOW_H

#include "divisor.h"

typedef struct {
    void *image, *pooled, *choice; /* in their forward roles, whichever are written */
    uint32_t count;                /* of vectors to write */
    ty_divisor vectors;            /* in a pixel */
    ty_divisor input[3], output[3];
    ty_divisor cells[3]; /* for max_pool_grad: the padded input, counted in strides */
    int32_t pad[3];
    int32_t count_padding;
    int64_t divisor;
} ty_pool_arguments;

typedef struct {
    void *x, *weight, *y;                   /* in their forward roles */
    int64_t batch, groups, inputs, outputs; /* channels of one group */
    int64_t input[3], output[3], window[3], stride[3], pad[3], dilation[3];
    int64_t count; /* of elements to write */
} ty_direct_conv_arguments;

typedef struct {
    void *x, *weight, *bias, *y;
    float *partials;         /* [blocks, weights] */
    uint32_t pixels, blocks; /* of the output; of the first kernel's grid */
    ty_divisor output_height, output_width;
    int32_t height, width, stride[2], pad[2];
} ty_thin_conv_arguments;

typedef struct {
    void *x, *weight, *bias, *y;
    float *partials; /* [blocks along x, shares, weights] */
    uint32_t tiles;
    ty_divisor tiles_down, tiles_across;
    int32_t input[2], output[2], pad[2];
} ty_stem_conv_arguments;

typedef struct {
    const float *products;
    void *target;
    uint32_t sources, targets; /* pixels */
    ty_divisor target_size[2];
    int32_t source_size[2], pad[2];
} ty_add_taps_arguments;

typedef struct {
    void *source, *target, *weight, *bias;
    float *partials; /* [blocks along y, weights] */
    uint32_t tiles;
    ty_divisor tiles_down, tiles_across;
    int32_t source_size[2], target_size[2], pad[2], row_spacing;
} ty_depthwise_conv_arguments;

typedef struct {
    void *x, *weight, *y;
    float *partials; /* [blocks, weights] */
    int32_t run;     /* the pixels of a block */
} ty_narrow_conv_arguments;

/* The plain side is [images, height, row], where a row holds width times channels elements. */
typedef struct {
    void *plain, *packed;
    uint32_t count; /* of vectors to pack, or elements to unpack */
    ty_divisor images, packed_height, packed_width;
    int32_t height, row;
    int32_t top, left; /* padding, in rows and in elements */
    int32_t copies,
        shift; /* the packed side has each image `copies` times, each `shift` elements further right */
} ty_space_to_depth_arguments;

#endif
