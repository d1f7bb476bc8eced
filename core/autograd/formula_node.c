/* The tape's node for a formula. Saved tensors and operands are numbered as in ty_function.operand. */
#include "autograd/function.h"
#include "autograd/tape.h"

typedef struct {
    ty_function *function;
    ty_view loop;
    ty_dims reduced;
    ty_value number[]; /* for each input; TY_TENSOR where it is saved instead */
} payload;

static const ty_function *single_gradient(ty_function *function, uint32_t given, int input)
{
    const ty_function *gradient = ty_gradient_of(function, (ty_gradient_request){given, 1U << input});
    return gradient && gradient->program ? gradient : NULL;
}

static ty_value operand_value(ty_node *node, ty_tensor *const *grad, int operand)
{
    const payload *p = node->payload;
    if (operand < node->input_count && p->number[operand].kind != TY_TENSOR)
        return p->number[operand];
    if (operand < node->saved_count)
        return ty_tensor_value(ty_unpack(node, operand));
    if (operand < node->saved_count + node->output_count)
        return ty_tensor_value(grad[operand - node->saved_count]);
    return ty_integer_value(ty_reduced_count(&p->loop, p->reduced));
}

/* The dimensions of the loop along which `x` is repeated. */
static ty_dims broadcast_dims(const ty_view *x, const ty_view *loop)
{
    ty_dims dims = 0;
    for (int d = 0, own = x->rank - loop->rank; d < loop->rank; d++, own++)
        dims |= (ty_dims)(loop->size[d] != 1 && (own < 0 || x->size[own] == 1)) << d;
    return dims;
}

/* Gradients that one loop computes. */
typedef struct {
    ty_gradient_request request;
    ty_dims reduced;
} group;

static void run_group(ty_node *node, const group *g, ty_tensor *const *grad, ty_tensor **d)
{
    const payload *p = node->payload;
    ty_function *gradient = g->request.wanted ? ty_gradient_of(p->function, g->request) : NULL;
    if (!gradient)
        return;
    ty_value inputs[TY_MAX_LOOP_OPERANDS];
    ty_evaluation evaluation = {inputs, gradient->program->input_count, gradient->type, g->reduced};
    for (int i = 0; i < evaluation.input_count; i++)
        inputs[i] = operand_value(node, grad, gradient->operand[i]);
    /* A gradient lies in memory as its input does. */
    ty_view order = p->loop;
    for (int i = node->input_count - 1, count = gradient->program->output_count; i >= 0; i--)
        if (g->request.wanted >> i & 1) {
            const ty_view *input = &node->saved[i].view;
            bool is_pair = (p->function->paired_inputs & g->request.wanted >> 1) >> i & 1;
            evaluation.output_dtype[--count] = is_pair ? ty_complex_dtype(input->dtype) : input->dtype;
            if (ty_same_shape(input, &p->loop))
                order = *input;
        }
    order.storage = NULL;
    ty_tensor *like = ty_from_view(&order);
    like->device = node->output[0].device;
    evaluation.like = like;

    ty_tensor *outputs[TY_MAX_FORMULA_OUTPUTS];
    if (!ty_failure())
        ty_apply_function(gradient, &evaluation, outputs);
    for (int i = 0, count = 0; i < node->input_count && !ty_failure(); i++)
        if (g->request.wanted >> i & 1)
            d[i] = outputs[count++];
}

/* The output gradient that this gradient merely repeats, or NULL. */
static ty_tensor *passed_through(const ty_node *node, const ty_function *gradient, ty_tensor *const *grad)
{
    const payload *p = node->payload;
    int output = gradient->operand[0] - node->saved_count;
    bool is_copy = gradient->program->count == 2 && gradient->program->code[0].opcode == TY_LOAD;
    if (!is_copy || output < 0 || output >= node->output_count)
        return NULL;
    return ty_same_shape(&grad[output]->view, &p->loop) ? grad[output] : NULL;
}

/* The sum over an input's broadcast dimensions joins the loop that computes its gradient, so that the
 * full-sized gradient is never stored. Inputs broadcast alike share a loop. */
static void backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    const payload *p = node->payload;
    uint32_t given = 0;
    for (int i = 0; i < node->output_count; i++)
        given |= (uint32_t)(grad[i] != NULL) << i;
    ty_dims reduced = 0;
    for (int dim = 0; dim < p->loop.rank; dim++)
        reduced |= p->reduced & (ty_dims)(p->loop.size[dim] != 1) << dim;

    group groups[TY_MAX_LOOP_OPERANDS + 1] = {{{given}, reduced}};
    int count = 1;
    for (int i = 0; i < node->input_count; i++) {
        const ty_function *gradient = needs[i] ? single_gradient(p->function, given, i) : NULL;
        if (needs[i] && !gradient && p->function->program->indirect_inputs >> i & 1)
            ty_note_failure(TY_ERR_GRADIENT, "%s has no gradient", node->name);
        if (!gradient)
            continue;
        ty_dims repeated = broadcast_dims(&node->saved[i].view, &p->loop);
        d[i] = repeated ? NULL : passed_through(node, gradient, grad);
        if (d[i])
            continue;
        ty_dims covered = repeated && !gradient->program->stages ? repeated : reduced;
        int at = 0;
        while (at < count && (groups[at].reduced != covered ||
                              __builtin_popcount(groups[at].request.wanted) == TY_MAX_FORMULA_OUTPUTS))
            at++;
        if (at == count)
            groups[count++] = (group){{given}, covered};
        groups[at].request.wanted |= 1U << i;
        groups[at].request.summed |= (uint32_t)(repeated && repeated == covered) << i;
    }
    for (int at = 0; at < count; at++)
        run_group(node, &groups[at], grad, d);
}

/* The inputs and outputs that the gradient of `input` reads. */
static uint64_t operands_read(ty_function *function, uint32_t given, int input)
{
    const ty_function *gradient = single_gradient(function, given, input);
    uint64_t read = 0;
    for (int i = 0; gradient && i < gradient->program->input_count; i++)
        read |= UINT64_C(1) << gradient->operand[i];
    return read;
}

void ty_record_function(ty_function *function, const ty_value *inputs, ty_tensor **outputs,
                        const ty_view *loop, ty_dims reduced)
{
    static const ty_node_type type = {backward};
    int input_count = function->program->input_count;
    int output_count = function->program->output_count;
    uint32_t floats = 0;
    for (int i = 0; i < output_count; i++)
        floats |= (uint32_t)ty_is_float(outputs[i]->dtype) << i;
    ty_node *node =
        floats ? ty_new_node(&type, function->name, input_count, output_count, input_count + output_count,
                             sizeof(payload) + (size_t)input_count * sizeof(ty_value))
               : NULL;
    if (!node)
        return;
    payload *p = node->payload;
    *p = (payload){function, *loop, reduced};
    p->loop.offset = 0;
    p->loop.dtype = function->type;

    uint64_t read = 0;
    for (int i = 0; i < input_count; i++) {
        p->number[i] = inputs[i];
        ty_connect_input(node, i, inputs[i].kind == TY_TENSOR ? inputs[i].tensor : NULL);
        if (node->input[i].node)
            read |= operands_read(function, floats, i) | (floats & 1 ? operands_read(function, 1, i) : 0);
    }
    for (int i = 0; i < output_count; i++)
        ty_connect_output(node, i, outputs[i]);
    for (int i = 0; i < input_count; i++)
        if (inputs[i].kind == TY_TENSOR)
            ty_save(node, i, inputs[i].tensor, read >> i & 1);
    for (int i = 0; i < output_count; i++)
        ty_save(node, input_count + i, outputs[i], read >> (input_count + i) & 1);
}
