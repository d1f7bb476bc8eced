// What cuSOLVER and cuBLAS lack, or do badly. Matrices are column-major.
// sample: list_addresses THREADS=128
// sample: follow_swaps THREADS=128
// sample: square_repeatedly THREADS=256 DTYPE=TY_FLOAT32 PARTS=1
// sample: square_repeatedly THREADS=32 DTYPE=TY_FLOAT64 PARTS=2
// sample: factor_qr THREADS=1024 DTYPE=TY_FLOAT64 PARTS=2
// sample: factor_qr THREADS=32 DTYPE=TY_FLOAT32 PARTS=1
// sample: pivot_ldl THREADS=256 DTYPE=TY_FLOAT32 PARTS=2
// sample: update_ldl THREADS=256 DTYPE=TY_FLOAT64 PARTS=1
// sample: solve_ldl THREADS=256 DTYPE=TY_FLOAT32 PARTS=2
#include "linalg.h"

// The batched routines take their matrices as lists of addresses.
DEVICE void list_addresses(const ty_address_arguments &a)
{
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    for (int list = 0; list < 2 && i < a.count; list++)
        a.addresses[list * a.count + i] = a.first[list] + i * a.step[list];
}

// Each thread follows one row through all the swaps, so none waits for another.
DEVICE void follow_swaps(const ty_permutation_arguments &a)
{
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= a.count * a.length)
        return;
    const int32_t *pivots = a.pivots + i / a.length * a.swaps;
    int row = i % a.length;
#pragma unroll 8
    for (int turn = 0; turn < a.swaps; turn++) {
        int own = a.undoes ? turn : a.swaps - 1 - turn;
        unsigned other = pivots[own] - 1U;
        if (other < a.length)
            row = row == own ? other : row == other ? own : row;
    }
    a.rows[i] = row + a.origin;
}

#ifdef DTYPE
#include "numbers.cuh"

#define EACH_IN(i, first, end) for (int i = (first) + threadIdx.x; i < (end); i += THREADS)
#define EACH_BY_LANE(i, first, end) for (int i = (first) + threadIdx.x % 32; i < (end); i += 32)

// A block takes one matrix, so that each is squared as often as it needs without the host knowing how often.
DEVICE void square_repeatedly(const ty_squaring_arguments &a)
{
    int n = a.n, size = n * n;
    Number *home = (Number *)a.x + (int64_t)blockIdx.x * size, *x = home;
    Number *y = (Number *)a.spare + (int64_t)blockIdx.x * size;
    for (int turn = a.times[blockIdx.x]; turn > 0; turn--) {
        EACH_IN(at, 0, size)
        {
            const Number *row = x + at % n, *column = x + at / n * n;
            Number sum = {};
#pragma unroll 4
            for (int k = 0; k < n; k++)
                sum = sum + row[k * n] * column[k];
            y[at] = sum;
        }
        __syncthreads();
        Number *old = x;
        x = y, y = old;
    }
    EACH_IN(at, 0, x == home ? 0 : size)
    home[at] = x[at];
}

// ---- QR factors. cuBLAS's batched ones overflow, and lose orthogonality where a rank is low. ----

// A warp turns a column into its Householder vector, and returns the factor. It works in units of the largest
// element.
DEVICE Number make_reflection(Number *column, int length)
{
    Part top = 0, squares = 0;
    EACH_BY_LANE(i, 1, length)
    top = maximum(top, largest_part(column[i]));
    top = warp_reduce<Max>(top);
    Number first = column[0];
    if (top == 0 && first.imaginary() == 0)
        return {};
    top = maximum(top, largest_part(first));
    first = first / top;
    EACH_BY_LANE(i, 0, length)
    squares += (conjugate(column[i] / top) * (column[i] / top)).part[0];
    Number image = {(Part)sqrt(warp_reduce<Sum>(squares)) * (first.part[0] < 0 ? 1 : -1)};
    Number inverse = Number{1} / (first - image);
    EACH_BY_LANE(i, 0, length)
    column[i] = i ? column[i] / top * inverse : image * Number{top};
    return (image - first) / image.part[0];
}

// A block takes a matrix, and each of its warps some columns.
DEVICE void factor_qr(const ty_qr_arguments &a)
{
    int m = a.m, n = a.n, steps = m < n ? m : n;
    Number *x = (Number *)a.x + (int64_t)blockIdx.x * m * n,
           *tau = (Number *)a.tau + (int64_t)blockIdx.x * steps;
    for (int k = 0; k < steps; k++) {
        Number *v = x + k * m;
        if (threadIdx.x < 32) {
            Number factor = make_reflection(v + k, m - k);
            if (threadIdx.x == 0)
                tau[k] = factor;
        }
        __syncthreads();
        for (int j = k + 1 + threadIdx.x / 32; j < n; j += THREADS / 32) {
            Number *column = x + j * m, along = {};
            EACH_BY_LANE(i, k, m)
            along = along + (i == k ? column[i] : conjugate(v[i]) * column[i]);
            along = conjugate(tau[k]) * warp_sum(along);
            EACH_BY_LANE(i, k, m)
            column[i] = column[i] - (i == k ? along : along * v[i]);
        }
        __syncthreads();
    }
}

// ---- LDL factors. cuSOLVER's cannot be captured, fail on singular matrices, and are never Hermitian. ----

// The element across the diagonal.
DEVICE Number mirrored(const ty_ldl_arguments &a, Number x)
{
    return a.is_hermitian ? conjugate(x) : x;
}

// Solves with a block of two on the diagonal, whose other elements are the large ones.
DEVICE void solve_pair(Number first, Number above, Number below, Number last, Number &x, Number &y)
{
    Number p = first / above, q = last / below, u = x / above, v = y / below, divisor = p * q - Number{1};
    x = (q * u - v) / divisor, y = (p * v - u) / divisor;
}

template <class Op, class T> DEVICE T block_reduce(T x)
{
    __shared__ T of_warp[THREADS / 32];
    x = warp_reduce<Op>(x);
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_reduce<Op>(threadIdx.x % 32 < THREADS / 32 ? of_warp[threadIdx.x % 32]
                                                           : Op::template identity<T>());
}

// Bunch and Kaufman's choice for column k, as a pivot: negative for a block of two, and 0 if the column is
// all zeros.
DEVICE int choose_pivot(const Number *x, int n, int k)
{
    const Part enough = 0.6403882032022076; // (1 + sqrt(17)) / 8 lets elements grow least
    Part own = rough_size(x[k * n + k]), in_column = 0, in_row = 0;
    int64_t row = n;
    EACH_IN(i, k + 1, n)
    in_column = maximum(in_column, rough_size(x[k * n + i]));
    in_column = block_reduce<Max>(in_column);
    if (!(own < enough * in_column))
        return own == 0 && in_column == 0 ? 0 : k + 1;
    EACH_IN(i, k + 1, n)
    row = rough_size(x[k * n + i]) == in_column && i < row ? i : row;
    row = block_reduce<Min>(row);
    EACH_IN(i, k, n)
    in_row = maximum(in_row, i == row ? 0 : rough_size(i < row ? x[i * n + row] : x[row * n + i]));
    in_row = block_reduce<Max>(in_row);
    if (own >= enough * in_column * (in_column / in_row))
        return k + 1;
    return rough_size(x[row * n + row]) >= enough * in_row ? row + 1 : -(row + 1);
}

// The first half of a step, by a block for each matrix: swaps, keeps the step's columns, and divides them by
// the pivot.
DEVICE void pivot_ldl(const ty_ldl_arguments &a)
{
    int n = a.n, k = a.column;
    Number *x = (Number *)a.factors + (int64_t)blockIdx.x * n * n,
           *kept = (Number *)a.kept + (int64_t)blockIdx.x * 2 * n;
    int32_t *pivots = (int32_t *)a.pivots + (int64_t)blockIdx.x * n, &width = a.widths[blockIdx.x],
            &info = a.info[blockIdx.x];
    bool is_done = k > 0 && width == 2;
    if (a.is_hermitian && !is_done) {
        EACH_IN(i, k, n)
        x[i * n + i] = {x[i * n + i].part[0]};
    }
    __syncthreads();
    int pivot = is_done ? 0 : choose_pivot(x, n, k), own = k + (pivot < 0),
        other = (pivot < 0 ? -pivot : pivot) - 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        width = pivot ? own - k + 1 : 0;
        if (!is_done)
            pivots[k] = pivots[own] = pivot ? pivot : k + 1;
        info = k > 0 && info ? info : pivot || is_done ? 0 : k + 1;
    }
    if (!pivot)
        return;
    EACH_IN(i, k, other == own ? 0 : n)
    {
        Number &early = i < own ? x[i * n + own] : x[own * n + i];
        Number &late = i < other && i != own ? x[i * n + other] : x[other * n + (i == own ? other : i)];
        Number old = early;
        if (i == other)
            early = mirrored(a, old);
        else
            early = i > own && i < other ? mirrored(a, late) : late,
            late = i > own && i < other ? mirrored(a, old) : old;
    }
    __syncthreads();
    Number *first = x + k * n, *last = x + own * n;
    EACH_IN(i, own + 1, n)
    {
        kept[i] = mirrored(a, first[i]), kept[n + i] = mirrored(a, last[i]);
        if (own == k)
            first[i] = first[i] / first[k];
        else
            solve_pair(first[k], first[own], mirrored(a, first[own]), last[own], first[i], last[i]);
    }
}

// The second half, by a block for each later column.
DEVICE void update_ldl(const ty_ldl_arguments &a)
{
    int n = a.n, k = a.column, j = k + 1 + blockIdx.x, width = a.widths[blockIdx.y];
    Number *x = (Number *)a.factors + (int64_t)blockIdx.y * n * n;
    const Number *kept = (const Number *)a.kept + (int64_t)blockIdx.y * 2 * n;
    EACH_IN(i, j, width && j >= k + width ? n : 0)
    x[j * n + i] =
        x[j * n + i] - x[k * n + i] * kept[j] - (width == 2 ? x[(k + 1) * n + i] * kept[n + j] : Number{});
}

// A block for each column of each matrix.
DEVICE void solve_ldl(const ty_ldl_arguments &a)
{
    int n = a.n;
    const Number *x = (const Number *)a.factors + (int64_t)blockIdx.y * n * n;
    const int64_t *pivots = (const int64_t *)a.pivots + (int64_t)blockIdx.y * n;
    Number *b = (Number *)a.sides + ((int64_t)blockIdx.y * gridDim.x + blockIdx.x) * n;
    auto swap_with_pivot = [&](int row) {
        int64_t other = (pivots[row] < 0 ? -pivots[row] : pivots[row]) - 1;
        Number old = b[row];
        b[row] = b[other], b[other] = old;
    };
    for (int k = 0, last; k < n; k = last + 1) {
        last = k + (pivots[k] < 0);
        if (threadIdx.x == 0)
            swap_with_pivot(last);
        __syncthreads();
        EACH_IN(i, last + 1, n)
        b[i] = b[i] - x[k * n + i] * b[k] - (last > k ? x[last * n + i] * b[last] : Number{});
        __syncthreads();
        if (threadIdx.x == 0 && last == k)
            b[k] = b[k] / x[k * n + k];
        else if (threadIdx.x == 0)
            solve_pair(x[k * n + k], mirrored(a, x[k * n + last]), x[k * n + last], x[last * n + last], b[k],
                       b[last]);
    }
    for (int last = n - 1, k; last >= 0; last = k - 1) {
        k = last - (pivots[last] < 0);
        __syncthreads();
        for (int j = k; j <= last; j++) {
            Number sum = {};
            EACH_IN(i, last + 1, n)
            sum = sum + mirrored(a, x[j * n + i]) * b[i];
            EACH_OF (part, PARTS)
                sum.part[part] = block_reduce<Sum>(sum.part[part]);
            if (threadIdx.x == 0)
                b[j] = b[j] - sum;
        }
        if (threadIdx.x == 0)
            swap_with_pivot(last);
    }
}
#endif
