/* How the loop of an arithmetic instruction is written. */
#ifndef TY_CPU_SIMD_STRIPS_H
#define TY_CPU_SIMD_STRIPS_H

#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

typedef float f32;
typedef double f64;
typedef int64_t i64;

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type

#define STRIP_OF(T) (sizeof(T) < 4 ? 64 / sizeof(T) : TY_STRIP)

/* Opens a kernel's loop over strips, with the operands at x, y and z, and the result at `to`. */
#define BEGIN_KERNEL(name, T) \
    static void name##_##T(void *out, const ty_strips *first, const ty_strips *second, \
                           const ty_strips *third, size_t count) \
    { \
        const ty_strips xs = *first, ys = *second, zs = *third; \
        for (size_t i = 0; i < count; i += STRIP_OF(T)) { \
            __attribute__((unused)) const T *x = (const T *)xs.data + (i & xs.mask), \
                                            *y = (const T *)ys.data + (i & ys.mask), \
                                            *z = (const T *)zs.data + (i & zs.mask); \
            T *to = (T *)out + i;
#define END_KERNEL \
    } \
    }

/* An expression of a, b and c that the compiler can vectorise. */
#define PLAIN(name, T, expression) \
    BEGIN_KERNEL(name, T) \
    TY_INDEPENDENT \
    for (size_t j = 0; j < STRIP_OF(T); j++) { \
        __attribute__((unused)) T a = x[j], b = y[j], c = z[j]; \
        to[j] = (T)(expression); \
    } \
    END_KERNEL

// NOLINTEND(bugprone-macro-parentheses)

#endif
