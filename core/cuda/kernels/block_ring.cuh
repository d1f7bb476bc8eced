// The weights' way into shared memory, for quantized_matvec.cu: a ring of DEPTH stages, each with a round's
// bytes of a tile's rows, PITCH apart.
#if FEEDER && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define HAS_FEEDER 1
#include "hopper.cuh"
#else
#define HAS_FEEDER 0
#include "async_copy.cuh"
#endif

struct Stages {
    static constexpr int SPAN_BYTES = SPAN / BLOCK.length * BLOCK.bytes, ROUND_BYTES = WARPS * SPAN_BYTES;
    static constexpr int ROW_BYTES = LENGTH / BLOCK.length * BLOCK.bytes, STAGE_BYTES = TILE * PITCH;
    static constexpr bool IS_SKEWED = ALIGNMENT < 16 || ROUND_BYTES % 16;
    static constexpr bool HAS_ALIGNED_WORDS = ALIGNMENT >= 4 && SPAN_BYTES % 4 == 0;

    int64_t matrix;
    int tiles, stage = 0, lap = 0;
    unsigned own_span = held(lane_line() * PITCH + warp_number() * SPAN_BYTES);

    // The products' rows alternate.
    DEVICE const uint8_t *source(const Arguments &a, unsigned row, int round) const
    {
        int column = min((int)(blockIdx.x * a.block_columns + row / PRODUCTS), a.columns - 1);
        return (const uint8_t *)a.operand[row % PRODUCTS].data + matrix + (int64_t)column * ROW_BYTES +
               round * ROUND_BYTES;
    }

    static DEVICE int bytes_in(int round)
    {
        return ROW_BYTES % ROUND_BYTES ? min(ROUND_BYTES, ROW_BYTES - round * ROUND_BYTES) : ROUND_BYTES;
    }

    // Copies start at a multiple of 16 bytes, so a row lies this far into its place.
    static DEVICE int skew_of(const uint8_t *source)
    {
        return IS_SKEWED ? (int)((uint64_t)source % 16) : 0;
    }

    // The warp's span in one of the lane's two rows.
    DEVICE const uint8_t *span(const Arguments &a, int tile, int round, int side) const
    {
        return (const uint8_t *)dynamic_shared() + stage * STAGE_BYTES + own_span + 8 * side * PITCH +
               skew_of(source(a, tile * TILE + lane_line() + 8 * side, round));
    }

    DEVICE void advance()
    {
        if (++stage == DEPTH)
            stage = 0, lap++;
    }
};

#if HAS_FEEDER
// One more warp keeps the copy engine busy, so the others never wait for each other.
struct Ring : Stages {
    DEVICE Barrier barrier(int number) const
    {
        __shared__ uint64_t barriers[2 * DEPTH];
        return {shared_address(barriers + number)};
    }

    // Returns in the feeding warp when all its work is done.
    DEVICE void start(const Arguments &a)
    {
        for (int i = threadIdx.x; i < 2 * DEPTH; i += THREADS)
            barrier(i).set_up(i < DEPTH ? TILE : WARPS);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        unsigned row = threadIdx.x - WORKERS;
        if (row >= TILE)
            return;
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++)
#pragma unroll 1
            for (int tile = 0; tile < tiles; tile++, advance()) {
                const uint8_t *from = source(a, tile * TILE + row, round);
                int bytes = (skew_of(from) + bytes_in(round) + 15) / 16 * 16;
                barrier(DEPTH + stage).wait(lap - 1);
                barrier(stage).arrive_expecting(bytes);
                stream_bytes(shared_address(dynamic_shared()) + stage * STAGE_BYTES + row * PITCH,
                             from - skew_of(from), bytes, barrier(stage));
            }
    }

    DEVICE void take(const Arguments &)
    {
        barrier(stage).wait(lap);
    }

    DEVICE void give_back()
    {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            barrier(DEPTH + stage).arrive();
        advance();
    }
};
#else
struct Ring : Stages {
    static constexpr int SHARERS = WORKERS / TILE, STRIDE = 16 * SHARERS;
    int tile = 0, round = 0, filled = 0; // what to ask for next, and its stage

    DEVICE void request(const Arguments &a)
    {
        if (round < ROUNDS) {
            int row = threadIdx.x / SHARERS, first = threadIdx.x % SHARERS * 16;
            const uint8_t *from = source(a, tile * TILE + row, round);
            char *to = dynamic_shared() + filled * STAGE_BYTES + row * PITCH + first;
            int skew = skew_of(from), left = skew + bytes_in(round) - first;
            EACH_OF (i, (ROUND_BYTES + 14 * IS_SKEWED + STRIDE - 1) / STRIDE)
                if (i * STRIDE < left)
                    start_copy(to + i * STRIDE, from + (first - skew) + i * STRIDE, true);
            filled = filled == DEPTH - 1 ? 0 : filled + 1;
            if (++tile == tiles)
                tile = 0, round++;
        }
        close_copy_group();
    }

    DEVICE void start(const Arguments &a)
    {
#pragma unroll 1
        for (int i = 0; i < DEPTH - 1 && threadIdx.x < WORKERS; i++)
            request(a);
    }

    DEVICE void take(const Arguments &a)
    {
        wait_for_copy_groups<DEPTH - 2>();
        meet_workers();
        request(a);
    }

    DEVICE void give_back()
    {
        advance();
    }
};
#endif
