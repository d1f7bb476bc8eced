/* Recurrent layers on the backends' kernels: our own loop over time, or a vendor library's whole layer. */
#include "dispatch/private.h"
#include "ops/layers/recurrent.h"

typedef struct {
    ty_kernel kernel;
    const char *name;
    int input_count, operand_count;
} kernel_form;

static const kernel_form recurrence_form = {TY_KERNEL_RECURRENCE, "recurrence", TY_RECURRENCE_STATES,
                                            TY_RECURRENCE_D_STATES};
static const kernel_form recurrence_grad_form = {TY_KERNEL_RECURRENCE_GRAD, "recurrence_grad",
                                                 TY_RECURRENCE_D_PROJECTED, TY_RECURRENCE_OPERANDS};
static const kernel_form rnn_form = {TY_KERNEL_RNN, "rnn", TY_RNN_Y, TY_RNN_D_Y};
static const kernel_form rnn_grad_form = {TY_KERNEL_RNN_GRAD, "rnn_grad", TY_RNN_D_X, TY_RNN_OPERANDS};

/* The second operand of all four kernels is a weight. */
static ty_task task_of(const kernel_form *form, ty_tensor *const *tensors, ty_operand *operand,
                       ty_rnn_parameters how)
{
    for (int i = 0; i < form->operand_count; i++)
        operand[i] = ty_operand_of(tensors[i]);
    return (ty_task){.kernel = form->kernel,
                     .device = tensors[1]->device,
                     .name = form->name,
                     .input_count = form->input_count,
                     .output_count = form->operand_count - form->input_count,
                     .operand = operand,
                     .as.rnn = how};
}

static void run(const kernel_form *form, ty_tensor *const *tensors, ty_rnn_parameters how)
{
    ty_operand operand[TY_RNN_OPERANDS + TY_RECURRENCE_OPERANDS];
    ty_task task = task_of(form, tensors, operand, how);
    ty_run(&task);
}

/* A tensor as kernels want it: dense, and float32 if it had half precision. Accepts NULL. */
static ty_tensor *for_kernel(ty_tensor *x)
{
    return x ? ty_contiguous(ty_cast(x, ty_math_dtype(x->dtype))) : NULL;
}

static ty_tensor *empty_as(const ty_tensor *x)
{
    return x ? ty_empty(x->device, x->dtype, x->size, x->rank) : NULL;
}

static ty_tensor *empty_steps(const ty_tensor *state, int64_t steps, int widening)
{
    const int64_t size[] = {steps, state->size[0], widening * state->size[1]};
    return ty_empty(state->device, state->dtype, size, 3);
}

static bool is_training(const ty_rnn_layer *layer)
{
    return ty_needs_grad(layer->x) || ty_needs_grad(layer->weight_ih) || ty_needs_grad(layer->weight_hh) ||
           ty_needs_grad(layer->bias_ih) || ty_needs_grad(layer->bias_hh) || ty_needs_grad(layer->state.h) ||
           ty_needs_grad(layer->state.c);
}

/* Both rows take their kernel's inputs, then these. `kept` is 0 when no gradient will follow. */
#define OPTIONS "int cell=0, bool reverse=false, bool tf32=false, int kept=0"
enum { CELL, REVERSE, TF32, KEPT };

static ty_rnn_parameters parameters_of(const ty_value *option)
{
    return (ty_rnn_parameters){(ty_cell)option[CELL].integer, option[REVERSE].integer, option[TF32].integer};
}

static void read_tensors(const ty_value *arg, int count, ty_tensor **tensors)
{
    for (int i = 0; i < count; i++)
        tensors[i] = arg[i].tensor;
}

/* An operator's results have no gaps, so each absent output is an empty tensor there. */
static ty_value outputs_as_results(const kernel_form *form, ty_tensor **tensors)
{
    for (int i = form->input_count; i < form->operand_count; i++)
        if (!tensors[i])
            tensors[i] = ty_empty(tensors[1]->device, tensors[1]->dtype, (const int64_t[]){0}, 1);
    return ty_results(tensors + form->input_count, form->operand_count - form->input_count);
}

static void read_forward_pass(const kernel_form *form, const ty_backward *back, ty_tensor **tensors)
{
    read_tensors(back->arg, form->input_count, tensors);
    for (int i = 0; i < back->result_count; i++)
        tensors[form->input_count + i] = ty_numel(back->result[i]) > 0 ? back->result[i] : NULL;
}

/* ---- Our own loop over time ---- */

static ty_value recurrence(const ty_value *arg)
{
    const ty_value *option = arg + recurrence_form.input_count;
    ty_rnn_parameters how = parameters_of(option);
    ty_tensor *tensors[TY_RECURRENCE_OPERANDS] = {0};
    read_tensors(arg, recurrence_form.input_count, tensors);
    const ty_tensor *h = tensors[TY_RECURRENCE_H];
    int64_t steps = tensors[TY_RECURRENCE_PROJECTED]->size[0];
    tensors[TY_RECURRENCE_STATES] = empty_steps(h, steps + 1, 1);
    if (how.cell == TY_CELL_LSTM)
        tensors[TY_RECURRENCE_CELLS] = empty_steps(h, steps + 1, 1);
    if (option[KEPT].integer && ty_gate_count(how.cell) > 1)
        tensors[TY_RECURRENCE_GATES] = empty_steps(h, steps, 4);
    run(&recurrence_form, tensors, how);
    return outputs_as_results(&recurrence_form, tensors);
}

static void recurrence_backward(const ty_backward *back)
{
    ty_rnn_parameters how = parameters_of(back->arg + recurrence_form.input_count);
    ty_tensor *tensors[TY_RECURRENCE_OPERANDS] = {0}, **d = back->d;
    read_forward_pass(&recurrence_form, back, tensors);
    ty_tensor *states = tensors[TY_RECURRENCE_STATES],
              *d_projected = empty_as(tensors[TY_RECURRENCE_PROJECTED]);
    ty_tensor *d_recurrent = how.cell == TY_CELL_GRU ? empty_as(d_projected) : d_projected;
    tensors[TY_RECURRENCE_D_STATES] = back->grad[0] ? ty_contiguous(back->grad[0]) : ty_zeros_like(states);
    tensors[TY_RECURRENCE_D_CELLS] = for_kernel(back->grad[1]);
    tensors[TY_RECURRENCE_D_PROJECTED] = d[TY_RECURRENCE_PROJECTED] = d_projected;
    tensors[TY_RECURRENCE_D_RECURRENT] = d_recurrent == d_projected ? NULL : d_recurrent;
    tensors[TY_RECURRENCE_D_H] = d[TY_RECURRENCE_H] = empty_as(tensors[TY_RECURRENCE_H]);
    tensors[TY_RECURRENCE_D_C] = d[TY_RECURRENCE_C] = empty_as(tensors[TY_RECURRENCE_C]);
    tensors[TY_RECURRENCE_PROJECTED] = tensors[TY_RECURRENCE_BIAS] = NULL;
    tensors[TY_RECURRENCE_H] = tensors[TY_RECURRENCE_C] = NULL;
    run(&recurrence_grad_form, tensors, how);

    ty_tensor *d_rows = TY_RESHAPE(d_recurrent, -1, ty_size(d_recurrent, -1));
    if (back->needs[TY_RECURRENCE_WEIGHT]) {
        ty_tensor *before = TY_OP("narrow", states, 0, how.reverse ? 1 : 0, states->size[0] - 1);
        d[TY_RECURRENCE_WEIGHT] = TY_OP("mm", TY_OP("t", d_rows), TY_RESHAPE(before, -1, states->size[2]));
    }
    if (back->needs[TY_RECURRENCE_BIAS])
        d[TY_RECURRENCE_BIAS] = TY_OP("sum", d_rows, TY_INTS(0));
}

static ty_private_operator recurrence_row = {
    {.name = "a recurrent layer",
     .args = "tensor projected, tensor weight, tensor bias=none, tensor lengths=none, tensor h=none, "
             "tensor c=none, " OPTIONS,
     .flags = TY_INTERNAL | TY_ONCE_DIFFERENTIABLE,
     .run_many = recurrence,
     .backward = recurrence_backward,
     .saves = "weight lengths result result2 result3"}};

ty_tensor *ty_run_recurrence(ty_rnn_layer *layer)
{
    ty_rnn_parameters how = layer->how;
    ty_operand operand[TY_RECURRENCE_OPERANDS];
    ty_tensor *const sizes[TY_RECURRENCE_OPERANDS] = {[TY_RECURRENCE_WEIGHT] = layer->weight_hh,
                                                      [TY_RECURRENCE_LENGTHS] = layer->lengths,
                                                      [TY_RECURRENCE_H] = layer->state.h};
    ty_task question = task_of(&recurrence_form, sizes, operand, how);
    if (layer->x->dtype == TY_FLOAT64 || !ty_supports(&question))
        return NULL;

    ty_tensor *bias = layer->bias_ih, *state_bias = how.cell == TY_CELL_GRU ? layer->bias_hh : NULL;
    if (bias && !state_bias)
        bias = TY_OP("add", bias, layer->bias_hh);
    ty_tensor *projected = for_kernel(TY_OP("linear", layer->x, layer->weight_ih, bias));
    ty_value results =
        TY_PRIVATE_OP(recurrence_row, projected, for_kernel(layer->weight_hh), for_kernel(state_bias),
                      layer->lengths, for_kernel(layer->state.h), for_kernel(layer->state.c), (int)how.cell,
                      how.reverse, how.tf32, (int)is_training(layer));
    int64_t steps = layer->x->size[0], last = how.reverse ? 0 : steps;
    layer->state.h = TY_OP("select", ty_result(results, 0), 0, last);
    if (layer->state.c)
        layer->state.c = TY_OP("select", ty_result(results, 1), 0, last);
    return TY_OP("narrow", ty_result(results, 0), 0, how.reverse ? 0 : 1, steps);
}

/* ---- A vendor library's layer ---- */

static ty_value library_rnn(const ty_value *arg)
{
    const ty_value *option = arg + rnn_form.input_count;
    ty_tensor *tensors[TY_RNN_OPERANDS] = {0};
    read_tensors(arg, rnn_form.input_count, tensors);
    const ty_tensor *x = tensors[TY_RNN_X];
    tensors[TY_RNN_Y] = empty_steps(tensors[TY_RNN_H], x->size[0], 1);
    tensors[TY_RNN_LAST_H] = empty_as(tensors[TY_RNN_H]);
    tensors[TY_RNN_LAST_C] = empty_as(tensors[TY_RNN_C]);
    if (option[KEPT].integer)
        tensors[TY_RNN_RESERVE] = ty_empty(x->device, TY_UINT8, &option[KEPT].integer, 1);
    run(&rnn_form, tensors, parameters_of(option));
    return outputs_as_results(&rnn_form, tensors);
}

static void library_rnn_backward(const ty_backward *back)
{
    ty_tensor *tensors[TY_RNN_OPERANDS] = {0};
    read_forward_pass(&rnn_form, back, tensors);
    tensors[TY_RNN_LAST_H] = tensors[TY_RNN_LAST_C] = NULL;
    for (int i = 0; i < 3; i++)
        tensors[TY_RNN_D_Y + i] = for_kernel(back->grad[i]);
    if (!tensors[TY_RNN_D_Y])
        tensors[TY_RNN_D_Y] = ty_zeros_like(tensors[TY_RNN_Y]);
    for (int i = 0; i < rnn_form.input_count; i++)
        tensors[TY_RNN_D_X + i] = back->d[i] = empty_as(tensors[i]);
    run(&rnn_grad_form, tensors, parameters_of(back->arg + rnn_form.input_count));
}

static ty_private_operator rnn_row = {{.name = "a recurrent layer",
                                       .args = "tensor x, tensor weights, tensor h, tensor c=none, " OPTIONS,
                                       .flags = TY_INTERNAL | TY_ONCE_DIFFERENTIABLE,
                                       .run_many = library_rnn,
                                       .backward = library_rnn_backward,
                                       .saves = "x weights h c result result4"}};

/* Only the library knows what it keeps for the gradient, so offer it more and more room. Returns the bytes
 * that it takes, or 0 if it declines the layer. */
static int64_t negotiate_reserve(const ty_rnn_layer *layer)
{
    enum { MOST_SLABS = 16, SLACK = 1 << 16 };
    ty_operand operand[TY_RNN_OPERANDS];
    ty_tensor *const sizes[TY_RNN_OPERANDS] = {layer->x, layer->weight_hh, layer->state.h};
    ty_task question = task_of(&rnn_form, sizes, operand, layer->how);
    ty_dtype dtype = operand[TY_RNN_X].dtype = ty_math_dtype(layer->x->dtype);
    int64_t slab = (layer->x->size[0] + 1) * ty_numel(layer->state.h) * (int64_t)ty_dtype_size(dtype);
    for (int slabs = 1; slabs <= MOST_SLABS; slabs++) {
        operand[TY_RNN_RESERVE].size[0] = slabs * slab + SLACK;
        if (ty_supports(&question))
            return operand[TY_RNN_RESERVE].size[0];
    }
    return 0;
}

static ty_tensor *flat_weights(const ty_rnn_layer *layer)
{
    ty_tensor *parts[] = {TY_RESHAPE(layer->weight_ih, -1), TY_RESHAPE(layer->weight_hh, -1), layer->bias_ih,
                          layer->bias_hh};
    if (!layer->bias_ih)
        parts[2] = parts[3] =
            ty_full(layer->x->device, layer->x->dtype, layer->weight_hh->size, 1, TY_VALUE(0));
    return TY_OP("cat", ty_tensors_value(parts, TY_COUNT(parts)), 0);
}

ty_tensor *ty_run_library_rnn(ty_rnn_layer *layer)
{
    int64_t reserve = layer->lengths ? 0 : negotiate_reserve(layer);
    if (!reserve)
        return NULL;
    bool reverse = layer->how.reverse;
    ty_tensor *x = reverse ? TY_OP("flip", layer->x, TY_INTS(0)) : layer->x;
    ty_value results =
        TY_PRIVATE_OP(rnn_row, for_kernel(x), for_kernel(flat_weights(layer)), for_kernel(layer->state.h),
                      for_kernel(layer->state.c), (int)layer->how.cell, false, layer->how.tf32,
                      is_training(layer) ? reserve : 0);
    layer->state = (ty_rnn_state){ty_result(results, 1), layer->state.c ? ty_result(results, 2) : NULL};
    return reverse ? TY_OP("flip", ty_result(results, 0), TY_INTS(0)) : ty_result(results, 0);
}
