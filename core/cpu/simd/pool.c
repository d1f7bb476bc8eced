#include "cpu/pool.h"

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

#define BAND 32 /* floats done together */
#define FLOATS_AHEAD 2048

/* Along one dimension, the window's elements [first, end) are inside the image. */
typedef struct {
    int64_t start, first, end, extent, padded_count;
} span;

TY_INLINE span span_at(const ty_pooling *p, int d, int64_t at)
{
    int64_t size = p->large.size[d], dilation = p->as.dilation[d];
    if (p->as.adaptive) {
        int64_t start = at * size / p->small.size[d];
        int64_t extent = ty_divide_up((at + 1) * size, p->small.size[d]) - start;
        return (span){start, 0, extent, extent, extent};
    }
    span s = {at * p->as.stride[d] - p->as.pad[d], 0, p->as.window[d], p->as.window[d]};
    if (s.start < 0)
        s.first = ty_divide_up(-s.start, dilation);
    if (s.start + (s.end - 1) * dilation >= size)
        s.end = ty_divide_up(size - s.start, dilation);
    s.padded_count = TY_MIN(s.extent, size + p->as.pad[d] - s.start);
    return s;
}

TY_INLINE double divisor_of(const ty_pooling *p, const span *s)
{
    int64_t count = 1;
    for (int d = 0; d < 3; d++)
        count *= p->as.count_padding ? s[d].padded_count : s[d].end - s[d].first;
    return (double)(p->as.divisor ? p->as.divisor : TY_MAX(count, 1));
}

typedef enum { MAXIMUM, AVERAGE, MAXIMUM_GRAD, AVERAGE_GRAD } mode;

/* Runs its statement for each element of the window inside the image, with its `number` and its `offset`. */
#define EACH_TAP(p, s) \
    for (int64_t i = (s)[0].first; i < (s)[0].end; i++) \
        for (int64_t j = (s)[1].first; j < (s)[1].end; j++) \
            for (int64_t number = first_number(s, i, j), offset = first_offset(p, s, i, j), \
                         k = (s)[2].first; \
                 k < (s)[2].end; k++, number++, offset += (p)->as.dilation[2] * (p)->large.channels)

TY_INLINE int64_t first_number(const span *s, int64_t i, int64_t j)
{
    return (i * s[1].extent + j) * s[2].extent + s[2].first;
}

TY_INLINE int64_t first_offset(const ty_pooling *p, const span *s, int64_t i, int64_t j)
{
    const int64_t *size = p->large.size, *dilation = p->as.dilation;
    int64_t row = (s[0].start + i * dilation[0]) * size[1] + s[1].start + j * dilation[1];
    return (row * size[2] + s[2].start + s[2].first * dilation[2]) * p->large.channels;
}

/* In these, `wide` is a constant that says whether each pair of lanes holds a double. Both then hold its
 * choice. */
TY_INLINE ty_floats sum_of(ty_floats a, ty_floats b, bool wide)
{
    return wide ? (ty_floats)((ty_doubles)a + (ty_doubles)b) : a + b;
}

TY_INLINE ty_floats quotient_of(ty_floats a, double divisor, bool wide)
{
    return wide ? (ty_floats)((ty_doubles)a / divisor) : a / (float)divisor;
}

// NOLINTBEGIN(misc-redundant-expression): NaN
TY_INLINE ty_ints beats(ty_floats x, ty_floats best, bool wide)
{
    return wide ? (ty_ints)(((ty_doubles)x > (ty_doubles)best) | ((ty_doubles)x != (ty_doubles)x))
                : (x > best) | (x != x);
}
// NOLINTEND(misc-redundant-expression)

/* Of `vectors` times `lanes` lanes. */
TY_INLINE void pool_vectors(const ty_pooling *p, mode how, bool wide, const span *s, float *image,
                            float *small, int32_t *choices, int vectors, int lanes)
{
    bool forward = how == MAXIMUM || how == AVERAGE;
    double divisor = how == AVERAGE || how == AVERAGE_GRAD ? divisor_of(p, s) : 1;
    ty_floats least = wide ? (ty_floats)(-(double)INFINITY - (ty_doubles){0}) : ty_splat(-INFINITY),
              y[BAND / TY_LANES];
    ty_ints choice[BAND / TY_LANES];
    TY_EACH (v, vectors) {
        y[v] = how == MAXIMUM ? least
               : forward      ? ty_splat(0)
                              : quotient_of(ty_load_up_to(small + v * TY_LANES, lanes), divisor, wide);
        choice[v] = (ty_ints){0} + (int32_t)first_number(s, s[0].first, s[1].first);
        if (how == MAXIMUM_GRAD)
            memcpy(&choice[v], choices + v * TY_LANES, sizeof choice[v]);
    }
    EACH_TAP (p, s)
        TY_EACH (v, vectors) {
            float *at = image + offset * (1 + wide) + v * TY_LANES;
            if (forward && v * TY_LANES % 16 == 0)
                __builtin_prefetch(at + FLOATS_AHEAD);
            ty_floats x = ty_load_up_to(at, lanes);
            ty_ints numbers = (ty_ints){0} + (int32_t)number, better = beats(x, y[v], wide);
            if (how == MAXIMUM) {
                y[v] = ty_select(better, x, y[v]);
                choice[v] = (ty_ints)ty_select(better, (ty_floats)numbers, (ty_floats)choice[v]);
            } else if (how == AVERAGE) {
                y[v] = sum_of(y[v], x, wide);
            } else {
                ty_floats share =
                    how == AVERAGE_GRAD ? y[v] : (ty_floats)((choice[v] == numbers) & (ty_ints)y[v]);
                ty_store(at, sum_of(x, share, wide));
            }
        }
    if (!forward)
        return;
    TY_EACH (v, vectors) {
        ty_store_up_to(small + v * TY_LANES, quotient_of(y[v], divisor, wide), lanes);
        memcpy(choices + v * TY_LANES, &choice[v], sizeof choice[v]);
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* The gradient of less than a vector, without masked stores, which the next window would wait to read back.
 * `count` is a constant. */
#define SPREAD_FEW(T) \
    TY_INLINE void spread_few_##T(const ty_pooling *p, mode how, const span *s, T *image, const T *small, \
                                  const int32_t *choice, int count) \
    { \
        T divisor = how == AVERAGE_GRAD ? (T)divisor_of(p, s) : 1, share[TY_LANES]; \
        for (int c = 0; c < count; c++) \
            share[c] = small[c] / divisor; \
        EACH_TAP (p, s) { \
            TY_INDEPENDENT for (int c = 0; c < count; c++) image[offset + c] += \
                how == AVERAGE_GRAD || choice[c] == (int32_t)number ? share[c] : 0; \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)
SPREAD_FEW(float)
SPREAD_FEW(double)

/* Goes straight to each chosen element, where a visit to every tap would take longer. */
static void add_to_chosen(const ty_pooling *p, const span *s, int64_t large, int64_t small,
                          const int32_t *choice, int count)
{
    uint32_t width = (uint32_t)s[2].extent, height = (uint32_t)s[1].extent;
    for (int c = 0; c < count; c++) {
        uint32_t row = (uint32_t)choice[c] / width, i = row < height ? 0 : row / height;
        int64_t j = row - i * height, k = (uint32_t)choice[c] % width;
        if (i < s[0].first || i >= s[0].end || j < s[1].first || j >= s[1].end || k < s[2].first ||
            k >= s[2].end)
            continue;
        int64_t at =
            large + c + first_offset(p, s, i, j) + (k - s[2].first) * p->as.dilation[2] * p->large.channels;
        if (p->dtype == TY_FLOAT32)
            ((float *)p->large_data)[at] += ((const float *)p->small_data)[small + c];
        else
            ((double *)p->large_data)[at] += ((const double *)p->small_data)[small + c];
    }
}

TY_INLINE void read_choices(const ty_pooling *p, int64_t at, int32_t *choice, int count)
{
    const uint8_t *bytes = p->choice;
    if (p->choice_dtype == TY_INT32)
        memcpy(choice, bytes + at * 4, (size_t)count * 4);
    else
        for (int c = 0; c < count; c++)
            choice[c] = bytes[at + c];
}

TY_INLINE void write_choices(const ty_pooling *p, int64_t at, const int32_t *choice, int count)
{
    uint8_t *bytes = p->choice;
    if (p->choice_dtype == TY_INT32)
        memcpy(bytes + at * 4, choice, (size_t)count * 4);
    else
        for (int c = 0; c < count; c++)
            bytes[at + c] = (uint8_t)choice[c];
}

TY_INLINE void pool_band(const ty_pooling *p, mode how, bool wide, const span *s, int64_t large,
                         int64_t small, int count)
{
    _Alignas(64) int32_t choice[BAND];
    int lanes = count << wide;
    float *image = (float *)p->large_data + (large << wide),
          *pixel = (float *)p->small_data + (small << wide);
    if (how == MAXIMUM_GRAD)
        read_choices(p, small, choice, count);
    if (how == MAXIMUM_GRAD && s[0].extent * s[1].extent * s[2].extent > 4L * count) {
        add_to_chosen(p, s, large, small, choice, count);
    } else if (lanes >= TY_LANES) {
        for (int i = lanes - 1; wide && how == MAXIMUM_GRAD && i > 0; i--)
            choice[i] = choice[i / 2];
        pool_vectors(p, how, wide, s, image, pixel, choice, lanes / TY_LANES, TY_LANES);
    } else if (how == MAXIMUM || how == AVERAGE) {
        pool_vectors(p, how, wide, s, image, pixel, choice, 1, lanes);
    } else if (wide) {
        spread_few_double(p, how, s, (double *)image, (double *)pixel, choice, count);
    } else {
        spread_few_float(p, how, s, image, pixel, choice, count);
    }
    for (ptrdiff_t c = 0; wide && how == MAXIMUM && p->choice && c < count; c++)
        choice[c] = choice[2 * c];
    if (how == MAXIMUM && p->choice)
        write_choices(p, small, choice, count);
}

TY_INLINE void pool_typed(const ty_pooling *p, mode how, bool wide, int64_t first, int64_t end)
{
    int64_t at[3], channels = p->large.channels, image = 0;
    span s[3] = {0};
    ty_place_of(first, p->small.size, at);
    for (int64_t pixel = first; pixel < end; pixel++, ty_next_place(at, p->small.size)) {
        if (pixel == first || at[2] == 0) {
            image = pixel / p->small.pixels * p->large.pixels * channels;
            s[0] = span_at(p, 0, at[0]);
            s[1] = span_at(p, 1, at[1]);
        }
        s[2] = span_at(p, 2, at[2]);
        int64_t c = 0;
        /* A band of known width stays in registers. Only going forward does the last fill part of a vector.
         */
        int band = BAND >> wide, lanes = TY_LANES >> wide;
        bool forward = how == MAXIMUM || how == AVERAGE;
        for (; c + band <= channels; c += band)
            pool_band(p, how, wide, s, image + c, pixel * channels + c, band);
        TY_EACH (halvings, 5 - wide) {
            int width = band / 2 >> halvings;
            if (c + width <= channels && (width >= lanes || !forward)) {
                pool_band(p, how, wide, s, image + c, pixel * channels + c, width);
                c += width;
            }
        }
        if (c < channels && forward)
            pool_band(p, how, wide, s, image + c, pixel * channels + c, (int)(channels - c) & (lanes - 1));
    }
}

TY_INLINE void pool_pixels(const ty_pooling *p, mode how, int64_t first, int64_t end)
{
    if (p->dtype == TY_FLOAT32)
        pool_typed(p, how, false, first, end);
    else
        pool_typed(p, how, true, first, end);
}

void TY_SIMD(ty_pool_range)(void *pooling, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_pooling p = *(const ty_pooling *)pooling;
    size_t image_bytes = (size_t)(p.large.pixels * p.large.channels) * ty_dtype_size(p.dtype);
    if (!p.backward && p.as.maximum)
        pool_pixels(&p, MAXIMUM, first, end);
    else if (!p.backward)
        pool_pixels(&p, AVERAGE, first, end);
    for (int64_t image = first; p.backward && image < end; image++) {
        memset((char *)p.large_data + (size_t)image * image_bytes, 0, image_bytes);
        if (p.as.maximum)
            pool_pixels(&p, MAXIMUM_GRAD, image * p.small.pixels, (image + 1) * p.small.pixels);
        else
            pool_pixels(&p, AVERAGE_GRAD, image * p.small.pixels, (image + 1) * p.small.pixels);
    }
}
