// Tiles in shared memory, and their matmuls. Each warp has a strip of 16 rows of every result, in registers.
//
// Half precision runs on the asynchronous instructions of compute capability 9.0, where four warps work
// together, and otherwise on those of one warp. A float32 matmul is three in TF32, of its factors' high and
// low parts, or one if TF32 is set. Results may be read after `finish`.
#include "async_copy.cuh"
#include "tensor_cores.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper.cuh"
template <class T> constexpr bool in_groups = is_half<T>;
#else
template <class T> constexpr bool in_groups = false;
#endif

constexpr int STRIP = 16, GROUP_ROWS = 4 * STRIP;

// A barrier, after which the block's copies can be read.
DEVICE void finish_copies()
{
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// Where tiles can start. The launch allows 1,024 bytes for this.
DEVICE char *aligned_shared()
{
#ifdef __CUDA_ARCH__
    return dynamic_shared() + (-(unsigned)__cvta_generic_to_shared(dynamic_shared()) & 1023);
#else
    return dynamic_shared();
#endif
}

// ---- Results: a lane has rows `line` and `line` + 8, and of each 8 columns the pair number `part` ----

template <int COLUMNS> struct Sums {
    static constexpr int COUNT = COLUMNS / 2;
    float x[COUNT];

    DEVICE float &operator[](int i)
    {
        return x[i];
    }
};

// Which of the lane's two rows holds its sum number `i`.
DEVICE int side_of(int i)
{
    return i / 2 % 2;
}

// Within the block's tile.
DEVICE int row_on(int side)
{
    return threadIdx.x / 32 * STRIP + lane_line() + 8 * side;
}

DEVICE int column_of(int i)
{
    return i / 4 * 8 + i % 2 + 2 * lane_part();
}

// ---- Tiles: panels of 128-byte lines, whose 16-byte pieces are swizzled ----

template <class T, int ROWS, int COLUMNS> struct Tile {
    static constexpr int EACH = 16 / sizeof(T), PANELS = (COLUMNS + 8 * EACH - 1) / (8 * EACH);
    static constexpr int PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;
    char *start;

    DEVICE char *piece(int row, int i) const
    {
        return start + i / 8 * PANEL_BYTES + row * 128 + ((i & 7) ^ (row & 7)) * 16;
    }

    DEVICE T *element(int row, int column) const
    {
        return (T *)piece(row, (unsigned)column / EACH) + (unsigned)column % EACH;
    }

    // By the whole block. What lies before row `skipped`, which is below 16, or past `rows` or `width`, is
    // zero.
    DEVICE void fetch(const T *corner, int64_t step, int rows, int width, int skipped) const
    {
        constexpr int DOWN = THREADS / 8;
        int line = threadIdx.x / 8, across = threadIdx.x % 8;
        char *to = piece(line, across);
        corner += line * step + across * EACH;
        EACH_OF (i, (ROWS + DOWN - 1) / DOWN)
            EACH_OF (panel, PANELS)
                if (ROWS % DOWN == 0 || line + i * DOWN < ROWS)
                    start_copy(to + i * DOWN * 128 + panel * PANEL_BYTES,
                               corner + i * DOWN * step + panel * 8 * EACH,
                               (i > 0 || line >= skipped) && line + i * DOWN < rows &&
                                   (panel * 8 + across) * EACH < width);
    }

    // Writes a warp's results, by way of its strip of this tile, which no matmul may still be reading.
    template <int USED, int N>
    DEVICE void write(T *corner, int64_t step, int rows, Sums<N> &sums, float upper_factor,
                      float lower_factor) const
    {
        constexpr int PIECES = USED / EACH;
        EACH_OF (pair, (USED + 7) / 8 * 2) {
            float factor = pair % 2 ? lower_factor : upper_factor;
            const float both[] = {sums[2 * pair] * factor, sums[2 * pair + 1] * factor};
            store(element(row_on(pair % 2), column_of(2 * pair)), both);
        }
        __syncwarp();
        EACH_OF (turn, (STRIP * PIECES + 31) / 32) {
            int i = turn * 32 + threadIdx.x % 32, row = threadIdx.x / 32 * STRIP + i / PIECES;
            if (i < STRIP * PIECES && row < rows)
                *(float4 *)(corner + row * step + i % PIECES * EACH) = *(float4 *)piece(row, i % PIECES);
        }
    }
};

// Results that are the left factor of another matmul.
template <class T, int COLUMNS> struct Weights {
    vector<T, COLUMNS / 2> all;
};

template <class T, int COLUMNS> DEVICE Weights<T, COLUMNS> weights_of(Sums<COLUMNS> &sums)
{
    return {pack<T>(sums.x)};
}

// How many columns the sums of rows of `width` must have.
template <class T> constexpr int padded(int width)
{
    return in_groups<T> ? (width + 63) / 64 * 64 : (width + 15) / 16 * 16;
}

// ---- Matmuls ----

#ifdef __CUDA_ARCH__
#include "tile_matmuls.cuh"
#else // the emulator

template <int DEPTH, class T, int M, int N, int R, int C>
DEVICE void start_dots(Sums<N> &sums, Tile<T, M, C> left, Tile<T, R, C> right)
{
    EACH_OF (i, sums.COUNT) {
        sums[i] = 0;
        EACH_OF (piece, DEPTH / left.EACH) {
            T *a = (T *)left.piece(row_on(side_of(i)) % GROUP_ROWS, piece),
              *b = (T *)right.piece(column_of(i), piece);
            EACH_OF (k, left.EACH)
                sums[i] += convert<float>(a[k]) * convert<float>(b[k]);
        }
    }
}

template <class T, int N, int DEPTH, int R, int C>
DEVICE void start_blend(Sums<N> &sums, Weights<T, DEPTH> &weights, Tile<T, R, C> rows)
{
    __shared__ float staged[THREADS / 2][DEPTH];
    EACH_OF (i, DEPTH / 2)
        staged[row_on(side_of(i))][column_of(i)] = weights.all.template as<float>(i);
    __syncwarp();
    EACH_OF (i, sums.COUNT) {
        float sum = 0, *weight = staged[row_on(side_of(i))];
        for (int k = 0, column = column_of(i); k < DEPTH; k++)
            sum += weight[k] * convert<float>(*rows.element(k, column));
        sums[i] += sum;
    }
    __syncwarp();
}

template <class T, int LATEST = 0, int N> DEVICE void finish(Sums<N> &)
{
}
#endif
