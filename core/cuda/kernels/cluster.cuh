// Reading the shared memory of a cluster's other blocks. CLUSTERED says that the launch forms clusters; the
// kernel must also have a way without them, which IN_CLUSTER chooses.
#if CLUSTERED && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define IN_CLUSTER 1

// A barrier after which each block sees what the others wrote to their own shared memory.
DEVICE void meet_cluster()
{
#if __CUDACC_VER_MAJOR__ >= 13 // a fence for shared memory alone, which is cheaper
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

template <class T> DEVICE const T *in_block(int block, const T *shared)
{
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
    return shared;
}

// Shared memory must outlast the other blocks' reads.
DEVICE void leave_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
#else
#define IN_CLUSTER 0
#endif
