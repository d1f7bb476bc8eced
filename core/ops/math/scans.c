/* Running sums and products, and differences between neighbours. */
#include "ops/geometry.h"

#include <inttypes.h>

static ty_tensor *scan(const ty_value *arg, bool product)
{
    ty_tensor *x = arg[2].kind ? ty_cast(arg[0].tensor, arg[2].dtype) : arg[0].tensor;
    ty_dtype dtype = arg[2].kind ? x->dtype : ty_is_float(x->dtype) ? ty_precise_dtype(x) : TY_INT64;
    ty_tensor *input = ty_around_dim(ty_contiguous(ty_cast(x, ty_math_dtype(dtype))), (int)arg[1].integer);
    ty_tensor *result = ty_empty(x->device, input->dtype, x->size, x->rank);
    ty_operand operands[] = {ty_operand_of(input), ty_operand_of(ty_around_dim(result, (int)arg[1].integer))};
    ty_run(&(ty_task){.kernel = TY_KERNEL_SCAN,
                      .device = x->device,
                      .name = product ? "cumprod" : "cumsum",
                      .input_count = 1,
                      .output_count = 1,
                      .operand = operands,
                      .as.scan = {product ? TY_SCAN_PRODUCT : TY_SCAN_SUM}});
    return ty_cast(result, dtype);
}

static ty_tensor *cumsum(const ty_value *arg)
{
    return scan(arg, false);
}

static ty_tensor *cumprod(const ty_value *arg)
{
    return scan(arg, true);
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

static ty_tensor *diff(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[2].integer, mark = ty_pool_mark();
    if (arg[1].integer < 0 || x->rank == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "needs a dimension and an n of 0 or more, got %s and %" PRId64,
                         ty_describe(x).text, arg[1].integer);
    for (int64_t i = 0; i < arg[1].integer && ty_size(x, dim) > 0 && !ty_failure(); i++) {
        int64_t length = x->size[dim];
        x = ty_pool_keep(mark, TY_OP(x->dtype == TY_BOOL ? "ne" : "sub", TY_OP("slice", x, dim, 1, length, 1),
                                     TY_OP("slice", x, dim, 0, length - 1, 1)));
    }
    return x == arg[0].tensor ? TY_OP("clone", x) : x;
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
    {.name = "diff",
     .args = "tensor x, int n=1, dim dim=-1",
     .run = diff,
     .doc = "Each element less the one before it along `dim`, taken n times.",
     .example = "ty.tensor({ 3, 1, 2 }):diff()"},
    {0},
};
