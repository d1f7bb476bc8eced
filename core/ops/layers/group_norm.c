/* Group norm, on [batch, groups, members, positions].
 *
 * In a channels-last image a group is a few elements of each pixel, too few to read at the speed of memory.
 * So sums are taken for each channel, over whole pixels, and a small step between combines those of a group.
 */
#include "ops/geometry.h"
#include "ops/layers/norms.h"

#define LARGE_INPUT (1 << 16) /* a smaller one does better in one kernel */

enum { X, WEIGHT, BIAS, EPS };
enum { CENTER, SCALE, GAIN, STATISTICS };
enum { BATCH = 1, MEMBERS = 1 << 2, POSITIONS = 1 << 3 };

/* Each channel gets a copy of its group's statistics, so that later loops run along all the channels. */
static void measure(const ty_value *arg, ty_tensor **statistics)
{
    static ty_formula moments = {.name = "group_norm_statistics",
                                 .inputs = "x early middle late",
                                 .outputs = "center' variance'",
                                 .body = TY_MOMENTS};
    static ty_formula combine = {
        .name = "group_norm_coefficients",
        .inputs = "own variance weight eps",
        .outputs = "center scale gain",
        .body = "center = mean(own); apart = own - center; "
                "scale = rsqrt(mean(variance + apart * apart) + eps); gain = scale * weight"};
    ty_tensor *x = arg[X].tensor, *own[2];
    ty_dtype math = ty_math_dtype(x->dtype);
    ty_evaluate(&moments, &(ty_evaluation){TY_INPUTS(x, TY_SAMPLES(x, POSITIONS)), math, POSITIONS}, own);
    ty_value weight = ty_tensor_or(arg[WEIGHT].tensor, 1);
    ty_evaluate(&combine, &(ty_evaluation){TY_INPUTS(own[0], own[1], weight, arg[EPS]), math, MEMBERS},
                statistics);
}

static ty_value forward(const ty_value *arg)
{
    static ty_formula rescale = {.name = "group_norm",
                                 .inputs = "x center gain bias",
                                 .outputs = "y",
                                 .body = "y = (x - center) * gain + bias"};
    ty_tensor *x = arg[X].tensor, *statistics[STATISTICS];
    measure(arg, statistics);
    ty_evaluation evaluation = {
        TY_INPUTS(x, statistics[CENTER], statistics[GAIN], ty_tensor_or(arg[BIAS].tensor, 0)),
        .dtype = ty_math_dtype(x->dtype), .output_dtype = {ty_precise_dtype(x)}};
    ty_tensor *y = ty_evaluate(&rescale, &evaluation, NULL);
    return ty_failure() ? TY_DEFAULT : TY_RESULTS(y, statistics[CENTER], statistics[SCALE]);
}

static void backward(const ty_backward *call)
{
    static ty_formula sum_up = {.name = "group_norm_grad_sums",
                                .inputs = "g x center scale",
                                .outputs = "d_weight' d_bias'",
                                .body = "d_weight = sum(g * (x - center)) * scale; d_bias = sum(g)"};
    static ty_formula combine = {
        .name = "group_norm_grad_coefficients",
        .inputs = "d_weight d_bias scale weight positions",
        .outputs = "of_g of_x rest",
        .body = "of_g = scale * weight; of_x = -scale * scale * mean(d_weight * weight) / positions; "
                "rest = -scale * mean(d_bias * weight) / positions"};
    static ty_formula spread = {.name = "group_norm_grad",
                                .inputs = "g x center of_g of_x rest",
                                .outputs = "d_x",
                                .body = "d_x = g * of_g + (x - center) * of_x + rest"};
    static ty_formula total = {.name = "group_norm_grad_totals",
                               .inputs = "a b",
                               .outputs = "d_weight' d_bias'",
                               .body = "d_weight = sum(a); d_bias = sum(b)"};
    ty_tensor *x = call->arg[X].tensor, *g = call->grad[0], *sums[2], *totals[2], *of[3];
    if (!g)
        return;
    ty_dtype math = ty_math_dtype(x->dtype);
    ty_tensor *statistics[STATISTICS] = {ty_detach(call->result[1]), ty_detach(call->result[2])};
    if (ty_needs_grad(x)) /* a second derivative must see the statistics move with x */
        measure(call->arg, statistics);
    ty_tensor *center = statistics[CENTER], *scale = statistics[SCALE];
    ty_evaluate(&sum_up, &(ty_evaluation){TY_INPUTS(g, x, center, scale), math, POSITIONS, .like = x}, sums);
    if (call->needs[X]) {
        ty_value weight = ty_tensor_or(call->arg[WEIGHT].tensor, 1);
        ty_evaluate(&combine,
                    &(ty_evaluation){TY_INPUTS(sums[0], sums[1], scale, weight, x->size[3]), math, MEMBERS},
                    of);
        call->d[X] = ty_evaluate(
            &spread, &(ty_evaluation){TY_INPUTS(g, x, center, of[0], of[1], of[2]), x->dtype, .like = x},
            NULL);
    }
    if (call->needs[WEIGHT] || call->needs[BIAS])
        ty_evaluate(&total, &(ty_evaluation){TY_INPUTS(sums[0], sums[1]), math, BATCH}, totals);
    for (int i = WEIGHT; i <= BIAS; i++)
        if (call->needs[i])
            call->d[i] = ty_drop_dims(totals[i - WEIGHT], BATCH);
}

static ty_tensor *group_norm(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *weight = arg[2].tensor, *bias = arg[3].tensor;
    int64_t groups = arg[1].integer;
    if (ty_require_channels(x, weight, bias))
        return ty_placeholder();
    if (groups < 1 || x->size[1] % groups)
        return ty_refuse(TY_ERR_SHAPE, "the %lld channels of %s cannot form %lld equal groups",
                         (long long)x->size[1], ty_describe(x).text, (long long)groups);
    int64_t members = x->size[1] / groups;
    ty_tensor *grouped = TY_RESHAPE(x, x->size[0], groups, members, ty_product(x->size + 2, x->rank - 2));
    weight = weight ? TY_RESHAPE(weight, groups, members, 1) : NULL;
    bias = bias ? TY_RESHAPE(bias, groups, members, 1) : NULL;
    bool by_channel = groups > 1 && x->stride[1] == 1 && grouped->size[3] > 1 && ty_numel(x) >= LARGE_INPUT;
    ty_tensor *y =
        by_channel
            ? ty_result(ty_invoke("group_norm_by_channel", TY_VALUES(grouped, weight, bias, arg[4]), 4), 0)
            : ty_standardize(grouped, MEMBERS | POSITIONS, weight, bias, arg[4].real, ty_precise_dtype(x));
    return ty_reshape(y, x->size, x->rank);
}

const ty_operator ty_group_norm_operators[] = {
    {.name = "group_norm",
     .args = "tensor x, int num_groups, tensor weight=none, tensor bias=none, real eps=1e-5",
     .flags = TY_FUNCTIONAL,
     .run = group_norm,
     .doc = "Standardises each group of channels in each sample of [batch, channels, ...].",
     .example = "F.group_norm(ty.randn(2, 6, 4, 4), 3)"},
    {.name = "group_norm_by_channel",
     .args = "tensor x, tensor weight=none, tensor bias=none, real eps=1e-5",
     .flags = TY_INTERNAL,
     .run_many = forward,
     .backward = backward,
     .saves = "x weight result2 result3",
     .returns = "tensor y, tensor center, tensor scale",
     .doc = "Group norm of [batch, groups, members, positions], and its statistics. Only y has a gradient."},
    {0},
};
