// Counts in shared memory, where additions to one place cost little. A block makes each tally.
// sample: tally THREADS=512
#include "ordering.h"

DEVICE void tally(const ty_tally_arguments &a)
{
    constexpr int AHEAD = 8; // loads in flight
    unsigned *counts = (unsigned *)dynamic_shared();
    for (unsigned bin = threadIdx.x; bin < a.count; bin += THREADS)
        counts[bin] = 0;
    __syncthreads();
    for (int64_t start = (int64_t)blockIdx.x * AHEAD * THREADS + threadIdx.x; start < a.length;
         start += (int64_t)gridDim.x * AHEAD * THREADS) {
        unsigned bin[AHEAD];
        EACH_OF (i, AHEAD)
            bin[i] = start + i * THREADS < a.length ? a.bins[start + i * THREADS] : a.count;
        EACH_OF (i, AHEAD)
            if (bin[i] < a.count)
                atomicAdd(&counts[bin[i]], 1U);
    }
    __syncthreads();
    for (unsigned bin = threadIdx.x; bin < a.count; bin += THREADS)
        a.tallies[(int64_t)blockIdx.x * a.count + bin] = counts[bin];
}
