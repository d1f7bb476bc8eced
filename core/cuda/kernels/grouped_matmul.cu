// Grouped matmuls of any dtype and alignment. Each of eight warps takes 64 x 32 results, straight from global
// memory. EXACT is for floats that must not be rounded to TF32.
//
// sample: grouped_matmul THREADS=256 DTYPE=TY_FLOAT32 SPLITS_SUMS=0 A_ROWS=1 A_LANES=4 B_ROWS=1 B_LANES=4 EXACT=0
// sample: grouped_matmul THREADS=256 DTYPE=TY_FLOAT32 SPLITS_SUMS=1 A_ROWS=0 A_LANES=4 B_ROWS=0 B_LANES=4 EXACT=1
// sample: grouped_matmul THREADS=256 DTYPE=TY_BFLOAT16 SPLITS_SUMS=1 A_ROWS=0 A_LANES=8 B_ROWS=0 B_LANES=2 EXACT=0
// sample: grouped_matmul THREADS=256 DTYPE=TY_FLOAT64 SPLITS_SUMS=0 A_ROWS=1 A_LANES=1 B_ROWS=0 B_LANES=1 EXACT=1
#include "groups.cuh"
#include "tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 1

using Element = element_of<DTYPE>;
using Arguments = ty_grouped_matmul_arguments;

#if DTYPE == TY_FLOAT64
DEVICE void multiply(const Arguments &a, const Share<double> &share)
{
    for (int i = threadIdx.x; i < share.rows * share.columns; i += THREADS) {
        int row = i / share.columns, column = i % share.columns;
        double sum = 0;
        for (int k = 0; k < share.length; k++)
            sum += share.a[A_ROWS ? row * a.a_step + k : k * a.a_step + row] *
                   share.b[B_ROWS ? column * a.b_step + k : k * a.b_step + column];
        share.out[(int64_t)row * a.columns + column] = sum;
    }
}
#else
DEVICE void multiply(const Arguments &a, const Share<Element> &share)
{
    constexpr int DEPTH = Factor<Element>::DEPTH;
    __shared__ Staging<Element> staged[EXACT ? THREADS / 32 : 1][2];
    int warp = threadIdx.x / 32, row = warp / 4 * 2 * TILE, column = warp % 4 * TILE;
    if (row >= share.rows || column >= share.columns)
        return;
    auto tile_of_a = [&](int first, int k) {
        return load_tile<A_ROWS, A_LANES>(share.a, a.a_step, first, share.rows, k, share.length);
    };
    auto tile_of_b = [&](int k) {
        return load_tile<B_ROWS, B_LANES>(share.b, a.b_step, column, share.columns, k, share.length);
    };
    decltype(tile_of_a(0, 0)) next_left[] = {tile_of_a(row, 0), tile_of_a(row + TILE, 0)};
    auto next_right = tile_of_b(0);
    Sums sums[2] = {};
#pragma unroll 1
    for (int k = 0; k < share.length; k += DEPTH) {
        Factor<Element> right = as_factor(next_right);
        next_right = tile_of_b(k + DEPTH);
        EACH_OF (i, 2) {
            Factor<Element> left = as_factor(next_left[i]);
            next_left[i] = tile_of_a(row + i * TILE, k + DEPTH);
            if (EXACT)
                multiply_add_exactly(sums[i], left, right, staged[warp]);
            else
                multiply_add(sums[i], left, right);
        }
    }
    column += 8 * lane_part();
    EACH_OF (r, 8) {
        int own_row = row + r / 4 * TILE + 4 * lane_line() + r % 4;
        Element *to = share.out + (int64_t)own_row * a.columns + column;
        int count = own_row < share.rows ? share.columns - column : 0;
        if (a.columns % 8 == 0 && count > 0)
            store(to, sums[r / 4].row[r % 4]);
        else
            EACH_OF (c, 8)
                if (c < count)
                    to[c] = convert<Element>(sums[r / 4].row[r % 4][c]);
    }
}
#endif

DEVICE void grouped_matmul(const Arguments &a)
{
    multiply(a, Share<Element>(a, SPLITS_SUMS, A_ROWS, B_ROWS));
}
