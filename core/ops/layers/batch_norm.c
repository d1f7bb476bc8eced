/* Norms that keep running statistics for each channel: batch and instance norm.
 *
 * Training crosses the data twice forward and twice backward: one reduction, then one plain element-wise
 * step, which ty.compile can join to the sum and the ReLU beside it. */
#include "ops/layers/norms.h"

enum { X, RUNNING_MEAN, RUNNING_VAR, WEIGHT, BIAS, FROM_INPUT, MOMENTUM, EPS };
enum { CENTER, SCALE, GAIN, OFFSET, NEW_MEAN, NEW_VAR, STATISTICS };

/* `folded` moves the mean into the offset. */
#define MOMENTS TY_MOMENTS "; " COEFFICIENTS
#define COEFFICIENTS \
    "scale = rsqrt(variance + eps); gain = scale * weight; offset = bias - folded * center * gain"
#define BLEND(new, old, value) new " = " old " + momentum * (" value " - " old ")"

static ty_tensor *per_channel(const ty_value *arg, int which)
{
    return ty_vector_along(arg[which].tensor, 1, arg[X].tensor->rank);
}

static ty_dims all_but_channels(const ty_tensor *x)
{
    return ty_all_dims(x->rank) & ~(1U << 1);
}

/* Half precision is too coarse to notice the cancellation that folding costs, and saves a load. */
static bool folds_mean(const ty_tensor *x)
{
    return ty_is_half(x->dtype);
}

static void measure(const ty_value *arg, bool track, ty_tensor **statistics)
{
    static ty_formula plain = {.name = "batch_norm_statistics",
                               .inputs = "x early middle late weight bias eps folded",
                               .outputs = "center' scale' gain' offset'",
                               .body = MOMENTS};
    static ty_formula tracking = {.name = "batch_norm_statistics",
                                  .inputs =
                                      "x early middle late weight bias eps folded momentum old_mean old_var",
                                  .outputs = "center' scale' gain' offset' new_mean' new_var'",
                                  .body = MOMENTS "; " BLEND("new_mean", "old_mean", "center") "; " BLEND(
                                      "new_var", "old_var", "variance * count / (count - 1)")};
    ty_tensor *x = arg[X].tensor;
    ty_tensor *mean = track ? per_channel(arg, RUNNING_MEAN) : NULL;
    ty_tensor *var = track ? per_channel(arg, RUNNING_VAR) : NULL;
    ty_evaluation evaluation = {
        TY_INPUTS(x, TY_SAMPLES(x, all_but_channels(x)), ty_tensor_or(per_channel(arg, WEIGHT), 1),
                  ty_tensor_or(per_channel(arg, BIAS), 0), arg[EPS], folds_mean(x), arg[MOMENTUM], mean, var),
        .dtype = ty_math_dtype(x->dtype), .reduced = all_but_channels(x),
        .into = {[NEW_MEAN] = mean, [NEW_VAR] = var}};
    evaluation.input_count -= track ? 0 : 3;
    ty_evaluate(track ? &tracking : &plain, &evaluation, statistics);
}

static ty_tensor *rescale(ty_tensor *x, ty_tensor *center, ty_tensor *gain, ty_tensor *offset)
{
    static ty_formula formula = {.name = "batch_norm",
                                 .inputs = "x center gain offset",
                                 .outputs = "y",
                                 .body = "y = (x - center) * gain + offset"};
    ty_value subtracted = ty_tensor_or(folds_mean(x) ? NULL : center, 0);
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(x, subtracted, gain, offset), .dtype = x->dtype},
                       NULL);
}

static ty_status check_arguments(const ty_value *arg)
{
    const ty_tensor *x = arg[X].tensor, *mean = arg[RUNNING_MEAN].tensor, *var = arg[RUNNING_VAR].tensor;
    TY_TRY(ty_require_channels(x, arg[WEIGHT].tensor, arg[BIAS].tensor));
    if (!mean != !var || (!mean && !arg[FROM_INPUT].integer))
        return ty_fail(TY_ERR_ARGUMENT,
                       "give both running_mean and running_var; only training can do without");
    if (arg[MOMENTUM].kind == TY_TENSOR && arg[MOMENTUM].tensor->rank > 0)
        return ty_require_rank(arg[MOMENTUM].tensor, 0, "momentum");
    if (!mean)
        return TY_OK;
    TY_TRY(ty_require_companion(x, mean, "running_mean", &x->size[1], 1));
    TY_TRY(ty_require_companion(x, var, "running_var", &x->size[1], 1));
    if (!arg[FROM_INPUT].integer)
        return TY_OK;
    TY_TRY(ty_require_writable(mean));
    return ty_require_writable(var);
}

static ty_value train_forward(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor, *statistics[STATISTICS] = {0};
    if (check_arguments(arg))
        return TY_DEFAULT;
    if (ty_numel(x) <= x->size[1]) {
        ty_note_failure(
            TY_ERR_SHAPE,
            "training needs more than one value for each channel, got %s; drop a last batch of one "
            "(drop_last = true), or call eval()",
            ty_describe(x).text);
        return TY_DEFAULT;
    }
    measure(arg, arg[RUNNING_MEAN].tensor != NULL, statistics);
    if (ty_failure())
        return TY_DEFAULT;
    ty_tensor *y = rescale(x, statistics[CENTER], statistics[GAIN], statistics[OFFSET]);
    return TY_RESULTS(y, statistics[CENTER], statistics[SCALE]);
}

static void train_backward(const ty_backward *call)
{
    enum { D_WEIGHT, D_BIAS, OF_G, OF_X, REST, SUMS };
    static ty_formula sum_up = {
        .name = "batch_norm_grad_sums",
        .inputs = "g x center scale weight folded",
        .outputs = "d_weight' d_bias' of_g' of_x' rest'",
        .body = "d_bias = sum(g); d_weight = sum(g * (x - center)) * scale; of_g = scale * weight; "
                "of_x = -of_g * scale * d_weight / count; rest = -of_g * d_bias / count - folded * center * "
                "of_x"};
    static ty_formula spread = {.name = "batch_norm_grad",
                                .inputs = "g x center of_g of_x rest",
                                .outputs = "d_x",
                                .body = "d_x = g * of_g + (x - center) * of_x + rest"};
    ty_tensor *x = call->arg[X].tensor, *g = call->grad[0], *sums[SUMS] = {0};
    if (!g)
        return;
    ty_tensor *statistics[STATISTICS] = {ty_detach(call->result[1]), ty_detach(call->result[2])};
    if (ty_needs_grad(x)) /* a second derivative must see the statistics move with x */
        measure(call->arg, false, statistics);
    ty_evaluation reduction = {TY_INPUTS(g, x, statistics[CENTER], statistics[SCALE],
                                         ty_tensor_or(per_channel(call->arg, WEIGHT), 1), folds_mean(x)),
                               .dtype = ty_math_dtype(x->dtype), .reduced = all_but_channels(x)};
    ty_evaluate(&sum_up, &reduction, sums);
    if (ty_failure())
        return;
    if (call->needs[WEIGHT])
        call->d[WEIGHT] = TY_RESHAPE(sums[D_WEIGHT], x->size[1]);
    if (call->needs[BIAS])
        call->d[BIAS] = TY_RESHAPE(sums[D_BIAS], x->size[1]);
    if (!call->needs[X])
        return;
    ty_value center = ty_tensor_or(folds_mean(x) ? NULL : statistics[CENTER], 0);
    ty_evaluation step = {TY_INPUTS(g, x, center, sums[OF_G], sums[OF_X], sums[REST]), .dtype = x->dtype,
                          .like = x};
    call->d[X] = ty_evaluate(&spread, &step, NULL);
}

/* Also serves an empty input, which has no statistics of its own. */
static ty_tensor *use_running_statistics(const ty_value *arg)
{
    static ty_formula formula = {.name = "batch_norm_coefficients",
                                 .inputs = "center variance weight bias eps folded",
                                 .outputs = "gain offset",
                                 .body = COEFFICIENTS};
    ty_tensor *x = arg[X].tensor, *center = per_channel(arg, RUNNING_MEAN), *coefficients[2] = {0};
    ty_dtype math = ty_math_dtype(x->dtype);
    center = center ? center : ty_full(x->device, math, NULL, 0, ty_real_value(0));
    ty_evaluation evaluation = {TY_INPUTS(center, ty_tensor_or(per_channel(arg, RUNNING_VAR), 1),
                                          ty_tensor_or(per_channel(arg, WEIGHT), 1),
                                          ty_tensor_or(per_channel(arg, BIAS), 0), arg[EPS], folds_mean(x)),
                                .dtype = math};
    ty_evaluate(&formula, &evaluation, coefficients);
    return ty_failure() ? ty_placeholder() : rescale(x, center, coefficients[0], coefficients[1]);
}

static bool measures_input(const ty_value *arg)
{
    return arg[FROM_INPUT].integer && ty_numel(arg[X].tensor) > 0;
}

static ty_tensor *batch_norm(const ty_value *arg)
{
    if (measures_input(arg))
        return ty_result(ty_invoke("batch_norm_training", arg, EPS + 1), 0);
    return check_arguments(arg) ? ty_placeholder() : use_running_statistics(arg);
}

/* The running statistics follow the mean, over the batch, of each sample's own. */
static void track_instances(const ty_value *arg, ty_dims positions)
{
    static ty_formula moments = {
        .name = "instance_norm_statistics",
        .inputs = "x",
        .outputs = "center' variance'",
        .body = "center = mean(x); variance = sum((x - center) * (x - center)) / (count - 1)"};
    static ty_formula blend = {.name = "running_average",
                               .inputs = "value old momentum",
                               .outputs = "new'",
                               .body = BLEND("new", "old", "mean(value)")};
    ty_tensor *x = ty_detach(arg[X].tensor), *each[2] = {0};
    ty_dtype math = ty_math_dtype(x->dtype);
    ty_evaluate(&moments, &(ty_evaluation){TY_INPUTS(x), .dtype = math, .reduced = positions}, each);
    for (int i = 0; i < 2 && !ty_failure(); i++) {
        ty_tensor *running = per_channel(arg, RUNNING_MEAN + i);
        ty_evaluation evaluation = {TY_INPUTS(each[i], running, arg[MOMENTUM]), .dtype = math, .reduced = 1U,
                                    .into = {running}};
        ty_evaluate(&blend, &evaluation, NULL);
    }
}

static ty_tensor *instance_norm(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor;
    if (check_arguments(arg))
        return ty_placeholder();
    if (!measures_input(arg))
        return use_running_statistics(arg);
    if (ty_product(x->size + 2, x->rank - 2) == 1)
        return ty_refuse(TY_ERR_SHAPE, "needs more than one position in each channel, got %s",
                         ty_describe(x).text);
    ty_dims positions = ty_all_dims(x->rank) & ~ty_all_dims(2);
    if (arg[RUNNING_MEAN].tensor)
        track_instances(arg, positions);
    return ty_standardize(x, positions, per_channel(arg, WEIGHT), per_channel(arg, BIAS), arg[EPS].real,
                          x->dtype);
}

#define ARGUMENTS(from_input) \
    "tensor x, tensor running_mean=none, tensor running_var=none, tensor weight=none, tensor bias=none, " \
    "bool " from_input ", operand momentum=0.1, real eps=1e-5"

const ty_operator ty_batch_norm_operators[] = {
    {.name = "batch_norm",
     .args = ARGUMENTS("training=false"),
     .flags = TY_FUNCTIONAL,
     .run = batch_norm,
     .doc = "Standardises each channel of [batch, channels, ...]. Training uses the batch's statistics and "
            "moves "
            "the running ones toward them by `momentum`; otherwise the running ones are used.",
     .example = "F.batch_norm(ty.randn(8, 3), ty.zeros(3), ty.ones(3), { training = true })"},
    {.name = "batch_norm_training",
     .args = ARGUMENTS("training=true"),
     .flags = TY_INTERNAL,
     .run_many = train_forward,
     .backward = train_backward,
     .saves = "x weight bias result2 result3",
     .returns = "tensor y, tensor center, tensor scale",
     .doc = "Batch norm on the batch's statistics, which it also returns. Only y has a gradient."},
    {.name = "instance_norm",
     .args = ARGUMENTS("use_input_stats=true"),
     .flags = TY_FUNCTIONAL,
     .run = instance_norm,
     .doc = "Standardises each channel of each sample of [batch, channels, ...].",
     .example = "F.instance_norm(ty.randn(2, 3, 4, 4))"},
    {0},
};
