// Matmuls so small that latency is all their cost, with any epilogue, for one set of sizes.
//
// The warps of SPLITS blocks share the sums of one tile of the result, so that all loads are under way at
// once. Their shares are added in a fixed order. A_STEP is the stride that is not 1: between rows if A_ROWS,
// else between columns; likewise for b's transpose. EXACT is for floats that must not be rounded to TF32.
//
// sample: small_matmul THREADS=256 DTYPE=TY_FLOAT32 OUT_DTYPE=TY_FLOAT32 SIZE_M=128 SIZE_N=512 SIZE_K=784 A_ROWS=1 A_STEP=784 A_LANES=4 B_ROWS=1 B_STEP=784 B_LANES=4 OUT_LANES=4 PARTS=9 ACTIVATION=1 SPLITS=2 CLUSTERED=1 EXACT=0
// sample: small_matmul THREADS=256 DTYPE=TY_BFLOAT16 OUT_DTYPE=TY_FLOAT32 SIZE_M=65 SIZE_N=128 SIZE_K=768 A_ROWS=0 A_STEP=65 A_LANES=1 B_ROWS=0 B_STEP=128 B_LANES=8 OUT_LANES=4 PARTS=18 ACTIVATION=0 SPLITS=4 CLUSTERED=0 EXACT=0
// sample: small_matmul THREADS=256 DTYPE=TY_FLOAT16 OUT_DTYPE=TY_FLOAT16 SIZE_M=768 SIZE_N=511 SIZE_K=128 A_ROWS=1 A_STEP=128 A_LANES=8 B_ROWS=0 B_STEP=512 B_LANES=1 OUT_LANES=1 PARTS=4 ACTIVATION=2 SPLITS=1 CLUSTERED=0 EXACT=0
// sample: small_matmul THREADS=256 DTYPE=TY_FLOAT32 OUT_DTYPE=TY_FLOAT32 SIZE_M=128 SIZE_N=512 SIZE_K=784 A_ROWS=1 A_STEP=784 A_LANES=4 B_ROWS=0 B_STEP=512 B_LANES=4 OUT_LANES=4 PARTS=1 ACTIVATION=1 SPLITS=2 CLUSTERED=1 EXACT=1
#include "small_matmul.h"

#include "activation.cuh"
#include "cluster.cuh"
#include "tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR (THREADS > 128 ? 1 : 384 / THREADS)

using Element = element_of<DTYPE>;
using Result = element_of<OUT_DTYPE>;
using Arguments = ty_small_matmul_arguments;

constexpr int SHARERS = THREADS / 32, DEPTH = Factor<Element>::DEPTH;
constexpr int STRIDE = SPLITS * SHARERS * DEPTH, STEPS = (SIZE_K + STRIDE - 1) / STRIDE; // of a warp
constexpr int AHEAD = STEPS < 2 ? STEPS : 2;
constexpr int QUADS = TILE * TILE / 4; // runs of four results
constexpr int OWN_QUADS = IN_CLUSTER ? QUADS / SPLITS : QUADS, PASSES = (OWN_QUADS + THREADS - 1) / THREADS;

// An extra column of blocks takes the sums of a's rows.
DEVICE bool sums_rows()
{
    return PARTS & TY_WITH_A_SUMS && blockIdx.x * TILE >= SIZE_N;
}

// ---- A warp's share of a tile ----

template <bool ROWS, int STEP, int LANES, int SIZE> DEVICE auto load_tile(const void *x, int row, int k)
{
    int rows = SIZE % TILE ? SIZE - row : TILE, depth = SIZE_K % STRIDE ? SIZE_K - k : DEPTH;
    if constexpr (ROWS)
        return load_rows<LANES>((const Element *)x + (row * STEP + k), STEP, rows, depth);
    else
        return load_columns<LANES>((const Element *)x + (k * STEP + row), STEP, rows, depth);
}

DEVICE auto tile_of_a(const Arguments &a, int k)
{
    return load_tile<A_ROWS, A_STEP, A_LANES, SIZE_M>(a.a, blockIdx.y * TILE, k);
}

DEVICE auto tile_of_b(const Arguments &a, int k)
{
    return load_tile<B_ROWS, B_STEP, B_LANES, SIZE_N>(a.b, blockIdx.x * TILE, k);
}

DEVICE Sums multiply(const Arguments &a, int k, void *spare)
{
    decltype(tile_of_a(a, 0)) left[AHEAD];
    decltype(tile_of_b(a, 0)) right[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        left[i] = tile_of_a(a, k + i * STRIDE), right[i] = tile_of_b(a, k + i * STRIDE);
    Sums sums = {};
#pragma unroll(STEPS <= 8 && !EXACT ? 4 : 1)
    for (int first = 0; first < STEPS; first += AHEAD) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            int later = k + (first + i + AHEAD) * STRIDE;
            if (first + i < STEPS && EXACT)
                multiply_add_exactly(sums, as_factor(left[i]), as_factor(right[i]),
                                     (Staging<Element> *)spare);
            else if (first + i < STEPS)
                multiply_add(sums, as_factor(left[i]), as_factor(right[i]));
            if (first + i + AHEAD < STEPS)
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
    for (int step = 0; step < STEPS; step++) {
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

// Four results, and what they need besides their sums. That is loaded first, and arrives during the matmul.
struct Ending {
    int quad, row, column, count;
    vector<Element, 4> bias, grad_at;
    vector<Result, 4> addend;

    DEVICE void prepare(const Arguments &a, int number)
    {
        quad = (IN_CLUSTER ? blockIdx.z * OWN_QUADS : 0) + number;
        row = blockIdx.y * TILE + quad / 8 % 8 * 4 + quad / 64;
        column = blockIdx.x * TILE + quad % 8 * 4;
        count = number >= OWN_QUADS || row >= SIZE_M ? 0 : SIZE_N - column;
        if (PARTS & TY_WITH_BIAS)
            bias = load_some<OUT_LANES, 4>((const Element *)a.bias + column, count);
        if (PARTS & TY_WITH_ADDEND)
            addend = load_some<OUT_LANES, 4>((const Result *)a.addend + (row * SIZE_N + column), count);
        if (PARTS & TY_WITH_GRAD)
            grad_at = load_some<OUT_LANES, 4>((const Element *)a.grad_at + (row * SIZE_N + column), count);
    }

    DEVICE void write(void *matrix, const float (&values)[4]) const
    {
        Result *to = (Result *)matrix + (row * SIZE_N + column);
        if (OUT_LANES == 4 && count > 0)
            store(to, values);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (OUT_LANES < 4 && i < count)
                to[i] = convert<Result>(values[i]);
    }

    DEVICE void finish(const Arguments &a, const Quad &sum) const
    {
        if (sums_rows() && row < SIZE_M && quad % 8 == 0)
            ((Result *)a.a_sums)[row] = convert<Result>(sum[0]);
        float before[4], out[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float x = a.alpha * sum[i];
            x += PARTS & TY_WITH_BIAS ? bias.template as<float>(i) : 0;
            x += PARTS & TY_WITH_ADDEND ? a.beta * addend.template as<float>(i) : 0;
            // The gradient will see the rounded argument.
            before[i] = PARTS & TY_WITH_BEFORE ? convert<float>(convert<Result>(x)) : x;
            out[i] = PARTS & TY_WITH_GRAD ? activation_grad<is_half<Result>>(x, grad_at.template as<float>(i))
                                          : activate<is_half<Result>>(before[i]);
        }
        if (PARTS & TY_WITH_BEFORE)
            write(a.before, before);
        write(a.out, out);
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
    shares.put(sums_rows() ? add_up_rows(a, k) : multiply(a, k, shares.of[sharer]), sharer);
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
