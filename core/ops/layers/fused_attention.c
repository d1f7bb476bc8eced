/* Attention as one task, which never stores the weights, and its gradient as another. */
#include "dispatch/private.h"
#include "ops/layers/attention.h"

enum {
    SCALE = TY_ATTENTION_OUT,
    DROPOUT,
    CAUSAL,
    DIAGONAL,
    ORIGIN,
    DRAWS_EACH,
    TRAINING
}; /* after the tensors */

/* Whether q, k and v are the three slices, in order, of one dense tensor. */
static bool are_packed(const ty_view *q, const ty_view *k, const ty_view *v)
{
    int64_t step = k->offset - q->offset;
    ty_view moved_k = *k, moved_v = *v, whole = *q;
    moved_k.offset -= step;
    moved_v.offset -= 2 * step;
    whole.size[4] = 3;
    whole.stride[4] = step;
    whole.rank = 5;
    return step > 0 && ty_same_view(q, &moved_k) && ty_same_view(q, &moved_v) && ty_is_dense(&whole);
}

static ty_task attention_task(ty_kernel kernel, ty_operand *operand, ty_attention_parameters how)
{
    bool forward = kernel == TY_KERNEL_ATTENTION;
    how.deterministic = ty_settings.deterministic;
    how.tf32 = ty_settings.tf32 && operand[TY_ATTENTION_Q].dtype == TY_FLOAT32;
    return (ty_task){.kernel = kernel,
                     .device = operand[TY_ATTENTION_Q].storage->device,
                     .name = forward ? "attention" : "attention_grad",
                     .input_count = forward ? TY_ATTENTION_OUT : TY_ATTENTION_D_Q,
                     .output_count = forward ? 2 : 3 + how.mask_grad,
                     .operand = operand,
                     .as.attention = how};
}

/* Heads lie side by side in memory, so that joining them afterwards copies nothing. */
static ty_tensor *empty_heads(const ty_tensor *like, int64_t width)
{
    const int64_t size[] = {like->size[0], like->size[1], like->size[2], width}, order[] = {4, 2, 3, 1};
    return ty_empty_ordered(like->device, like->dtype, size, 4, order);
}

static ty_attention_parameters parameters_of(const ty_value *arg)
{
    return (ty_attention_parameters){.scale = arg[SCALE].real,
                                     .dropout = arg[DROPOUT].real,
                                     .diagonal = arg[DIAGONAL].integer,
                                     .causal = arg[CAUSAL].integer,
                                     .draws_each = arg[DRAWS_EACH].integer,
                                     .origin = (int)arg[ORIGIN].integer};
}

static ty_value fused_attention(const ty_value *arg)
{
    const ty_tensor *q = arg[TY_ATTENTION_Q].tensor, *mask = arg[TY_ATTENTION_MASK].tensor;
    const int64_t rows[] = {q->size[0], q->size[1], q->size[2],
                            ty_log_sum_terms(q->dtype, mask ? mask->dtype : TY_NO_DTYPE)};
    ty_tensor *out = empty_heads(q, arg[TY_ATTENTION_V].tensor->size[3]);
    ty_tensor *log_sum = arg[TRAINING].integer ? ty_empty(q->device, TY_FLOAT32, rows, 4) : NULL;
    ty_operand operand[] = {[TY_ATTENTION_OUT] = ty_operand_of(out), ty_operand_of(log_sum)};
    for (int i = 0; i < TY_ATTENTION_OUT; i++)
        operand[i] = ty_operand_of(arg[i].tensor);
    ty_task task = attention_task(TY_KERNEL_ATTENTION, operand, parameters_of(arg));
    ty_run(&task);
    return log_sum ? TY_RESULTS(out, log_sum) : TY_RESULTS(out);
}

/* Gradients of packed tensors are packed alike, which spares the copy that would join them. */
static void allocate_gradients(const ty_value *arg, ty_tensor **d)
{
    const ty_tensor *q = arg[TY_ATTENTION_Q].tensor;
    int64_t count = 3 * ty_numel(q);
    bool packed = are_packed(&q->view, &arg[TY_ATTENTION_K].tensor->view, &arg[TY_ATTENTION_V].tensor->view);
    ty_tensor *whole = packed ? ty_empty(q->device, q->dtype, &count, 1) : NULL;
    for (int i = TY_ATTENTION_Q; i <= TY_ATTENTION_V; i++) {
        ty_view view = arg[i].tensor->view;
        view.storage = whole ? whole->storage : NULL;
        view.offset -= q->offset;
        d[i] = whole ? ty_from_view(&view) : empty_heads(arg[i].tensor, view.size[3]);
    }
}

static bool any_needs_grad(const ty_attention *call)
{
    return ty_needs_grad(call->q) || ty_needs_grad(call->k) || ty_needs_grad(call->v) ||
           ty_needs_grad(call->mask);
}

static void run_gradient(const ty_backward *back, ty_tensor **d)
{
    const ty_tensor *out = back->result[0];
    ty_tensor *d_out = back->grad[0];
    if (d_out->offset != 0 || !ty_has_strides(&d_out->view, out->stride))
        d_out = ty_assign(ty_empty_like(out, out->dtype), ty_tensor_value(d_out));
    allocate_gradients(back->arg, d);
    const ty_tensor *mask = back->arg[TY_ATTENTION_MASK].tensor;
    ty_attention_parameters how = parameters_of(back->arg);
    how.mask_grad = back->needs[TY_ATTENTION_MASK];
    d[TY_ATTENTION_MASK] = how.mask_grad ? ty_empty(mask->device, mask->dtype, mask->size, 4) : NULL;
    ty_operand operand[TY_ATTENTION_OPERANDS] = {
        [TY_ATTENTION_OUT] = ty_operand_of(out), ty_operand_of(back->result[1]), ty_operand_of(d_out)};
    for (int i = 0; i < TY_ATTENTION_OUT; i++)
        operand[i] = ty_operand_of(back->arg[i].tensor);
    for (int i = 0; i <= TY_ATTENTION_MASK; i++)
        operand[TY_ATTENTION_D_Q + i] = ty_operand_of(d[i]);
    ty_task task = attention_task(TY_KERNEL_ATTENTION_GRAD, operand, how);
    ty_run(&task);
}

static void fused_attention_backward(const ty_backward *back)
{
    const ty_value *arg = back->arg;
    ty_attention call = {arg[TY_ATTENTION_Q].tensor,   arg[TY_ATTENTION_K].tensor,
                         arg[TY_ATTENTION_V].tensor,   arg[TY_ATTENTION_MASK].tensor,
                         parameters_of(arg),           arg[TY_ATTENTION_FIRST].tensor,
                         arg[TY_ATTENTION_LAST].tensor};
    ty_tensor *d[TY_ATTENTION_MASK + 1];
    if (!back->grad[0])
        return;
    if (any_needs_grad(&call) || ty_needs_grad(back->grad[0])) /* a second derivative will follow */
        ty_composed_attention_grads(&call, arg[TY_ATTENTION_SEED].tensor, back->grad[0], d);
    else
        run_gradient(back, d);
    for (int i = 0; i <= TY_ATTENTION_MASK; i++)
        back->d[i] = back->needs[i] ? d[i] : NULL;
}

static ty_private_operator kernel_row = {
    {.name = "attention",
     .args = "tensor q, tensor k, tensor v, tensor mask=none, tensor first=none, tensor last=none, tensor "
             "seed=none, "
             "real scale=1, real dropout=0, bool causal=false, int diagonal=0, int origin=0, "
             "bool draws_each=false, bool training=false",
     .flags = TY_INTERNAL,
     .run_many = fused_attention,
     .backward = fused_attention_backward,
     .saves = "q k v mask first last seed result result2"}};

static ty_tensor *as_heads(ty_tensor *x)
{
    if (ty_size(x, -1) > 1 && x->stride[x->rank - 1] != 1)
        x = ty_contiguous(x);
    return x->rank == 4 ? x : TY_RESHAPE(x, 1, ty_size(x, -3), ty_size(x, -2), ty_size(x, -1));
}

static ty_tensor *for_each_query(ty_tensor *x, const ty_tensor *q, int64_t columns)
{
    return x ? TY_OP("expand", x, TY_INTS(q->size[0], q->size[1], q->size[2], columns)) : NULL;
}

static bool fits_a_kernel(const ty_attention *call)
{
    const ty_tensor *q = call->q, *k = call->k, *v = call->v;
    return q->rank <= 4 && k->rank == q->rank && v->rank == q->rank && ty_numel(q) > 0 && ty_numel(k) > 0 &&
           ty_numel(v) > 0 && ty_size(k, -4) == ty_size(q, -4) && ty_size(v, -4) == ty_size(q, -4) &&
           ty_size(k, -3) == ty_size(v, -3) && ty_size(k, -3) <= ty_size(q, -3) && call->how.dropout < 1;
}

static bool is_supported(const ty_attention *call, bool training)
{
    ty_operand operand[TY_ATTENTION_OPERANDS] = {
        ty_operand_of(call->q),    ty_operand_of(call->k),         ty_operand_of(call->v),
        ty_operand_of(call->mask), ty_operand_of(call->first_key), ty_operand_of(call->last_key)};
    ty_task task =
        attention_task(training ? TY_KERNEL_ATTENTION_GRAD : TY_KERNEL_ATTENTION, operand, call->how);
    return ty_supports(&task);
}

/* See ATTENTION in backend/sequence_kernels.h. */
static ty_tensor *seed_for(const ty_attention *call)
{
    static ty_formula drawn = {"attention_seed", "#state #position", "seed",
                               "seed = bit_and(random_bits(state, position), 1099511627775)"};
    static ty_formula given = {"attention_seed", "#state #position #first", "seed",
                               "seed = where(position == 0, state, first)"};
    ty_tensor *like = ty_empty(call->q->device, TY_INT64, (const int64_t[]){2}, 1);
    if (call->how.draws_each) {
        ty_tensor *position = ty_positions(0, like->size, NULL, 1);
        return ty_evaluate(&given,
                           &(ty_evaluation){TY_INPUTS(call->random_state, position, call->first_draw),
                                            .dtype = TY_INT64, .like = like},
                           NULL);
    }
    ty_draws draws = ty_draw(NULL, call->q->device, like->size, 1);
    return ty_evaluate(
        &drawn, &(ty_evaluation){TY_INPUTS(draws.state, draws.position), .dtype = TY_INT64, .like = like},
        NULL);
}

ty_tensor *ty_fused_attention(const ty_attention *call)
{
    if (!fits_a_kernel(call))
        return NULL;
    ty_attention heads = {as_heads(call->q), as_heads(call->k), as_heads(call->v), .how = call->how};
    heads.mask = for_each_query(call->mask, heads.q, heads.k->size[2]);
    heads.first_key = for_each_query(call->first_key, heads.q, 1);
    heads.last_key = for_each_query(call->last_key, heads.q, 1);
    heads.how.mask_grad = ty_needs_grad(call->mask);
    bool training = any_needs_grad(call);
    if (ty_failure() || !is_supported(&heads, training))
        return NULL;

    const ty_attention_parameters *how = &call->how;
    ty_tensor *seed = how->dropout > 0 ? seed_for(call) : NULL;
    ty_value results = TY_PRIVATE_OP(kernel_row, heads.q, heads.k, heads.v, heads.mask, heads.first_key,
                                     heads.last_key, seed, how->scale, how->dropout, how->causal,
                                     how->diagonal, how->origin, how->draws_each, training);
    ty_tensor *out = ty_result(results, 0);
    return call->q->rank == 4 ? out : ty_drop_dims(out, ty_all_dims(4 - call->q->rank));
}
