/* The kernels a backend provides: each one's operands, in order, and its parameters. Operators establish
 * the stated layouts beforehand, so that every copy is a task of its own. */
#ifndef TY_BACKEND_KERNELS_H
#define TY_BACKEND_KERNELS_H

#include "backend/program.h"
#include "backend/sequence_kernels.h"
#include "backend/window_kernels.h"

typedef enum {
    TY_KERNEL_LOOP,
    TY_KERNEL_EACH,
    TY_KERNEL_MATMUL,
    TY_KERNEL_GROUPED_MATMUL,
    TY_KERNEL_QUANTIZED_MATMUL,
    TY_KERNEL_GROUPED_QUANTIZED_MATMUL,
    TY_KERNEL_INTEGER_MATMUL,
    TY_KERNEL_MATVECS,
    TY_KERNEL_QUANTIZE,
    TY_KERNEL_DEQUANTIZE,
    TY_KERNEL_SCAN,
    TY_KERNEL_SORT,
    TY_KERNEL_NONZERO,
    TY_KERNEL_TALLY,
    TY_KERNEL_COPY_ROWS,
    TY_KERNEL_BLEND,
    TY_KERNEL_CTC,
    TY_KERNEL_LINALG,
    TY_KERNEL_FFT,
    TY_KERNEL_CONV,
    TY_KERNEL_CONV_INPUT_GRAD,
    TY_KERNEL_CONV_WEIGHT_GRAD,
    TY_KERNEL_POOL,
    TY_KERNEL_POOL_GRAD,
    TY_KERNEL_ATTENTION,
    TY_KERNEL_ATTENTION_GRAD,
    TY_KERNEL_APPENDING_ATTENTION,
    TY_KERNEL_RECURRENCE,
    TY_KERNEL_RECURRENCE_GRAD,
    TY_KERNEL_RNN,
    TY_KERNEL_RNN_GRAD,
    TY_KERNEL_EXTERNAL,
    TY_KERNEL_COUNT,
} ty_kernel;

/* LOOP runs a program at every position of `size`: all element-wise work, reductions, norms, losses, random
 * draws, gathers and scatters. Operands are the program's inputs and outputs, of any dtype; each has one
 * stride for each dimension of the loop, 0 where it is broadcast, and its own rank and sizes mean nothing.
 * A stored output with stride 0 along all reduced dimensions is written once a group, even an empty group;
 * its value then depends only on reductions and on inputs that are constant within the group. Such an output
 * may be an input too, and every use of that input sees the old value. */
typedef struct {
    const ty_program *program;
    int rank;
    unsigned reduced; /* bit d: reductions cover dimension d */
    int64_t size[TY_MAX_RANK];
    uint32_t passing; /* bit i: operand i is not worth a place in the cache */
    int parts; /* if not 0, a summed output gets so many dense rows of partial sums, to be added up later */
} ty_loop_parameters;

/* EACH runs one program, with no checks or indirect access, over many independent groups of
 * operands, as an optimiser does. Inputs are group 0's, then group 1's, and so on; outputs likewise. Every
 * operand has rank 1 and its group's length; memory has stride 1, or 0 for an input. The same operand of
 * each group has the same kind, dtype and stride, and a number has the same value.
 * A program may have one stage of reductions, which cover each run of TY_EACH_RUN elements; the last may be
 * shorter. Every output then has an element for each run. */
#define TY_EACH_RUN 8192

typedef struct {
    const ty_program *program;
    int groups;
} ty_each_parameters;

/* MATMUL: out[batch, m, n] = alpha * a[batch, m, k] x b[batch, k, n] + bias[n] + beta * addend.
 * a and b have one float dtype and k > 0. In each, one of the last two strides is 1 and the other is at least
 * that dimension's size; a batch stride may be 0. `out` is row-major and dense, `addend` is laid out like it,
 * and may be it, `bias` is dense, and all three have a's dtype. Backends take that much for float32 and
 * float64. Ask ty_supports about half precision and about these:
 * - a float32 `out`, `addend` and `a_sums` for half-precision a and b;
 * - the output `a_sums`[m], the sums of a's rows, which is a bias gradient;
 * - the output `moments`, float64[2, n]: the sums of out's columns, and of their squares;
 * - an epilogue, a program that runs at each place of the result and may use TY_STORE_SUM. Its first inputs
 *   are products: the value of `out`, and then a times each further factor, which is laid out like b. `out`
 *   may be absent, and then keeps its shape and dtype, and the epilogue gets it unrounded;
 * - further terms: pairs like a and b, with a k of their own, whose products are added to a x b;
 * - a prologue, a program that may reduce along rows, and whose one output stands for an absent a.
 * A backend's own pass may set `b_format`. Each factor is then quantised, as uint8 [1, bytes of a row, n].
 * It may also set `groups`: a, b and `out` are then a GROUPED_MATMUL's, whose `ends` is the last input.
 * The programs' other operands are matrices, [batch * m, n] or [m, k], of any kind and dtype; memory has a
 * last stride of 1, or 0 for an input. No output shares a storage with an input. backend/matmul.h has the
 * order. */
enum { TY_MATMUL_A, TY_MATMUL_B, TY_MATMUL_BIAS, TY_MATMUL_ADDEND, TY_MATMUL_INPUTS };
enum { TY_MATMUL_OUT = TY_MATMUL_INPUTS, TY_MATMUL_A_SUMS, TY_MATMUL_MOMENTS, TY_MATMUL_OPERANDS };

#define TY_MOST_PRODUCTS 12
#define TY_MOST_FURTHER_TERMS 5

typedef enum { TY_NO_GROUPS, TY_GROUPS_OF_ROWS, TY_GROUPS_OF_SUMS } ty_matmul_groups;

typedef struct {
    double alpha, beta;
    const ty_program *prologue, *epilogue; /* may be NULL */
    uint64_t read_only;                    /* bit i: no task of the replayed step writes input i */
    int further_factors, further_terms;
    float term_scale[TY_MOST_FURTHER_TERMS]; /* besides alpha */
    ty_dtype b_format;                       /* 0 unless b is quantised */
    ty_matmul_groups groups;
    bool tf32;
    bool sizes_vary; /* as in ty_execution, for ty_supports */
} ty_matmul_parameters;

/* The formulas of tanh-GELU and its gradient, by which a backend knows the work that it has special code for.
 * (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper. The gradient avoids x * s, or it would load y. */
#define TY_GELU_TANH \
    "z = x * (-1.5957691216057308 - 0.07135481627260025 * (x * x)); y = x * (1 / (1 + exp(z)))"
#define TY_GELU_TANH_GRAD \
    "s = sigmoid(-z); d_x = g * (s * (1 + x * (1 - s) * (1.5957691216057308 + 0.21406444881780073 * (x * " \
    "x))))"

/* GROUPED_MATMUL: a matmul for each group, where group g runs from ends[g - 1], or 0, up to ends[g].
 * - Groups of rows: out[1, m, n] = a[1, m, k] x b[g, k, n]. Rows after the last group give zeros.
 * - With `splits_sums`, groups of k: out[g, m, n] = a[1, m, k] x b[1, k, n].
 * Layouts are as in MATMUL, and `ends` is dense int64 [groups]. An end that is below the one before it, or
 * too large, is a TY_FAULT_GROUP_END. Ask ty_supports about half precision. */
enum { TY_GROUPED_A, TY_GROUPED_B, TY_GROUPED_ENDS, TY_GROUPED_OUT };

typedef struct {
    bool splits_sums, tf32;
} ty_grouped_parameters;

/* QUANTIZED_MATMUL: out[m, n] = a[m, k] x the transpose of w[n, k], or `for_gradient`, a[m, k] x w[k, n].
 * `blocks` is w, as uint8 [rows, bytes of a row]. All are dense, k > 0, and a and out are both float32; ask
 * ty_supports about half precision. Unless it is for a gradient, a may be rounded to int8 in groups.
 * GROUPED_QUANTIZED_MATMUL: the same for groups of rows, each with its own matrix of `blocks`, which is
 * [groups, rows, bytes of a row]. Its operands and `ends` are GROUPED_MATMUL's. Ask ty_supports.
 * QUANTIZE: dense float32 -> blocks. DEQUANTIZE is the reverse. */
enum { TY_QUANTIZED_A, TY_QUANTIZED_BLOCKS, TY_QUANTIZED_OUT };

typedef struct {
    ty_dtype dtype;
    bool for_gradient, tf32;
} ty_quantized_parameters;

/* INTEGER_MATMUL: out[m, n] = (a[m, k] - a_zeros[m, 1]) x the transpose of (w[n, k] - w_zeros[n, 1]), in
 * int32 that wraps. a and w are each int8 or uint8, and the zero points, which may have any stride, are of
 * the same dtypes. The others are dense, and k > 0. Ask ty_supports. */
enum { TY_INTEGER_A, TY_INTEGER_W, TY_INTEGER_A_ZEROS, TY_INTEGER_W_ZEROS, TY_INTEGER_OUT };

/* MATVECS, which only a backend's own pass makes: several out[m, n] = a[m, k] x the transpose of w[n, k] +
 * bias[n], for a few rows. The inputs are a, and then w and bias for each output. A quantised w is given as
 * its blocks, and a bias may be absent. Rows are contiguous, and outputs are dense. */
enum { TY_MOST_MATVECS = 4 };

typedef struct {
    ty_dtype dtype[TY_MOST_MATVECS]; /* of each w */
} ty_matvecs_parameters;

/* SCAN: x -> its running totals along dimension 1. Both are dense [outer, length, inner] of one dtype:
 * float32, float64 or, except for LOGSUMEXP, int64. Maximum and minimum keep NaN; ask ty_supports about a
 * second output for them, with the last position, counted from `origin`, that holds each total. */
typedef enum { TY_SCAN_SUM, TY_SCAN_PRODUCT, TY_SCAN_MAX, TY_SCAN_MIN, TY_SCAN_LOGSUMEXP } ty_scan_kind;

typedef struct {
    ty_scan_kind kind;
    int origin;
} ty_scan_parameters;

/* SORT: x -> values, positions (int64, counted from `origin`). x is dense [rows, length] of float32, float64
 * or int64; the outputs are dense [rows, kept], the `kept` after the `skipped` of each sorted row. The sort
 * is stable, NaN is the largest value, and -0 equals 0. */
typedef struct {
    bool descending;
    int origin;
    int64_t skipped;
    ty_dtype original; /* which holds every value, and may be narrower than x's */
} ty_sort_parameters;

/* NONZERO: mask, dense bool of any shape -> a row for each true element, in order, which holds its position
 * along each dimension, counted from `origin`. The result is dense int64, with just that many rows. */
typedef struct {
    int origin;
} ty_nonzero_parameters;

/* TALLY: bins, dense int32 [length] -> dense int64 [parts, count]: how often each number from 0 up to `count`
 * occurs in each of some parts of `bins`. Other numbers are left out. Ask ty_supports. */

/* COPY_ROWS: copies each input to the output of the same number, for a device on which many loops would cost
 * more. Both are [rows, length] with dense rows, not empty, and of one dtype. Ask ty_supports. */

/* BLEND: y[b, i, :] = the sum over t of weight[i, t] * x[b, source[i, t], :], without the terms whose weight
 * is 0. Sources are int64, count from 0 and are in range; the others are all float32 or all float64. x and y
 * are dense, and the two tables have the same strides. Ask ty_supports. */
enum { TY_BLEND_X, TY_BLEND_SOURCE, TY_BLEND_WEIGHT, TY_BLEND_Y };

/* CTC: the lattices of connectionist temporal classification, [directions, batch, time, states]. The first
 * holds the log-probability of all paths from the start up to each frame and state, both included; a second
 * that of the paths from there to the end. Outside a sequence's frames and states they hold minus infinity.
 * `scores` is [time, batch, classes], float32 or float64. `labels` [batch, states] has each state's class,
 * from 0: blanks, with the targets between. `frames` and `states` are [batch]. All are dense and in range. */
enum { TY_CTC_SCORES, TY_CTC_LABELS, TY_CTC_FRAMES, TY_CTC_STATES, TY_CTC_LATTICES };

/* LINALG factors matrices and solves with the factors. backend/linalg.h has the routines and options. */
typedef struct {
    int routine;
    unsigned options;
} ty_linalg_parameters;

/* FFT: x -> the unscaled discrete Fourier transform of each row, which is a row-major signal of `rank`
 * dimensions. Both are dense matrices of float32 or float64, in which a complex number is two elements. Of a
 * real signal's spectrum, the last dimension has only the first length / 2 + 1 numbers. In one dimension,
 * TO_REALS needs those that are their own mirror image to be real; in more, to mirror each other. It spoils
 * x, which is therefore its second output. */
typedef enum { TY_FFT_FORWARD, TY_FFT_INVERSE, TY_FFT_OF_REALS, TY_FFT_TO_REALS } ty_fft_kind;

#define TY_MAX_FFT_RANK 3

typedef struct {
    ty_fft_kind kind;
    int rank;
    int64_t length[TY_MAX_FFT_RANK];
} ty_fft_parameters;

/* EXTERNAL calls out to a library that queues its own work, such as a collective. A recording keeps these
 * tasks and their order. `task` and `execution` are a ty_task and a ty_execution. */
typedef struct {
    ty_status (*run)(const void *task, void *execution);
    void *context;
    int64_t argument[4];
} ty_external_parameters;

typedef union {
    ty_loop_parameters loop;
    ty_each_parameters each;
    ty_matmul_parameters matmul;
    ty_grouped_parameters grouped;
    ty_quantized_parameters quantized;
    ty_matvecs_parameters matvecs;
    ty_scan_parameters scan;
    ty_sort_parameters sort;
    ty_nonzero_parameters nonzero;
    ty_linalg_parameters linalg;
    ty_fft_parameters fft;
    ty_conv_parameters conv;
    ty_pool_parameters pool;
    ty_attention_parameters attention;
    ty_rnn_parameters rnn;
    ty_external_parameters external;
} ty_parameters;

#endif
