// Makes and unpacks blocks.
// sample: quantize THREADS=64 FORMAT=5
// sample: dequantize THREADS=256 FORMAT=3 DTYPE=TY_FLOAT16 LANES=8
#include "quantized.h"

#include "codes.cuh"

constexpr int RUN = TY_QUANTIZED_RUN;

DEVICE void quantize(const ty_quantized_arguments &a)
{
    int64_t block = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (block < a.rows * a.columns / BLOCK.length)
        ty_quantize_block(BLOCK, (const float *)a.values + block * BLOCK.length,
                          a.blocks + block * BLOCK.bytes);
}

#ifdef DTYPE
using Element = element_of<DTYPE>;

DEVICE void dequantize(const ty_quantized_arguments &a)
{
    int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * RUN, row = first / a.columns;
    if (row >= a.rows)
        return;
    unsigned column = (unsigned)(first - row * a.columns), at = column % BLOCK.length;
    const uint8_t *block = a.blocks + blockIdx.y * a.matrix_bytes + row * a.row_bytes +
                           (uint64_t)(column / BLOCK.length) * BLOCK.bytes;
    float scale = ty_group_scale(BLOCK, block, at / BLOCK.group);
    float offset = ty_group_offset(BLOCK, block, at / BLOCK.group);
    unsigned codes[RUN / 4];
    EACH_OF (i, RUN / 4)
        codes[i] = four_codes<BLOCK.bytes % 4 == 0>(block, at / 16 * 16, at % 16 / 4 + i) ^
                   HAS_SIGNED_CODES * 0x80808080U;
    constexpr float ZERO = 0x1p23F + (HAS_SIGNED_CODES ? 128 : BLOCK.zero);
    EACH_OF (part, RUN / LANES) {
        float value[LANES];
        EACH_OF (e, LANES) {
            int i = part * LANES + e;
            value[e] = scale * (byte_above_2p23(codes[i / 4], i % 4) - ZERO) + offset;
        }
        store((Element *)a.values + blockIdx.y * a.rows * a.columns + first + part * LANES, value);
    }
}
#endif
