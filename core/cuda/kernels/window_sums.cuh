// The block's share of a weight's gradient. Threads that are APART apart hold sums for the same weights.

// Adds up their sums, a few at a time through shared memory, and writes the first `columns` sets of them.
template <int APART, int SUMS>
DEVICE void write_partials(float *partials, const float (&sum)[SUMS], int columns)
{
    constexpr int ROUND = SUMS < 40 ? SUMS : 40;
    __shared__ float shared[ROUND][THREADS + 1];
#pragma unroll
    for (int first = 0; first < SUMS; first += ROUND) {
        __syncthreads();
        EACH_OF (i, ROUND)
            if (first + i < SUMS)
                shared[i][threadIdx.x] = sum[first + i];
        __syncthreads();
        int count = minimum(ROUND, SUMS - first);
        for (int item = threadIdx.x; item < count * columns; item += THREADS) {
            int i = item % count, column = item / count;
            float total = 0;
            for (int row = 0; row < THREADS / APART; row++)
                total += shared[i][row * APART + column];
            partials[column * SUMS + first + i] = total;
        }
    }
}
