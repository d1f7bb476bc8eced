// Large half-precision matmuls, and sums of TERMS of them, with an epilogue, for compute capability 9.0.
//
// A block takes tiles of 128 rows and WIDTH columns, which two PRODUCTS divide between them. One thread
// streams the factors into shared memory, sharing one of them with the other block of its cluster. Two groups
// of four warps multiply half of the rows each, add any BIAS, and pass the results on in PASSED_DTYPE. During
// the next tile, the other warps run the epilogue, each thread on AT_ONCE rows at a time.
//
// GROUPS is a ty_matmul_groups. A_ROWS says that a is row-major. B_ROWS has a bit for each term whose b's
// transpose is, and RESCALED for each that needs `rescale`. SLICES has two for each: how many of a step's
// four slices a very short term leaves out. SUMS outputs, numbered from FIRST_SUM, sum columns; or else `out`
// may have MOMENTS. KEEPS_COLUMNS says that the grid keeps each block in the same columns, so that it writes
// those sums only once.
//
// samples: spec/cuda/fused_matmuls.lua
#include "large_matmul.h"

#include "large_epilogue.cuh"
#include "wgmma.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 1
#define WAITS_ITSELF true

using Element = element_of<DTYPE>;
// No instruction may have more registers than a thread starts with, so the widest tile takes two.
constexpr int PARTS = WIDTH > 192 ? 2 : 1, HELD = WIDTH / PARTS / 2;
using Sums = float[PARTS][HELD];

// The copy engine cannot be told where a group ends, so its last boxes have lines of the next.
DEVICE void clear_lines(Shared shared, int step, int half, int first)
{
    for (int at = first * 128 + threadIdx.x % 128 * 16; at < BOX_BYTES; at += 128 * 16)
        EACH_OF (i, 1 + B_BOXES)
            asm volatile(
                "st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(shared.box(step, i ? 1 + i : half) + at),
                "r"(0)
                : "memory");
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + half) : "memory");
}

// Adds the terms from TERM on, which start at `step`.
template <int TERM>
DEVICE void multiply(const Arguments &arguments, Sums &sums, Shared shared, int half, Tile tile, int step)
{
    constexpr bool BY_ROWS = B_ROWS >> TERM & 1;
    constexpr int A_SLICE = A_ROWS ? 32 : 16 * 128, B_SLICE = BY_ROWS ? 32 : 16 * 128;
    // Rows after the last group give zeros.
    bool is_idle = ROW_GROUPS && (tile.row + half * LINE >= tile.end || tile.group == arguments.groups.count);
#pragma unroll 1
    for (int k = 0; k < tile.length(arguments, TERM); k += LINE, step++) {
        shared.filled(step).wait((unsigned)step / STAGES);
        if (SUM_GROUPS && tile.end - tile.first - k < LINE)
            clear_lines(shared, step, half, tile.end - tile.first - k);
        uint64_t a = describe_factor(shared.box(step, half), A_ROWS ? 16 : BOX_BYTES);
        uint64_t b = describe_factor(shared.box(step, 2), BY_ROWS ? 16 : BOX_BYTES);
        if (!is_idle) {
            open_wgmmas();
            EACH_OF (i, 4 - (SLICES >> 2 * TERM & 3))
                EACH_OF (part, PARTS)
                    start_matmul<Element, !A_ROWS, !BY_ROWS>(
                        sums[part], a + i * A_SLICE / 16, b + (i * B_SLICE + part * 2 * BOX_BYTES) / 16, 1);
            finish_matmuls(); // the other half keeps the tensor cores busy
            EACH_OF (part, PARTS)
                take_sums(sums[part]);
        }
        shared.release(step);
    }
    if constexpr (RESCALED >> TERM & 1)
        EACH_OF (i, WIDTH / 2)
            sums[i / HELD][i % HELD] *= arguments.rescale[TERM];
    if constexpr (TERM + 1 < TERMS)
        multiply<TERM + 1>(arguments, sums, shared, half, tile, step);
}

// Each lane has a pair of every 64 of the tile's columns.
struct Bias {
    unsigned pair[B_BOXES];

    DEVICE Bias(const Arguments &a, Tile tile)
    {
        EACH_OF (i, B_BOXES) {
            int column = tile.column + i * LINE + threadIdx.x % 32 * 2;
            pair[i] = BIAS && column < a.columns ? *(const unsigned *)((const Element *)a.bias + column) : 0;
        }
    }

    // To the sums of 16 columns.
    DEVICE void add(float (&square)[8], int number) const
    {
        EACH_OF (side, BIAS ? 2 : 0) {
            vector<Element, 2> own;
            own.part[0] =
                __shfl_sync(ALL_LANES, pair[number / 4], number % 4 * 8 + side * 4 + threadIdx.x % 4);
            EACH_OF (i, 4)
                square[4 * side + i] += own.as<float>(i % 2);
        }
    }
};

// The sums of 16 x 16 results, laid out as the tensor cores leave them.
DEVICE void pass_square(Shared shared, const float (&square)[8], int row, int column)
{
    int lane = threadIdx.x % 32;
    vector<Element, 8> x = pack<Element>(square);
    if (sizeof(Passed) == 2)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(x.part[0]),
                     "r"(x.part[1]), "r"(x.part[2]), "r"(x.part[3]),
                     "r"(shared.result(row + lane % 16, column + lane / 16 * 8))
                     : "memory");
    EACH_OF (i, sizeof(Passed) == 2 ? 0 : 4)
        asm volatile("st.shared.v2.f32 [%2], {%0, %1};" ::"f"(square[2 * i]), "f"(square[2 * i + 1]),
                     "r"(shared.result(row + i % 2 * 8 + lane / 4, column + i / 2 * 8 + lane % 4 * 2))
                     : "memory");
}

DEVICE void multiply_tiles(const Arguments &a, Shared shared, int warp)
{
    int half = warp / 4;
    for (int turn = 0;; turn++) {
        Tile tile = shared.tile(turn).made_uniform();
        if (!tile.exists())
            return;
        Bias bias(a, tile);
        Sums sums;
        EACH_OF (i, WIDTH / 2)
            sums[i / HELD][i % HELD] = 0;
        multiply<0>(a, sums, shared, half, tile, tile.step);
        shared.taken(half).wait(turn - 1);
        EACH_OF (number, WIDTH / 16) {
            float square[8];
            EACH_OF (i, 8)
                square[i] = sums[8 * number / HELD][8 * number % HELD + i];
            bias.add(square, number);
            pass_square(shared, square, 16 * warp, 16 * number);
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            shared.passed(half).arrive();
    }
}

// Each thread starts with 128.
template <int COUNT> DEVICE void keep_registers()
{
    if constexpr (COUNT > 128)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else if constexpr (COUNT < 128)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void large_matmul(const Arguments &a)
{
    Shared shared;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); // so that the compiler knows it to be uniform
    shared.set_up_barriers();
    if (threadIdx.x == THREADS - 32)
        prefetch_map(a.a), prefetch_map(a.b);
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    wait_for_earlier_kernels();
    if (warp < 8) {
        keep_registers<WIDTH / 2 + 32>();
        multiply_tiles(a, shared, warp);
    } else {
        keep_registers<256 - WIDTH / 2 - 32>();
        if (warp < 8 + FINISHERS)
            finish_tiles(a, shared, threadIdx.x - 256);
        else if (is_elected())
            stream_factors(a, shared);
    }
    // The other block may still arrive at this one's barriers.
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
