/* What the attention kernels are told; see ATTENTION in backend/sequence_kernels.h. */
#ifndef TY_CUDA_KERNELS_ATTENTION_H
#define TY_CUDA_KERNELS_ATTENTION_H

#include "box_map.h"

/* [batch, heads, positions, columns]. `data` is null if the operand is absent. */
typedef struct {
    void *data;
    int64_t stride[4];
} ty_heads;

typedef struct {
    ty_heads q, k, v, mask, first, last, out;
    int batch, heads, group, queries, keys;
    int diagonal; /* query i sees the keys up to i + diagonal */
    int origin;
    float scale;
} ty_attention_arguments;

/* ---- decoding.cu ---- */

typedef struct {
    ty_attention_arguments call;
    float *partial; /* when keys are split among blocks: [rows, splits, width + 2] */
    unsigned *counters;
    /* For APPENDING_ATTENTION. */
    ty_heads new_k, new_v;
    const int64_t *position;
    int fault;
    void *faults;
} ty_decoding_arguments;

/* ---- mask_spans.cu ---- */

/* No key outside [from, to) is seen. Inside, scores gain the row of `biases` with this number. */
typedef struct {
    int from, to, bias_row, unused;
} ty_mask_span;

/* Row 0 is zeros, and row i + 1 is the mask's row i if that is more than a span. Each 16 keys come in the
 * order 0, 8, 1, 9, ..., so that what one lane needs lies together. */
typedef struct {
    void *data; /* of q's dtype */
    int length; /* a multiple of 16, and at least TY_BIAS_MARGIN more than the keys */
} ty_biases;

enum { TY_BIAS_MARGIN = 128 };

typedef struct {
    ty_heads mask;
    ty_mask_span *spans;
    ty_biases biases;
    int heads, queries, keys; /* of the mask's distinct rows */
} ty_mask_spans_arguments;

/* ---- flash_attention.cu and short_attention.cu ---- */

/* The queries' gradient leaves these for the keys', as words [batch, heads, notes, padded queries]. */
enum {
    TY_NOTE_TOP,
    TY_NOTE_MEAN,
    TY_NOTE_FROM,
    TY_NOTE_TO,
    TY_NOTE_BIAS_ROW,
    TY_NOTE_REST,
    TY_NOTE_DRAW,
    TY_NOTE_DRAW_HIGH,
    TY_NOTES
};

typedef struct {
    ty_attention_arguments call;
    ty_heads d_out, d_q, d_k, d_v, d_mask;
    float *log_sum; /* may be null in the forward pass */
    ty_heads mask_spans;
    ty_biases biases;
    const uint64_t *seed;
    unsigned dropped; /* draws below this drop their weight */
    float kept_factor;
    int *notes;
    int *strip_spans; /* from and to, for each 16 of the padded queries */
    int padded_queries;
    /* The heads that share a key are divided among so many blocks, which meet in `partial`. */
    int shares;
    float *partial;
    unsigned *counters;
    ty_box_map boxes[2]; /* of the two streamed tensors, for the copy engine */
} ty_flash_arguments;

#endif
