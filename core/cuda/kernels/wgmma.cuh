// Starts a matmul of 64 x 16 by 16 x N, for a group of four warps. ACROSS: as for start_wgmma.
#include "hopper.cuh"

#define REGISTERS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_64 \
    REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_96 \
    REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                 "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define THIRTY_TWO(x, i) EIGHT(x, i), EIGHT(x, i + 8), EIGHT(x, i + 16), EIGHT(x, i + 24)
#define TYPED_WGMMA(type, n, registers, a_b, adds_, across, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_ ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 "k16.f32." type "." type " {" registers "}, " a_b ", adds, 1, 1, " across "; }" \
                 : __VA_ARGS__ \
                 : "l"(a), "l"(b), "r"(adds), "n"((int)A_ACROSS), "n"((int)B_ACROSS))
#define WGMMA_OF(n, ...) \
    if constexpr (2 * HELD == n && is_same<T, float16>) \
        TYPED_WGMMA("f16", n, __VA_ARGS__); \
    else if constexpr (2 * HELD == n) \
    TYPED_WGMMA("bf16", n, __VA_ARGS__)

template <class T, bool A_ACROSS, bool B_ACROSS, int HELD>
DEVICE void start_matmul(float (&sums)[HELD], uint64_t a, uint64_t b, int adds)
{
    WGMMA_OF(64, REGISTERS_32, "%32, %33", "%34", "%35, %36", THIRTY_TWO(sums, 0));
    WGMMA_OF(128, REGISTERS_64, "%64, %65", "%66", "%67, %68", ALL_OF(sums));
    WGMMA_OF(192, REGISTERS_96, "%96, %97", "%98", "%99, %100", ALL_OF(sums), THIRTY_TWO(sums, 64));
}

// Waits for the group's matmuls so far.
DEVICE void finish_matmuls()
{
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from using the sums any earlier.
template <int HELD> DEVICE void take_sums(float (&sums)[HELD])
{
    EACH_OF (i, HELD / 8)
        asm volatile("" : EIGHT(sums, 8 * i)::"memory");
}
