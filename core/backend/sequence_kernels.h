/* Kernels over sequences: attention and recurrent layers. They are all short cuts for what operators can
 * compose, so a backend may decline any task: ask ty_supports. No operand is empty. */
#ifndef TY_BACKEND_SEQUENCE_KERNELS_H
#define TY_BACKEND_SEQUENCE_KERNELS_H

#include "tycho/tycho.h"

/* ATTENTION: out = dropout(softmax(scale * q x k' + mask)) x v. A query that sees no key gives zeros.
 *     q        [batch, heads, queries, width]
 *     k, v     [batch, key heads, keys, width], where each key head serves a run of neighbouring heads.
 *              They have q's dtype, or may be of half precision when no gradient will follow
 *     mask     [batch, heads, queries, keys] or absent: bool (true to see), or of q's dtype
 *     first, last   int64[batch, heads, queries, 1] or absent: the range of keys that a query sees, counted
 *              from `origin`. Any values are allowed. Keys before or after all ranges may hold NaN
 *     seed     int64[2], random and not negative; present when there is dropout. Query number i of all
 *              draws d = ty_random_bits(seed[0] << 24 ^ seed[1], i). In 32 bits, z = d + key * 0x9e3779b9;
 *              z = (z ^ z >> 16) * 0x7feb352d; a weight stays if (z ^ z >> 15) * 0x846ca68b >= dropout * 2^32
 *              With `draws_each`, weight number j of all stays if uniform(seed[0], seed[1] + j) >= dropout
 *     out      shaped like q, with v's width
 *     log_sum  float32[batch, heads, queries, 1], dense, and only wanted when a gradient will follow. With a
 *              float mask or a float32 q it has two terms, the top score and the rest, which one float would
 *              round away
 * ATTENTION_GRAD reads all of those and d_out. The last stride of q, k and v is 1. `out` and the gradients
 * lie in the order [batch, position, head, width], and `out` is dense. With `mask_grad` it also writes
 * d_mask, which is row-major with the mask's shape and dtype. ty_supports needs no operands past `last`, and
 * its answer for ATTENTION_GRAD covers ATTENTION with log_sum too. */
enum {
    TY_ATTENTION_Q,
    TY_ATTENTION_K,
    TY_ATTENTION_V,
    TY_ATTENTION_MASK,
    TY_ATTENTION_FIRST,
    TY_ATTENTION_LAST,
    TY_ATTENTION_SEED,
    TY_ATTENTION_OUT, /* the first output of ATTENTION */
    TY_ATTENTION_LOG_SUM,
    TY_ATTENTION_D_OUT,
    TY_ATTENTION_D_Q, /* the first output of ATTENTION_GRAD */
    TY_ATTENTION_D_K,
    TY_ATTENTION_D_V,
    TY_ATTENTION_D_MASK,
    TY_ATTENTION_OPERANDS,
};

/* APPENDING_ATTENTION: writes one position of k and v, as into a cache, and then runs an ATTENTION with no
 * dropout or log_sum. The operands up to `last` are ATTENTION's.
 *     new_k, new_v  [batch, key heads, 1, width]
 *     position      one int64, counted from `origin`, or from the end if negative; checked as any position */
enum {
    TY_APPENDING_NEW_K = TY_ATTENTION_LAST + 1,
    TY_APPENDING_NEW_V,
    TY_APPENDING_POSITION,
    TY_APPENDING_OUT, /* the first output */
    TY_APPENDING_K,   /* these two repeat the inputs */
    TY_APPENDING_V,
    TY_APPENDING_OPERANDS,
};

typedef struct {
    double scale, dropout;
    int64_t diagonal; /* when causal, query i sees the keys up to i + diagonal */
    bool causal, deterministic, tf32, draws_each, mask_grad;
    bool read_only; /* a promise that no other task of the replayed step writes k or v */
    int origin;
} ty_attention_parameters;

/* `mask` is TY_NO_DTYPE if there is none. */
static inline int ty_log_sum_terms(ty_dtype q, ty_dtype mask)
{
    return q == TY_FLOAT32 || q == mask ? 2 : 1;
}

typedef enum { TY_CELL_RELU, TY_CELL_TANH, TY_CELL_LSTM, TY_CELL_GRU } ty_cell;

/* Weights have this many rows for each hidden unit, in PyTorch's order. */
static inline int ty_gate_count(ty_cell cell)
{
    return cell == TY_CELL_LSTM ? 4 : cell == TY_CELL_GRU ? 3 : 1;
}

/* RECURRENCE: the loop over time of one layer in one direction. Operands are dense float32.
 *     projected      [steps, batch, gates * hidden], the input's share of each gate
 *     weight         [gates * hidden, hidden]
 *     bias           [gates * hidden] or absent; only a GRU has one, as other cells add it to `projected`
 *     lengths        int64[batch] or absent; at steps past its length a sequence keeps its state
 *     h, c           [batch, hidden], the first state; only an LSTM has c and `cells`
 *     states, cells  [steps + 1, batch, hidden]. Step t reads slot t and writes slot t + 1, or the other way
 *                    round in reverse, where the last slot holds the first state
 *     gates          [steps, batch, 4 * hidden], wanted of an LSTM (i, f, g, o) or a GRU (r, z, n and the
 *                    state's share of n) when a gradient will follow
 * RECURRENCE_GRAD reads weight, lengths, the three outputs and the gradients of states and cells, of which
 * the second may be absent. d_recurrent is the gradient of the state's share of each gate, and is absent
 * where it equals d_projected: for all but a GRU.
 * ty_supports needs only weight, lengths and h, of any layout, and answers for both kernels. */
enum {
    TY_RECURRENCE_PROJECTED,
    TY_RECURRENCE_WEIGHT,
    TY_RECURRENCE_BIAS,
    TY_RECURRENCE_LENGTHS,
    TY_RECURRENCE_H,
    TY_RECURRENCE_C,
    TY_RECURRENCE_STATES, /* the first output of RECURRENCE */
    TY_RECURRENCE_CELLS,
    TY_RECURRENCE_GATES,
    TY_RECURRENCE_D_STATES,
    TY_RECURRENCE_D_CELLS,
    TY_RECURRENCE_D_PROJECTED, /* the first output of RECURRENCE_GRAD */
    TY_RECURRENCE_D_RECURRENT,
    TY_RECURRENCE_D_H,
    TY_RECURRENCE_D_C,
    TY_RECURRENCE_OPERANDS,
};

/* RNN: one whole layer, forwards in time, as a vendor library runs it. Operands are dense, of one dtype.
 *     x, y                    [steps, batch, inputs] and [steps, batch, hidden]
 *     weights                 the input's matrix, the state's, and then their two biases, flat
 *     h, c, last_h, last_c    [batch, hidden]; only an LSTM has the c's
 *     reserve                 uint8, what the library keeps for RNN_GRAD; absent when no gradient will follow
 * RNN_GRAD reads all but the last states, and the outputs' gradients, of which only d_y must be present.
 * ty_supports needs only x, the sizes of h and the reserve's length, and answers for both kernels. */
enum {
    TY_RNN_X,
    TY_RNN_WEIGHTS,
    TY_RNN_H,
    TY_RNN_C,
    TY_RNN_Y, /* the first output of RNN */
    TY_RNN_LAST_H,
    TY_RNN_LAST_C,
    TY_RNN_RESERVE,
    TY_RNN_D_Y,
    TY_RNN_D_LAST_H,
    TY_RNN_D_LAST_C,
    TY_RNN_D_X, /* the first output of RNN_GRAD */
    TY_RNN_D_WEIGHTS,
    TY_RNN_D_H,
    TY_RNN_D_C,
    TY_RNN_OPERANDS,
};

typedef struct {
    ty_cell cell;
    bool reverse; /* RECURRENCE only */
    bool tf32;
} ty_rnn_parameters;

#endif
