/* Every file in cpu/simd/ is compiled once for each instruction set, and the best is chosen at run time.
 *
 *     TY_SIMD_DECLARE(void, ty_scale, (float *x, int64_t count));    in a header
 *     void TY_SIMD(ty_scale)(float *x, int64_t count) { ... }        in cpu/simd/
 *     TY_SIMD_BEST(ty_scale)(x, count);                              anywhere
 *
 * Every 64-bit Arm processor has NEON, so there the baseline build uses it, and is the only one. */
#ifndef TY_CPU_ISA_H
#define TY_CPU_ISA_H

#include <stdbool.h>

#ifdef __aarch64__
#define TY_BUILD_NEON
#endif

typedef enum { TY_ISA_BASELINE, TY_ISA_NEON, TY_ISA_AVX2, TY_ISA_AVX512 } ty_isa;

/* The best that the processor has; TYCHO_CPU_ISA=baseline or avx2 lowers it. */
ty_isa ty_cpu_isa(void);
const char *ty_isa_name(ty_isa isa);

/* Instructions that only some processors of an instruction set have. Kernels choose them at run time, and
 * TYCHO_CPU_EXTENSIONS=none turns them off. */
typedef enum { TY_INTEGER_DOTS = 1, TY_BFLOAT16_DOTS = 2, TY_MATRIX_TILES = 4 } ty_cpu_extension;

bool ty_cpu_has(ty_cpu_extension extension);
/* Whether a core's second-level cache is known to be under 1 MiB. */
bool ty_cpu_has_small_cache(void);

#if defined(TY_BUILD_AVX512)
#define TY_SIMD(name) name##_avx512
#elif defined(TY_BUILD_AVX2)
#define TY_SIMD(name) name##_avx2
#else
#define TY_SIMD(name) name##_baseline
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of a declaration
#define TY_SIMD_DECLARE(result, name, parameters) \
    result name##_baseline parameters; \
    result name##_avx2 parameters; \
    result name##_avx512 parameters
// NOLINTEND(bugprone-macro-parentheses)

#ifdef __x86_64__
#define TY_SIMD_BEST(name) \
    (ty_cpu_isa() == TY_ISA_AVX2     ? name##_avx2 \
     : ty_cpu_isa() == TY_ISA_AVX512 ? name##_avx512 \
                                     : name##_baseline)
#else
#define TY_SIMD_BEST(name) name##_baseline
#endif

#endif
