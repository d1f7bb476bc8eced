// Copies to shared memory that run in the background, from compute capability 8.0. Before that, they are done
// at once.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

// 16 bytes, or zeros without touching `from`.
DEVICE void start_copy(void *shared, const void *from, bool exists)
{
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((unsigned)__cvta_generic_to_shared(shared)),
        "l"(from), "r"(exists ? 16 : 0)
        : "memory");
}

DEVICE void close_copy_group()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until all but the thread's LATEST groups have arrived.
template <int LATEST> DEVICE void wait_for_copy_groups()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}
#else
DEVICE void start_copy(void *shared, const void *from, bool exists)
{
    *(float4 *)shared = exists ? *(const float4 *)from : float4{};
}

DEVICE void close_copy_group()
{
}

template <int LATEST> DEVICE void wait_for_copy_groups()
{
}
#endif
