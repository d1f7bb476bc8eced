// Matmuls of 8-bit integers, straight from global memory. The zero points are applied at the end, by way of
// the rows' sums. Eight warps take a tile of the result each or, with SPLITS_SUMS, share one.
//
// sample: integer_matmul THREADS=256 LANES=16 SPLITS_SUMS=0
// sample: integer_matmul THREADS=256 LANES=4 SPLITS_SUMS=1
#include "integer_matmul.h"

#include "tensor_cores.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 1

constexpr int ROWS = TY_INTEGER_ROWS, COLUMNS = TY_INTEGER_COLUMNS, STEP = 64;
constexpr int DOWN = SPLITS_SUMS ? 1 : 2, ACROSS = SPLITS_SUMS ? 1 : 4, SPLITS = THREADS / 32 / DOWN / ACROSS;

// The lane's 16 signed bytes of a step, in its row of every eight.
template <int EIGHTS> struct Strip {
    const ty_integer_factor &factor;
    int first;
    unsigned word[EIGHTS][4], sum[EIGHTS] = {};

    DEVICE int64_t row(int eight, int line) const
    {
        return min(first + 8 * eight + line, factor.rows - 1);
    }

    DEVICE void load(int k, int length)
    {
        k += 16 * lane_part();
        EACH_OF (eight, EIGHTS) {
            const uint8_t *from = factor.data + row(eight, lane_line()) * length + k;
            uint8_t bytes[16];
            EACH_OF (i, 16 / LANES) {
                vector<uint8_t, LANES> piece;
                for (auto &part : piece.part)
                    part = factor.flip;
                if (k + i * LANES < length)
                    piece = load_vector<LANES>(from + i * LANES);
                EACH_OF (e, LANES)
                    bytes[i * LANES + e] = piece[e];
                EACH_OF (w, LANES / 4)
                    word[eight][i * LANES / 4 + w] = piece.part[w];
            }
            EACH_OF (i, 4) {
                word[eight][i] = (LANES < 4 ? pack<uint8_t>(bytes).part[i] : word[eight][i]) ^ factor.flip;
                sum[eight] = add_dot<true>(sum[eight], word[eight][i], 0x01010101U);
            }
        }
    }

    DEVICE unsigned zero(int eight, int line) const
    {
        return (int8_t)(factor.zeros[row(eight, line) * factor.zeros_step] ^ factor.flip);
    }

    DEVICE unsigned total(int eight, int line) const
    {
        return __shfl_sync(ALL_LANES, warp_reduce<Sum, 4>(sum[eight]), 4 * line);
    }
};

DEVICE void integer_matmul(const ty_integer_matmul_arguments &all)
{
    __shared__ unsigned shared_sums[SPLITS_SUMS ? ROWS : 1][COLUMNS + 1];
    unsigned warp = threadIdx.x / 32, split = warp / (DOWN * ACROSS);
    unsigned across = (all.w.rows + ACROSS * COLUMNS - 1) / (ACROSS * COLUMNS);
    Strip<ROWS / 8> a = {all.a, (int)(blockIdx.x / across * DOWN + warp / ACROSS % DOWN) * ROWS};
    Strip<COLUMNS / 8> w = {all.w, (int)(blockIdx.x % across * ACROSS + warp % ACROSS) * COLUMNS};
    if (SPLITS_SUMS) {
        for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS)
            shared_sums[i / COLUMNS][i % COLUMNS] = 0;
        __syncthreads();
    }
    unsigned sums[ROWS / 16][COLUMNS / 8][4] = {};
#pragma unroll 1
    for (int k = split * STEP; k < all.length; k += SPLITS * STEP) {
        a.load(k, all.length), w.load(k, all.length);
        EACH_OF (half, 2)
            EACH_OF (i, ROWS / 16)
                EACH_OF (j, COLUMNS / 8) {
                    const unsigned *upper = a.word[2 * i] + 2 * half, *lower = a.word[2 * i + 1] + 2 * half,
                                   *right = w.word[j] + 2 * half;
                    warp_mma_bytes<true>(sums[i][j], {upper[0], lower[0], upper[1], lower[1]},
                                         {right[0], right[1]});
                }
    }

    auto write = [&](int row, int column, unsigned sum) {
        if (a.first + row < all.a.rows && w.first + column < all.w.rows)
            all.out[(int64_t)(a.first + row) * all.w.rows + w.first + column] = sum;
    };
    unsigned w_zero[COLUMNS / 4], w_total[COLUMNS / 4];
    EACH_OF (j, COLUMNS / 4) {
        w_zero[j] = w.zero(j / 2, 2 * lane_part() + j % 2);
        w_total[j] = w.total(j / 2, 2 * lane_part() + j % 2) - (split ? 0 : all.length * w_zero[j]);
    }
    EACH_OF (i, ROWS / 8) {
        unsigned a_zero = a.zero(i, lane_line()), a_total = a.total(i, lane_line());
        EACH_OF (j, COLUMNS / 4) {
            unsigned sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2] - a_zero * w_total[j] - a_total * w_zero[j];
            int row = 8 * i + lane_line(), column = j / 2 * 8 + 2 * lane_part() + j % 2;
            if (!SPLITS_SUMS)
                write(row, column, sum);
            else if (a.first + row < all.a.rows)
                atomicAdd(&shared_sums[row][column], sum);
        }
    }
    if (SPLITS_SUMS) {
        __syncthreads();
        for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS)
            write(i / COLUMNS, i % COLUMNS, shared_sums[i / COLUMNS][i % COLUMNS]);
    }
}
