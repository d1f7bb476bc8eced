/* Each kernel is written once, and compiled for each format with its description as constants. A row is taken
 * in tiles of 256 elements, which are one long block or up to eight short ones, and those in chunks of 32. */
#include "cpu/simd/quantized.h"

#include "cpu/simd/vector.h"
#include "tensor/blocks.h"

enum { TILE = TY_LONGEST_BLOCK, CHUNK = 32, CHUNKS = TILE / CHUNK };

/* The cases of a switch on the dtype, which call CALL(format). */
#define FORMAT_CASE(dtype, name, ...) \
    case dtype: \
        CALL(((ty_block_format){__VA_ARGS__})); \
        break;
#define WITH_FORMAT(dtype) \
    switch (dtype) { \
        TY_BLOCK_FORMATS(FORMAT_CASE) \
    default: break; \
    }

TY_INLINE void quantize_run(ty_block_format f, const float *x, int64_t length, uint8_t *blocks)
{
    for (int64_t i = 0; i < length; i += f.length, blocks += f.bytes)
        ty_quantize_block(f, x + i, blocks);
}

void TY_SIMD(ty_quantize_run)(ty_dtype dtype, const float *x, int64_t length, uint8_t *blocks){
#define CALL(format) quantize_run(format, x, length, blocks)
    WITH_FORMAT(dtype)
#undef CALL
}

#ifndef TY_INTRINSIC

TY_INLINE void dequantize_run(ty_block_format f, const uint8_t *blocks, int64_t length, float *x)
{
    for (; length > 0; length -= f.length, blocks += f.bytes)
        for (int group = 0, i = 0; i < f.length; group++) {
            float scale = ty_group_scale(f, blocks, group), offset = ty_group_offset(f, blocks, group);
            for (int end = i + f.group; i < end; i++)
                *x++ = scale * (float)(ty_block_code(f, blocks, i) - f.zero) + offset;
        }
}

#else

/* ---- Unpacking ---- */

#ifdef TY_BUILD_AVX512
typedef __m512i bytes;
#else
typedef __m256i bytes;
#endif

enum { STEP = TY_VECTOR_BYTES / CHUNK }; /* the chunks in a vector of codes */

/* A short tile repeats its last chunk, so that nothing is read past the row. */
typedef struct {
    const uint8_t *data;
    int chunks;
} tile;

TY_INLINE const uint8_t *block_of(ty_block_format f, tile t, int chunk)
{
    return f.length == TILE ? t.data : t.data + (ptrdiff_t)TY_MIN(chunk, t.chunks - 1) * f.bytes;
}

TY_INLINE const void *plane_of(ty_block_format f, ty_bit_plane plane, tile t, int chunk)
{
    return block_of(f, t, chunk) + ty_plane_byte(plane, chunk * CHUNK % f.length);
}

/* A bit for each byte, as 16 or 0. */
TY_INLINE ty_words spread_bits(const void *first, const void *second)
{
    uint32_t bits[2];
    memcpy(&bits[0], first, sizeof *bits);
    memcpy(&bits[1], second, sizeof *bits);
#ifdef TY_BUILD_AVX512
    return (ty_words)_mm512_maskz_set1_epi8(_mm512_kunpackd(bits[1], bits[0]), 16);
#else
    const int64_t ones = 0x0101010101010101;
    __m256i own = _mm256_set1_epi64x((int64_t)0x8040201008040201);
    __m256i copies =
        _mm256_shuffle_epi8(_mm256_set1_epi32((int)bits[0]), _mm256_set_epi64x(3 * ones, 2 * ones, ones, 0));
    return (ty_words)_mm256_cmpeq_epi8(copies & own, own) & 0x10101010U;
#endif
}

/* A plane's bits of STEP chunks, one element to a byte. */
TY_INLINE ty_words plane_bits(ty_block_format f, ty_bit_plane plane, tile t, int chunk)
{
    const void *first = plane_of(f, plane, t, chunk), *second = plane_of(f, plane, t, chunk + STEP - 1);
    bool is_short = plane.run == 16;
#ifdef TY_BUILD_AVX512
    bytes raw = is_short ? _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(_mm_loadu_si128(first)), 0xff00,
                                                       _mm_loadu_si128(second))
                : f.length == CHUNK ? _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(first)),
                                                         _mm256_loadu_si256(second), 1)
                : first == second   ? _mm512_broadcast_i64x4(_mm256_loadu_si256(first))
                                    : _mm512_loadu_si512(first);
#else
    (void)second;
    bytes raw = is_short ? _mm256_broadcastsi128_si256(_mm_loadu_si128(first)) : _mm256_loadu_si256(first);
#endif
    if (plane.bits == 8)
        return (ty_words)raw;
    ty_words shift = {0};
    TY_UNROLL
    for (int lane = 0; lane < TY_LANES; lane++)
        shift[lane] = (uint32_t)ty_plane_shift(plane, chunk * CHUNK + 4 * lane);
    return (ty_words)raw >> shift & ((1U << plane.bits) - 1) * 0x01010101U;
}

TY_INLINE bytes codes_of(ty_block_format f, tile t, int chunk)
{
    ty_words codes = plane_bits(f, f.low, t, chunk);
    if (f.high.bits && f.high.run == 1)
        codes |= spread_bits(plane_of(f, f.high, t, chunk), plane_of(f, f.high, t, chunk + STEP - 1));
    else if (f.high.bits)
        codes |= plane_bits(f, f.high, t, chunk) << f.low.bits;
    return (bytes)codes;
}

TY_INLINE int16_t bits_at(const uint8_t *at)
{
    int16_t bits;
    memcpy(&bits, at, sizeof bits);
    return bits;
}

/* The float16 at one place in each chunk's block. */
TY_INLINE __m256 halves_of(ty_block_format f, tile t, int at)
{
#ifdef TY_BUILD_AVX512
    if (f.length == CHUNK && __builtin_constant_p(t.chunks) && t.chunks == CHUNKS) {
        /* Two stretches of 128 bytes hold four blocks each. */
        int later = TY_MIN(4 * f.bytes, CHUNKS * f.bytes - 128);
#define OF(chunk) (int16_t)(((chunk)*f.bytes + at - ((chunk) < 4 ? 0 : later)) / 2)
        bytes places =
            _mm512_castsi128_si512(_mm_setr_epi16(OF(0), OF(1), OF(2), OF(3), OF(4), OF(5), OF(6), OF(7)));
#undef OF
        bytes first =
            _mm512_permutex2var_epi16(_mm512_loadu_si512(t.data), places, _mm512_loadu_si512(t.data + 64));
        bytes second = _mm512_permutex2var_epi16(_mm512_loadu_si512(t.data + later), places,
                                                 _mm512_loadu_si512(t.data + later + 64));
        return _mm256_cvtph_ps(
            _mm_blend_epi32(_mm512_castsi512_si128(first), _mm512_castsi512_si128(second), 0xc));
    }
#endif
#define OF(chunk) bits_at(block_of(f, t, chunk) + at)
    return _mm256_cvtph_ps(_mm_setr_epi16(OF(0), OF(1), OF(2), OF(3), OF(4), OF(5), OF(6), OF(7)));
#undef OF
}

/* As ty_six_bit_factor, for all eight groups. */
TY_INLINE __m256 six_bit_factors(const uint8_t *factors, int kind)
{
    uint32_t word[3];
    memcpy(word, factors, sizeof word);
    uint64_t later = (word[2] >> 4 * kind & 0x0f0f0f0fU) | (word[kind] >> 2 & 0x30303030U);
    __m128i all = _mm_cvtsi64_si128((int64_t)((word[kind] & 0x3f3f3f3fU) | later << 32));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(all));
}

/* Of the eight groups from `group` on. */
TY_INLINE __m256 scales_of(ty_block_format f, tile t, int group)
{
    __m256 scales = halves_of(f, t, f.scale_at);
    if (f.factors_at < 0)
        return scales;
    const uint8_t *factors = t.data + f.factors_at + group;
    return scales * (f.offset_at >= 0
                         ? six_bit_factors(factors, 0)
                         : _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)factors))));
}

TY_INLINE __m256 offsets_of(ty_block_format f, tile t)
{
    if (f.offset_at < 0)
        return _mm256_set1_ps(-0.0F);
    __m256 offsets = halves_of(f, t, f.offset_at);
    if (f.factors_at >= 0)
        offsets *= -six_bit_factors(t.data + f.factors_at, 1);
    return offsets;
}

TY_INLINE ty_floats widen_codes(const int8_t *codes)
{
#ifdef TY_BUILD_AVX512
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)codes)));
#else
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)codes)));
#endif
}

TY_INLINE void dequantize_run(ty_block_format f, const uint8_t *blocks, int64_t length, float *x)
{
    for (; length > 0; length -= TILE, x += TILE) {
        tile t = {blocks, (int)TY_MIN(CHUNKS, length / CHUNK)};
        blocks += (ptrdiff_t)t.chunks * CHUNK / f.length * f.bytes;
        _Alignas(64) int8_t codes[TILE];
        float scale[TY_MOST_GROUPS], offset[TY_MOST_GROUPS];
        for (int group = 0; group < TILE / f.group; group += 8) {
            _mm256_storeu_ps(scale + group, scales_of(f, t, group));
            _mm256_storeu_ps(offset + group, offsets_of(f, t));
        }
        TY_UNROLL
        for (int chunk = 0; chunk < CHUNKS; chunk += STEP)
            ((bytes *)codes)[chunk / STEP] = codes_of(f, t, chunk);
        for (unsigned i = 0; i < (unsigned)t.chunks * CHUNK; i += TY_LANES)
            ty_store(x + i, (widen_codes(codes + i) - (float)f.zero) * scale[i / (unsigned)f.group] +
                                offset[i / (unsigned)f.group]);
    }
}

/* ---- Dot products of integers ---- */

/* In each lane, the sum of four products. */
TY_INLINE ty_floats multiply_codes(ty_block_format f, bytes codes, bytes x)
{
    if (f.low.bits == 8) { /* the instruction wants one side unsigned */
#ifdef TY_BUILD_AVX512
        x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x);
#else
        x = _mm256_sign_epi8(x, codes);
#endif
        codes = TY_INTRINSIC(abs_epi8)(codes);
    }
    bytes pairs = TY_INTRINSIC(maddubs_epi16)(codes, x);
    return TY_INTRINSIC(cvtepi32_ps)(TY_INTRINSIC(madd_epi16)(pairs, TY_INTRINSIC(set1_epi16)(1)));
}

/* For each lane of a chunk's products, the scale of its group. */
TY_INLINE ty_floats scales_by_lane(ty_block_format f, __m256 scales, int chunk)
{
    ty_ints group = {0};
    TY_UNROLL
    for (int lane = 0; lane < TY_LANES; lane++)
        group[lane] = (chunk * CHUNK + 4 * lane) / f.group % 8;
#ifdef TY_BUILD_AVX512
    return _mm512_permutexvar_ps((bytes)group, _mm512_castps256_ps512(scales));
#else
    return _mm256_permutevar8x32_ps(scales, (bytes)group);
#endif
}

/* Zeros and offsets meet only the sums of the activations' groups. */
typedef struct {
    ty_floats products[2];
    __m256 offsets;
} dot_sums;

TY_INLINE void add_tile(ty_block_format f, tile t, const ty_rounded_tile *a, dot_sums *sums)
{
    __m256 scales[TY_MOST_GROUPS / 8];
    int groups = TILE / f.group;
    TY_UNROLL
    for (int group = 0; group < groups; group += 8) {
        __m256 own = scales_of(f, t, group);
        scales[group / 8] = own * _mm256_loadu_ps(a->scale + group);
        __m256 sum = _mm256_loadu_ps(a->sum + group);
        if (f.zero)
            sums->offsets = _mm256_fmadd_ps(own * (float)-f.zero, sum, sums->offsets);
        if (f.offset_at >= 0)
            sums->offsets = _mm256_fmadd_ps(offsets_of(f, t), sum, sums->offsets);
    }
    TY_UNROLL
    for (int chunk = 0; chunk < CHUNKS; chunk += STEP) {
        if (chunk >= t.chunks)
            break;
        ty_floats *sum = &sums->products[chunk / STEP % 2];
        *sum = ty_fma(multiply_codes(f, codes_of(f, t, chunk), ((const bytes *)a->codes)[chunk / STEP]),
                      scales_by_lane(f, scales[chunk * CHUNK / f.group / 8], chunk), *sum);
    }
}

TY_INLINE float dot_product(ty_block_format f, const uint8_t *row, const ty_rounded_tile *a, int64_t k)
{
    enum { BYTES_AHEAD = 4096 };
    const int tile_bytes = TILE / f.length * f.bytes;
    dot_sums sums = {{{0}}};
    for (;; k -= TILE, row += tile_bytes, a++) {
        TY_UNROLL
        for (int line = 0; line < tile_bytes; line += 64)
            __builtin_prefetch(row + BYTES_AHEAD + line);
        if (k < TILE)
            break;
        add_tile(f, (tile){row, CHUNKS}, a, &sums);
    }
    for (; f.length < TILE && k >= TY_SHORT_TILE; k -= TY_SHORT_TILE, row += 2L * f.bytes)
        add_tile(f, (tile){row, 2}, a++, &sums);
    if (f.length < TILE && k > 0)
        add_tile(f, (tile){row, 1}, a, &sums);
#ifdef TY_BUILD_AVX512
    return ty_lane_sum(sums.products[0] + sums.products[1] + _mm512_zextps256_ps512(sums.offsets));
#else
    return ty_lane_sum(sums.products[0] + sums.products[1] + sums.offsets);
#endif
}

TY_INLINE void multiply_rounded(ty_block_format f, ty_integer_dots p, int64_t first, int64_t end)
{
    int64_t row_bytes = p.k / f.length * f.bytes, tiles = ty_rounded_tiles(p.k);
    for (int64_t j = first; j < end; j++)
        for (int64_t i = 0; i < p.m; i++)
            p.out[i * p.n + j] = dot_product(f, p.blocks + j * row_bytes, p.a + i * tiles, p.k);
}

#endif

void TY_SIMD(ty_dequantize_run)(ty_dtype dtype, const uint8_t *blocks, int64_t length, float *x)
{
#define CALL(format) dequantize_run(format, blocks, length, x)
    WITH_FORMAT(dtype)
#undef CALL
}

void TY_SIMD(ty_multiply_rounded)(const ty_integer_dots *dots, int64_t first, int64_t end)
{
#ifdef TY_INTRINSIC
#define CALL(format) multiply_rounded(format, *dots, first, end)
    WITH_FORMAT(dots->dtype)
#undef CALL
#else
    (void)dots, (void)first, (void)end;
#endif
}

void TY_SIMD(ty_round_row)(ty_dtype dtype, const float *x, int64_t length, ty_rounded_tile *tiles)
{
    typedef int8_t narrow __attribute__((vector_size(TY_LANES)));
    int group = ty_numbered_format((int)dtype - TY_Q8_0).group;
    memset(&tiles[length / TILE], 0, (size_t)(ty_rounded_tiles(length) - length / TILE) * sizeof *tiles);
    for (int64_t first = 0, count = 0; first < length; first += count, tiles++) {
        count = length - first >= TILE ? TILE : TY_MIN(TY_SHORT_TILE, length - first);
        for (int at = 0, g = 0; at < count; at += group, g++) {
            ty_floats largest = {0}, sum = {0};
            for (int i = at; i < at + group; i += TY_LANES)
                largest = ty_larger(ty_magnitude(ty_load(x + first + i)), largest);
            float scale = ty_lane_max(largest) / 127, inverse = scale > FLT_MIN ? 1 / scale : 0;
            for (int i = at; i < at + group; i += TY_LANES) {
                ty_floats shifted =
                    ty_load(x + first + i) * inverse + 0x1.8p23F; /* its low bits are the code */
                narrow codes = __builtin_convertvector((ty_ints)shifted, narrow);
                memcpy(tiles->codes + i, &codes, sizeof codes);
                sum += shifted - 0x1.8p23F;
            }
            float total = ty_lane_sum(sum);
            tiles->scale[g] = isnan(total) ? total : scale;
            tiles->sum[g] = total * scale;
        }
    }
}
