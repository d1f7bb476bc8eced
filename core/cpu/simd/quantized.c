/* Conversions of quantised rows. */
#include "cpu/simd/quantized.h"

#include "cpu/simd/block_tiles.h"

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

#ifndef TY_FULL_VECTORS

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

TY_INLINE void dequantize_run(ty_block_format f, const uint8_t *blocks, int64_t length, float *x)
{
    for (spare_tile spare; length > 0; length -= TILE, x += TILE, blocks += tile_bytes(f)) {
        const uint8_t *tile = whole_tile(f, blocks, length, &spare);
        _Alignas(64) int8_t codes[TILE];
        float factors[TY_MOST_GROUPS];
        EACH (v, FACTOR_VECTORS)
            ty_store(factors + (ptrdiff_t)v * TY_LANES, factors_of(f, tile, v));
        EACH (v, CODE_VECTORS)
            ((ty_ints *)codes)[v] = codes_of(f, tile, v * TY_VECTOR_BYTES, 16);
        for (unsigned i = 0; i < TY_MIN(length, TILE); i += TY_LANES) {
            const float *own = factors + i / (unsigned)f.group;
            ty_floats scaled = (ty_widen_bytes(codes + i) - (float)f.zero) * *own;
            ty_store(x + i, f.offset_at < 0 ? scaled : scaled + offset_multiple(f) * own[TILE / f.group]);
        }
    }
}

#endif

void TY_SIMD(ty_dequantize_run)(ty_dtype dtype, const uint8_t *blocks, int64_t length, float *x)
{
#define CALL(format) dequantize_run(format, blocks, length, x)
    WITH_FORMAT(dtype)
#undef CALL
}
