/* A recurrent layer's loop over time. The hidden units are cut into panels, whose weights are packed once and
 * stay with one thread; the threads meet once a step. */
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/vector_math.h"

enum { PANEL = 64, FEWEST_STEPS_TO_PACK = 4, STREAMED_HIDDEN = 320 };

/* Calls an inline function with the layer's cell as a constant second argument. */
#define FOR_CELL(function, l, ...) \
    ((l)->cell == TY_CELL_LSTM   ? function(l, TY_CELL_LSTM, __VA_ARGS__) \
     : (l)->cell == TY_CELL_GRU  ? function(l, TY_CELL_GRU, __VA_ARGS__) \
     : (l)->cell == TY_CELL_TANH ? function(l, TY_CELL_TANH, __VA_ARGS__) \
                                 : function(l, TY_CELL_RELU, __VA_ARGS__))

typedef struct {
    float *data[TY_RECURRENCE_OPERANDS];
    const int64_t *lengths;
    ty_cell cell;
    bool reverse, forward;
    int gates;
    int64_t steps, batch, hidden;
    int64_t panels, bands; /* the batch is cut into bands where there are more threads than panels */
    float *recurrent;      /* forwards: [panels, gates, batch, PANEL], the state's share of the gates */
    char *packed;          /* forwards a matrix for each gate of each panel, backwards one for each panel */
    size_t packed_each;
    int64_t number; /* of the step that is running */
} layer;

/* A panel and a band at one step. */
typedef struct {
    int64_t panel, unit, units, first, end;
    int64_t t, before, after; /* the last two are slots of the states */
} piece;

static piece piece_at(const layer *l, int64_t item, int64_t number)
{
    int64_t panel = item / l->bands, band = item % l->bands, t = l->reverse ? l->steps - 1 - number : number;
    return (piece){panel,
                   panel * PANEL,
                   TY_MIN(PANEL, l->hidden - panel * PANEL),
                   ty_share_start(l->batch, band, l->bands),
                   ty_share_start(l->batch, band + 1, l->bands),
                   t,
                   t + l->reverse,
                   t + !l->reverse};
}

/* The piece's first unit for one sequence, in an operand of [steps, batch, gates * hidden]. */
static float *at(const layer *l, const piece *p, int operand, int64_t t, int64_t sequence, int gates)
{
    return l->data[operand] ? l->data[operand] + (t * l->batch + sequence) * gates * l->hidden + p->unit
                            : NULL;
}

static float *recurrent_at(const layer *l, const piece *p, int gate, int64_t sequence)
{
    return l->recurrent + ((p->panel * l->gates + gate) * l->batch + sequence) * PANEL;
}

static int matrices_of_panel(const layer *l)
{
    return l->forward ? l->gates : 1;
}

/* A matmul with one of a panel's matrices, less its left factor and its result. */
static ty_gemm matmul_for(const layer *l, const piece *p, int matrix)
{
    const float *weight = l->data[TY_RECURRENCE_WEIGHT];
    size_t packed_at = (size_t)(p->panel * matrices_of_panel(l) + matrix) * l->packed_each;
    return (ty_gemm){.dtype = TY_FLOAT32,
                     .m = p->end - p->first,
                     .n = p->units,
                     .k = l->forward ? l->hidden : l->gates * l->hidden,
                     .b = l->forward
                              ? (ty_matrix){weight + (matrix * l->hidden + p->unit) * l->hidden, 1, l->hidden}
                              : (ty_matrix){weight + p->unit, l->hidden, 1},
                     .packed_b = l->packed ? l->packed + packed_at : NULL,
                     .b_is_streamed = l->hidden >= STREAMED_HIDDEN,
                     .alpha = 1};
}

static void pack_weights(void *context, int worker, int workers)
{
    const layer *l = context;
    int64_t end = ty_share_start(l->panels, worker + 1, workers);
    for (int64_t panel = ty_share_start(l->panels, worker, workers); panel < end; panel++)
        for (int matrix = 0; matrix < matrices_of_panel(l); matrix++) {
            piece p = piece_at(l, panel * l->bands, 0);
            ty_gemm matmul = matmul_for(l, &p, matrix);
            ty_gemm_pack(TY_FLOAT32, matmul.k, matmul.n, matmul.b, (void *)matmul.packed_b);
        }
}

static bool has_ended(const layer *l, const piece *p, int64_t sequence)
{
    return l->lengths && p->t >= l->lengths[sequence];
}

/* These three pass over absent operands. Gates lie `hidden` apart. */
TY_INLINE void read_gates(const layer *l, const float *from, int64_t i, int lanes, ty_floats *values,
                          int count)
{
    TY_UNROLL
    for (int g = 0; g < count; g++)
        values[g] = from ? ty_load_up_to(from + g * l->hidden + i, lanes) : ty_splat(0);
}

TY_INLINE ty_floats read_one(const float *from, int64_t i, int lanes)
{
    return from ? ty_load_up_to(from + i, lanes) : ty_splat(0);
}

TY_INLINE void write_gates(const layer *l, float *to, int64_t i, int lanes, const ty_floats *values,
                           int count)
{
    TY_UNROLL
    for (int g = 0; g < count; g++)
        if (to)
            ty_store_up_to(to + g * l->hidden + i, values[g], lanes);
}

/* The operands are far larger than the cache, and a piece's part of them is in short runs. */
static void want(ty_wanted *wanted, const layer *l, const piece *p, int operand, int64_t t, int gates)
{
    const char *first = (const char *)at(l, p, operand, t, p->first, gates);
    int64_t size = sizeof(float), stride = gates * l->hidden * size;
    for (int g = 0; first && g < gates; g++, first += l->hidden * size)
        wanted->list[wanted->count++] =
            (ty_lookahead){first, first + (p->end - p->first) * stride, 0, p->units * size, stride};
}

/* ---- Forwards ---- */

/* Moves h and c on by a step, and leaves in `gate` what the gradient needs. */
TY_INLINE void advance(ty_cell cell, const ty_floats *x, const ty_floats *own, ty_floats *h, ty_floats *c,
                       ty_floats *gate)
{
    if (ty_gate_count(cell) == 1) {
        *h = cell == TY_CELL_RELU ? ty_larger(ty_splat(0), x[0] + own[0]) : ty_tanh(x[0] + own[0]);
        return;
    }
    gate[0] = ty_sigmoid(x[0] + own[0]);
    gate[1] = ty_sigmoid(x[1] + own[1]);
    if (cell == TY_CELL_LSTM) {
        gate[2] = ty_tanh(x[2] + own[2]);
        gate[3] = ty_sigmoid(x[3] + own[3]);
        *c = ty_fma(gate[1], *c, gate[0] * gate[2]);
        *h = gate[3] * ty_tanh(*c);
    } else {
        gate[2] = ty_tanh(ty_fma(gate[0], own[2], x[2]));
        gate[3] = own[2];
        *h = ty_fma(gate[1], *h - gate[2], gate[2]);
    }
}

/* `cell` is a constant wherever this is inlined. */
TY_INLINE void advance_sequence(const layer *l, ty_cell cell, const piece *p, int64_t s)
{
    const float *recurrent = recurrent_at(l, p, 0, s);
    bool ended = has_ended(l, p, s);
    const float *projected = at(l, p, TY_RECURRENCE_PROJECTED, p->t, s, l->gates);
    const float *h_before = at(l, p, TY_RECURRENCE_STATES, p->before, s, 1);
    const float *c_before = at(l, p, TY_RECURRENCE_CELLS, p->before, s, 1);
    float *h_after = at(l, p, TY_RECURRENCE_STATES, p->after, s, 1);
    float *c_after = at(l, p, TY_RECURRENCE_CELLS, p->after, s, 1),
          *gates = at(l, p, TY_RECURRENCE_GATES, p->t, s, 4);
    for (int64_t i = 0; i < p->units; i += TY_LANES) {
        int lanes = (int)TY_MIN(TY_LANES, p->units - i);
        ty_floats h = read_one(h_before, i, lanes), c = read_one(c_before, i, lanes), x[4], own[4], gate[4];
        TY_UNROLL
        for (int g = 0; g < 4; g++) {
            x[g] = read_one(g < ty_gate_count(cell) ? projected : NULL, g * l->hidden + i, lanes);
            own[g] = read_one(g < ty_gate_count(cell) ? recurrent : NULL, g * l->batch * PANEL + i, lanes);
            gate[g] = ty_splat(0);
        }
        if (!ended)
            advance(cell, x, own, &h, &c, gate);
        write_gates(l, h_after, i, lanes, &h, 1);
        write_gates(l, c_after, i, lanes, &c, 1);
        write_gates(l, gates, i, lanes, gate, 4);
    }
}

static void advance_piece(const layer *l, const piece *p)
{
    const float *bias = l->data[TY_RECURRENCE_BIAS];
    ty_wanted wanted;
    wanted.count = 0;
    want(&wanted, l, p, TY_RECURRENCE_GATES, p->t, 4);
    want(&wanted, l, p, TY_RECURRENCE_STATES, p->after, 1);
    want(&wanted, l, p, TY_RECURRENCE_CELLS, p->after, 1);
    want(&wanted, l, p, TY_RECURRENCE_PROJECTED, p->t, l->gates);
    for (int gate = 0; gate < l->gates; gate++) {
        ty_gemm matmul = matmul_for(l, p, gate);
        matmul.wanted = &wanted;
        matmul.a =
            (ty_matrix){at(l, p, TY_RECURRENCE_STATES, p->before, p->first, 1) - p->unit, l->hidden, 1};
        matmul.c = recurrent_at(l, p, gate, p->first);
        matmul.c_stride = PANEL;
        matmul.bias = bias ? bias + gate * l->hidden + p->unit : NULL;
        ty_gemm_run(&matmul);
    }
    for (int64_t sequence = p->first; sequence < p->end; sequence++)
        FOR_CELL(advance_sequence, l, p, sequence);
}

static void advance_items(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const layer *l = context;
    for (int64_t item = first; item < end; item++) {
        piece p = piece_at(l, item, l->number);
        advance_piece(l, &p);
    }
}

/* ---- Backwards. d_h and d_c carry the gradient from step to step. ---- */

/* Gives the gates' gradients, and leaves in d_h and d_c what reaches the earlier state past the weights.
 * `before` and `after` are of c for an LSTM, and otherwise of h. */
TY_INLINE void retreat(ty_cell cell, const ty_floats *gate, ty_floats before, ty_floats after, ty_floats *d_h,
                       ty_floats *d_c, ty_floats *d_x)
{
    ty_floats d = *d_h;
    *d_h = cell == TY_CELL_GRU ? d * gate[1] : ty_splat(0);
    if (cell == TY_CELL_LSTM) {
        ty_floats squashed = ty_tanh(after), d_cell = ty_fma(d * gate[3], 1 - squashed * squashed, *d_c);
        *d_c = d_cell * gate[1];
        d_x[0] = d_cell * gate[2] * gate[0] * (1 - gate[0]);
        d_x[1] = *d_c * before * (1 - gate[1]);
        d_x[2] = d_cell * gate[0] * (1 - gate[2] * gate[2]);
        d_x[3] = d * squashed * gate[3] * (1 - gate[3]);
    } else if (cell == TY_CELL_GRU) {
        d_x[1] = *d_h * (before - gate[2]) * (1 - gate[1]);
        d_x[2] = d * (1 - gate[1]) * (1 - gate[2] * gate[2]);
        d_x[0] = d_x[2] * gate[3] * gate[0] * (1 - gate[0]);
    } else {
        d_x[0] = cell == TY_CELL_TANH ? d * (1 - after * after) : ty_select(after <= 0, ty_splat(0), d);
    }
}

/* With `only_gather`, stops after adding the gradients that reach slot `after` from outside the loop. */
TY_INLINE void retreat_sequence(const layer *l, ty_cell cell, const piece *p, int64_t s, bool only_gather)
{
    int kept = cell == TY_CELL_LSTM ? TY_RECURRENCE_CELLS : TY_RECURRENCE_STATES;
    float *carried_h = at(l, p, TY_RECURRENCE_D_H, 0, s, 1),
          *carried_c = at(l, p, TY_RECURRENCE_D_C, 0, s, 1);
    const float *outer_h = at(l, p, TY_RECURRENCE_D_STATES, p->after, s, 1);
    const float *outer_c = at(l, p, TY_RECURRENCE_D_CELLS, p->after, s, 1);
    const float *gates = NULL, *before = NULL, *after = NULL;
    float *d_projected = NULL, *d_recurrent = NULL;
    if (!only_gather) {
        gates = at(l, p, TY_RECURRENCE_GATES, p->t, s, 4);
        before = at(l, p, kept, p->before, s, 1);
        after = at(l, p, kept, p->after, s, 1);
        d_projected = at(l, p, TY_RECURRENCE_D_PROJECTED, p->t, s, l->gates);
        d_recurrent = at(l, p, TY_RECURRENCE_D_RECURRENT, p->t, s, 3);
    }
    bool moves = !only_gather && !has_ended(l, p, s);
    for (int64_t i = 0; i < p->units; i += TY_LANES) {
        int lanes = (int)TY_MIN(TY_LANES, p->units - i);
        ty_floats d_h = read_one(carried_h, i, lanes) + read_one(outer_h, i, lanes);
        ty_floats d_c = read_one(carried_c, i, lanes) + read_one(outer_c, i, lanes), gate[4], d_x[4] = {{0}};
        read_gates(l, gates, i, lanes, gate, 4);
        if (moves)
            retreat(cell, gate, read_one(before, i, lanes), read_one(after, i, lanes), &d_h, &d_c, d_x);
        write_gates(l, d_projected, i, lanes, d_x, ty_gate_count(cell));
        d_x[2] *= gate[0];
        write_gates(l, d_recurrent, i, lanes, d_x, 3);
        write_gates(l, carried_h, i, lanes, &d_h, 1);
        write_gates(l, carried_c, i, lanes, &d_c, 1);
    }
}

/* Fetches what the step of `earlier` needs meanwhile. */
static void pass_through_weights(const layer *l, const piece *p, const piece *earlier)
{
    ty_wanted wanted;
    wanted.count = 0;
    if (l->number >= 0) {
        want(&wanted, l, earlier, TY_RECURRENCE_D_PROJECTED, earlier->t, l->gates);
        want(&wanted, l, earlier, l->cell == TY_CELL_LSTM ? TY_RECURRENCE_CELLS : TY_RECURRENCE_STATES,
             earlier->before, 1);
        want(&wanted, l, earlier, TY_RECURRENCE_D_STATES, earlier->after, 1);
        want(&wanted, l, earlier, TY_RECURRENCE_D_CELLS, earlier->after, 1);
        want(&wanted, l, earlier, TY_RECURRENCE_GATES, earlier->t, 4);
    }
    int gradient = l->cell == TY_CELL_GRU ? TY_RECURRENCE_D_RECURRENT : TY_RECURRENCE_D_PROJECTED;
    ty_gemm matmul = matmul_for(l, p, 0);
    matmul.a = (ty_matrix){at(l, p, gradient, p->t, p->first, l->gates) - p->unit, matmul.k, 1};
    matmul.c = at(l, p, TY_RECURRENCE_D_H, 0, p->first, 1);
    matmul.c_stride = l->hidden;
    matmul.beta = 1;
    matmul.wanted = &wanted;
    ty_gemm_run(&matmul);
}

static void retreat_items(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const layer *l = context;
    for (int64_t item = first; item < end; item++) {
        piece later = piece_at(l, item, l->number + 1), p = piece_at(l, item, l->number);
        if (l->number + 1 < l->steps)
            pass_through_weights(l, &later, &p);
        for (int64_t sequence = p.first; sequence < p.end; sequence++)
            FOR_CELL(retreat_sequence, l, &p, sequence, l->number < 0);
    }
}

static void set_first_state(const layer *l)
{
    size_t count = (size_t)(l->batch * l->hidden), slot = l->reverse ? (size_t)l->steps : 0;
    for (int i = 0; i < (l->cell == TY_CELL_LSTM ? 2 : 1); i++)
        if (l->forward)
            memcpy(l->data[TY_RECURRENCE_STATES + i] + slot * count, l->data[TY_RECURRENCE_H + i],
                   count * sizeof(float));
        else
            memset(l->data[TY_RECURRENCE_D_H + i], 0, count * sizeof(float));
}

ty_status TY_SIMD(ty_recurrence_panels)(const ty_task *task, ty_execution *execution)
{
    const int64_t *size = task->operand[TY_RECURRENCE_STATES].size;
    layer l = {.lengths = ty_operand_data(&task->operand[TY_RECURRENCE_LENGTHS]),
               .cell = task->as.rnn.cell,
               .reverse = task->as.rnn.reverse,
               .forward = task->kernel == TY_KERNEL_RECURRENCE,
               .gates = ty_gate_count(task->as.rnn.cell),
               .steps = size[0] - 1,
               .batch = size[1],
               .hidden = size[2],
               .panels = ty_divide_up(size[2], PANEL)};
    for (int i = 0; i < task->input_count + task->output_count; i++)
        l.data[i] = ty_operand_data(&task->operand[i]);
    double row_cost = (double)(l.gates * PANEL) * (1 + 0.02 * (double)l.hidden);
    int workers = ty_workers_for(l.panels * l.batch, row_cost);
    l.bands = TY_MIN(ty_divide_up(workers, l.panels), l.batch);
    int64_t items = l.panels * l.bands;
    double cost = row_cost * (double)l.batch / (double)l.bands;

    if (l.forward)
        TY_TRY(ty_scratch(execution, (size_t)(l.panels * l.gates * l.batch * PANEL) * sizeof(float),
                          (void **)&l.recurrent));
    l.packed_each = ty_gemm_packed_bytes(TY_FLOAT32, l.forward ? l.hidden : l.gates * l.hidden, PANEL);
    if (l.packed_each > 0 && l.steps >= FEWEST_STEPS_TO_PACK)
        TY_TRY(ty_scratch(execution, (size_t)(l.panels * matrices_of_panel(&l)) * l.packed_each,
                          (void **)&l.packed));
    set_first_state(&l);
    if (l.packed)
        ty_parallel_shares(workers, pack_weights, &l);
    for (l.number = 0; l.forward && l.number < l.steps; l.number++)
        ty_parallel_for(items, cost, advance_items, &l);
    for (l.number = l.steps - 1; !l.forward && l.number >= -1; l.number--)
        ty_parallel_for(items, cost, retreat_items, &l);
    return TY_OK;
}
