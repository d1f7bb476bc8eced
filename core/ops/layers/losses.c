/* Losses that compare a prediction with a target of the same shape. */
#include "ops/layers/layers.h"

/* Every loss has the inputs x, t and divisor, then its own. `each` sets `loss`. */
typedef struct {
    ty_formula each, summed;
} loss_formulas;

#define LOSS(title, extra_inputs, each_loss, gradients) \
    { \
        {title, "x t divisor " extra_inputs, "y", each_loss "; y = loss", .grad = "h = g; " gradients}, \
            {title, "x t divisor " extra_inputs, "y'", each_loss "; y = sum(loss) / divisor", \
             .grad = "h = g / divisor; " gradients}, \
    }

static ty_status check_pair(const ty_tensor *x, const ty_tensor *target)
{
    if (!ty_same_shape(&x->view, &target->view))
        return ty_fail(TY_ERR_SHAPE,
                       "input %s and target %s differ in shape; reshape or expand one to the other's",
                       ty_describe(x).text, ty_describe(target).text);
    return ty_require_float(x, "input");
}

static ty_status check_weight(const ty_tensor *x, const ty_tensor *weight, const char *what)
{
    for (int d = 1; weight && d <= weight->rank; d++)
        if (d > x->rank || (ty_size(weight, -d) != 1 && ty_size(weight, -d) != ty_size(x, -d)))
            return ty_fail(TY_ERR_SHAPE, "%s %s does not broadcast to input %s", what,
                           ty_describe(weight).text, ty_describe(x).text);
    return TY_OK;
}

/* arg[0] and arg[1] are the input and the target. Unused extras are TY_DEFAULT. */
static ty_tensor *compare(loss_formulas *formulas, const ty_value *arg, ty_value reduction, ty_value extra,
                          ty_value second_extra)
{
    ty_tensor *x = arg[0].tensor, *target = arg[1].tensor;
    if (check_pair(x, target))
        return ty_placeholder();
    int64_t divisor = reduction.integer == TY_LOSS_MEAN         ? ty_numel(x)
                      : reduction.integer == TY_LOSS_BATCH_MEAN ? ty_size(x, 0)
                                                                : 1;
    bool each = reduction.integer == TY_LOSS_EACH;
    ty_evaluation evaluation = {TY_INPUTS(x, target, (double)divisor, extra, second_extra),
                                .dtype = ty_promote(ty_precise_dtype(x), target->dtype),
                                .reduced = each ? 0 : ty_all_dims(x->rank)};
    evaluation.input_count -= (extra.kind == TY_NONE) + (second_extra.kind == TY_NONE);
    return ty_drop_dims(ty_evaluate(each ? &formulas->each : &formulas->summed, &evaluation, NULL),
                        evaluation.reduced);
}

static ty_tensor *mse_loss(const ty_value *arg)
{
    static loss_formulas formulas =
        LOSS("mse_loss", "", "gap = x - t; loss = gap * gap", "d_x = 2 * h * gap; d_t = -d_x");
    return compare(&formulas, arg, arg[2], TY_DEFAULT, TY_DEFAULT);
}

static ty_tensor *l1_loss(const ty_value *arg)
{
    static loss_formulas formulas =
        LOSS("l1_loss", "", "gap = x - t; loss = abs(gap)", "d_x = h * ((gap > 0) - (gap < 0)); d_t = -d_x");
    return compare(&formulas, arg, arg[2], TY_DEFAULT, TY_DEFAULT);
}

/* A parabola up to `knee`, and beyond it a line of the given slope. */
static ty_tensor *bent_loss(const ty_value *arg, double knee, double slope)
{
    static loss_formulas formulas =
        LOSS("huber_loss", "knee slope",
             "gap = x - t; near = abs(gap) < knee; "
             "loss = slope * where(near, 0.5 * gap * gap / knee, abs(gap) - 0.5 * knee)",
             "d_x = h * slope * where(abs(gap) >= knee, (gap > 0) - (gap < 0), gap / knee); d_t = -d_x");
    return compare(&formulas, arg, arg[2], ty_real_value(knee), ty_real_value(slope));
}

static ty_tensor *smooth_l1_loss(const ty_value *arg)
{
    double beta = arg[3].real;
    if (!(beta >= 0))
        return ty_refuse(TY_ERR_ARGUMENT, "beta must be 0 or more, got %g", beta);
    return beta == 0 ? l1_loss(arg) : bent_loss(arg, beta, 1);
}

static ty_tensor *huber_loss(const ty_value *arg)
{
    double delta = arg[3].real;
    if (!(delta > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "delta must be above 0, got %g", delta);
    return bent_loss(arg, delta, delta);
}

static ty_tensor *binary_cross_entropy(const ty_value *arg)
{
    static loss_formulas formulas =
        LOSS("binary_cross_entropy", "weight",
             "valid = check(probability, int(x >= 0 && x <= 1 && t >= 0 && t <= 1), 0, 0); "
             "if_one = -max(log(x), -100); if_zero = -max(log1p(-x), -100); "
             "plain = t * if_one + (1 - t) * if_zero; loss = where(real(valid), weight * plain, nan)",
             "d_x = h * weight * (x - t) / max(x * (1 - x), 1e-12); d_t = h * weight * (if_one - if_zero); "
             "d_weight = h * plain");
    if (check_weight(arg[0].tensor, arg[2].tensor, "weight"))
        return ty_placeholder();
    return compare(&formulas, arg, arg[3], ty_tensor_or(arg[2].tensor, 1), TY_DEFAULT);
}

static ty_tensor *binary_cross_entropy_with_logits(const ty_value *arg)
{
    /* `tail` is written with `where`, because the derivatives of abs and max at 0 do not add up to a half. */
    static loss_formulas formulas =
        LOSS("binary_cross_entropy_with_logits", "weight boost",
             "low = x < 0; tail = log1p(exp(where(low, x, -x))); if_one = tail - where(low, x, 0); "
             "if_zero = tail + where(low, 0, x); plain = boost * t * if_one + (1 - t) * if_zero; loss = "
             "weight * plain",
             "d_x = h * weight * ((1 - t) * sigmoid(x) - boost * t * sigmoid(-x)); "
             "d_t = h * weight * (boost * if_one - if_zero); d_weight = h * plain; d_boost = h * weight * t "
             "* if_one");
    if (check_weight(arg[0].tensor, arg[2].tensor, "weight") ||
        check_weight(arg[0].tensor, arg[4].tensor, "pos_weight"))
        return ty_placeholder();
    return compare(&formulas, arg, arg[3], ty_tensor_or(arg[2].tensor, 1), ty_tensor_or(arg[4].tensor, 1));
}

static ty_tensor *kl_div(const ty_value *arg)
{
    static loss_formulas plain = LOSS("kl_div", "", "loss = where(t == 0, 0, t * log(t)) - t * x",
                                      "d_x = -h * t; d_t = h * (log(t) + 1 - x)");
    static loss_formulas logarithmic =
        LOSS("kl_div", "", "p = exp(t); loss = p * (t - x)", "d_x = -h * p; d_t = h * p * (t - x + 1)");
    return compare(arg[3].integer ? &logarithmic : &plain, arg, arg[2], TY_DEFAULT, TY_DEFAULT);
}

static ty_tensor *soft_margin_loss(const ty_value *arg)
{
    static loss_formulas formulas = LOSS("soft_margin_loss", "", "loss = softplus(-t * x)",
                                         "s = h * sigmoid(-t * x); d_x = -s * t; d_t = -s * x");
    return compare(&formulas, arg, arg[2], TY_DEFAULT, TY_DEFAULT);
}

static ty_tensor *multilabel_soft_margin_loss(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    bool averages_all = arg[3].integer == TY_LOSS_MEAN;
    ty_tensor *y = TY_OP("binary_cross_entropy_with_logits", x, arg[1], arg[2],
                         averages_all ? TY_LOSS_MEAN : TY_LOSS_EACH);
    y = averages_all ? y : TY_OP("mean", y, -1);
    return arg[3].integer == TY_LOSS_SUM ? TY_OP("sum", y) : y;
}

static ty_tensor *hinge_embedding_loss(const ty_value *arg)
{
    static loss_formulas formulas = LOSS("hinge_embedding_loss", "margin",
                                         "loss = where(t == -1, 0, x) + where(t == 1, 0, max(margin - x, 0))",
                                         "d_x = h * ((t != -1) - (t != 1 && x <= margin))");
    return compare(&formulas, arg, arg[3], arg[2], TY_DEFAULT);
}

static ty_tensor *margin_ranking_loss(const ty_value *arg)
{
    static loss_formulas formulas =
        LOSS("margin_ranking_loss", "order margin", "z = margin - order * (x - t); loss = max(z, 0)",
             "active = where(z >= 0, h, 0); d_t = active * order; d_x = -d_t; d_order = active * (t - x)");
    if (check_weight(arg[0].tensor, arg[2].tensor, "target"))
        return ty_placeholder();
    return compare(&formulas, arg, arg[4], arg[2], arg[3]);
}

static ty_tensor *poisson_nll_loss(const ty_value *arg)
{
#define STIRLING \
    "; large = full && t > 1; n = where(large, t, 1); loss = loss + where(large, n * log(n) - n + 0.5 * " \
    "log(6.283185307179586 * n), 0)"
#define STIRLING_SLOPE " + where(large, log(n) + 0.5 / n, 0))"
    static loss_formulas of_rate =
        LOSS("poisson_nll_loss", "full eps", "loss = x - t * log(x + eps)" STIRLING,
             "d_x = h * (1 - t / (x + eps)); d_t = h * (-log(x + eps)" STIRLING_SLOPE);
    static loss_formulas of_logarithm = LOSS("poisson_nll_loss", "full eps", "loss = exp(x) - t * x" STIRLING,
                                             "d_x = h * (exp(x) - t); d_t = h * (-x" STIRLING_SLOPE);
    return compare(arg[2].integer ? &of_logarithm : &of_rate, arg, arg[5], arg[3], arg[4]);
}

static ty_tensor *gaussian_nll_loss(const ty_value *arg)
{
    /* The gradient takes no notice that the variance was raised to eps. */
#define GAUSSIAN(constant) \
    LOSS("gaussian_nll_loss", "variance eps", \
         "v = where(variance < eps, variance - detach(variance) + eps, variance); gap = x - t;" \
         "loss = where(check(variance, !(variance < 0), 0, 0), 0.5 * (log(v) + gap * gap / v)" constant \
         ", nan)", \
         "d_x = h * gap / v; d_t = -d_x; d_variance = 0.5 * h * (1 - gap * gap / v) / v")
    static loss_formulas formulas[] = {GAUSSIAN(""), GAUSSIAN(" + 0.9189385332046728")};
    ty_value variance = arg[2];
    if (variance.kind == TY_TENSOR && variance.tensor->rank > 0 &&
        variance.tensor->rank == arg[0].tensor->rank - 1)
        variance = TY_VALUE(TY_OP("unsqueeze", variance, -1));
    if (variance.kind == TY_TENSOR && check_weight(arg[0].tensor, variance.tensor, "var"))
        return ty_placeholder();
    return compare(&formulas[arg[3].integer], arg, arg[5], variance, arg[4]);
}

#define PAIR "tensor input, tensor target, "
#define REDUCTION "*, mean|sum|none reduction=mean"

const ty_operator ty_losses_operators[] = {
    {.name = "mse_loss",
     .args = PAIR REDUCTION,
     .flags = TY_FUNCTIONAL,
     .run = mse_loss,
     .doc = "The squared difference.",
     .example = "F.mse_loss(ty.randn(4, 1), ty.zeros(4, 1))"},
    {.name = "l1_loss",
     .args = PAIR REDUCTION,
     .flags = TY_FUNCTIONAL,
     .run = l1_loss,
     .doc = "The absolute difference.",
     .example = "F.l1_loss(ty.randn(4), ty.zeros(4))"},
    {.name = "smooth_l1_loss",
     .args = PAIR REDUCTION ", real beta=1",
     .flags = TY_FUNCTIONAL,
     .run = smooth_l1_loss,
     .doc = "The absolute difference, rounded into a parabola within beta of zero.",
     .example = "F.smooth_l1_loss(ty.randn(4), ty.zeros(4), { beta = 0.5 })"},
    {.name = "huber_loss",
     .args = PAIR "mean|sum|none reduction=mean, real delta=1",
     .flags = TY_FUNCTIONAL,
     .run = huber_loss,
     .doc = "Half the squared difference within delta of zero, and a straight line beyond.",
     .example = "F.huber_loss(ty.randn(4), ty.zeros(4), { delta = 2 })"},
    {.name = "binary_cross_entropy",
     .args = PAIR "tensor weight=none, " REDUCTION,
     .flags = TY_FUNCTIONAL,
     .run = binary_cross_entropy,
     .doc = "Cross-entropy between probabilities of a yes-or-no outcome. Logarithms stop at -100.",
     .example = "F.binary_cross_entropy(ty.rand(4), ty.ones(4))"},
    {.name = "binary_cross_entropy_with_logits",
     .args = PAIR "tensor weight=none, " REDUCTION ", tensor pos_weight=none",
     .flags = TY_FUNCTIONAL,
     .run = binary_cross_entropy_with_logits,
     .doc = "binary_cross_entropy of sigmoid(input), exact for large logits. pos_weight scales the positive "
            "term.",
     .example = "F.binary_cross_entropy_with_logits(ty.randn(4), ty.ones(4))"},
    {.name = "kl_div",
     .args = PAIR "*, mean|sum|none|batchmean reduction=mean, bool log_target=false",
     .flags = TY_FUNCTIONAL,
     .run = kl_div,
     .doc =
         "target * (log(target) - input), for an input of log-probabilities. The reduction batchmean gives "
         "the Kullback-Leibler divergence; mean divides by every element.",
     .example =
         "F.kl_div(ty.randn(2, 4):log_softmax(2), ty.full({ 2, 4 }, 0.25), { reduction = \"batchmean\" })"},
    {"soft_margin_loss", PAIR REDUCTION, "log(1 + exp(-target * input)), for targets of 1 and -1.",
     .flags = TY_FUNCTIONAL, .run = soft_margin_loss,
     .example = "F.soft_margin_loss(ty.randn(2), ty.tensor({ 1, -1 }))"},
    {"multilabel_soft_margin_loss", PAIR "tensor weight=none, " REDUCTION,
     "binary_cross_entropy_with_logits, averaged over the classes in the last dimension.",
     .flags = TY_FUNCTIONAL, .run = multilabel_soft_margin_loss,
     .example = "F.multilabel_soft_margin_loss(ty.randn(1, 3), ty.tensor({ { 1, 0, 1 } }))"},
    {"hinge_embedding_loss", PAIR "real margin=1, " REDUCTION,
     "The input, a distance, where the target is 1, and what it lacks to `margin` where the target is -1.",
     .flags = TY_FUNCTIONAL, .run = hinge_embedding_loss,
     .example = "F.hinge_embedding_loss(ty.rand(2), ty.tensor({ 1, -1 }))"},
    {"margin_ranking_loss", "tensor input1, tensor input2, tensor target, real margin=0, " REDUCTION,
     "How far input1 fails to lead input2 by `margin` where the target is 1, and the reverse where it is -1.",
     .flags = TY_FUNCTIONAL, .run = margin_ranking_loss,
     .example = "F.margin_ranking_loss(ty.randn(2), ty.randn(2), ty.tensor({ 1, -1 }))"},
    {"poisson_nll_loss",
     PAIR "bool log_input=true, bool full=false, *, real eps=1e-8, mean|sum|none reduction=mean",
     "Minus the log-likelihood of counts, given their rates or the rates' logarithms. `full` adds Stirling's "
     "estimate of log(target!).",
     .flags = TY_FUNCTIONAL, .run = poisson_nll_loss,
     .example = "F.poisson_nll_loss(ty.randn(3), ty.tensor({ 0, 2, 5 }))"},
    {"gaussian_nll_loss", PAIR "operand var, bool full=false, real eps=1e-6, mean|sum|none reduction=mean",
     "Minus the log-likelihood of the target, given means and variances of at least eps. `var` may lack the "
     "last dimension. "
     "`full` adds the constant term.",
     .flags = TY_FUNCTIONAL, .run = gaussian_nll_loss,
     .example = "F.gaussian_nll_loss(ty.randn(4), ty.randn(4), ty.ones(4))"},
    {0},
};
