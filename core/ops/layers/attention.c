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

static bool has_ranges(const ty_attention *call)
{
    return call->first_key || call->last_key;
}

/* bool[..., queries, keys] */
static ty_tensor *keys_in_range(const ty_attention *call)
{
    ty_value first = call->first_key ? ty_tensor_value(call->first_key) : ty_integer_value(INT64_MIN);
    ty_value last = call->last_key ? ty_tensor_value(call->last_key) : ty_integer_value(INT64_MAX);
    ty_tensor *key = ty_positions_along(call->how.origin, ty_size(call->k, -2), 1, 2);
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

/* A weight of zero does not hide NaN, so the rows that no query sees are cleared. */
static ty_tensor *used_rows(const ty_attention *call, ty_tensor *x, ty_tensor *mask)
{
    x = with_query_heads(x, call->q);
    if (!call->mask && !has_ranges(call))
        return x;
    ty_tensor *used = TY_OP("ne", mask, -INFINITY);
    used = used->rank < 2 ? used : TY_OP("any", used, TY_INTS(-2));
    return TY_OP("where", TY_OP("unsqueeze", used, -1), x, 0);
}

static ty_tensor *weights_of(const ty_attention *call, ty_tensor *mask)
{
    /* Scaling first keeps half-precision scores in range. */
    ty_tensor *keys = TY_OP("transpose", used_rows(call, call->k, mask), -1, -2);
    ty_tensor *scores = TY_OP("matmul", TY_OP("mul", call->q, call->how.scale), keys);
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
    ty_tensor *mask = additive_mask(call), *weights = weights_of(call, mask);
    if (call->how.dropout > 0)
        weights = TY_OP("dropout", weights, call->how.dropout, true);
    return TY_OP("matmul", weights, used_rows(call, call->v, mask));
}

/* What the kernels' dropout multiplied the weights by; see ATTENTION in backend/sequence_kernels.h. */
static ty_tensor *dropout_factors(const ty_attention *call, ty_tensor *seed)
{
    static ty_formula formula = {
        .name = "attention_dropout",
        .inputs = "#high #low #query #key #dropped factor",
        .outputs = "y",
        .body = "word = int(4294967295); draw = random_bits(bit_xor(shift_left(high, 24), low), query);"
                "a = bit_and(draw + key * 2654435769, word);"
                "b = bit_and(bit_xor(a, shift_right(a, 16)) * 2146121005, word);"
                "c = bit_and(bit_xor(b, shift_right(b, 15)) * 2221713035, word); y = real(c >= dropped) * "
                "factor"};
    static ty_formula for_each = {.name = "attention_dropout",
                                  .inputs = "#state #first #place p factor",
                                  .outputs = "y",
                                  .body = "y = where(uniform(state, first + place) < p, 0, factor)"};
    const int64_t *size = call->q->size;
    ty_tensor *high = TY_OP("select", seed, 0, 0), *low = TY_OP("select", seed, 0, 1);
    double dropout = call->how.dropout;
    if (call->how.draws_each) {
        ty_tensor *place =
            ty_positions(0, (const int64_t[]){size[0], size[1], size[2], call->k->size[2]}, NULL, 4);
        return ty_evaluate(&for_each,
                           &(ty_evaluation){TY_INPUTS(high, low, place, dropout, 1 / (1 - dropout)),
                                            .dtype = call->q->dtype},
                           NULL);
    }
    ty_tensor *query = ty_positions(0, (const int64_t[]){size[0], size[1], size[2], 1}, NULL, 4);
    return ty_evaluate(
        &formula,
        &(ty_evaluation){TY_INPUTS(high, low, query, ty_positions_along(0, call->k->size[2], 1, 2),
                                   (int64_t)(dropout * 0x1p32), 1 / (1 - dropout)),
                         .dtype = call->q->dtype},
        NULL);
}

/* weights' x rows, summed over the heads that share each of `like`. */
static ty_tensor *sum_over_queries(ty_tensor *weights, ty_tensor *rows, const ty_tensor *like)
{
    const int64_t *size = like->size, queries = rows->size[1] / size[1] * rows->size[2];
    weights = TY_OP("transpose", TY_RESHAPE(weights, size[0], size[1], queries, size[2]), -1, -2);
    return TY_OP("matmul", weights, TY_RESHAPE(rows, size[0], size[1], queries, size[3]));
}

void ty_composed_attention_grads(const ty_attention *call, ty_tensor *seed, ty_tensor *d_out, ty_tensor **d)
{
    static ty_formula softmax_grad = {.name = "attention_softmax_grad",
                                      .inputs = "p d_used factor",
                                      .outputs = "d_scores",
                                      .body = "h = d_used * factor; d_scores = p * (h - sum(h * p))"};
    ty_tensor *mask = additive_mask(call), *weights = weights_of(call, mask);
    ty_tensor *d_used = TY_OP("matmul", d_out, TY_OP("transpose", used_rows(call, call->v, mask), -1, -2));
    ty_value factor = seed ? ty_tensor_value(dropout_factors(call, seed)) : ty_real_value(1);
    ty_evaluation evaluation = {TY_INPUTS(weights, d_used, factor), .dtype = call->q->dtype,
                                .reduced = 1U << 3};
    d[3] = ty_failure() ? ty_placeholder() : ty_evaluate(&softmax_grad, &evaluation, NULL);
    ty_tensor *d_scores = TY_OP("mul", d[3], call->how.scale);
    d[0] = TY_OP("matmul", d_scores, used_rows(call, call->k, mask));
    d[1] = sum_over_queries(d_scores, call->q, call->k);
    d[2] = sum_over_queries(seed ? TY_OP("mul", weights, factor) : weights, d_out, call->v);
}

static void widen(ty_tensor **x)
{
    if (*x && ty_is_half((*x)->dtype))
        *x = ty_cast(*x, TY_FLOAT32);
}

/* The CPU works in float32. Its kernels widen keys and values as they read them, which spares the unused part
 * of a cache, but have no gradient for that. */
static ty_tensor *attend(ty_attention call)
{
    if (ty_is_cpu(call.q->device) && ty_is_half(call.q->dtype)) {
        widen(&call.q);
        widen(&call.mask);
        ty_tensor *out = ty_fused_attention(&call);
        if (out)
            return out;
        widen(&call.k);
        widen(&call.v);
    }
    ty_tensor *out = ty_fused_attention(&call);
    return out ? out : composed(&call);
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
    how->origin = ty_origin();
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
    return read_call(arg, &call) ? ty_placeholder() : ty_cast(attend(call), call.q->dtype);
}

static ty_tensor *attention_weights(const ty_value *arg)
{
    const ty_value whole[] = {arg[0], arg[1], arg[1], arg[2], ty_real_value(0), arg[3], [LAST_KEY] = {0}};
    ty_attention call;
    return read_call(whole, &call) ? ty_placeholder() : weights_of(&call, additive_mask(&call));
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
         "limit each query to that range of keys, ends included.",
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
