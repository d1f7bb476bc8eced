// Adds up what many blocks found for the same numbers, in a fixed order.
// sample: add_partials THREADS=256 DTYPE=TY_BFLOAT16 LANES=4
#include "add_partials.h"

#define BLOCKS_PER_MULTIPROCESSOR (DTYPE == TY_FLOAT64 ? 1 : 2)

using Element = element_of<DTYPE>;
using Number = math_of<DTYPE>;

constexpr int ACROSS = 8, DOWN = THREADS / ACROSS; // threads along the numbers, and along the blocks

DEVICE void add_partials(const ty_partials_arguments &a)
{
    __shared__ Number of_warp[THREADS / 32][ACROSS * LANES];
    int first = (blockIdx.x * ACROSS + threadIdx.x % ACROSS) * LANES;
    Number sum[LANES] = {};
    for (int start = threadIdx.x / ACROSS; start < a.blocks; start += 8 * DOWN) {
        Number part[8][LANES] = {};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (start + i * DOWN < a.blocks && first < a.count)
                load(part[i], (const Number *)a.partials + (int64_t)(start + i * DOWN) * a.count + first);
#pragma unroll
        for (int i = 0; i < 8 * LANES; i++)
            sum[i % LANES] += part[i / LANES][i % LANES];
    }
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
#pragma unroll
        for (int distance = ACROSS; distance < 32; distance *= 2)
            sum[lane] += __shfl_xor_sync(ALL_LANES, sum[lane], distance);
        if (threadIdx.x % 32 < ACROSS)
            of_warp[threadIdx.x / 32][threadIdx.x % 32 * LANES + lane] = sum[lane];
    }
    __syncthreads();
    int own = blockIdx.x * ACROSS * LANES + threadIdx.x;
    if (threadIdx.x >= ACROSS * LANES || own >= a.count)
        return;
    Number total = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; warp++)
        total += of_warp[warp][threadIdx.x];
    ((Element *)a.total)[own] = convert<Element>(total);
}
