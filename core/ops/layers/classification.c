/* Losses and metrics over class scores: [classes], [batch, classes] or [batch, classes, ...]. */
#include "ops/layers/classification.h"

#include "backend/host.h"
#include "dispatch/private.h"
#include "ops/geometry.h"

#include <string.h>

/* Sets `skipped`, and `chosen`, the label counted from 0. Skipped positions choose the first class. */
#define READ_LABEL \
    "skipped = target == ignored; chosen = label(where(skipped, origin, target), classes, origin); "
#define LABEL_INPUTS "#target #ignored #classes #origin "

/* Labels and scores brought to one rank. */
typedef struct {
    ty_tensor *scores, *labels;
    ty_tensor *class_numbers; /* 0, 1, ... along the classes */
    int64_t classes;
    int dim;
} labelled;

static int class_dim(const ty_tensor *scores)
{
    return scores->rank > 1;
}

static ty_status check_scores(const ty_tensor *scores, const ty_tensor *weight)
{
    TY_TRY(ty_require_float(scores, "input"));
    if (scores->rank == 0 || scores->size[class_dim(scores)] == 0)
        return ty_fail(TY_ERR_SHAPE, "input must be [batch, classes, ...] with at least one class, got %s",
                       ty_describe(scores).text);
    if (ty_needs_grad(weight))
        return ty_fail(TY_ERR_GRADIENT, "the class weights get no gradient; pass weight:detach()");
    return ty_require_companion(scores, weight, "weight", &scores->size[class_dim(scores)], 1);
}

static ty_status pair_up(ty_tensor *scores, ty_tensor *labels, const ty_tensor *weight, labelled *out)
{
    TY_TRY(check_scores(scores, weight));
    TY_TRY(ty_require_integer(labels, "target"));
    int dim = class_dim(scores);
    int64_t wanted[TY_MAX_RANK], spaced[TY_MAX_RANK];
    bool fits = labels->rank == scores->rank - 1;
    for (int d = 0, k = 0; d < scores->rank; d++) {
        spaced[d] = d == dim ? 1 : scores->size[d];
        if (d != dim) {
            fits = fits && labels->size[k] == spaced[d];
            wanted[k++] = spaced[d];
        }
    }
    if (!fits)
        return ty_fail(
            TY_ERR_SHAPE, "input %s has its classes in dimension %d and needs labels of shape %s, got %s%s",
            ty_describe(scores).text, dim + ty_origin(), ty_format_shape(wanted, scores->rank - 1).text,
            ty_describe(labels).text,
            scores->rank > 2 ? "; if the classes come last, flatten the dimensions before them" : "");
    *out = (labelled){scores, ty_reshape(labels, spaced, scores->rank),
                      ty_positions_along(0, scores->size[dim], dim, scores->rank), scores->size[dim], dim};
    return ty_failure();
}

/* Each label's class weight, or the number 1. */
static ty_value label_weights(const labelled *batch, const ty_value *arg)
{
    static ty_formula formula = {.name = "label_weights",
                                 .inputs = LABEL_INPUTS "weights #stride",
                                 .outputs = "share",
                                 .body = READ_LABEL "share = at(weights, chosen * stride)"};
    const ty_tensor *weight = arg[TY_CLASS_WEIGHT].tensor;
    if (!weight)
        return ty_real_value(1);
    ty_view first = weight->view;
    first.rank = 0;
    ty_evaluation evaluation = {TY_INPUTS(batch->labels, arg[TY_IGNORED], batch->classes, ty_origin(),
                                          ty_from_view(&first), weight->stride[0]),
                                .dtype = ty_math_dtype(batch->scores->dtype)};
    return ty_tensor_value(ty_evaluate(&formula, &evaluation, NULL));
}

/* What the summed loss is divided by. It depends on the labels alone, so the gradient need not wait for the
 * loss. */
static ty_value label_divisor(const labelled *batch, const ty_value *arg, ty_value shares)
{
    static ty_formula formula = {.name = "label_total",
                                 .inputs = "#target #ignored share",
                                 .outputs = "total'",
                                 .body = "total = sum(where(target == ignored, 0, share))"};
    if (arg[TY_REDUCTION].integer != TY_LOSS_MEAN)
        return ty_real_value(1);
    const ty_tensor *labels = batch->labels;
    if (shares.kind != TY_TENSOR && labels->dtype == TY_INT64 && ty_is_eager_on_host(labels) &&
        ty_numel(labels) > 0 && ty_numel(labels) <= 1024 && ty_is_contiguous(&labels->view)) {
        const int64_t *label = ty_view_data(&labels->view);
        int64_t counted = 0;
        for (int64_t i = ty_numel(labels); i-- > 0;)
            counted += label[i] != arg[TY_IGNORED].integer;
        return ty_real_value((double)counted);
    }
    ty_evaluation evaluation = {TY_INPUTS(batch->labels, arg[TY_IGNORED], shares),
                                .dtype = ty_math_dtype(batch->scores->dtype),
                                .reduced = ty_all_dims(batch->scores->rank)};
    return ty_tensor_value(ty_evaluate(&formula, &evaluation, NULL));
}

ty_value ty_loss_divisor(const ty_value *arg)
{
    labelled batch;
    if (pair_up(arg[TY_SCORES].tensor, arg[TY_TARGET].tensor, arg[TY_CLASS_WEIGHT].tensor, &batch))
        return ty_real_value(1);
    bool is_mean = arg[TY_REDUCTION].integer == TY_LOSS_MEAN;
    return is_mean ? label_divisor(&batch, arg, label_weights(&batch, arg)) : ty_real_value(1);
}

ty_tensor *ty_reduce_losses(ty_tensor *losses, const ty_value *arg, ty_value divisor, ty_dtype dtype)
{
    static ty_formula formula = {
        .name = "total_loss", .inputs = "x divisor", .outputs = "y'", .body = "y = sum(x) / divisor"};
    if (arg[TY_REDUCTION].integer == TY_LOSS_EACH)
        return ty_cast(ty_drop_dims(losses, 1U << class_dim(losses)), dtype);
    ty_evaluation evaluation = {TY_INPUTS(losses, divisor), .dtype = dtype,
                                .reduced = ty_all_dims(losses->rank)};
    return ty_drop_dims(ty_evaluate(&formula, &evaluation, NULL), evaluation.reduced);
}

static ty_tensor *reduce_losses(ty_tensor *losses, const ty_value *arg, ty_value divisor)
{
    return ty_reduce_losses(losses, arg, divisor, ty_precise_dtype(arg[TY_SCORES].tensor));
}

/* ---- Cross-entropy with labels ----
 *
 * No score is read out of turn, so a compiled step can write the gradient over the scores. */

#define ROW_FORMULA(smoothed_loss, smoothed_mass) \
    { \
        .name = "cross_entropy", .inputs = "x " LABEL_INPUTS "#class share divisor smoothing weight", \
        .outputs = "loss' top' factor' pull' spread'", \
        .body = READ_LABEL "top = amax(x); z = sum(exp(x - top)); hard = (1 - smoothing) * share; " \
                           "own = sum(where(class == chosen, x, 0)); loss = where(skipped, 0, hard * " \
                           "(log(z) + (top - own))" smoothed_loss \
                           "); part = where(skipped, 0, 1 / divisor); factor = part * (hard" smoothed_mass \
                           ") / z; pull = part * hard; spread = part * smoothing / count" \
    }

static ty_value class_weights(const ty_value *arg)
{
    const ty_tensor *scores = arg[TY_SCORES].tensor;
    return ty_tensor_or(ty_vector_along(arg[TY_CLASS_WEIGHT].tensor, class_dim(scores), scores->rank), 1);
}

void ty_score_rows(const ty_value *arg, ty_value divisor, ty_tensor **row)
{
    static ty_formula sharp = ROW_FORMULA("", "");
    static ty_formula smoothed = ROW_FORMULA(
        " + smoothing * (mean(weight) * log(z) + mean(weight * (top - x)))", " + smoothing * mean(weight)");
    labelled batch;
    if (pair_up(arg[TY_SCORES].tensor, arg[TY_TARGET].tensor, arg[TY_CLASS_WEIGHT].tensor, &batch))
        return;
    ty_evaluation evaluation = {TY_INPUTS(batch.scores, batch.labels, arg[TY_IGNORED], batch.classes,
                                          ty_origin(), batch.class_numbers, label_weights(&batch, arg),
                                          divisor, arg[TY_SMOOTHING], class_weights(arg)),
                                .dtype = ty_math_dtype(batch.scores->dtype), .reduced = 1U << batch.dim};
    memcpy((void *)evaluation.into, (void *)row, TY_ROW_RESULTS * sizeof(ty_tensor *));
    ty_evaluate(arg[TY_SMOOTHING].real > 0 ? &smoothed : &sharp, &evaluation, row);
}

static ty_value labels_forward(const ty_value *arg)
{
    ty_tensor *row[TY_ROW_RESULTS] = {0};
    ty_value divisor = ty_loss_divisor(arg);
    ty_score_rows(arg, divisor, row);
    if (ty_failure())
        return TY_DEFAULT;
    row[TY_ROW_LOSS] = reduce_losses(row[TY_ROW_LOSS], arg, divisor);
    return ty_results(row, TY_ROW_RESULTS);
}

/* The same values, but moving with the scores as 1 / z does, for a second derivative. */
static ty_tensor *moving_factor(const labelled *batch, ty_tensor *top, ty_tensor *factor)
{
    static ty_formula formula = {.name = "cross_entropy_factor",
                                 .inputs = "x top factor",
                                 .outputs = "y'",
                                 .body = "z = sum(exp(x - top)); y = factor * detach(z) / z"};
    ty_evaluation evaluation = {TY_INPUTS(batch->scores, top, factor), .dtype = factor->dtype,
                                .reduced = 1U << batch->dim};
    return ty_evaluate(&formula, &evaluation, NULL);
}

#define ROW_GRADIENT(smoothed_part) \
    { \
        .name = "cross_entropy_grad", .inputs = "x g top factor pull #class #target #origin spread weight", \
        .outputs = "d_x", \
        .body = \
            "d_x = exp(x - top) * (g * factor) - where(class == target - origin, g * pull, 0)" smoothed_part \
    }

ty_tensor *ty_scores_gradient(const ty_value *arg, int64_t first_class, ty_tensor *g, ty_tensor *const *row,
                              ty_tensor *into)
{
    static ty_formula sharp = ROW_GRADIENT("");
    static ty_formula smoothed = ROW_GRADIENT(" - g * spread * weight");
    labelled batch;
    if (pair_up(arg[TY_SCORES].tensor, arg[TY_TARGET].tensor, NULL, &batch))
        return ty_placeholder();
    ty_tensor *top = ty_detach(row[TY_ROW_TOP]), *factor = ty_detach(row[TY_ROW_FACTOR]);
    if (ty_needs_grad(batch.scores))
        factor = moving_factor(&batch, top, factor);
    if (arg[TY_REDUCTION].integer == TY_LOSS_EACH)
        g = ty_reshape(g, top->size, top->rank);
    ty_tensor *classes = ty_positions_along(first_class, batch.classes, batch.dim, batch.scores->rank);
    ty_evaluation evaluation = {TY_INPUTS(batch.scores, g, top, factor, ty_detach(row[TY_ROW_PULL]), classes,
                                          batch.labels, ty_origin(), ty_detach(row[TY_ROW_SPREAD]),
                                          class_weights(arg)),
                                .dtype = batch.scores->dtype, .into = {into}};
    return ty_evaluate(arg[TY_SMOOTHING].real > 0 ? &smoothed : &sharp, &evaluation, NULL);
}

static void labels_backward(const ty_backward *call)
{
    if (call->grad[TY_ROW_LOSS])
        call->d[TY_SCORES] = ty_scores_gradient(call->arg, 0, call->grad[TY_ROW_LOSS], call->result, NULL);
}

static ty_tensor *cross_entropy_with_probabilities(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "cross_entropy",
        .inputs = "x t weight smoothing",
        .outputs = "loss'",
        .body = "shifted = x - detach(amax(x)); surprise = log(sum(exp(shifted))) - shifted; "
                "wanted = weight * (t * (1 - smoothing) + smoothing / count); loss = sum(wanted * surprise)",
        .grad = "d_x = g * (exp(-surprise) * sum(wanted) - wanted); d_t = g * weight * (1 - smoothing) * "
                "surprise"};
    ty_tensor *x = arg[TY_SCORES].tensor;
    if (check_scores(x, arg[TY_CLASS_WEIGHT].tensor))
        return ty_placeholder();
    if (arg[TY_IGNORED].integer >= 0)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "ignore_index needs class labels, but the target holds probabilities");
    ty_evaluation evaluation = {TY_INPUTS(x, arg[TY_TARGET], class_weights(arg), arg[TY_SMOOTHING]),
                                .dtype = ty_math_dtype(x->dtype), .reduced = 1U << class_dim(x)};
    ty_tensor *losses = ty_evaluate(&formula, &evaluation, NULL);
    int64_t divisor = arg[TY_REDUCTION].integer == TY_LOSS_MEAN ? ty_numel(losses) : 1;
    return reduce_losses(losses, arg, ty_real_value((double)divisor));
}

static ty_tensor *cross_entropy(const ty_value *arg)
{
    const ty_tensor *x = arg[TY_SCORES].tensor, *target = arg[TY_TARGET].tensor;
    if (ty_require_fraction(arg[TY_SMOOTHING].real, "label_smoothing") ||
        check_scores(x, arg[TY_CLASS_WEIGHT].tensor))
        return ty_placeholder();
    if (ty_is_float(target->dtype) && ty_same_shape(&x->view, &target->view))
        return cross_entropy_with_probabilities(arg);
    return ty_result(ty_invoke("cross_entropy_with_labels", arg, TY_LABEL_ARGUMENTS), TY_ROW_LOSS);
}

/* The arguments are scores, their labels at the same rank, the ignored label, and each label's weight. */
static ty_tensor *pick_losses(const ty_value *arg)
{
    static ty_formula formula = {"nll_loss", "x " LABEL_INPUTS "#stride share", "loss",
                                 READ_LABEL "loss = where(skipped, 0, -at(x, chosen * stride) * share)"};
    const ty_tensor *x = arg[0].tensor;
    int dim = class_dim(x);
    ty_evaluation evaluation = {TY_INPUTS(ty_first_along(x, 1U << dim), arg[1], arg[2], x->size[dim],
                                          ty_origin(), x->stride[dim], arg[3]),
                                ty_math_dtype(x->dtype)};
    return ty_evaluate(&formula, &evaluation, NULL);
}

/* The gradient as zeros, with one element of each row written over. It is outside the tape. */
static ty_tensor *put_gradients(const ty_value *arg, ty_tensor *g)
{
    static ty_formula formula = {"nll_loss_grad", "g " LABEL_INPUTS "#stride share", "y",
                                 READ_LABEL "put(y, chosen * stride, where(skipped, 0, -g * share))"};
    const ty_tensor *x = arg[0].tensor;
    int dim = class_dim(x);
    ty_tensor *d = ty_full(x->device, x->dtype, x->size, x->rank, TY_VALUE(0));
    if (ty_failure())
        return d;
    ty_evaluation evaluation = {
        TY_INPUTS(g, arg[1], arg[2], x->size[dim], ty_origin(), d->stride[dim], arg[3]), x->dtype,
        .into = {ty_first_along(d, 1U << dim)}};
    ty_evaluate(&formula, &evaluation, NULL);
    return d;
}

static void pick_losses_backward(const ty_backward *call)
{
    static ty_formula formula = {"nll_loss_grad", "g #target #ignored #label share", "y",
                                 "y = where(label == target && target != ignored, -g * share, 0)"};
    const ty_value *arg = call->arg;
    const ty_tensor *x = arg[0].tensor;
    if (x->rank == 2 && x->size[1] >= 64 && x->stride[1] == 1 && ty_is_eager_on_host(call->grad[0]) &&
        ty_is_eager_on_host(arg[1].tensor) && arg[3].kind != TY_TENSOR && !ty_needs_grad(call->grad[0])) {
        call->d[0] = put_gradients(arg, call->grad[0]);
        return;
    }
    ty_tensor *labels = ty_positions_along(ty_origin(), x->size[class_dim(x)], class_dim(x), x->rank);
    ty_evaluation evaluation = {TY_INPUTS(call->grad[0], arg[1], arg[2], labels, arg[3]), x->dtype,
                                .like = x};
    call->d[0] = ty_evaluate(&formula, &evaluation, NULL);
}

/* An eager call reads one score of each row. A recording sums over the row, which fuses with its softmax. */
static ty_tensor *nll_loss(const ty_value *arg)
{
    static ty_private_operator picking = {
        {"nll_loss", "tensor input, tensor target, int ignored, operand share", .flags = TY_INTERNAL,
         .run = pick_losses, .backward = pick_losses_backward, .saves = "target share"}};
    static ty_formula formula = {.name = "nll_loss",
                                 .inputs = "x " LABEL_INPUTS "#class share",
                                 .outputs = "loss'",
                                 .body = READ_LABEL "hit = class == chosen && !skipped; "
                                                    "loss = sum(where(hit, -x * share, 0))",
                                 .grad = "d_x = where(class == target - origin && !skipped, -g * share, 0)"};
    labelled batch;
    if (pair_up(arg[TY_SCORES].tensor, arg[TY_TARGET].tensor, arg[TY_CLASS_WEIGHT].tensor, &batch))
        return ty_placeholder();
    ty_value shares = label_weights(&batch, arg);
    ty_evaluation evaluation = {TY_INPUTS(batch.scores, batch.labels, arg[TY_IGNORED], batch.classes,
                                          ty_origin(), batch.class_numbers, shares),
                                .dtype = ty_math_dtype(batch.scores->dtype), .reduced = 1U << batch.dim};
    ty_tensor *losses =
        ty_this_thread()->recorder
            ? ty_evaluate(&formula, &evaluation, NULL)
            : ty_result(TY_PRIVATE_OP(picking, batch.scores, batch.labels, arg[TY_IGNORED], shares), 0);
    return reduce_losses(losses, arg, label_divisor(&batch, arg, shares));
}

/* ---- Metrics ---- */

static ty_tensor *accuracy(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "accuracy",
        .inputs = "x #target #classes #origin #class #k",
        .outputs = "right'",
        .body = "chosen = label(target, classes, origin); own = sum(where(class == chosen, x, 0)); "
                "ahead = x > own || x != x || (x == own && class < chosen); "
                "right = real(own == own && sum(int(ahead)) < k)"};
    labelled batch;
    if (pair_up(ty_detach(arg[TY_SCORES].tensor), arg[TY_TARGET].tensor, NULL, &batch))
        return ty_placeholder();
    if (arg[2].integer < 1 || arg[2].integer > batch.classes)
        return ty_refuse(TY_ERR_ARGUMENT, "k must be from 1 to the %lld classes, got %lld",
                         (long long)batch.classes, (long long)arg[2].integer);
    ty_evaluation evaluation = {
        TY_INPUTS(batch.scores, batch.labels, batch.classes, ty_origin(), batch.class_numbers, arg[2]),
        .dtype = ty_math_dtype(batch.scores->dtype), .reduced = 1U << batch.dim};
    return TY_OP("mean", ty_evaluate(&formula, &evaluation, NULL));
}

static ty_tensor *confusion_matrix(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "confusion_matrix",
        .inputs = "#guess #target #classes #origin",
        .outputs = "counts",
        .body =
            "put_add(counts, label(target, classes, origin) * classes + label(guess, classes, origin), 1)"};
    ty_tensor *guess = arg[TY_SCORES].tensor, *target = arg[TY_TARGET].tensor;
    int64_t classes = arg[2].integer;
    labelled batch;
    if (ty_is_float(guess->dtype) && guess->rank > target->rank && !pair_up(guess, target, NULL, &batch)) {
        classes = arg[2].kind == TY_NONE ? batch.classes : classes;
        guess = TY_OP("argmax", guess, batch.dim);
    }
    if (ty_failure() || ty_require_integer(guess, "input") || ty_require_integer(target, "target"))
        return ty_placeholder();
    if (!ty_same_shape(&guess->view, &target->view))
        return ty_refuse(TY_ERR_SHAPE, "predicted labels %s and target %s differ in shape",
                         ty_describe(guess).text, ty_describe(target).text);
    if (classes < 1)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "num_classes must be given, and 1 or more, when the input is labels");
    ty_tensor *counts =
        ty_full(guess->device, TY_INT64, (int64_t[]){classes, classes}, 2, ty_integer_value(0));
    if (ty_failure())
        return counts;
    ty_view first = counts->view;
    first.rank = 0;
    ty_evaluation evaluation = {TY_INPUTS(guess, target, classes, ty_origin()), .dtype = TY_INT64,
                                .into = {ty_from_view(&first)}};
    ty_evaluate(&formula, &evaluation, NULL);
    return counts;
}

#define LOSS_ARGUMENTS \
    "tensor input, tensor target, tensor weight=none, *, int ignore_index=-100, mean|sum|none " \
    "reduction=mean"

const ty_operator ty_classification_operators[] = {
    {.name = "cross_entropy",
     .args = LOSS_ARGUMENTS ", real label_smoothing=0",
     .flags = TY_FUNCTIONAL,
     .run = cross_entropy,
     .doc =
         "The loss of logits [batch, classes, ...] against integer labels [batch, ...], or against "
         "probabilities "
         "of the logits' shape. `weight` has a factor for each class. Labels equal to ignore_index count for "
         "nothing.",
     .example = "F.cross_entropy(ty.randn(3, 5), ty.tensor({ 1, 5, 2 }):long())"},
    {.name = "cross_entropy_with_labels",
     .args = LOSS_ARGUMENTS ", real label_smoothing=0",
     .flags = TY_INTERNAL,
     .run_many = labels_forward,
     .backward = labels_backward,
     .saves = "input target weight result2 result3 result4 result5",
     .returns = "tensor loss, tensor top, tensor factor, tensor pull, tensor spread",
     .doc = "Cross-entropy, and the terms of each row's gradient. Only the loss has a gradient."},
    {.name = "nll_loss",
     .args = LOSS_ARGUMENTS,
     .flags = TY_FUNCTIONAL,
     .run = nll_loss,
     .doc = "Minus the log-probability of each label: cross_entropy after log_softmax has been taken.",
     .example = "F.nll_loss(ty.randn(3, 5):log_softmax(2), ty.tensor({ 1, 5, 2 }):long())"},
    {.name = "accuracy",
     .args = "tensor input, tensor target, int k=1",
     .flags = TY_FUNCTIONAL,
     .run = accuracy,
     .doc = "The share of labels that are among their sample's k best scores. Of equal scores the first is "
            "better.",
     .example = "F.accuracy(ty.randn(3, 5), ty.tensor({ 1, 5, 2 }):long(), 2)"},
    {.name = "confusion_matrix",
     .args = "tensor input, tensor target, int num_classes=none",
     .flags = TY_FUNCTIONAL,
     .run = confusion_matrix,
     .doc = "int64 counts [true class, predicted class], from scores or from predicted labels.",
     .example = "F.confusion_matrix(ty.randn(3, 5), ty.tensor({ 1, 5, 2 }):long())"},
    {0},
};
