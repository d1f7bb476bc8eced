// Grouped half-precision matmuls of aligned factors, for compute capability 9.0.
//
// Groups end anywhere, which the copy engine cannot be told, so all threads copy the factors, with zeros past
// the ends. Two blocks share a multiprocessor, and each multiplies while the other waits.
//
// sample: grouped_wgmma THREADS=256 DTYPE=TY_BFLOAT16 SPLITS_SUMS=0 A_ROWS=1 B_ROWS=1 OLDEST=90
// sample: grouped_wgmma THREADS=256 DTYPE=TY_FLOAT16 SPLITS_SUMS=1 A_ROWS=0 B_ROWS=0 OLDEST=90
#include "groups.cuh"
#include "hopper.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 2

using Element = element_of<DTYPE>;
using Arguments = ty_grouped_matmul_arguments;

// A stage is a's two halves and then b's, each 64 lines.
constexpr int LINE = 64, STAGES = 3, HALF_BYTES = 64 * 128, STAGE_BYTES = 4 * HALF_BYTES;

// A thread's part in copying a factor: the same 16 bytes of four lines. With ROWS a line runs along the sums.
template <bool ROWS> struct Copier {
    const Element *from;
    int64_t step;
    int size, line = threadIdx.x / 8, across = threadIdx.x % 8 * 8;

    DEVICE Copier(const Element *corner, int64_t step, int size) : step(step), size(size)
    {
        from = corner + line * step + across;
    }

    // The next LINE terms of the sums, of which `left` remain.
    DEVICE void start(unsigned to, int left)
    {
        to += line * 128 + (threadIdx.x % 8 ^ line % 8) * 16;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int down = ROWS ? 32 * i : 32 * (i % 2), along = ROWS ? 0 : LINE * (i / 2);
            bool exists = line + down < (ROWS ? size : left) && across + along < (ROWS ? left : size);
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + i * 32 * 128),
                         "l"(from + down * step + along), "r"(exists ? 16 : 0)
                         : "memory");
        }
        from += ROWS ? LINE : LINE * step;
    }
};

// Through the warp's 16 rows of two boxes, so that whole lines are written.
DEVICE void write_results(const Arguments &a, const Share<Element> &share, float (&sums)[64], unsigned start)
{
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    unsigned boxes = start + warp * 2 * 16 * 128;
#pragma unroll
    for (int i = 0; i < 8; i++)
        write_square(boxes + i / 4 * 16 * 128, i % 4, pack<Element>(*(float(*)[8])(sums + 8 * i)));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int line = 2 * i + lane / 16, piece = lane % 16, row = 16 * warp + line;
        vector<Element, 8> x;
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.part[0]), "=r"(x.part[1]), "=r"(x.part[2]), "=r"(x.part[3])
                     : "r"(boxes + (piece / 8 * 16 + line) * 128 + (piece % 8 ^ line % 8) * 16)
                     : "memory");
        if (row < share.rows && 8 * piece < share.columns)
            *(vector<Element, 8> *)(share.out + (int64_t)row * a.columns + 8 * piece) = x;
    }
}

DEVICE void grouped_wgmma(const Arguments &a)
{
    Share<Element> share(a, SPLITS_SUMS, A_ROWS, B_ROWS);
    if (share.rows == 0)
        return;
    unsigned start = (shared_address(dynamic_shared()) + 1023) & ~1023;
    // The shuffles let the compiler know these to be uniform.
    int half = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0), length = __shfl_sync(ALL_LANES, share.length, 0);
    Copier<A_ROWS> left(share.a, a.a_step, share.rows);
    Copier<B_ROWS> right(share.b, a.b_step, share.columns);
    auto start_copies = [&](int step) {
        if (step * LINE < length) {
            left.start(start + step % STAGES * STAGE_BYTES, length - step * LINE);
            right.start(start + step % STAGES * STAGE_BYTES + 2 * HALF_BYTES, length - step * LINE);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++)
        start_copies(step);
    float sums[64] = {};
#pragma unroll 1
    for (int step = 0; step * LINE < length; step++) {
        asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        unsigned stage = start + step % STAGES * STAGE_BYTES;
        uint64_t x = describe_factor(stage + half * HALF_BYTES, A_ROWS ? 16 : HALF_BYTES);
        uint64_t y = describe_factor(stage + 2 * HALF_BYTES, B_ROWS ? 16 : HALF_BYTES);
        open_wgmmas();
#pragma unroll
        for (int i = 0; i < 4; i++)
            start_wgmma<Element, !B_ROWS, !A_ROWS>(sums, x + i * (A_ROWS ? 32 : 16 * 128) / 16,
                                                   y + i * (B_ROWS ? 32 : 16 * 128) / 16, 1);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        start_copies(step + STAGES - 1);
        asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_OF(sums)::"memory");
    }
    __syncthreads();
    write_results(a, share, sums, start);
}
