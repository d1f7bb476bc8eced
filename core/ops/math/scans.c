/* Running sums, products and extremes. */
#include "backend/host.h"
#include "ops/geometry.h"

/* Outside the tape. NULL if `positions` is given, and the backend cannot fill it in. */
static ty_tensor *scan_with(ty_tensor *x, int dim, ty_scan_kind kind, ty_dtype dtype, ty_tensor *positions)
{
    static const char *const names[] = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"};
    ty_tensor *input = ty_around_dim(ty_contiguous(ty_cast(x, ty_math_dtype(dtype))), dim);
    ty_tensor *result = ty_empty(x->device, input->dtype, x->size, x->rank);
    ty_operand operands[] = {ty_operand_of(input), ty_operand_of(ty_around_dim(result, dim)),
                             ty_operand_of(positions ? ty_around_dim(positions, dim) : NULL)};
    ty_task task = {TY_KERNEL_SCAN,
                    x->device,
                    names[kind],
                    1,
                    positions ? 2 : 1,
                    operands,
                    .as.scan = {kind, ty_origin()}};
    if (positions && !ty_supports(&task))
        return NULL;
    ty_run(&task);
    return ty_cast(result, dtype);
}

static ty_tensor *scan(ty_tensor *x, int dim, ty_scan_kind kind, ty_dtype dtype)
{
    return scan_with(x, dim, kind, dtype, NULL);
}

static ty_tensor *accumulate(const ty_value *arg, ty_scan_kind kind)
{
    ty_tensor *x = arg[2].kind ? ty_cast(arg[0].tensor, arg[2].dtype) : arg[0].tensor;
    ty_dtype dtype = arg[2].kind ? x->dtype : ty_is_float(x->dtype) ? ty_precise_dtype(x) : TY_INT64;
    return scan(x, (int)arg[1].integer, kind, dtype);
}

static ty_tensor *cumsum(const ty_value *arg)
{
    return accumulate(arg, TY_SCAN_SUM);
}

static ty_tensor *cumprod(const ty_value *arg)
{
    return accumulate(arg, TY_SCAN_PRODUCT);
}

static ty_tensor *sums_from_the_end(ty_tensor *x, ty_value dim)
{
    return TY_OP("flip", TY_OP("cumsum", TY_OP("flip", x, dim), dim), dim);
}

static void cumsum_backward(const ty_backward *b)
{
    b->d[0] = sums_from_the_end(b->grad[0], b->arg[1]);
}

/* A non-zero factor divides out of the later products. For a zero one, the products of the non-zero factors
 * count while it is the only zero; the terms with two zeros are 0, but carry the second derivative. */
static void cumprod_backward(const ty_backward *b)
{
    static ty_formula terms = {
        .name = "cumprod_terms",
        .inputs = "grad partial zeros zero_sum",
        .outputs = "plain alone paired",
        .body = "term = grad * partial; plain = term * where(zeros == 0, 1, where(zeros == 1, zero_sum, 0));"
                "paired = where(zeros == 2, term, 0); alone = where(zeros == 1, term, paired * zero_sum)"};
    static ty_formula combine = {.name = "cumprod_gradient",
                                 .inputs = "x plain alone paired",
                                 .outputs = "y",
                                 .body =
                                     "y = where(x == 0, alone - x * paired, plain / where(x == 0, 1, x))"};
    ty_value dim = b->arg[1];
    ty_dtype dtype = ty_math_dtype(b->grad[0]->dtype);
    ty_tensor *x = ty_cast(b->arg[0].tensor, dtype), *zero = TY_OP("eq", x, 0), *sums[TY_MAX_FORMULA_OUTPUTS];
    if (ty_is_eager_on_host(x) && !ty_item(TY_OP("any", zero)).integer) {
        b->d[0] = TY_OP("div", sums_from_the_end(TY_OP("mul", b->grad[0], TY_OP("cumprod", x, dim)), dim), x);
        return;
    }
    ty_evaluate(&terms,
                &(ty_evaluation){
                    TY_INPUTS(b->grad[0], TY_OP("cumprod", TY_OP("masked_fill", x, zero, 1), dim),
                              TY_OP("cumsum", zero, dim), TY_OP("cumsum", TY_OP("where", zero, x, 0), dim)),
                    .dtype = dtype},
                sums);
    if (ty_failure())
        return;
    for (int i = 0; i < 3; i++)
        sums[i] = sums_from_the_end(sums[i], dim);
    b->d[0] = ty_evaluate(&combine, &(ty_evaluation){TY_INPUTS(x, sums[0], sums[1], sums[2]), .dtype = dtype},
                          NULL);
}

static ty_value running_extreme(const ty_value *arg, ty_scan_kind kind)
{
    static ty_formula records = {"running_records", "x best #place", "y",
                                 "y = where(x == best || x != x, place, 0)"};
    ty_tensor *x = ty_detach(arg[0].tensor);
    int dim = (int)arg[1].integer;
    ty_tensor *positions = ty_empty(x->device, TY_INT64, x->size, x->rank),
              *values = scan_with(x, dim, kind, x->dtype, positions);
    if (!values) {
        values = scan(x, dim, kind, x->dtype);
        ty_evaluation evaluation = {
            TY_INPUTS(x, values, ty_positions_along(ty_origin(), ty_size(x, dim), dim, x->rank)), x->dtype,
            .into = {positions}};
        positions = scan(ty_evaluate(&records, &evaluation, NULL), dim, TY_SCAN_MAX, TY_INT64);
    }
    return TY_RESULTS(ty_needs_grad(arg[0].tensor) ? TY_OP("gather", arg[0], dim, positions) : values,
                      positions);
}

static ty_value cummax(const ty_value *arg)
{
    return running_extreme(arg, TY_SCAN_MAX);
}

static ty_value cummin(const ty_value *arg)
{
    return running_extreme(arg, TY_SCAN_MIN);
}

static ty_tensor *logcumsumexp(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    return scan(x, (int)arg[1].integer, TY_SCAN_LOGSUMEXP,
                ty_is_float(x->dtype) ? ty_precise_dtype(x) : TY_FLOAT32);
}

/* The sums of grad * exp(x - y) from each position on, taken as logarithms, and so for the gradient's two
 * signs apart. A little is added to both, which keeps the logarithm's derivative finite. */
static void logcumsumexp_backward(const ty_backward *b)
{
    static ty_formula split = {"logcumsumexp_terms", "grad total", "gains losses",
                               "shift = where(total == -inf, 0, total);"
                               "gains = log(where(grad < 0, 0, grad) + 1e-30) - shift; losses = "
                               "log(where(grad < 0, -grad, 0) + 1e-30) - shift"};
    static ty_formula join = {"logcumsumexp_gradient", "x gains losses", "y",
                              "y = exp(x + gains) - exp(x + losses)"};
    ty_value dim = b->arg[1];
    ty_tensor *x = b->arg[0].tensor, *y = b->result[0], *sums[2];
    if (ty_is_half(y->dtype))
        y = TY_OP("logcumsumexp", ty_cast(x, TY_FLOAT32), dim);
    ty_evaluate(&split, &(ty_evaluation){TY_INPUTS(b->grad[0], y), y->dtype}, sums);
    for (int i = 0; i < 2; i++)
        sums[i] = TY_OP("flip", TY_OP("logcumsumexp", TY_OP("flip", sums[i], dim), dim), dim);
    b->d[0] = ty_evaluate(&join, &(ty_evaluation){TY_INPUTS(x, sums[0], sums[1]), y->dtype}, NULL);
}

#define SCAN_ARGS "tensor x, dim dim, *, dtype dtype=none"

const ty_operator ty_scans_operators[] = {
    {.name = "cumsum",
     .args = SCAN_ARGS,
     .flags = TY_IN_PLACE_TOO,
     .run = cumsum,
     .backward = cumsum_backward,
     .doc = "Running sums along `dim`. Integers and booleans give int64.",
     .example = "ty.tensor({ 3, 1, 2 }):cumsum(1)"},
    {.name = "cumprod",
     .args = SCAN_ARGS,
     .flags = TY_IN_PLACE_TOO,
     .run = cumprod,
     .backward = cumprod_backward,
     .saves = "x",
     .doc = "Running products along `dim`. Integers and booleans give int64.",
     .example = "ty.tensor({ 3, 1, 2 }):cumprod(1)"},
    {"cummax", "tensor x, dim dim", "The largest element so far along `dim`, and its last position.",
     .returns = "tensor values, tensor positions", .run_many = cummax,
     .example = "ty.tensor({ 1, 3, 2 }):cummax(1)"},
    {"cummin", "tensor x, dim dim", "The smallest element so far along `dim`, and its last position.",
     .returns = "tensor values, tensor positions", .run_many = cummin,
     .example = "ty.tensor({ 3, 1, 2 }):cummin(1)"},
    {"logcumsumexp", "tensor x, dim dim", "log(cumsum(exp(x))), without overflow.", .run = logcumsumexp,
     .backward = logcumsumexp_backward, .saves = "x result",
     .example = "ty.tensor({ 0, 1000, 1000 }):logcumsumexp(1)"},
    {0},
};
