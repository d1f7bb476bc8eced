// Matmuls with so few rows that reading b is all the work.
//
// A warp takes COLUMNS columns of b, and each lane has DEPTH loads of each under way before it needs the
// first. READ_ONLY weights load while earlier kernels still run. A NORM needs whole rows in those DEPTH
// loads.
//
// sample: matvec THREADS=192 DTYPE=TY_BFLOAT16 OUT_DTYPE=TY_BFLOAT16 ROWS=1 LENGTH=3072 LANES=8 DEPTH=12 COLUMNS=1 ACTIVATION=0 NORM=0 READ_ONLY=1
// sample: matvec THREADS=256 DTYPE=TY_BFLOAT16 OUT_DTYPE=TY_BFLOAT16 ROWS=1 LENGTH=768 LANES=8 DEPTH=3 COLUMNS=3 ACTIVATION=2 NORM=1 READ_ONLY=1
// sample: matvec THREADS=256 DTYPE=TY_FLOAT32 OUT_DTYPE=TY_FLOAT32 ROWS=4 LENGTH=768 LANES=4 DEPTH=6 COLUMNS=1 ACTIVATION=0 NORM=2 READ_ONLY=1
// sample: matvec THREADS=256 DTYPE=TY_FLOAT64 OUT_DTYPE=TY_FLOAT64 ROWS=4 LENGTH=0 LANES=1 DEPTH=4 COLUMNS=1 ACTIVATION=1 NORM=0 READ_ONLY=0
#include "matvec.h"

#include "activation.cuh"
#include "tensor_cores.cuh"

#define WAITS_ITSELF READ_ONLY
// Left to itself, the compiler saves registers by waiting for each load in turn.
#define BLOCKS_PER_MULTIPROCESSOR (ROWS == 1 && DEPTH <= 4 ? 2 : 1)

using Element = element_of<DTYPE>;
using Result = element_of<OUT_DTYPE>;
using Real = math_of<DTYPE>;

constexpr int HELD = DEPTH * LANES, STRETCH = 32 * HELD; // elements, by a lane and by a warp

// A lane's part of STRETCH elements of a row or column. Past the end it is zero.
struct Stretch {
    vector<Element, LANES> piece[DEPTH] = {};

    static DEVICE bool holds(int i, int left)
    {
        return (LENGTH && LENGTH % STRETCH == 0) || (i * 32 + (int)threadIdx.x % 32) * LANES < left;
    }

    DEVICE void load(const Element *from, int left)
    {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            piece[i] = {};
            if (holds(i, left))
                piece[i] = load_vector<LANES>(from + (i * 32 + threadIdx.x % 32) * LANES);
        }
    }

    DEVICE Real operator[](int i) const
    {
        return piece[i / LANES].template as<Real>(i % LANES);
    }
};

// Of term(i) over the lane's elements, in four chains so that few additions wait for each other.
template <class Term> DEVICE Real sum_of(Term term)
{
    Real sum[4] = {};
#pragma unroll
    for (int i = 0; i < HELD; i++)
        sum[i % 4] += term(i);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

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
DEVICE Real dot(const Stretch &x, const Stretch &y)
{
    return sum_of([&](int i) { return x[i] * y[i]; });
}
#endif

struct Norm {
    Stretch weight, bias;

    DEVICE void load(const ty_matvec_arguments &a)
    {
        if (a.norm_weight)
            weight.load((const Element *)a.norm_weight, LENGTH);
        if (NORM == TY_LAYER_NORM && a.norm_bias)
            bias.load((const Element *)a.norm_bias, LENGTH);
    }

    // Rounds its results, as a norm that stored them would.
    DEVICE void apply(Stretch &x, const ty_matvec_arguments &a) const
    {
        constexpr float SHARE = 1.0F / (LENGTH ? LENGTH : 1);
        float center =
            NORM == TY_LAYER_NORM ? SHARE * warp_reduce<Sum>(sum_of([&](int i) { return x[i]; })) : 0;
        float apart[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++)
            apart[i] = x.holds(i / LANES, LENGTH) ? x[i] - center : 0;
        float scale =
            rsqrtf(SHARE * warp_reduce<Sum>(sum_of([&](int i) { return apart[i] * apart[i]; })) + a.eps);
#pragma unroll
        for (int first = 0; first < HELD; first += LANES) {
            float y[LANES];
#pragma unroll
            for (int i = first; i < first + LANES; i++)
                y[i - first] =
                    a.norm_weight ? apart[i] * scale * weight[i] + bias[i] : apart[i] * scale + bias[i];
            x.piece[first / LANES] = pack<Element>(y);
        }
    }
};

DEVICE void matvec(const ty_matvec_arguments &a)
{
    int lane = threadIdx.x % 32, first_column = (blockIdx.x * (THREADS / 32) + threadIdx.x / 32) * COLUMNS;
    int length = LENGTH ? LENGTH : a.length;
    Stretch weights[COLUMNS];
    auto load_weights = [&](int k) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            weights[c].load((const Element *)a.b + blockIdx.y * a.b_batch +
                                minimum(first_column + c, a.columns - 1) * a.b_column + k,
                            length - k);
    };
    // Each of the first lanes will write one result.
    int own_column = first_column + lane % COLUMNS;
    bool writes = lane < ROWS * COLUMNS && own_column < a.columns;
    int64_t place = ((int64_t)blockIdx.y * ROWS + lane / COLUMNS) * a.columns + own_column;

    if (READ_ONLY)
        start_next_kernel();
    load_weights(0);
    Element bias = a.bias && writes ? ((const Element *)a.bias)[own_column] : Element{};
    Norm norm;
    if (NORM)
        norm.load(a);
    if (READ_ONLY)
        wait_for_earlier_kernels();
    Result addend = a.addend && writes ? ((const Result *)a.addend)[place] : Result{};

    Real sum[ROWS * COLUMNS] = {};
    for (int k = 0;;) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            Stretch x;
            x.load((const Element *)a.a + blockIdx.y * a.a_batch + row * a.a_row + k, length - k);
            if (NORM)
                norm.apply(x, a);
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                sum[row * COLUMNS + c] += dot(weights[c], x);
        }
        k += STRETCH;
        if (k >= length)
            break;
        load_weights(k);
    }

    Real own = 0;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        Real total = warp_reduce<Sum>(sum[i]);
        own = lane == i ? total : own;
    }
    own = (Real)a.alpha * own + convert<Real>(bias) + (Real)a.beta * convert<Real>(addend);
    if (writes)
        ((Result *)a.out)[place] = convert<Result>(activate<is_half<Result>>(own));
}
