/* Moving bytes about in a vector, which is taken as quads: runs of four words. With dots.h, this is all that
 * the narrow matmuls need of an instruction set. Arguments that give places must be constants once inlined.
 */
#ifndef TY_CPU_SIMD_QUADS_H
#define TY_CPU_SIMD_QUADS_H

#include "base/status.h"
#include "cpu/simd/vector.h"

#define EACH(i, count) TY_UNROLL for (int i = 0; (i) < (count); (i)++) // NOLINT(*-macro-parentheses)

enum { TY_QUADS = TY_VECTOR_BYTES / 16 };

#ifdef TY_INTRINSIC

#ifdef TY_BUILD_AVX512
#define TY_RAW(x) ((__m512i)(x))
#else
#define TY_RAW(x) ((__m256i)(x))
#endif

TY_INLINE __m128i ty_load_quad(const uint8_t *at)
{
    return _mm_loadu_si128((const void *)at);
}

/* Quad q is the 16 bytes at data + at[q]. All bytes from `first` up to `end` may be read. */
TY_INLINE ty_words ty_gather_quads(const uint8_t *data, const int *at, int first, int end)
{
    __m256i low = at[1] == at[0] ? _mm256_broadcastsi128_si256(ty_load_quad(data + at[0]))
                  : at[1] == at[0] + 16
                      ? _mm256_loadu_si256((const void *)(data + at[0]))
                      : _mm256_set_m128i(ty_load_quad(data + at[1]), ty_load_quad(data + at[0]));
#ifdef TY_BUILD_AVX512
    if (at[1] == at[0] + 16 && at[3] == at[2] + 16)
        return (ty_words)(at[2] == at[0] + 32 ? _mm512_loadu_si512(data + at[0])
                          : at[2] == at[0]
                              ? _mm512_broadcast_i64x4(low)
                              : _mm512_inserti64x4(_mm512_castsi256_si512(low),
                                                   _mm256_loadu_si256((const void *)(data + at[2])), 1));
    if (at[1] == at[0] && at[3] == at[2]) {
        __m512i same = _mm512_broadcast_i32x4(ty_load_quad(data + at[0]));
        return (ty_words)(at[2] == at[0]
                              ? same
                              : _mm512_mask_broadcast_i32x4(same, 0xff00, ty_load_quad(data + at[2])));
    }
    /* One instruction picks words from the first 64 bytes and the last. */
    ty_ints words = {0};
    int last = end - 64;
    bool fits = last >= first;
    EACH (lane, TY_LANES) {
        int from = at[lane / 4] + lane % 4 * 4;
        bool is_early = (from - first) % 4 == 0 && from < first + 64;
        fits &= is_early || ((from - last) % 4 == 0 && from >= last);
        words[lane] = is_early ? (from - first) / 4 : TY_LANES + (from - last) / 4;
    }
    if (fits)
        return (ty_words)_mm512_permutex2var_epi32(_mm512_loadu_si512(data + first), TY_RAW(words),
                                                   _mm512_loadu_si512(data + last));
    return (ty_words)_mm512_inserti32x4(
        _mm512_inserti32x4(_mm512_castsi256_si512(low), ty_load_quad(data + at[2]), 2),
        ty_load_quad(data + at[3]), 3);
#else
    (void)first, (void)end;
    return (ty_words)low;
#endif
}

/* Each lane is the float16 at data + at[lane], an even place below `end`, which is from 128 to 320. */
TY_INLINE ty_floats ty_gather_halves(const uint8_t *data, ty_ints at, int end)
{
    int16_t __attribute__((vector_size(TY_VECTOR_BYTES / 2))) halves = {0};
    int least = at[0], most = at[TY_LANES - 1];
    if (most - least < 16) {
        least = TY_MIN(least, end - 16);
        EACH (lane, TY_LANES)
            halves[lane] = (int16_t)((at[lane] - least) * 0x101 + 0x100);
#ifdef TY_BUILD_AVX512
        return _mm512_cvtph_ps(
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(ty_load_quad(data + least)), (__m256i)halves));
#else
        return _mm256_cvtph_ps(_mm_shuffle_epi8(ty_load_quad(data + least), (__m128i)halves));
#endif
    }
#ifdef TY_BUILD_AVX512
    int later = TY_MIN(most + 2, end) - 128, are_later = 0;
    EACH (lane, TY_LANES) {
        are_later |= (at[lane] >= 128) << lane;
        halves[lane] = (int16_t)((at[lane] - (at[lane] >= 128 ? later : 0)) / 2);
    }
    __m512i places = _mm512_castsi256_si512((__m256i)halves);
    __m512i found =
        _mm512_permutex2var_epi16(_mm512_loadu_si512(data), places, _mm512_loadu_si512(data + 64));
    if (are_later)
        found = _mm512_mask_blend_epi16((__mmask32)are_later, found,
                                        _mm512_permutex2var_epi16(_mm512_loadu_si512(data + later), places,
                                                                  _mm512_loadu_si512(data + later + 64)));
    return _mm512_cvtph_ps(_mm512_castsi512_si256(found));
#else
    EACH (lane, TY_LANES) {
        int16_t bits;
        memcpy(&bits, data + at[lane], sizeof bits);
        halves[lane] = bits;
    }
    return _mm256_cvtph_ps((__m128i)halves);
#endif
}

/* Each byte of `places` picks one from the same quad of x, or zero if its top bit is set. */
TY_INLINE ty_words ty_pick_bytes(ty_words x, ty_words places)
{
    return (ty_words)TY_INTRINSIC(shuffle_epi8)(TY_RAW(x), TY_RAW(places));
}

TY_INLINE ty_floats ty_pick_lanes(ty_floats x, ty_ints places)
{
#ifdef TY_BUILD_AVX512
    return _mm512_permutexvar_ps(TY_RAW(places), x);
#else
    return _mm256_permutevar8x32_ps(x, TY_RAW(places));
#endif
}

/* Adds `amount` to each byte of x for which that of `flags` has the one bit that `bits` has. */
TY_INLINE ty_words ty_add_to_flagged_bytes(ty_words x, char amount, ty_words flags, ty_words bits)
{
#ifdef TY_BUILD_AVX512
    return (ty_words)_mm512_mask_add_epi8(TY_RAW(x), _mm512_test_epi8_mask(TY_RAW(flags), TY_RAW(bits)),
                                          TY_RAW(x), _mm512_set1_epi8(amount));
#else
    __m256i flagged = _mm256_cmpeq_epi8(TY_RAW(flags & bits), TY_RAW(bits));
    return (ty_words)_mm256_add_epi8(TY_RAW(x), flagged & _mm256_set1_epi8(amount));
#endif
}

TY_INLINE ty_floats ty_widen_bytes(const int8_t *at)
{
#ifdef TY_BUILD_AVX512
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)at)));
#else
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)at)));
#endif
}

/* Each quad gets the nearest int8 to the numbers in that quad of four vectors, in turn. */
TY_INLINE ty_ints ty_narrow_to_bytes(const ty_floats *x)
{
    return (ty_ints)TY_INTRINSIC(packs_epi16)(
        TY_INTRINSIC(packs_epi32)(TY_INTRINSIC(cvtps_epi32)(x[0]), TY_INTRINSIC(cvtps_epi32)(x[1])),
        TY_INTRINSIC(packs_epi32)(TY_INTRINSIC(cvtps_epi32)(x[2]), TY_INTRINSIC(cvtps_epi32)(x[3])));
}

TY_INLINE ty_ints ty_larger_ints(ty_ints a, ty_ints b)
{
    return (ty_ints)TY_INTRINSIC(max_epi32)(TY_RAW(a), TY_RAW(b));
}

#elif defined(TY_BUILD_NEON) /* the same functions, where a vector is one quad */

TY_INLINE ty_words ty_gather_quads(const uint8_t *data, const int *at, int first, int end)
{
    (void)first, (void)end;
    return (ty_words)vld1q_u8(data + at[0]);
}

TY_INLINE ty_floats ty_gather_halves(const uint8_t *data, ty_ints at, int end)
{
    (void)end;
    uint16x4_t halves = {0};
    EACH (lane, TY_LANES) {
        uint16_t bits;
        memcpy(&bits, data + at[lane], sizeof bits);
        halves[lane] = bits;
    }
    return vcvt_f32_f16((float16x4_t)halves);
}

TY_INLINE ty_words ty_pick_bytes(ty_words x, ty_words places)
{
    return (ty_words)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)places);
}

TY_INLINE ty_floats ty_pick_lanes(ty_floats x, ty_ints places)
{
    return (ty_floats){x[places[0] & 3], x[places[1] & 3], x[places[2] & 3], x[places[3] & 3]};
}

TY_INLINE ty_words ty_add_to_flagged_bytes(ty_words x, char amount, ty_words flags, ty_words bits)
{
    return (ty_words)((uint8x16_t)x + (vtstq_u8((uint8x16_t)flags, (uint8x16_t)bits) & (uint8_t)amount));
}

TY_INLINE ty_floats ty_widen_bytes(const int8_t *at)
{
    uint32_t four;
    memcpy(&four, at, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four)))));
}

TY_INLINE ty_ints ty_narrow_to_bytes(const ty_floats *x)
{
    int16x8_t low = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[0])), vcvtnq_s32_f32(x[1]));
    int16x8_t high = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[2])), vcvtnq_s32_f32(x[3]));
    return (ty_ints)vqmovn_high_s16(vqmovn_s16(low), high);
}

TY_INLINE ty_ints ty_larger_ints(ty_ints a, ty_ints b)
{
    return vmaxq_s32(a, b);
}

#endif
#endif
