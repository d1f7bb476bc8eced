// Matmuls with so few rows that reading b is all the work.
//
// A warp takes COLUMNS columns of one product's b, and each lane has DEPTH loads of each under way before it
// needs the first. READ_ONLY weights load while earlier kernels still run. With GROUPED, the batches are the
// rows of a grouped matmul.
//
// samples: spec/cuda/fused_matmuls.lua
#include "matvec.h"

#include "groups.cuh"
#include "tensor_cores.cuh"

#define WAITS_ITSELF READ_ONLY
// Left to itself, the compiler saves registers by waiting for each load in turn.
#define BLOCKS_PER_MULTIPROCESSOR (ROWS == 1 && DEPTH <= 4 && THREADS <= 256 ? 2 : 1)

using Element = element_of<DTYPE>;
using Real = math_of<DTYPE>;
using Arguments = ty_matvec_arguments;
constexpr int WORKERS = THREADS;

#include "matvec_rows.cuh"

constexpr int HELD = DEPTH * LANES, STRETCH = 32 * HELD; // elements, by a lane and by a warp

// What will not be needed again is the first to leave the caches.
DEVICE vector<Element, LANES> load_once(const Element *from)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (is_half<Element> && LANES == 8) {
        uint64_t policy;
        vector<unsigned, 4> words;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(words.part[0]), "=r"(words.part[1]), "=r"(words.part[2]), "=r"(words.part[3])
                     : "l"(from), "l"(policy));
        return (const vector<Element, LANES> &)words;
    }
#endif
    return load_vector<LANES>(from);
}

// A lane's part of STRETCH elements of a row or column. Past the end it is zero.
struct Stretch {
    vector<Element, LANES> piece[DEPTH] = {};

    static DEVICE bool holds(int i, int left)
    {
        return (LENGTH && LENGTH % STRETCH == 0) || (i * 32 + (int)threadIdx.x % 32) * LANES < left;
    }

    template <bool ONCE = false> DEVICE void load(const Element *from, int left)
    {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            piece[i] = {};
            const Element *at = from + (i * 32 + threadIdx.x % 32) * LANES;
            if (holds(i, left))
                piece[i] = ONCE ? load_once(at) : load_vector<LANES>(at);
        }
    }

    DEVICE Real operator[](int i) const
    {
        return piece[i / LANES].template as<Real>(i % LANES);
    }
};

#if HAS_TENSOR_CORES && LANES == 8
// The lane's share of a dot product. Tensor cores need a sixth of the instructions, even though only the
// diagonal of their result is of use.
DEVICE float dot(const Stretch &x, const Stretch &y)
{
    // As a left factor, even words of x are the upper rows and odd words the lower. Each meets its like in y.
    float sum[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; i++) {
        const unsigned *left = x.piece[i / 2].part, *right = y.piece[i / 2].part + i % 2;
        warp_mma<Element>(sum[i % 2][0], sum[i % 2][1], sum[i % 2][2], sum[i % 2][3],
                          {left[0], left[1], left[2], left[3]}, {right[0], right[2]});
    }
    int line = lane_line();
    return lane_part() != line / 2 ? 0 : line % 2 ? sum[0][1] + sum[1][3] : sum[0][0] + sum[1][2];
}
#else
// In four chains, so that few additions wait for each other.
DEVICE Real dot(const Stretch &x, const Stretch &y)
{
    Real sum[4] = {};
    EACH_OF (i, HELD)
        sum[i % 4] += x[i] * y[i];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}
#endif

// The batch of b that the block multiplies by, or -1 for a row after the last group.
DEVICE int batch_of_b(const Arguments &a)
{
    if (!GROUPED)
        return blockIdx.y;
    if (blockIdx.x + blockIdx.y == 0) // looks at every end, and so finds a bad one
        find_piece<1>(a.groups, a.groups.limit);
    int group = find_piece<1>(a.groups, blockIdx.y).group;
    return group < a.groups.count ? group : -1;
}

template <class O> using Input = RowInput<O, 1>;
template <class O, class Value> using Output = RowOutput<O, Value, 1>;

DEVICE void matvec(const Arguments &a)
{
    constexpr int TEAMS = THREADS / 32 / PRODUCTS; // of warps that have the same columns
    int lane = threadIdx.x % 32, team = threadIdx.x / 32 / PRODUCTS, product = threadIdx.x / 32 % PRODUCTS;
    int first_column = (blockIdx.x * TEAMS + team) * COLUMNS, length = LENGTH ? LENGTH : a.length;
    int batch = batch_of_b(a);
    const Element *b =
        (const Element *)a.operand[product].data + (GROUPED && batch < 0 ? 0 : batch) * a.b_batch;
    Stretch weights[COLUMNS];
    auto load_weights = [&](int k) {
        EACH_OF (c, COLUMNS)
            weights[c].load<true>(b + minimum(first_column + c, a.columns - 1) * a.operand[product].down + k,
                                  length - k);
    };
    // Each of the first lanes of a team will finish one result.
    int own_column = first_column + lane % COLUMNS;
    int64_t own_row = (int64_t)blockIdx.y * ROWS + lane / COLUMNS;
    bool finishes = product == 0 && lane < ROWS * COLUMNS && own_column < a.columns;

    if (READ_ONLY)
        start_next_kernel();
    load_weights(0);
    Rows rows;
    Epilogue<Input, Output> epilogue;
    rows.load<true>(a);
    load_inputs<true>(epilogue, a, own_row, own_column, finishes);
    if (READ_ONLY)
        wait_for_earlier_kernels();
    rows.load<false>(a);
    load_inputs<false>(epilogue, a, own_row, own_column, finishes);
    rows.work_out(a);

    Real sum[ROWS * COLUMNS] = {};
    for (int k = 0;;) {
        EACH_OF (row, ROWS) {
            Stretch x;
            x.load(rows.at(a, row) + (HAS_PROLOGUE ? 0 : blockIdx.y * a.a_batch) + k, length - k);
            EACH_OF (c, COLUMNS)
                sum[row * COLUMNS + c] += dot(weights[c], x);
        }
        k += STRETCH;
        if (k >= length)
            break;
        load_weights(k);
    }

    Real own[PRODUCTS] = {};
    EACH_OF (i, ROWS * COLUMNS) {
        Real total = warp_reduce<Sum>(sum[i]);
        own[0] = lane == i && (!GROUPED || batch >= 0) ? total : own[0];
    }
    if (PRODUCTS > 1) {
        __shared__ Real of_team[TEAMS][PRODUCTS][ROWS * COLUMNS];
        if (lane < ROWS * COLUMNS)
            of_team[team][product][lane] = own[0];
        __syncthreads();
        EACH_OF (i, PRODUCTS)
            own[i] = of_team[team][i][lane % (ROWS * COLUMNS)];
    }
    if (!finishes)
        return;
    epilogue.begin(a.operand, own, 0);
    epilogue.run(a.operand, own, own_row, own_column, 0);
    epilogue.each_output([&](auto &y) { y.write(a.operand, own_row, own_column, 1); });
}
