/* Scaled dot-product attention: a backend's fused kernel where there is one, else two matmuls. */
#include "ops/layers/attention.h"

#include <math.h>

static ty_formula mask_to_bias = {
    .name = "attention_mask", .inputs = "sees", .outputs = "bias", .body = "bias = where(sees, 0, -inf)"};

static ty_formula hide_future = {.name = "causal_mask",
                                 .inputs = "given #last_seen #key",
                                 .outputs = "bias",
                                 .body = "bias = where(real(key <= last_seen), given, -inf)"};

static ty_formula within_range = {.name = "attention_range",
                                  .inputs = "#first #last #key",
                                  .outputs = "sees",
                                  .body = "sees = key >= first && key <= last"};

static ty_formula masked_softmax = {
    .name = "attention_softmax",
    .inputs = "scores bias",
    .outputs = "p",
    .body = "s = where(bias == -inf, -inf, scores + bias); top = detach(amax(s));"
            "e = exp(s - where(top == -inf, 0, top)); total = sum(e); p = e / where(total == 0, 1, total)",
    .grad = "d_scores = p * (g - sum(g * p)); d_bias = d_scores"};

/* Also lifts rows that lie wholly far below zero, on which cuDNN's gradient overflows. */
static ty_formula open_blind_rows = {
    .name = "attention_blind_rows",
    .inputs = "bias",
    .outputs = "opened blind'",
    .body =
        "top = amax(bias); blind = top == -inf; opened = where(blind, 0, bias - where(top < -16, top, 0))"};

static bool has_ranges(const ty_attention *call)
{
    return call->first_key || call->last_key;
}

/* bool[..., queries, keys] */
static ty_tensor *keys_in_range(const ty_attention *call)
{
    ty_value first = call->first_key ? ty_tensor_value(call->first_key) : ty_integer_value(INT64_MIN);
    ty_value last = call->last_key ? ty_tensor_value(call->last_key) : ty_integer_value(INT64_MAX);
    ty_tensor *key = ty_positions_along(ty_origin(), ty_size(call->k, -2), 1, 2);
    return ty_evaluate(
        &within_range,
        &(ty_evaluation){TY_INPUTS(first, last, key), .dtype = TY_INT64, .output_dtype = {TY_BOOL}}, NULL);
}

/* The mask, the ranges and the causal rule as one tensor to add to the scores; NULL if none. */
static ty_tensor *additive_mask(const ty_attention *call)
{
    ty_tensor *bias = call->mask;
    ty_dtype dtype = call->q->dtype;
    if (bias && bias->dtype == TY_BOOL)
        bias = ty_evaluate(&mask_to_bias, &(ty_evaluation){TY_INPUTS(bias), .dtype = dtype}, NULL);
    if (has_ranges(call))
        bias = TY_OP("where", keys_in_range(call),
                     bias ? bias : ty_full(call->q->device, dtype, NULL, 0, ty_integer_value(0)), -INFINITY);
    if (!call->how.causal)
        return bias;
    ty_tensor *last_seen = ty_positions_along(call->how.diagonal, ty_size(call->q, -2), 0, 2);
    ty_tensor *key = ty_positions_along(0, ty_size(call->k, -2), 1, 2);
    ty_tensor *given = bias ? bias : ty_full(call->q->device, dtype, NULL, 0, ty_integer_value(0));
    return ty_evaluate(&hide_future, &(ty_evaluation){TY_INPUTS(given, last_seen, key), .dtype = dtype},
                       NULL);
}

/* Keys or values with a head for each of q's. */
static ty_tensor *with_query_heads(ty_tensor *x, const ty_tensor *q)
{
    int64_t heads = ty_size(x, -3), group = heads ? ty_size(q, -3) / heads : 1;
    if (heads == 1 || group <= 1)
        return x;
    return TY_OP("repeat_interleave", x, group, x->rank - 3);
}

/* A weight of zero does not hide NaN, so the rows that lie in no range are cleared. */
static ty_tensor *used_rows(const ty_attention *call, ty_tensor *x)
{
    x = with_query_heads(x, call->q);
    if (!has_ranges(call))
        return x;
    ty_tensor *used = TY_OP("any", keys_in_range(call), TY_INTS(-2));
    return TY_OP("where", TY_OP("unsqueeze", used, -1), x, 0);
}

static ty_tensor *weights_of(const ty_attention *call)
{
    /* Scaling first keeps half-precision scores in range. */
    ty_tensor *keys = TY_OP("transpose", used_rows(call, call->k), -1, -2);
    ty_tensor *scores = TY_OP("matmul", TY_OP("mul", call->q, call->how.scale), keys);
    ty_tensor *mask = additive_mask(call);
    ty_value bias = mask ? ty_tensor_value(mask) : ty_real_value(0);
    if (ty_failure())
        return ty_placeholder();
    ty_dims keys_dim = 1U << (scores->rank - 1);
    return ty_evaluate(
        &masked_softmax,
        &(ty_evaluation){TY_INPUTS(scores, bias), .dtype = call->q->dtype, .reduced = keys_dim}, NULL);
}

static ty_tensor *composed(const ty_attention *call)
{
    ty_tensor *weights = weights_of(call);
    if (call->how.dropout > 0)
        weights = TY_OP("dropout", weights, call->how.dropout, true);
    return TY_OP("matmul", weights, used_rows(call, call->v));
}

/* For kernels that want an additive mask that leaves each query a key: blind queries see everything, and
 * their results are cleared afterwards. NULL if that does not help. */
static ty_tensor *fused_with_opened_mask(const ty_attention *call)
{
    ty_tensor *bias = additive_mask(call), *outputs[2];
    if (bias->rank == 0)
        return NULL;
    if (ty_size(bias, -2) == 1 &&
        (ty_needs_grad(call->q) || ty_needs_grad(call->k) || ty_needs_grad(call->v))) {
        ty_view rows = bias->view; /* cuDNN's gradient is wrong for a mask that the queries share */
        rows.rank = TY_MAX(rows.rank, 2);
        rows.size[rows.rank - 1] = ty_size(bias, -1);
        rows.size[rows.rank - 2] = ty_size(call->q, -2);
        bias = TY_OP("expand", bias, ty_integers_value(rows.size, rows.rank));
    }
    ty_evaluate(&open_blind_rows,
                &(ty_evaluation){TY_INPUTS(ty_contiguous(bias)), .dtype = bias->dtype,
                                 .reduced = 1U << (bias->rank - 1), .output_dtype = {[1] = TY_BOOL}},
                outputs);
    ty_attention opened = *call;
    opened.mask = outputs[0];
    opened.how.causal = false;
    opened.how.diagonal = 0;
    opened.how.all_see = true;
    ty_tensor *out = ty_failure() ? ty_placeholder() : ty_fused_attention(&opened);
    return out ? TY_OP("masked_fill", out, outputs[1], 0) : NULL;
}

static ty_tensor *attend(const ty_attention *call)
{
    if (has_ranges(call))
        return composed(call);
    ty_tensor *out = ty_fused_attention(call);
    bool irregular = call->mask || call->how.diagonal != 0;
    if (!out && irregular && ty_is_half(call->q->dtype) && !ty_needs_grad(call->mask))
        out = fused_with_opened_mask(call);
    return out ? out : composed(call);
}

/* ---- Arguments ---- */

enum { QUERY, KEY, VALUE, MASK, DROPOUT, IS_CAUSAL, SCALE, ENABLE_GQA, CAUSAL_ALIGN, FIRST_KEY, LAST_KEY };
enum { ALIGN_START, ALIGN_END };

/* Widens `scores`, the shape of the attention weights, by the leading dimensions of keys or values. */
static ty_status join_batch(const ty_attention *call, const ty_tensor *x, const char *what, bool grouped,
                            int64_t *scores)
{
    TY_TRY(ty_require_same_dtype(call->q, "query", x, what));
    for (int back = 3; back <= x->rank; back++) {
        int64_t *joint = &scores[TY_MAX_RANK - back], size = ty_size(x, -back);
        bool groups = back == 3 && size > 0 && ty_size(call->q, -3) % size == 0;
        if (*joint == 1)
            *joint = size;
        else if (size != 1 && size != *joint && !(groups && grouped))
            return ty_fail(TY_ERR_SHAPE, "query %s and %s %s differ in batch size or heads%s",
                           ty_describe(call->q).text, what, ty_describe(x).text,
                           groups ? "; for grouped queries, pass { enable_gqa = true }" : "");
    }
    return TY_OK;
}

static ty_status check_mask(const ty_tensor *mask, const int64_t *scores, int rank)
{
    if (mask->dtype != TY_BOOL && !ty_is_float(mask->dtype))
        return ty_fail(TY_ERR_DTYPE, "attn_mask is %s; it must be bool (true to attend) or float (to add)",
                       ty_describe(mask).text);
    bool fits = mask->rank <= rank;
    for (int back = 1; back <= mask->rank; back++)
        fits &= ty_size(mask, -back) == 1 || ty_size(mask, -back) == scores[TY_MAX_RANK - back];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "attn_mask %s does not broadcast to the attention weights %s",
                       ty_describe(mask).text, ty_format_shape(scores + TY_MAX_RANK - rank, rank).text);
    return TY_OK;
}

static ty_status check_range(const ty_tensor *bound, const char *what, const int64_t *scores, int rank)
{
    if (!bound)
        return TY_OK;
    TY_TRY(ty_require_integer(bound, what));
    bool fits = bound->rank < rank;
    for (int back = 1; fits && back <= bound->rank; back++)
        fits = ty_size(bound, -back) == 1 || ty_size(bound, -back) == scores[TY_MAX_RANK - 1 - back];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "%s %s does not broadcast to the queries %s", what,
                       ty_describe(bound).text, ty_format_shape(scores + TY_MAX_RANK - rank, rank - 1).text);
    return TY_OK;
}

static ty_status check_shapes(const ty_attention *call, bool grouped)
{
    const ty_tensor *q = call->q, *k = call->k, *v = call->v;
    TY_TRY(ty_require_float(q, "query"));
    if (q->rank < 2 || k->rank < 2 || v->rank < 2 || ty_size(q, -1) != ty_size(k, -1) ||
        ty_size(k, -2) != ty_size(v, -2))
        return ty_fail(TY_ERR_SHAPE,
                       "expected query [..., queries, width], key [..., keys, width] and value "
                       "[..., keys, any width], got %s, %s and %s",
                       ty_describe(q).text, ty_describe(k).text, ty_describe(v).text);
    int64_t scores[TY_MAX_RANK];
    for (int back = 1; back <= TY_MAX_RANK; back++)
        scores[TY_MAX_RANK - back] = back == 1 ? ty_size(k, -2) : ty_size(q, -back);
    TY_TRY(join_batch(call, k, "key", grouped, scores));
    if (call->mask)
        TY_TRY(check_mask(call->mask, scores, TY_MAX(q->rank, k->rank)));
    TY_TRY(check_range(call->first_key, "first_key", scores, TY_MAX(q->rank, k->rank)));
    TY_TRY(check_range(call->last_key, "last_key", scores, TY_MAX(q->rank, k->rank)));
    return join_batch(call, v, "value", grouped, scores);
}

static ty_tensor *as_column(ty_tensor *bound)
{
    return bound ? TY_OP("unsqueeze", ty_cast(bound, TY_INT64), -1) : NULL;
}

static ty_status read_call(const ty_value *arg, ty_attention *call)
{
    *call = (ty_attention){arg[QUERY].tensor,
                           arg[KEY].tensor,
                           arg[VALUE].tensor,
                           arg[MASK].tensor,
                           .first_key = arg[FIRST_KEY].tensor,
                           .last_key = arg[LAST_KEY].tensor};
    TY_TRY(check_shapes(call, arg[ENABLE_GQA].integer));
    call->first_key = as_column(call->first_key);
    call->last_key = as_column(call->last_key);
    if (call->mask && call->mask->dtype != TY_BOOL)
        call->mask = ty_cast(call->mask, call->q->dtype);

    ty_attention_parameters *how = &call->how;
    how->dropout = arg[DROPOUT].real;
    if (!(how->dropout >= 0 && how->dropout <= 1))
        return ty_fail(TY_ERR_ARGUMENT, "dropout_p must be from 0 to 1, got %g", how->dropout);
    how->scale = arg[SCALE].kind ? arg[SCALE].real : 1 / sqrt((double)TY_MAX(ty_size(call->q, -1), 1));
    if (!arg[IS_CAUSAL].integer)
        return ty_failure();

    int64_t queries = ty_size(call->q, -2), keys = ty_size(call->k, -2);
    if (queries != keys && !arg[CAUSAL_ALIGN].kind)
        return ty_fail(
            TY_ERR_ARGUMENT,
            "is_causal is ambiguous for %lld queries and %lld keys: pass causal_align = \"end\" if "
            "the last query sees every key, as with a cache, or \"start\" if the first query sees "
            "only the first key, as in PyTorch",
            (long long)queries, (long long)keys);
    int64_t diagonal = arg[CAUSAL_ALIGN].integer == ALIGN_END ? keys - queries : 0;
    how->causal = diagonal < keys - 1; /* otherwise it hides nothing */
    how->diagonal = how->causal ? diagonal : 0;
    return ty_failure();
}

static ty_tensor *scaled_dot_product_attention(const ty_value *arg)
{
    ty_attention call;
    if (read_call(arg, &call))
        return ty_placeholder();
    ty_dtype dtype = call.q->dtype;
    if (ty_is_cpu(call.q->device) && ty_is_half(dtype)) {
        call.q = ty_cast(call.q, TY_FLOAT32);
        call.k = ty_cast(call.k, TY_FLOAT32);
        call.v = ty_cast(call.v, TY_FLOAT32);
        if (call.mask && call.mask->dtype != TY_BOOL)
            call.mask = ty_cast(call.mask, TY_FLOAT32);
    }
    return ty_failure() ? ty_placeholder() : ty_cast(attend(&call), dtype);
}

static ty_tensor *attention_weights(const ty_value *arg)
{
    const ty_value whole[] = {arg[0], arg[1], arg[1], arg[2], ty_real_value(0), arg[3], [LAST_KEY] = {0}};
    ty_attention call;
    return read_call(whole, &call) ? ty_placeholder() : weights_of(&call);
}

const ty_operator ty_attention_operators[] = {
    {.name = "scaled_dot_product_attention",
     .args = "tensor query, tensor key, tensor value, tensor attn_mask=none, real dropout_p=0, "
             "bool is_causal=false, *, real scale=none, bool enable_gqa=false, start|end causal_align=none, "
             "tensor first_key=none, tensor last_key=none",
     .doc =
         "softmax(scale * query x key' + attn_mask) x value, over the last two dimensions. A bool mask is "
         "true where a query may attend, and a query that may attend nowhere gives zeros. `is_causal` with "
         "unequal lengths needs `causal_align`. `first_key` and `last_key` broadcast to [..., queries], and "
         "limit each query to that range of keys, ends included. The fused kernels have no second "
         "derivative; float64 has.",
     .example = "F.scaled_dot_product_attention(ty.randn(5, 8), ty.randn(5, 8), ty.randn(5, 8), { is_causal "
                "= true })",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_LOW,
     .run = scaled_dot_product_attention},
    {.name = "attention_weights",
     .args = "tensor query, tensor key, tensor attn_mask=none, bool is_causal=false",
     .doc = "The weights that scaled_dot_product_attention gives to each value.",
     .flags = TY_INTERNAL | TY_AUTOCAST_LOW,
     .run = attention_weights},
    {0},
};
