#include "cpu/pool.h"

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

#define BAND 32 /* channels done together */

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

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define FOR_TYPE(T) \
    /* Visits one element of a window. */ \
    TY_INLINE void visit_##T(mode how, T *large, T *small, int32_t *choice, int32_t number, T divisor, \
                             int count) \
    { \
        TY_INDEPENDENT \
        for (int c = 0; c < count; c++) { \
            T x = large[c], y = small[c]; \
            if (how == MAXIMUM) { \
                int32_t chosen = choice[c]; \
                bool better = (x > y) | isnan(x); \
                small[c] = better ? x : y; \
                choice[c] = better ? number : chosen; \
            } else if (how == AVERAGE) { \
                small[c] = y + x; \
            } else { \
                large[c] = x + (how == AVERAGE_GRAD ? y / divisor : choice[c] == number ? y : 0); \
            } \
        } \
    } \
    TY_INLINE void window_##T(const ty_pooling *p, mode how, const span *s, T *image, T *small, \
                              int32_t *choice, int count) \
    { \
        const int64_t *size = p->large.size, *dilation = p->as.dilation; \
        T divisor = how == AVERAGE || how == AVERAGE_GRAD ? (T)divisor_of(p, s) : 1; \
        for (int c = 0; (how == MAXIMUM || how == AVERAGE) && c < count; c++) { \
            small[c] = how == MAXIMUM ? -INFINITY : 0; \
            choice[c] = (int32_t)((s[0].first * s[1].extent + s[1].first) * s[2].extent + s[2].first); \
        } \
        for (int64_t i = s[0].first; i < s[0].end; i++) \
            for (int64_t j = s[1].first; j < s[1].end; j++) { \
                int64_t row = (s[0].start + i * dilation[0]) * size[1] + s[1].start + j * dilation[1]; \
                for (int64_t k = s[2].first; k < s[2].end; k++) \
                    visit_##T( \
                        how, image + (row * size[2] + s[2].start + k * dilation[2]) * p->large.channels, \
                        small, choice, (int32_t)((i * s[1].extent + j) * s[2].extent + k), divisor, count); \
            } \
        for (int c = 0; how == AVERAGE && c < count; c++) \
            small[c] /= divisor; \
    }
// NOLINTEND(bugprone-macro-parentheses)

FOR_TYPE(float)
FOR_TYPE(double)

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

TY_INLINE void pool_band(const ty_pooling *p, mode how, const span *s, int64_t large, int64_t small,
                         int count)
{
    _Alignas(64) int32_t choice[BAND];
    if (how == MAXIMUM_GRAD)
        read_choices(p, small, choice, count);
    if (p->dtype == TY_FLOAT32)
        window_float(p, how, s, (float *)p->large_data + large, (float *)p->small_data + small, choice,
                     count);
    else
        window_double(p, how, s, (double *)p->large_data + large, (double *)p->small_data + small, choice,
                      count);
    if (how == MAXIMUM && p->choice)
        write_choices(p, small, choice, count);
}

TY_INLINE void pool_pixels(const ty_pooling *p, mode how, int64_t first, int64_t end)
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
        /* A band of known width stays in registers. */
        for (; c + BAND <= channels; c += BAND)
            pool_band(p, how, s, image + c, pixel * channels + c, BAND);
        if (c < channels)
            pool_band(p, how, s, image + c, pixel * channels + c, (int)(channels - c));
    }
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
