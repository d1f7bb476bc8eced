/* The common operations on float32, and its conversions to masks and halves. */
#include "cpu/simd/strips.h"
#include "cpu/simd/vector_math.h"

typedef uint16_t shorts __attribute__((vector_size(2 * TY_LANES), aligned(2), may_alias));

TY_INLINE ty_floats one_if(ty_ints test)
{
    return (ty_floats)(test & (ty_ints)ty_splat(1));
}

TY_INLINE ty_floats unless_nan(ty_floats x, ty_floats yes, ty_floats no)
{
    return ty_select(x == x, yes, no); // NOLINT(misc-redundant-expression)
}

TY_INLINE ty_floats root(ty_floats x)
{
#ifdef TY_INTRINSIC
    return TY_INTRINSIC(sqrt_ps)(x);
#else
    for (int i = 0; i < TY_LANES; i++)
        x[i] = sqrtf(x[i]);
    return x;
#endif
}

TY_INLINE ty_floats gelu_gate(ty_floats x)
{
    return ty_sigmoid(x * ty_fma(x * x, ty_splat(0.07135481627260025F), ty_splat(1.5957691216057308F)));
}

TY_INLINE ty_floats gelu_grad(ty_floats g, ty_floats x)
{
    ty_floats gate = gelu_gate(x),
              rate = ty_fma(x * x, ty_splat(0.21406444881780073F), ty_splat(1.5957691216057308F));
    return g * ty_fma(gate * (1 - gate) * x, rate, gate);
}

/* ---- Narrow dtypes ---- */

TY_INLINE ty_floats load_BOOL(const void *from)
{
#if defined(TY_BUILD_AVX512)
    __m128i bytes = _mm_loadu_si128(from);
    return _mm512_maskz_mov_ps(_mm_test_epi8_mask(bytes, bytes), ty_splat(1));
#elif defined(TY_BUILD_AVX2)
    return one_if((ty_ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)) > 0);
#else
    const uint8_t *bytes = from;
    return one_if((ty_ints){bytes[0], bytes[1], bytes[2], bytes[3]} > 0);
#endif
}

TY_INLINE void store_BOOL(void *to, ty_floats v)
{
#if defined(TY_BUILD_AVX512)
    _mm_storeu_si128(to, _mm_maskz_set1_epi8(_mm512_cmp_ps_mask(v, ty_splat(0), _CMP_NEQ_UQ), 1));
#elif defined(TY_BUILD_AVX2)
    __m256i words = (__m256i)((v != 0) & 1);
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
#else
    for (int i = 0; i < TY_LANES; i++)
        ((uint8_t *)to)[i] = v[i] != 0;
#endif
}

TY_INLINE ty_floats load_BFLOAT16(const void *from)
{
#if defined(TY_BUILD_AVX512)
    return (ty_floats)((ty_words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
#elif defined(TY_BUILD_AVX2)
    return (ty_floats)((ty_words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
#else
    return (ty_floats)(__builtin_convertvector(*(const shorts *)from, ty_words) << 16);
#endif
}

/* The upper half of each word is the nearest bfloat16. */
TY_INLINE ty_words rounded_words(ty_floats v)
{
    ty_words word = (ty_words)v;
    return (ty_words)unless_nan(v, (ty_floats)(word + 0x7fff + (word >> 16 & 1)),
                                (ty_floats)(word | 0x400000));
}

TY_INLINE void store_BFLOAT16(void *to, ty_floats v)
{
    ty_words words = rounded_words(v) >> 16;
#if defined(TY_BUILD_AVX512)
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)words));
#elif defined(TY_BUILD_AVX2)
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                          _mm256_extracti128_si256((__m256i)words, 1)));
#else
    *(shorts *)to = __builtin_convertvector(words, shorts);
#endif
}

TY_INLINE ty_floats load_FLOAT16(const void *from)
{
#if defined(TY_BUILD_AVX512)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(TY_BUILD_AVX2)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(TY_BUILD_NEON)
    return vcvt_f32_f16((float16x4_t)vld1_u16(from));
#else
    shorts bits = *(const shorts *)from;
    return (ty_floats){ty_half_to_float(bits[0]), ty_half_to_float(bits[1]), ty_half_to_float(bits[2]),
                       ty_half_to_float(bits[3])};
#endif
}

TY_INLINE void store_FLOAT16(void *to, ty_floats v)
{
#ifdef TY_INTRINSIC
    *(shorts *)to = (shorts)TY_INTRINSIC(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(TY_BUILD_NEON)
    vst1_u16(to, (uint16x4_t)vcvt_f16_f32(v));
#else
    *(shorts *)to = (shorts){ty_float_to_half(v[0]), ty_float_to_half(v[1]), ty_float_to_half(v[2]),
                             ty_float_to_half(v[3])};
#endif
}

TY_INLINE ty_floats round_to_float16(ty_floats v)
{
    shorts bits;
    store_FLOAT16(&bits, v);
    return load_FLOAT16(&bits);
}

/* ---- The operations: X(name, an expression of the vectors a, b and c) ---- */

// clang-format off
#define OPERATIONS(X) \
    X(ADD, a + b) X(SUB, a - b) X(MUL, a * b) X(DIV, a / b) \
    X(MUL_ADD, ty_fma(a, b, c)) X(MUL_SUB, ty_fma(a, b, -c)) X(SUB_MUL, ty_fma(-a, b, c)) \
    X(MAX, unless_nan(a, ty_larger(a, b), a)) X(MIN, unless_nan(a, ty_smaller(a, b), a)) \
    X(NEG, -a) X(ABS, ty_magnitude(a)) X(COPY, a) X(WHERE, ty_select(a != 0, b, c)) \
    X(EQ, one_if(a == b)) X(NE, one_if(a != b)) X(LT, one_if(a < b)) X(LE, one_if(a <= b)) \
    X(SQRT, root(a)) X(RSQRT, 1 / root(a)) X(EXP, ty_exp(a)) X(TANH, ty_tanh(a)) \
    X(ROUND_TO_BFLOAT16, (ty_floats)(rounded_words(a) & 0xffff0000)) X(ROUND_TO_FLOAT16, round_to_float16(a)) \
    X(WHOLE_SIGMOID, ty_sigmoid(a)) X(WHOLE_NORMAL_CDF, ty_normal_cdf(a)) \
    X(WHOLE_EXACT_GELU, a * ty_normal_cdf(a)) X(WHOLE_GELU, a * gelu_gate(a)) X(WHOLE_GELU_GRAD, gelu_grad(a, b))
// clang-format on
#define NARROW_DTYPES(X) X(BOOL, uint8_t) X(BFLOAT16, uint16_t) X(FLOAT16, uint16_t)

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define DEFINE(name, expression) \
    BEGIN_KERNEL(name, f32) \
    TY_UNROLL for (size_t j = 0; j < TY_STRIP; j += TY_LANES) \
    { \
        __attribute__((unused)) ty_floats a = ty_load(x + j), b = ty_load(y + j), c = ty_load(z + j); \
        ty_store(to + j, expression); \
    } \
    END_KERNEL
OPERATIONS(DEFINE)

#define CONVERSION(name, To, From, write, read) \
    static void name(void *out, const ty_strips *first, const ty_strips *second, const ty_strips *third, \
                     size_t count) \
    { \
        (void)second, (void)third; \
        const ty_strips xs = *first; \
        for (size_t i = 0; i < count; i += TY_STRIP) \
            TY_UNROLL for (size_t j = 0; j < TY_STRIP; j += TY_LANES) \
                write((To *)out + i + j, read((const From *)xs.data + (i & xs.mask) + j)); \
    }
#define CONVERSIONS(dtype, T) \
    CONVERSION(from_##dtype, float, T, ty_store, load_##dtype) \
    CONVERSION(to_##dtype, T, float, store_##dtype, ty_load)
NARROW_DTYPES(CONVERSIONS)
// NOLINTEND(bugprone-macro-parentheses)

static void from_pairs(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c, size_t count)
{
    (void)b, (void)c;
    const float *pairs = a->data;
    TY_INDEPENDENT for (size_t i = 0; i < (count + TY_STRIP - 1) / TY_STRIP * TY_STRIP;
                        i++)((float *)out)[i] = pairs[2 * i];
}

#ifdef TY_FULL_VECTORS
/* Its two polynomials make so long a chain that the processor finds little to overlap, unless each has a
 * loop. */
TY_INLINE void normal_cdfs(float *to, const ty_strips *x, size_t count, bool times_x, ty_arithmetic *singly)
{
    if (x->mask != SIZE_MAX) {
        singly(to, x, x, x, count);
        return;
    }
    enum { VECTORS = 32 };
    for (size_t i = 0; i < count; i += (size_t)VECTORS * TY_LANES) {
        const float *from = (const float *)x->data + i;
        size_t vectors = TY_MIN(VECTORS, (count - i + TY_STRIP - 1) / TY_STRIP * (TY_STRIP / TY_LANES));
        ty_floats exponents[VECTORS], least = {0};
        for (size_t k = 0; k < vectors; k++) {
            ty_floats v = ty_load(from + k * TY_LANES);
            exponents[k] = ty_normal_tail_exponent(v);
            least = ty_smaller(v, least);
        }
        if (ty_is_in_far_tail(least)) {
            const ty_strips part = {from, SIZE_MAX};
            singly(to + i, &part, &part, &part, vectors * TY_LANES);
            continue;
        }
        for (size_t k = 0; k < vectors; k++) {
            ty_floats v = ty_load(from + k * TY_LANES), cdf = ty_near_normal_cdf(v, exponents[k]);
            ty_store(to + i + k * TY_LANES, times_x ? v * cdf : cdf);
        }
    }
}

static void normal_cdf(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c, size_t count)
{
    (void)b, (void)c;
    normal_cdfs(out, a, count, false, WHOLE_NORMAL_CDF_f32);
}

static void exact_gelu(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c, size_t count)
{
    (void)b, (void)c;
    normal_cdfs(out, a, count, true, WHOLE_EXACT_GELU_f32);
}
#endif

void TY_SIMD(ty_install_common_floats)(ty_tile_kernels *table)
{
    int slot = ty_type_slot(TY_FLOAT32);
#define INSTALL(name, expression) table->arithmetic[TY_##name][slot] = name##_f32;
#define INSTALL_CONVERSIONS(dtype, T) \
    table->arithmetic[TY_FROM_##dtype][slot] = from_##dtype, \
    table->arithmetic[TY_TO_##dtype][slot] = to_##dtype;
    OPERATIONS(INSTALL)
    NARROW_DTYPES(INSTALL_CONVERSIONS)
    table->arithmetic[TY_FROM_PAIRS][slot] = from_pairs;
#ifdef TY_FULL_VECTORS
    table->arithmetic[TY_WHOLE_NORMAL_CDF][slot] = normal_cdf;
    table->arithmetic[TY_WHOLE_EXACT_GELU][slot] = exact_gelu;
#endif
}
