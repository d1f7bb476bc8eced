// Products with so few rows that reading b is all the work.
// sample: matvec THREADS=64 DTYPE=TY_BFLOAT16 OUT_DTYPE=TY_BFLOAT16 ROWS=1 LANES=8 DEPTH=12 ACTIVATION=2
// sample: matvec THREADS=256 DTYPE=TY_FLOAT64 OUT_DTYPE=TY_FLOAT64 ROWS=4 LANES=1 DEPTH=4 ACTIVATION=1
// sample: add_bias THREADS=256 DTYPE=TY_FLOAT16 OUT_DTYPE=TY_FLOAT32
#include "matvec.h"

// Without this the compiler saves registers by waiting for each load in turn.
#define BLOCKS_PER_MULTIPROCESSOR 1

using Element = element_of<DTYPE>;
using Result = element_of<OUT_DTYPE>;
using Real = math_of<DTYPE>;

DEVICE void add_bias(const ty_bias_arguments &a)
{
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    Result *out = (Result *)a.out;
    if (i < a.count)
        out[i] =
            convert<Result>(convert<Real>(out[i]) + convert<Real>(((const Element *)a.bias)[i % a.columns]));
}

#ifdef ROWS

#include "activation.cuh"

DEVICE int64_t own_column()
{
    return (int64_t)blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
}

DEVICE const Element *own_weights(const ty_matvec_arguments &a)
{
    return (const Element *)a.b + blockIdx.y * a.b_batch + own_column() * a.b_column;
}

// The weights travel from memory while the kernel in front still runs. The L2 cache is coherent, so this is
// right even if that kernel writes them.
DEVICE void while_waiting(const ty_matvec_arguments &a)
{
    constexpr int STEP = 64 / sizeof(Element);
    if (own_column() >= a.columns)
        return;
    for (int k = threadIdx.x % 32 * STEP; k < a.length; k += 32 * STEP)
        prefetch(own_weights(a) + k);
    if (a.bias)
        prefetch((const Element *)a.bias + own_column());
}

// A warp takes one column of b. Each lane has DEPTH loads of it under way before it needs the first.
DEVICE void matvec(const ty_matvec_arguments &a)
{
    int lane = threadIdx.x % 32;
    int64_t column = own_column();
    if (column >= a.columns)
        return;
    const Element *rows = (const Element *)a.a + blockIdx.y * a.a_batch;
    const Element *weights = own_weights(a);

    // Lane r will write row r.
    int64_t place = ((int64_t)blockIdx.y * ROWS + lane) * a.columns + column;
    Real bias = a.bias ? convert<Real>(((const Element *)a.bias)[column]) : 0;
    Real addend = a.addend && lane < ROWS ? convert<Real>(((const Result *)a.addend)[place]) : 0;

    Real sum[ROWS] = {};
    for (int first = lane * LANES; first < a.length; first += DEPTH * 32 * LANES) {
        vector<Element, LANES> weight[DEPTH] = {}, x[ROWS][DEPTH] = {};
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            int k = first + step * 32 * LANES;
            if (k < a.length) {
                weight[step] = load_vector<LANES>(weights + k);
#pragma unroll
                for (int row = 0; row < ROWS; row++)
                    x[row][step] = load_vector<LANES>(rows + row * a.a_row + k);
            }
        }
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                Real part = 0;
#pragma unroll
                for (int i = 0; i < LANES; i++)
                    part += x[row][step].template as<Real>(i) * weight[step].template as<Real>(i);
                sum[row] += part;
            }
        }
    }

    Real own = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        Real total = warp_reduce<Sum>(sum[row]);
        own = lane == row ? total : own;
    }
    if (lane < ROWS)
        ((Result *)a.out)[place] =
            convert<Result>(activate<is_half<Result>>((Real)a.alpha * own + bias + (Real)a.beta * addend));
}

#endif
