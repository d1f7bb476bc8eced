// Makes and unpacks blocks, and multiplies a few rows by them. FORMAT is as for ty_numbered_format.
// sample: quantize THREADS=64 FORMAT=5
// sample: dequantize THREADS=256 FORMAT=3 DTYPE=TY_FLOAT16 LANES=8
// sample: quantized_matvec THREADS=128 FORMAT=5 DTYPE=TY_BFLOAT16 LANES=8 M=1
// sample: quantized_matvec THREADS=128 FORMAT=0 DTYPE=TY_FLOAT32 LANES=1 M=3
#include "block_formats.h"
#include "blocks.h"
#include "quantized.h"

constexpr int RUN = TY_QUANTIZED_RUN;

DEVICE void quantize(const ty_quantized_arguments &a)
{
    const ty_block_format f = ty_numbered_format(FORMAT);
    int64_t block = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (block < a.rows * a.columns / f.length)
        ty_quantize_block(f, (const float *)a.values + block * f.length, a.blocks + block * f.bytes);
}

#ifdef DTYPE
using Element = element_of<DTYPE>;

// A plane's bits of a run, one element to a byte. Blocks are aligned as their size is.
DEVICE void plane_bits(ty_block_format f, ty_bit_plane plane, const uint8_t *block, int first,
                       unsigned (&word)[4])
{
    const uint8_t *at = block + ty_plane_byte(plane, first);
    if (plane.run == 1) {
        unsigned bits = *(const uint16_t *)at;
        EACH_OF (i, 4)
            word[i] = (bits >> 4 * i & 15) * 0x00204081U & 0x01010101U;
        return;
    }
    if (f.bytes % 16 == 0) {
        vector<unsigned, 4> all = *(const vector<unsigned, 4> *)at;
        EACH_OF (i, 4)
            word[i] = all.part[i];
    } else if (f.bytes % 4 == 0) {
        EACH_OF (i, 4)
            word[i] = ((const unsigned *)at)[i];
    } else {
        EACH_OF (i, 4)
            word[i] = ((const uint16_t *)at)[2 * i] | (unsigned)((const uint16_t *)at)[2 * i + 1] << 16;
    }
    EACH_OF (i, 4)
        word[i] = word[i] >> ty_plane_shift(plane, first) & ((1U << plane.bits) - 1) * 0x01010101U;
}

struct Run {
    float step[RUN], scale, offset; // an element is scale * step + offset
};

DEVICE Run unpack(const uint8_t *row, unsigned column)
{
    const ty_block_format f = ty_numbered_format(FORMAT);
    const uint8_t *block = row + (uint64_t)(column / f.length) * f.bytes;
    int first = (int)(column % f.length);
    unsigned low[4], high[4] = {};
    plane_bits(f, f.low, block, first, low);
    if (f.high.bits)
        plane_bits(f, f.high, block, first, high);
    Run run;
    // A byte at the low end of 2^23 is a float already, and converting integers is slow.
    const float zero = 0x1p23F + (f.low.bits == 8 ? 128 : f.zero);
    EACH_OF (i, RUN) {
        unsigned codes = f.low.bits == 8 ? low[i / 4] ^ 0x80808080U : low[i / 4] | high[i / 4] << 4;
        run.step[i] = __uint_as_float(__byte_perm(codes, 0x4b000000U, 0x7440 + i % 4)) - zero;
    }
    run.scale = ty_group_scale(f, block, first / f.group);
    run.offset = ty_group_offset(f, block, first / f.group);
    return run;
}

DEVICE void dequantize(const ty_quantized_arguments &a)
{
    int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * RUN, row = first / a.columns;
    if (row >= a.rows)
        return;
    Run run = unpack(a.blocks + row * a.row_bytes, (unsigned)(first - row * a.columns));
    EACH_OF (part, RUN / LANES) {
        float value[LANES];
        EACH_OF (i, LANES)
            value[i] = run.scale * run.step[part * LANES + i] + run.offset;
        store((Element *)a.values + first + part * LANES, value);
    }
}

#ifdef M
// A warp takes a few rows of the weight, which share its loads of the M rows of activations.
DEVICE void quantized_matvec(const ty_quantized_arguments &a)
{
    constexpr int ROWS = TY_QUANTIZED_WARP_ROWS;
    int lane = threadIdx.x % 32;
    int64_t first = ((int64_t)blockIdx.x * (THREADS / 32) + threadIdx.x / 32) * ROWS;
    const uint8_t *row[ROWS];
    EACH_OF (r, ROWS)
        row[r] = a.blocks + (first + r < a.rows ? first + r : a.rows - 1) * a.row_bytes;
    float sum[M][ROWS] = {};
#pragma unroll(M == 1 ? 2 : 1)
    for (unsigned column = lane * RUN; column < (unsigned)a.columns; column += 32 * RUN) {
        Run run[ROWS];
        EACH_OF (r, ROWS)
            run[r] = unpack(row[r], column);
        EACH_OF (m, M) {
            const Element *from = (const Element *)a.values + m * a.columns + column;
            float total = 0, dot[ROWS] = {};
            EACH_OF (part, RUN / LANES) {
                vector<Element, LANES> x = *(const vector<Element, LANES> *)(from + part * LANES);
                EACH_OF (i, LANES) {
                    float value = x.template as<float>(i);
                    total += value;
                    EACH_OF (r, ROWS)
                        dot[r] += value * run[r].step[part * LANES + i];
                }
            }
            bool has_offsets = ty_numbered_format(FORMAT).offset_at >= 0;
            EACH_OF (r, ROWS)
                sum[m][r] += run[r].scale * dot[r] + (has_offsets ? run[r].offset * total : 0);
        }
    }
    EACH_OF (m, M)
        EACH_OF (r, ROWS) {
            EACH_OF (level, 5)
                sum[m][r] += __shfl_xor_sync(ALL_LANES, sum[m][r], 1 << level);
            if (lane == 0 && first + r < a.rows)
                ((Element *)a.out)[m * a.rows + first + r] = convert<Element>(sum[m][r]);
        }
}
#endif
#endif
