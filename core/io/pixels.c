#include "io/pixels.h"

#include "dispatch/common.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#define FOR_EACH_ISA __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_ISA
#endif

enum { LANES = 4 };
typedef float pixel __attribute__((vector_size(LANES * sizeof(float))));

/* Output position i is the sum of `taps` inputs from first[i], times weight[i * taps ...]. */
typedef struct {
    int64_t taps, *first;
    float *weight;
} filter;

bool ty_is_host_pixels(const ty_tensor *x)
{
    return x->dtype == TY_UINT8 && ty_is_cpu(x->device) && x->size[1] <= LANES &&
           !ty_this_thread()->recorder && !ty_this_thread()->modes.mapping;
}

/* Rows may lie apart, as in a crop, but the samples of one row may not. */
static ty_tensor *with_dense_rows(ty_tensor *x)
{
    bool dense = (x->size[1] == 1 || x->stride[1] == 1) && (x->size[3] == 1 || x->stride[3] == x->size[1]);
    return dense ? x : ty_channels_last(x);
}

static double kernel_at(double distance, bool cubic)
{
    if (distance < 1)
        return cubic ? (1.5 * distance - 2.5) * distance * distance + 1 : 1 - distance;
    return cubic && distance < 2 ? ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 : 0;
}

static filter make_filter(int64_t from, int64_t to, bool cubic)
{
    double scale = (double)from / (double)to, stretch = fmax(scale, 1), reach = stretch * (cubic ? 2 : 1);
    filter made = {.taps = TY_MIN((int64_t)ceil(2 * reach), from)};
    made.first = ty_pool_calloc((size_t)to, sizeof *made.first);
    made.weight = ty_pool_calloc((size_t)(to * made.taps), sizeof *made.weight);
    for (int64_t i = 0; made.first && made.weight && i < to; i++) {
        double centre = ((double)i + 0.5) * scale - 0.5;
        int64_t first = (int64_t)(centre - reach + 1);
        made.first[i] = TY_MIN(TY_MAX(first, 0), from - made.taps);
        float *weight = made.weight + i * made.taps, total = 0;
        for (int64_t k = 0; k < made.taps; k++) {
            weight[k] = (float)kernel_at(fabs((double)(made.first[i] + k) - centre) / stretch, cubic);
            total += weight[k];
        }
        for (int64_t k = 0; k < made.taps; k++)
            weight[k] /= total;
    }
    return made;
}

FOR_EACH_ISA static void blend_rows(float *restrict line, int64_t length, const uint8_t *restrict row,
                                    int64_t row_stride, const float *weight, int64_t taps)
{
    for (int64_t i = 0; i < length; i++)
        line[i] = weight[0] * (float)row[i];
    for (int64_t k = 1; k < taps; k++) {
        row += row_stride;
        for (int64_t i = 0; weight[k] != 0 && i < length; i++)
            line[i] += weight[k] * (float)row[i];
    }
}

/* Every pixel is handled as LANES floats; those that belong to the next are overwritten by it. */
static inline void blend_taps(float *restrict blended, int64_t width, const float *restrict line,
                              int64_t channels, const filter *across, int64_t taps)
{
    for (int64_t i = 0; i < width; i++) {
        const float *first = line + across->first[i] * channels, *weight = across->weight + i * taps;
        pixel sum = {0};
        for (int64_t k = 0; k < taps; k++) {
            pixel source;
            memcpy(&source, first + k * channels, sizeof source);
            sum += source * weight[k];
        }
        memcpy(blended + i * channels, &sum, sizeof sum);
    }
}

FOR_EACH_ISA static void blend_columns(float *blended, int64_t width, const float *line, int64_t channels,
                                       const filter *across)
{
    switch (across->taps) { /* the usual counts unroll */
    case 2: blend_taps(blended, width, line, channels, across, 2); break;
    case 3: blend_taps(blended, width, line, channels, across, 3); break;
    case 4: blend_taps(blended, width, line, channels, across, 4); break;
    default: blend_taps(blended, width, line, channels, across, across->taps);
    }
}

FOR_EACH_ISA static void round_to_bytes(uint8_t *restrict row, const float *restrict blended, int64_t length)
{
    for (int64_t i = 0; i < length; i++) {
        int32_t value = (int32_t)(blended[i] + 0.5F);
        row[i] = (uint8_t)TY_MIN(TY_MAX(value, 0), 255);
    }
}

static void resample_image(const ty_tensor *x, int64_t image, ty_box part, ty_tensor *y, bool cubic)
{
    int64_t channels = x->size[1], height = y->size[2], width = y->size[3];
    filter down = make_filter(part.height, height, cubic), across = make_filter(part.width, width, cubic);
    float *line = ty_pool_calloc((size_t)(part.width * channels + LANES), sizeof *line);
    float *blended = ty_pool_calloc((size_t)(width * channels + LANES), sizeof *blended);
    if (!line || !blended || !down.first || !down.weight || !across.first || !across.weight)
        return;
    const uint8_t *corner = (const uint8_t *)ty_view_data(&x->view) + image * x->stride[0] +
                            part.top * x->stride[2] + part.left * channels;
    uint8_t *row = (uint8_t *)ty_view_data(&y->view) + image * height * width * channels;
    for (int64_t i = 0; i < height; i++, row += width * channels) {
        blend_rows(line, part.width * channels, corner + down.first[i] * x->stride[2], x->stride[2],
                   down.weight + i * down.taps, down.taps);
        blend_columns(blended, width, line, channels, &across);
        round_to_bytes(row, blended, width * channels);
    }
}

ty_tensor *ty_resample_pixels(ty_tensor *x, const ty_box *parts, int64_t height, int64_t width, bool cubic)
{
    x = with_dense_rows(x);
    const int64_t size[] = {x->size[0], x->size[1], height, width};
    ty_tensor *y = ty_empty_channels_last(ty_cpu(), TY_UINT8, size, 4);
    for (int64_t image = 0; image < size[0] && !ty_failure(); image++) {
        int mark = ty_pool_mark();
        resample_image(x, image, parts ? parts[image] : (ty_box){0, 0, x->size[2], x->size[3]}, y, cubic);
        ty_pool_drain(mark);
    }
    return y;
}

/* Rows count through all the images. */
static const uint8_t *row_of(const ty_tensor *x, int64_t row)
{
    return (const uint8_t *)ty_view_data(&x->view) + row / x->size[2] * x->stride[0] +
           row % x->size[2] * x->stride[2];
}

/* The filter's weights in double precision, and then as multiples of the finest 2^-bits at which all fit 16
 * bits. */
static int16_t *fixed_point_weights(const filter *made, int64_t from, int64_t to, bool cubic, int *bits)
{
    double scale = (double)from / (double)to, largest = 0;
    double *exact = ty_pool_calloc((size_t)(to * made->taps), sizeof *exact);
    int16_t *rounded = ty_pool_calloc((size_t)(to * made->taps), sizeof *rounded);
    if (!exact || !rounded || !made->first)
        return NULL;
    for (int64_t i = 0; i < to; i++) {
        double *weight = exact + i * made->taps, centre = ((double)i + 0.5) * scale - 0.5, total = 0;
        for (int64_t k = 0; k < made->taps; k++)
            total += weight[k] =
                kernel_at(fabs((double)(made->first[i] + k) - centre) / fmax(scale, 1), cubic);
        for (int64_t k = 0; k < made->taps; k++)
            largest = fmax(largest, weight[k] /= total);
    }
    for (*bits = 22; round(ldexp(largest, *bits)) > INT16_MAX;)
        --*bits;
    for (int64_t i = 0; i < to * made->taps; i++)
        rounded[i] = (int16_t)round(ldexp(exact[i], *bits));
    return rounded;
}

/* Each of `count` bytes is the weighted sum of `taps` that lie `stride` apart. */
static inline void blend_bytes(uint8_t *restrict to, const uint8_t *restrict from, int64_t count,
                               int64_t stride, const int16_t *weight, int64_t taps, int bits)
{
    for (int64_t i = 0; i < count; i++) {
        int32_t sum = 1 << (bits - 1);
        for (int64_t k = 0; k < taps; k++)
            sum += weight[k] * from[i + k * stride];
        to[i] = (uint8_t)TY_MIN(TY_MAX(sum, 0) >> bits, 255);
    }
}

ty_tensor *ty_resample_fixed_point(ty_tensor *x, int dim, int64_t length, bool cubic)
{
    x = ty_channels_last(x);
    int64_t size[] = {x->size[0], x->size[1], x->size[2], x->size[3]}, before = size[dim];
    int64_t runs = size[0] * (dim == 3 ? size[2] : 1), inner = size[1] * (dim == 3 ? 1 : size[3]);
    size[dim] = length;
    ty_tensor *y = ty_empty_channels_last(ty_cpu(), TY_UINT8, size, 4);
    filter made = make_filter(before, length, cubic);
    int bits = 0;
    const int16_t *weight = fixed_point_weights(&made, before, length, cubic, &bits);
    if (!weight || ty_failure())
        return ty_placeholder();
    const uint8_t *from = ty_view_data(&x->view);
    uint8_t *to = ty_view_data(&y->view);
    for (int64_t run = 0; run < runs; run++, from += before * inner)
        for (int64_t i = 0; i < length; i++, to += inner)
            blend_bytes(to, from + made.first[i] * inner, inner, inner, weight + i * made.taps, made.taps,
                        bits);
    return y;
}

static inline void mirror_row(uint8_t *restrict to, const uint8_t *restrict from, int64_t width,
                              int64_t channels)
{
    for (int64_t i = 0; i < width; i++)
        memcpy(to + i * channels, from + (width - 1 - i) * channels, (size_t)channels);
}

ty_tensor *ty_mirror_pixels(ty_tensor *x)
{
    x = with_dense_rows(x);
    ty_tensor *y = ty_empty_channels_last(ty_cpu(), TY_UINT8, x->size, 4);
    if (ty_failure())
        return y;
    int64_t channels = x->size[1], height = x->size[2], width = x->size[3];
    uint8_t *to = ty_view_data(&y->view);
    for (int64_t row = 0; row < x->size[0] * height; row++, to += width * channels) {
        const uint8_t *from = row_of(x, row);
        if (channels == 3) /* a constant count makes the copies plain moves */
            mirror_row(to, from, width, 3);
        else
            mirror_row(to, from, width, channels);
    }
    return y;
}

FOR_EACH_ISA static void normalize_row(float *restrict to, const uint8_t *restrict from, int64_t length,
                                       const float *restrict centres, const float *restrict scales)
{
    for (int64_t i = 0; i < length; i++)
        to[i] = ((float)from[i] - centres[i]) * scales[i];
}

ty_tensor *ty_normalize_pixels(ty_tensor *x, const double *centre, const double *scale, int count)
{
    x = with_dense_rows(x);
    ty_tensor *y = ty_empty_channels_last(ty_cpu(), TY_FLOAT32, x->size, 4);
    int64_t height = x->size[2], length = x->size[1] * x->size[3];
    float *centres = ty_pool_calloc(2 * (size_t)length, sizeof *centres);
    if (!centres || ty_failure())
        return ty_placeholder();
    float *scales = centres + length, *to = ty_view_data(&y->view);
    for (int64_t i = 0; i < length; i++) {
        centres[i] = (float)centre[i % count];
        scales[i] = (float)scale[i % count];
    }
    for (int64_t row = 0; row < x->size[0] * height; row++)
        normalize_row(to + row * length, row_of(x, row), length, centres, scales);
    return y;
}
