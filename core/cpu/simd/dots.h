/* Dot products within each 32-bit lane: of four bytes, or of two 16-bit numbers. The extensions are written
 * in assembly, so that one build holds the kernels with and without them. */
#ifndef TY_CPU_SIMD_DOTS_H
#define TY_CPU_SIMD_DOTS_H

#include "cpu/simd/quads.h"
#include "tensor/block_formats.h"

/* Added to a small float, this leaves the nearest integer in its low bits. */
#define TY_ROUNDER 0x1.8p23F

#ifdef TY_FULL_VECTORS

typedef uint16_t ty_shorts __attribute__((vector_size(TY_VECTOR_BYTES)));

#ifdef TY_BUILD_AVX512
#define TY_ACCUMULATE(name, sum, a, b) __asm__ volatile(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(TY_BUILD_NEON)
/* The directive only widens what the assembler accepts. It lasts, so it covers what -mcpu=native may use. */
#define TY_ACCUMULATE(instruction, sum, a, b) \
    __asm__ volatile(".arch armv8.6-a+fp16+sha3+sve2\n" instruction : "+w"(sum) : "w"(a), "w"(b))
#else
#define TY_ACCUMULATE(name, sum, a, b) \
    __asm__ volatile("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

/* How a weight's codes are multiplied by int8 activations. */
typedef enum {
    TY_FUSED_DOTS,  /* with TY_INTEGER_DOTS: signed codes, plus TY_FUSED_SHIFT */
    TY_SMALL_DOTS,  /* unsigned codes of up to 6 bits, summed in the lane's two halves, which may wrap on the
                       way */
    TY_SIGNED_DOTS, /* signed codes of 8 bits */
} ty_dot_kind;

/* x86's instruction wants one side unsigned, and Arm's both signed. Smaller codes are the same either way. */
#ifdef TY_BUILD_NEON
enum { TY_FUSED_SHIFT = 0 };
#else
enum { TY_FUSED_SHIFT = 128 };
#endif

/* For a processor without TY_INTEGER_DOTS. */
TY_INLINE ty_dot_kind ty_plain_dot_kind(ty_block_format f)
{
    return f.low.bits == 8 ? TY_SIGNED_DOTS : TY_SMALL_DOTS;
}

TY_INLINE ty_dot_kind ty_dot_kind_for(ty_block_format f)
{
    return ty_cpu_has(TY_INTEGER_DOTS) ? TY_FUSED_DOTS : ty_plain_dot_kind(f);
}

/* What must be added to a format's codes for that kind. */
TY_INLINE int ty_code_shift(ty_block_format f, ty_dot_kind kind)
{
    return f.low.bits == 8 && kind == TY_FUSED_DOTS ? TY_FUSED_SHIFT : 0;
}

TY_INLINE ty_ints ty_shifted_codes(ty_block_format f, ty_dot_kind kind, ty_ints codes)
{
    return (ty_ints)((ty_words)codes ^ (uint32_t)ty_code_shift(f, kind) * 0x01010101U);
}

TY_INLINE ty_ints ty_add_int16_dots(ty_ints sum, ty_ints a, ty_ints b)
{
#ifdef TY_BUILD_NEON
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    ty_ints dots = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    ty_ints dots = (ty_ints)TY_INTRINSIC(madd_epi16)(TY_RAW(a), TY_RAW(b));
#endif
    return (ty_ints)((ty_words)sum + (ty_words)dots);
}

TY_INLINE ty_ints ty_join_halves(ty_ints halves)
{
#ifdef TY_BUILD_NEON
    return vpaddlq_s16((int16x8_t)halves);
#else
    return ty_add_int16_dots((ty_ints){0}, halves, (ty_ints){0} + 0x00010001);
#endif
}

TY_INLINE ty_ints ty_add_byte_dots(ty_dot_kind kind, ty_ints sum, ty_ints codes, ty_ints x)
{
#ifdef TY_BUILD_NEON
    if (kind == TY_FUSED_DOTS) {
        TY_ACCUMULATE("sdot %0.4s, %1.16b, %2.16b", sum, codes, x);
        return sum;
    }
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
    ty_shorts pairs = (ty_shorts)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#else
    if (kind == TY_FUSED_DOTS) {
        TY_ACCUMULATE("vpdpbusd", sum, codes, x);
        return sum;
    }
    if (kind == TY_SIGNED_DOTS) { /* the instruction wants one side unsigned */
#ifdef TY_BUILD_AVX512
        x = (ty_ints)_mm512_mask_sub_epi8(TY_RAW(x), _mm512_movepi8_mask(TY_RAW(codes)),
                                          _mm512_setzero_si512(), TY_RAW(x));
#else
        x = (ty_ints)_mm256_sign_epi8(TY_RAW(x), TY_RAW(codes));
#endif
        codes = (ty_ints)TY_INTRINSIC(abs_epi8)(TY_RAW(codes));
    }
    ty_shorts pairs = (ty_shorts)TY_INTRINSIC(maddubs_epi16)(TY_RAW(codes), TY_RAW(x));
#endif
    return kind == TY_SMALL_DOTS ? (ty_ints)((ty_shorts)sum + pairs) : sum + ty_join_halves((ty_ints)pairs);
}

/* These two take what ty_add_byte_dots gave. */
TY_INLINE ty_ints ty_negated_dots(ty_dot_kind kind, ty_ints sum)
{
    return kind == TY_SMALL_DOTS ? (ty_ints)(-(ty_shorts)sum) : -sum;
}

TY_INLINE ty_floats ty_dots_as_floats(ty_dot_kind kind, ty_ints sum)
{
    return __builtin_convertvector(kind == TY_SMALL_DOTS ? ty_join_halves(sum) : sum, ty_floats);
}

/* Needs TY_BFLOAT16_DOTS. Subnormal numbers count as zero. */
TY_INLINE ty_floats ty_add_bfloat16_dots(ty_floats sum, ty_ints a, ty_ints b)
{
#ifdef TY_BUILD_AVX512
    TY_ACCUMULATE("vdpbf16ps", sum, a, b);
#elif defined(TY_BUILD_NEON)
    TY_ACCUMULATE("bfdot %0.4s, %1.8h, %2.8h", sum, a, b);
#else
    (void)a, (void)b;
#endif
    return sum;
}

/* Keeps the compiler from reordering a long sum, for which it would run out of registers. */
#ifdef TY_BUILD_NEON
#define TY_KEEP_IN_ORDER(sum) __asm__ volatile("" : "+w"(sum))
#else
#define TY_KEEP_IN_ORDER(sum) __asm__ volatile("" : "+v"(sum))
#endif

#endif
#endif
