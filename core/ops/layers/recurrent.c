/* Recurrent cells, and layers of them: on a backend's kernel where there is one, else step by step. */
#include "ops/layers/recurrent.h"

static ty_formula lstm_gates = {
    .name = "lstm_cell",
    .inputs = "input forget update output before",
    .outputs = "h c",
    .body = "c = sigmoid(forget) * before + sigmoid(input) * tanh(update); h = sigmoid(output) * tanh(c)"};

static ty_formula gru_gates = {.name = "gru_cell",
                               .inputs = "x_reset x_keep x_new h_reset h_keep h_new before",
                               .outputs = "h",
                               .body = "fresh = tanh(x_new + sigmoid(x_reset + h_reset) * h_new);"
                                       "h = fresh + sigmoid(x_keep + h_keep) * (before - fresh)"};

static ty_formula checked_lengths = {
    .name = "sequence_lengths",
    .inputs = "#given #steps",
    .outputs = "checked",
    .body = "checked = where(check(length, given >= 1 && given <= steps, given, steps), given, 0)"};

static ty_formula zero_padding = {.name = "zero_padding",
                                  .inputs = "x #step #steps",
                                  .outputs = "y",
                                  .body = "y = where(real(step < steps), x, 0)"};

/* The next state, given the input's share of the gates. */
static ty_rnn_state step(const ty_rnn_layer *layer, ty_tensor *projected)
{
    ty_cell cell = layer->how.cell;
    ty_rnn_state state = layer->state;
    ty_tensor *recurrent = TY_OP("linear", state.h, layer->weight_hh, layer->bias_hh);
    if (cell == TY_CELL_GRU) {
        ty_value x = TY_OP_MANY("chunk", projected, 3, -1), h = TY_OP_MANY("chunk", recurrent, 3, -1);
        ty_evaluation gates = {TY_INPUTS(ty_result(x, 0), ty_result(x, 1), ty_result(x, 2), ty_result(h, 0),
                                         ty_result(h, 1), ty_result(h, 2), state.h),
                               .dtype = state.h->dtype};
        return (ty_rnn_state){ty_evaluate(&gru_gates, &gates, NULL)};
    }
    ty_tensor *sum = TY_OP("add", projected, recurrent);
    if (cell != TY_CELL_LSTM)
        return (ty_rnn_state){TY_OP(cell == TY_CELL_RELU ? "relu" : "tanh", sum)};
    ty_value all = TY_OP_MANY("chunk", sum, 4, -1);
    ty_tensor *next[2] = {ty_placeholder(), ty_placeholder()};
    ty_evaluation gates = {
        TY_INPUTS(ty_result(all, 0), ty_result(all, 1), ty_result(all, 2), ty_result(all, 3), state.c),
        .dtype = state.c->dtype};
    ty_evaluate(&lstm_gates, &gates, next);
    return (ty_rnn_state){layer->weight_hr ? TY_OP("linear", next[0], layer->weight_hr) : next[0], next[1]};
}

static ty_tensor *step_by_step(ty_rnn_layer *layer)
{
    int steps = (int)layer->x->size[0];
    ty_tensor **outputs = ty_pool_calloc((size_t)steps, sizeof(ty_tensor *));
    ty_value projected = TY_OP_MANY("unbind", TY_OP("linear", layer->x, layer->weight_ih, layer->bias_ih), 0);
    ty_tensor *lengths = layer->lengths ? TY_OP("unsqueeze", layer->lengths, 1) : NULL;
    for (int i = 0; i < steps && !ty_failure(); i++) {
        int t = layer->how.reverse ? steps - 1 - i : i;
        ty_rnn_state next = step(layer, ty_result(projected, t));
        if (lengths) {
            ty_tensor *running = TY_OP("gt", lengths, t);
            next.h = TY_OP("where", running, next.h, layer->state.h);
            next.c = next.c ? TY_OP("where", running, next.c, layer->state.c) : NULL;
        }
        layer->state = next;
        outputs[t] = next.h;
    }
    return ty_failure() ? ty_placeholder() : TY_OP("stack", ty_tensors_value(outputs, steps), 0);
}

static ty_tensor *without_padding(const ty_rnn_layer *layer, ty_tensor *x)
{
    if (!layer->lengths)
        return x;
    ty_tensor *steps = ty_positions_along(0, x->size[0], 0, 3);
    ty_tensor *lengths = TY_OP("unsqueeze", layer->lengths, 1);
    return ty_evaluate(&zero_padding, &(ty_evaluation){TY_INPUTS(x, steps, lengths), .dtype = x->dtype},
                       NULL);
}

/* ---- Arguments ---- */

enum { CELL, X, WEIGHT_IH, WEIGHT_HH, BIAS_IH, BIAS_HH, H, C, LENGTHS, REVERSE, WEIGHT_HR };

static ty_status require_shape(const ty_rnn_layer *layer, const ty_tensor *x, const char *what,
                               ty_value shape)
{
    if (!x)
        return TY_OK;
    TY_TRY(ty_require_same_dtype(layer->x, "input", x, what));
    bool same = x->rank == shape.count;
    for (int d = 0; same && d < x->rank; d++)
        same = x->size[d] == shape.integers[d];
    return same ? TY_OK
                : ty_fail(TY_ERR_SHAPE, "%s is %s, expected the shape %s", what, ty_describe(x).text,
                          ty_format_shape(shape.integers, shape.count).text);
}

static ty_status read_layer(const ty_value *arg, int rank, ty_tensor *weight_hr, ty_rnn_layer *layer)
{
    ty_cell cell = (ty_cell)arg[CELL].integer;
    *layer = (ty_rnn_layer){.x = arg[X].tensor,
                            .weight_ih = arg[WEIGHT_IH].tensor,
                            .weight_hh = arg[WEIGHT_HH].tensor,
                            .bias_ih = arg[BIAS_IH].tensor,
                            .bias_hh = arg[BIAS_HH].tensor,
                            .weight_hr = weight_hr,
                            .state = {arg[H].tensor, arg[C].tensor},
                            .how.cell = cell};
    const ty_tensor *x = layer->x;
    TY_TRY(ty_require_float(x, "input"));
    TY_TRY(ty_require_rank(x, rank, "input"));
    if (!layer->bias_ih != !layer->bias_hh || ((layer->state.c || weight_hr) && cell != TY_CELL_LSTM))
        return ty_fail(TY_ERR_ARGUMENT,
                       "give both biases or neither, and a cell state or a projection only to an LSTM");
    int64_t batch = ty_size(x, -2), outputs = ty_size(layer->weight_hh, -1);
    int64_t hidden = weight_hr ? ty_size(weight_hr, -1) : outputs, rows = ty_gate_count(cell) * hidden;
    TY_TRY(require_shape(layer, weight_hr, "weight_hr", TY_INTS(outputs, hidden)));
    TY_TRY(require_shape(layer, layer->weight_ih, "weight_ih", TY_INTS(rows, ty_size(x, -1))));
    TY_TRY(require_shape(layer, layer->weight_hh, "weight_hh", TY_INTS(rows, outputs)));
    TY_TRY(require_shape(layer, layer->bias_ih, "bias_ih", TY_INTS(rows)));
    TY_TRY(require_shape(layer, layer->bias_hh, "bias_hh", TY_INTS(rows)));
    TY_TRY(require_shape(layer, layer->state.h, "the hidden state", TY_INTS(batch, outputs)));
    TY_TRY(require_shape(layer, layer->state.c, "the cell state", TY_INTS(batch, hidden)));

    if (!layer->state.h)
        layer->state.h = ty_full(x->device, x->dtype, (const int64_t[]){batch, outputs}, 2, TY_VALUE(0));
    if (cell == TY_CELL_LSTM && !layer->state.c)
        layer->state.c = arg[H].tensor || weight_hr
                             ? ty_full(x->device, x->dtype, (const int64_t[]){batch, hidden}, 2, TY_VALUE(0))
                             : layer->state.h;
    return ty_failure();
}

static ty_status read_sequence(const ty_value *arg, ty_rnn_layer *layer)
{
    TY_TRY(read_layer(arg, 3, arg[WEIGHT_HR].tensor, layer));
    int64_t steps = layer->x->size[0], batch = layer->x->size[1];
    if (steps < 1 || steps > INT32_MAX)
        return ty_fail(TY_ERR_SHAPE, "a sequence must have 1 to %d steps, got %lld", INT32_MAX,
                       (long long)steps);
    layer->how.reverse = arg[REVERSE].integer;
    layer->how.tf32 = ty_settings.tf32 || ty_is_half(layer->x->dtype);
    ty_tensor *lengths = arg[LENGTHS].tensor;
    if (!lengths)
        return TY_OK;
    TY_TRY(ty_require_integer(lengths, "lengths"));
    if (lengths->rank != 1 || lengths->size[0] != batch)
        return ty_fail(TY_ERR_SHAPE, "lengths is %s, expected one length for each of %lld sequences",
                       ty_describe(lengths).text, (long long)batch);
    layer->lengths =
        ty_evaluate(&checked_lengths, &(ty_evaluation){TY_INPUTS(lengths, steps), .dtype = TY_INT64}, NULL);
    return ty_failure();
}

static ty_value recurrent_layer(const ty_value *arg)
{
    ty_rnn_layer layer;
    if (read_sequence(arg, &layer))
        return TY_DEFAULT;
    ty_dtype dtype = layer.x->dtype;
    layer.x =
        without_padding(&layer, layer.x); /* padding that holds NaN would spoil the weights' gradients */
    bool suits_kernels = ty_numel(layer.x) > 0 && ty_numel(layer.weight_hh) > 0 && !layer.weight_hr;
    ty_tensor *y = suits_kernels ? ty_run_recurrence(&layer) : NULL;
    if (!y && suits_kernels)
        y = ty_run_library_rnn(&layer);
    if (!y)
        y = step_by_step(&layer);
    y = ty_cast(without_padding(&layer, y), dtype);
    ty_tensor *h = ty_cast(layer.state.h, dtype);
    return layer.state.c ? TY_RESULTS(y, h, ty_cast(layer.state.c, dtype)) : TY_RESULTS(y, h);
}

static ty_value recurrent_cell(const ty_value *arg)
{
    ty_rnn_layer layer;
    if (read_layer(arg, 2, NULL, &layer))
        return TY_DEFAULT;
    ty_rnn_state next = step(&layer, TY_OP("linear", layer.x, layer.weight_ih, layer.bias_ih));
    return next.c ? TY_RESULTS(next.h, next.c) : TY_RESULTS(next.h);
}

#define CELL_ARGS \
    "relu|tanh|lstm|gru cell, tensor x, tensor weight_ih, tensor weight_hh, tensor bias_ih=none, " \
    "tensor bias_hh=none, tensor h=none, tensor c=none"

const ty_operator ty_recurrent_operators[] = {
    {.name = "recurrent_cell",
     .args = CELL_ARGS,
     .doc = "One step of a recurrent cell on x[batch, inputs]. Only an LSTM has a c.",
     .returns = "tensor h, tensor c",
     .flags = TY_INTERNAL | TY_AUTOCAST_LOW,
     .run_many = recurrent_cell},
    {.name = "recurrent_layer",
     .args = CELL_ARGS ", tensor lengths=none, bool reverse=false, tensor weight_hr=none",
     .doc = "A recurrent cell over x[steps, batch, inputs]: each step's h, and the last state.",
     .returns = "tensor output, tensor h, tensor c",
     .flags = TY_INTERNAL | TY_AUTOCAST_LOW,
     .run_many = recurrent_layer},
    {0},
};
