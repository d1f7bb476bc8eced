// Matmuls so small that latency is all their cost, with any epilogue.
//
// The warps of SPLITS blocks share the sums of one tile of the result, so that all loads are under way at
// once. Their shares are added in a fixed order. A_STEP is the stride that is not 1: between rows if A_ROWS,
// else between columns; likewise for b's transpose. EXACT is for floats that must not be rounded to TF32.
//
// samples: spec/cuda/fused_matmuls.lua
#include "small_matmul.h"

#include "cluster.cuh"
#include "programs.cuh"
#include "tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR (THREADS > 128 ? 1 : 384 / THREADS)

using Element = element_of<DTYPE>;
using Result = element_of<OUT_DTYPE>;
using Arguments = ty_small_matmul_arguments;

constexpr int SHARERS = THREADS / 32, DEPTH = Factor<Element>::DEPTH;
constexpr int STRIDE = SPLITS * SHARERS * DEPTH,
              STEPS = (SIZE_K + STRIDE - 1) / STRIDE; // of a warp, if known
constexpr int AHEAD = STEPS == 1 ? 1 : 2;
// Eight copies of the tests and transposes of a ragged weight gradient take most of a second to compile.
constexpr bool UNROLLS = SIZE_K && !EXACT && STEPS <= (A_ROWS || SIZE_K % STRIDE == 0 ? 8 : 4);
constexpr int QUADS = TILE * TILE / 4; // runs of four results
constexpr int OWN_QUADS = IN_CLUSTER ? QUADS / SPLITS : QUADS, PASSES = (OWN_QUADS + THREADS - 1) / THREADS;

struct Sizes {
    int m, n, k, a_step, b_step, steps;
};

DEVICE Sizes sizes_of(const Arguments &a)
{
    if (SIZE_K)
        return {SIZE_M, SIZE_N, SIZE_K, A_STEP, B_STEP, STEPS};
    return {a.m, a.n, a.k, a.a_step, a.b_step, (a.k + STRIDE - 1) / STRIDE};
}

// An extra column of blocks takes the sums of a's rows.
DEVICE bool sums_rows(const Arguments &a)
{
    return A_SUMS && blockIdx.x * TILE >= sizes_of(a).n;
}

// ---- A warp's share of a tile ----

// Where sizes are known to be whole tiles, the compiler drops the tests.
template <bool ROWS, int LANES, int SIZE>
DEVICE auto tile_of(const Arguments &a, const void *x, int step, int row, int rows, int k)
{
    return load_tile<ROWS, LANES>((const Element *)x, step, row,
                                  SIZE_K && SIZE % TILE == 0 ? row + TILE : rows, k,
                                  SIZE_K && SIZE_K % STRIDE == 0 ? k + DEPTH : sizes_of(a).k);
}

DEVICE auto tile_of_a(const Arguments &a, int k)
{
    return tile_of<A_ROWS, A_LANES, SIZE_M>(a, a.a, sizes_of(a).a_step, blockIdx.y * TILE, sizes_of(a).m, k);
}

DEVICE auto tile_of_b(const Arguments &a, int k)
{
    return tile_of<B_ROWS, B_LANES, SIZE_N>(a, a.operand[0].data, sizes_of(a).b_step, blockIdx.x * TILE,
                                            sizes_of(a).n, k);
}

DEVICE Sums multiply(const Arguments &a, int k, void *spare)
{
    decltype(tile_of_a(a, 0)) left[AHEAD];
    decltype(tile_of_b(a, 0)) right[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        left[i] = tile_of_a(a, k + i * STRIDE), right[i] = tile_of_b(a, k + i * STRIDE);
    Sums sums = {};
    int steps = sizes_of(a).steps;
#pragma unroll(UNROLLS ? 4 : 1)
    for (int first = 0; first < steps; first += AHEAD) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            int later = k + (first + i + AHEAD) * STRIDE;
            if (first + i < steps && EXACT)
                multiply_add_exactly(sums, as_factor(left[i]), as_factor(right[i]),
                                     (Staging<Element> *)spare);
            else if (first + i < steps)
                multiply_add(sums, as_factor(left[i]), as_factor(right[i]));
            if (first + i + AHEAD < steps)
                left[i] = tile_of_a(a, later), right[i] = tile_of_b(a, later);
        }
    }
    return sums;
}

// In the tile's first column.
DEVICE Sums add_up_rows(const Arguments &a, int k)
{
    Sums sums = {};
#pragma unroll 4
    for (int step = 0; step < sizes_of(a).steps; step++) {
        Factor<Element> part = as_factor(tile_of_a(a, k + step * STRIDE));
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            sums.row[i % 4][0] += part.row[i % 4].template as<float>(i / 4);
    }
#pragma unroll
    for (int r = 0; r < 4; r++)
        sums.row[r][0] = warp_reduce<Sum, 4>(sums.row[r][0]);
    return sums;
}

// ---- Adding up the shares ----

using Quad = vector<float, 4>;

DEVICE void add(Quad &sum, const Quad &x)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum.part[i] += x.part[i];
}

// Row 4 * line + r of a tile is at [8 * r + line], and has a spare quad, so that no access meets another's
// bank.
struct Shares {
    Quad of[SHARERS][TILE][TILE / 4 + 1];

    DEVICE void put(const Sums &sums, int sharer)
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float *from = sums.row[i / 2] + i % 2 * 4;
            of[sharer][i / 2 * 8 + lane_line()][2 * lane_part() + i % 2] = {
                {from[0], from[1], from[2], from[3]}};
        }
    }

    DEVICE Quad &at(int sharer, int quad)
    {
        return of[sharer][quad / 8][quad % 8];
    }

    DEVICE Quad total(int quad)
    {
        Quad sum = at(0, quad);
#pragma unroll
        for (int sharer = 1; sharer < SHARERS; sharer++)
            add(sum, at(sharer, quad));
        return sum;
    }
};

#if IN_CLUSTER
// False if another block finishes the tiles.
DEVICE bool meet_other_blocks(const Arguments &, Shares &shares)
{
    for (int quad = threadIdx.x; quad < QUADS; quad += THREADS)
        shares.at(0, quad) = shares.total(quad);
    meet_cluster();
    return true;
}

DEVICE Quad share_of_block(const Arguments &, Shares &shares, int split, int quad)
{
    return *in_block(split, &shares.at(0, quad));
}
#else
DEVICE Quad &share_of_block(const Arguments &a, Shares &, int split, int quad)
{
    return ((Quad *)a.shares)[((blockIdx.y * gridDim.x + blockIdx.x) * SPLITS + split) * QUADS + quad];
}

DEVICE bool meet_other_blocks(const Arguments &a, Shares &shares)
{
    for (int quad = threadIdx.x; quad < QUADS; quad += THREADS)
        share_of_block(a, shares, blockIdx.z, quad) = shares.total(quad);
    return is_last_block(a.counters + blockIdx.y * gridDim.x + blockIdx.x, SPLITS);
}
#endif

// ---- The epilogue ----

template <class O> using Input = RowInput<O, 4>;
template <class O, class Value> using Output = RowOutput<O, Value, 4>;

// Four results, and what they need besides their sums. That is loaded first, and arrives during the matmul.
struct Ending {
    int quad, row, column, count;
    Epilogue<Input, Output> epilogue;

    DEVICE void prepare(const Arguments &a, int number)
    {
        quad = (IN_CLUSTER ? blockIdx.z * OWN_QUADS : 0) + number;
        row = blockIdx.y * TILE + quad / 8 % 8 * 4 + quad / 64;
        column = blockIdx.x * TILE + quad % 8 * 4;
        count = number >= OWN_QUADS || row >= sizes_of(a).m ? 0 : sizes_of(a).n - column;
        epilogue.each_input([&](auto &x) { x.load(a.operand, row, column, count); });
    }

    DEVICE void finish(const Arguments &a, Quad sum)
    {
        if (sums_rows(a) && row < sizes_of(a).m && quad % 8 == 0)
            ((Result *)a.a_sums)[row] = convert<Result>(sum[0]);
        EACH_OF (i, 4)
            epilogue.begin(a.operand, &sum.part[i], i);
        EACH_OF (i, 4)
            epilogue.run(a.operand, &sum.part[i], row, column + i, i);
        epilogue.each_output([&](auto &y) { y.write(a.operand, row, column, count); });
    }
};

DEVICE void small_matmul(const Arguments &a)
{
    __shared__ Shares shares;
    int sharer = threadIdx.x / 32;
    int k = (blockIdx.z * SHARERS + sharer) * DEPTH;
    Ending ending[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        ending[pass].prepare(a, pass * THREADS + threadIdx.x);
    shares.put(sums_rows(a) ? add_up_rows(a, k) : multiply(a, k, shares.of[sharer]), sharer);
    __syncthreads();
    if (SPLITS > 1 && !meet_other_blocks(a, shares))
        return;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        if (pass * THREADS + threadIdx.x >= OWN_QUADS)
            break;
        int quad = ending[pass].quad;
        Quad sum = SPLITS > 1 ? share_of_block(a, shares, 0, quad) : shares.total(quad);
#pragma unroll
        for (int split = 1; split < SPLITS; split++)
            add(sum, share_of_block(a, shares, split, quad));
        ending[pass].finish(a, sum);
    }
#if IN_CLUSTER
    leave_cluster();
#endif
}
