// Blocks that run at once and wait for each other, by two of ty_cuda_counters. The barrier is in two halves,
// so that loads which need no other block can be started between them.
struct Team {
    unsigned *counter;
    unsigned blocks, meetings = 0;

    DEVICE void arrive()
    {
        __syncthreads();
        meetings++;
        if (blocks > 1 && threadIdx.x == 0) {
#ifdef __CUDA_ARCH__
            asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
#else
            __threadfence();
            atomicAdd(counter, 1U);
#endif
        }
    }

    DEVICE unsigned arrivals() const
    {
#ifdef __CUDA_ARCH__
        unsigned count;
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
        return count;
#else
        __nanosleep(0);
        return atomicAdd(counter, 0U);
#endif
    }

    DEVICE void wait() const
    {
        if (blocks > 1 && threadIdx.x == 0)
            while ((int)(arrivals() - meetings * blocks) < 0) {
            }
        __syncthreads();
    }

    DEVICE void leave() const
    {
        if (is_last_block(counter + 1, blocks) && threadIdx.x == 0)
            *counter = 0;
    }
};
