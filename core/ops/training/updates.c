/* Work on all of a model's parameters or gradients at once, for optimisers, clipping and loss scaling. None
 * of it is on the tape, and none of it reads a value on the host. */
#include "autograd/tape.h"
#include "base/hash.h"
#include "dispatch/common.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A formula that lives as long as the process, from "name|inputs|outputs|body". */
static ty_formula *interned_formula(const char *text)
{
    static ty_table formulas = TY_TABLE_INIT;
    size_t length = strlen(text);
    ty_formula *formula = ty_table_get(&formulas, text, length);
    if (formula)
        return formula;
    formula = ty_calloc(1, sizeof *formula + length + 1);
    if (!formula)
        return NULL;
    char *rest = memcpy(formula + 1, text, length + 1);
    formula->name = strsep(&rest, "|");
    formula->inputs = strsep(&rest, "|");
    formula->outputs = strsep(&rest, "|");
    formula->body = rest;
    ty_formula *kept = rest ? ty_table_put(&formulas, text, length, formula) : NULL;
    if (!rest)
        ty_note_failure(TY_ERR_ARGUMENT, "a rule must read name|inputs|outputs|body");
    if (kept != formula)
        free(formula);
    return kept;
}

static int count_words(const char *text)
{
    int count = 0;
    for (const char *at = text; *at; at++)
        count += *at != ' ' && (at == text || at[-1] == ' ');
    return count;
}

/* The gradients that exist, as a list that the pool owns. */
static ty_value gradients_of(ty_value parameters)
{
    ty_tensor **list = ty_pool_calloc((size_t)parameters.count + 1, sizeof(ty_tensor *));
    int count = 0;
    for (int i = 0; list && i < parameters.count; i++) {
        list[count] = ty_grad_of(parameters.tensors[i]);
        count += list[count] != NULL;
    }
    return ty_tensors_value(list, count);
}

static ty_value update_each(const ty_value *arg)
{
    ty_formula *formula = interned_formula(arg[0].text);
    if (!formula)
        return TY_DEFAULT;
    ty_value table = arg[1], shared = arg[3], numbers = arg[4];
    int64_t rows = arg[2].integer, columns = rows > 0 ? table.count / rows : 0;
    int outputs = count_words(formula->outputs), count = 0;
    int64_t inputs = columns + (arg[5].kind != TY_NONE) + shared.count + numbers.count;
    if (outputs < 1 || outputs > TY_MIN(columns, TY_MAX_FORMULA_OUTPUTS) || columns * rows != table.count ||
        inputs != count_words(formula->inputs) || inputs + outputs > TY_MAX_LOOP_OPERANDS) {
        ty_note_failure(TY_ERR_ARGUMENT, "the tensors do not fit the rule %s", formula->name);
        return TY_DEFAULT;
    }
    ty_value input[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < columns; i++)
        input[count++] = ty_tensors_value(table.tensors + i * rows, (int)rows);
    if (arg[5].kind)
        input[count++] = gradients_of(arg[5]);
    for (int i = 0; i < shared.count; i++)
        input[count++] = ty_tensor_value(shared.tensors[i]);
    for (int i = 0; i < numbers.count; i++)
        input[count++] = ty_real_value(numbers.reals[i]);
    if (!ty_failure())
        ty_evaluate_each(formula, input, count, input, outputs);
    return TY_DEFAULT;
}

static ty_value parameter_census(const ty_value *arg)
{
    uint64_t digest = 0;
    for (int i = 0; i < arg[0].count; i++) {
        ty_tensor *x = arg[0].tensors[i];
        digest = ty_mix(digest + (uintptr_t)x->device) + 2 * (uint64_t)x->dtype + (ty_grad_of(x) != NULL);
    }
    return ty_integer_value((int64_t)(ty_mix(digest) >> 12));
}

static ty_formula *norm_formula(double p)
{
    static ty_formula square = {
        .name = "gradient_norm", .inputs = "x p", .outputs = "y'", .body = "y = sqrt(sum(x * x))"};
    static ty_formula largest = {
        .name = "gradient_norm", .inputs = "x p", .outputs = "y'", .body = "y = max(amax(abs(x)), 0)"};
    static ty_formula any = {.name = "gradient_norm",
                             .inputs = "x p",
                             .outputs = "y'",
                             .body = "y = pow(sum(pow(abs(x), p)), 1 / p)"};
    return p == 2 ? &square : isinf(p) ? &largest : &any;
}

/* One kernel takes the norms of short runs of all the gradients, and another the norm of those. */
static ty_tensor *gradient_norm(const ty_value *arg)
{
    double p = arg[1].real;
    if (!(p > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "norm_type must be above 0, got %g", p);
    ty_value grads = gradients_of(arg[0]);
    ty_dtype dtype = TY_FLOAT32;
    for (int i = 0; i < grads.count; i++) {
        if (ty_is_complex(grads.tensors[i]->dtype))
            ((ty_tensor **)grads.tensors)[i] =
                TY_OP(p == 2 ? "view_as_real" : "abs", ty_detach(grads.tensors[i]));
        dtype = ty_promote(dtype, grads.tensors[i]->dtype);
        if (!ty_is_dense(&grads.tensors[i]->view))
            ((ty_tensor **)grads.tensors)[i] = ty_contiguous(ty_detach(grads.tensors[i]));
    }
    ty_device *device = arg[0].count ? arg[0].tensors[0]->device : ty_cpu();
    ty_tensor *norms = ty_reduce_each(norm_formula(p), TY_VALUES(grads, p), 2, device, dtype);
    ty_evaluation evaluation = {TY_INPUTS(norms, p), .dtype = dtype, .reduced = 1U};
    return ty_drop_dims(ty_evaluate(norm_formula(p), &evaluation, NULL), 1U);
}

static ty_value rewrite_gradients(ty_formula *formula, const ty_value *arg)
{
    ty_value grads = gradients_of(arg[0]);
    for (int i = 0; i < grads.count; i++)
        ty_require_writable(ty_detach(grads.tensors[i]));
    if (!ty_failure())
        ty_evaluate_each(formula, TY_VALUES(grads, arg[1]), 2, &grads, 1);
    return TY_DEFAULT;
}

static ty_value scale_gradients(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "scale_gradients", .inputs = "x factor", .outputs = "y", .body = "y = x * factor"};
    return rewrite_gradients(&formula, arg);
}

static ty_value clamp_gradients(const ty_value *arg)
{
    static ty_formula formula = {.name = "clamp_gradients",
                                 .inputs = "x limit",
                                 .outputs = "y",
                                 .body = "y = clamp(x, -limit, limit)"};
    return rewrite_gradients(&formula, arg);
}

const ty_operator ty_updates_operators[] = {
    {.name = "update_each",
     .args = "text rule, tensors columns, int rows, tensors shared=none, reals numbers=none, "
             "tensors parameters=none",
     .flags = TY_INTERNAL,
     .run_many = update_each,
     .returns = "",
     .doc =
         "Runs the formula \"name|inputs|outputs|body\" on each row of a table of tensors, given column by "
         "column, as one task. Its inputs are the columns, the gradients of the parameters, the "
         "one-element shared tensors and the numbers. Its outputs overwrite the first columns."},
    {.name = "parameter_census",
     .args = "tensors parameters",
     .flags = TY_INTERNAL | TY_MIXES_DEVICES,
     .run_many = parameter_census,
     .returns = "int digest",
     .doc = "A number that changes when a parameter's device or dtype does, or whether it has a gradient."},
    {.name = "gradient_norm",
     .args = "tensors parameters, real p=2",
     .flags = TY_INTERNAL,
     .run = gradient_norm,
     .doc = "The p-norm of all the parameters' gradients together."},
    {.name = "scale_gradients",
     .args = "tensors parameters, operand factor",
     .flags = TY_INTERNAL,
     .run_many = scale_gradients,
     .returns = "",
     .doc = "Multiplies the parameters' gradients in place."},
    {.name = "clamp_gradients",
     .args = "tensors parameters, real limit",
     .flags = TY_INTERNAL,
     .run_many = clamp_gradients,
     .returns = "",
     .doc = "Clamps the parameters' gradients in place to [-limit, limit]."},
    {0},
};
