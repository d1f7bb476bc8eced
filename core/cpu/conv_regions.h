/* How the float32 kernels read an image where it lies.
 *
 * Pixels of the result are sorted into regions, within which the same taps of the window fall inside the
 * source. A region leaves the other taps out, so nothing is spent on padding or on the gaps that a stride
 * leaves in the gradient. The source is x and the result y, but the other way round for x's gradient. */
#ifndef TY_CPU_CONV_REGIONS_H
#define TY_CPU_CONV_REGIONS_H

#include "cpu/conv.h"
#include "cpu/gemm.h"

enum { TY_MOST_RUNS = 64, TY_PIXELS_AT_ONCE = 576 };

/* Along one dimension, result i reads source (i * up + tap * dilation - shift) / down, if that is whole. */
typedef struct {
    int64_t up, down, dilation, shift, taps, source_size, result_size;
} ty_conv_axis;

/* Results `first`, `first + down` and so on, which read the same taps. The first of them reads `source`
 * through `tap`. */
typedef struct {
    int64_t first, count, source, tap, taps, tap_step;
} ty_conv_run;

typedef struct {
    const ty_conv_run *runs[3];
    int64_t pixels;       /* in the whole batch */
    ty_segment *segments; /* of a window: `a` counts from its first tap in the source, `b_row` in a filter */
    int segment_count;
} ty_region;

typedef struct {
    const ty_convolution *conv;
    ty_image source, result;
    float *source_data, *result_data;
    int64_t depth, width; /* channels in one group of the source and of the result */
    ty_conv_axis axes[3];
    ty_conv_run runs[3][TY_MOST_RUNS];
    ty_region *each;
    int64_t count; /* 0 if there would be too many */
} ty_regions;

ty_status ty_find_regions(const ty_convolution *conv, ty_execution *execution, ty_regions *out);

/* Pixels of one region, as offsets in the source and in the result. */
typedef struct {
    const ty_region *region;
    const int64_t *source, *result;
    int count;
} ty_pixels;

typedef void ty_pixels_visitor(void *context, const ty_pixels *lists, int count);

/* A part is the same fraction of every region, in whole `units` of pixels, and so covers neighbours. The
 * visitor gets up to TY_PIXELS_AT_ONCE at a time, of which `unit` is a divisor. */
void ty_visit_part(const ty_regions *regions, int64_t part, int64_t parts, int unit, ty_pixels_visitor *visit,
                   void *context);

/* Writes the weight's gradient from `workers` terms [filter, stride], whose columns are output channels. */
void ty_join_transposed_sums(const ty_convolution *conv, float *sums, int64_t stride, int workers);

/* These need regions. The first takes a convolution or its input's gradient, the second the weight's gradient
 * of one group, and the third all three where a group has one channel in and one out. */
TY_SIMD_DECLARE(ty_status, ty_convolve_directly, (const ty_regions *regions, ty_execution *execution));
TY_SIMD_DECLARE(ty_status, ty_sum_weight_gradient, (const ty_regions *regions, ty_execution *execution));
TY_SIMD_DECLARE(ty_status, ty_convolve_channels, (const ty_regions *regions, ty_execution *execution));

#endif
