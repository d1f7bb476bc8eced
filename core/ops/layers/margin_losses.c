/* Losses that ask for a margin between distances or between scores. */
#include "ops/geometry.h"
#include "ops/layers/layers.h"

#define HINGE(z) "z = " z "; y = where(z < 0, 0, z)"

static ty_tensor *reduced(ty_tensor *losses, ty_value reduction, ty_dtype dtype)
{
    if (reduction.integer != TY_LOSS_EACH)
        losses = TY_OP(reduction.integer == TY_LOSS_MEAN ? "mean" : "sum", losses);
    return ty_cast(losses, dtype);
}

static ty_tensor *widened(ty_tensor *x)
{
    return ty_cast(x, ty_math_dtype(x->dtype));
}

static ty_tensor *triplet_margin_loss(const ty_value *arg)
{
    enum { ANCHOR, POSITIVE, NEGATIVE, MARGIN, P, EPS, SWAP, REDUCTION };
    static ty_formula formula = {"triplet_margin_loss", "near far margin", "y", HINGE("margin + near - far")};
    ty_tensor *anchor = arg[ANCHOR].tensor, *positive = arg[POSITIVE].tensor;
    if (anchor->rank != positive->rank || anchor->rank != arg[NEGATIVE].tensor->rank)
        return ty_refuse(TY_ERR_SHAPE, "anchor %s, positive %s and negative %s must have as many dimensions",
                         ty_describe(anchor).text, ty_describe(positive).text,
                         ty_describe(arg[NEGATIVE].tensor).text);
    ty_tensor *near = TY_OP("pairwise_distance", widened(anchor), positive, arg[P], arg[EPS]);
    ty_tensor *far = TY_OP("pairwise_distance", widened(anchor), arg[NEGATIVE], arg[P], arg[EPS]);
    if (arg[SWAP].integer)
        far = TY_OP("minimum", far,
                    TY_OP("pairwise_distance", widened(positive), arg[NEGATIVE], arg[P], arg[EPS]));
    ty_tensor *losses =
        ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(near, far, arg[MARGIN]), near->dtype}, NULL);
    return reduced(losses, arg[REDUCTION], ty_promote_values(arg, MARGIN + 1));
}

static ty_tensor *cosine_embedding_loss(const ty_value *arg)
{
    static ty_formula formula = {
        "cosine_embedding_loss", "a b t margin", "y'",
        "c = sum(a * b) * rsqrt(sum(a * a) + 1e-12) * rsqrt(sum(b * b) + 1e-12);"
        "y = where(sum(t == 1), 1 - c, where(sum(t == -1) && !(c < margin), c - margin, 0))"};
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor, *target = arg[2].tensor;
    if (target->rank > 1 || a->rank != target->rank + 1 || b->rank != a->rank)
        return ty_refuse(TY_ERR_SHAPE,
                         "needs two inputs [batch, features] and a target [batch], got %s, %s and %s",
                         ty_describe(a).text, ty_describe(b).text, ty_describe(target).text);
    ty_dtype dtype = ty_promote_values(TY_VALUES(a, b, 0.5), 3);
    ty_evaluation evaluation = {TY_INPUTS(a, b, TY_OP("unsqueeze", target, -1), arg[3]), ty_math_dtype(dtype),
                                1U << target->rank};
    return reduced(TY_OP("squeeze", ty_evaluate(&formula, &evaluation, NULL), -1), arg[4], dtype);
}

/* Scores as [batch, classes]. */
static ty_tensor *score_rows(ty_tensor *x, const ty_tensor *labels)
{
    if (ty_require_float(x, "input") || ty_require_integer(labels, "the target"))
        return ty_placeholder();
    if (x->rank > 2 || ty_size(x, -1) == 0)
        return ty_refuse(TY_ERR_SHAPE, "input must be [batch, classes] or [classes], got %s",
                         ty_describe(x).text);
    return TY_RESHAPE(x, ty_size(x, -2), ty_size(x, -1));
}

static ty_tensor *multi_margin_loss(const ty_value *arg)
{
    enum { INPUT, TARGET, P, MARGIN, WEIGHT, REDUCTION };
    static ty_formula formula = {
        "multi_margin_loss", "x weight margin #p #target #class #classes #origin", "y'",
        "own = class == label(target, classes, origin); z = margin - sum(where(own, x, 0)) + x;"
        "y = sum(where(own, weight, 0)) * mean(where(own || z <= 0, 0, where(p == 1, z, z * z)))"};
    ty_tensor *x = score_rows(arg[INPUT].tensor, arg[TARGET].tensor), *target = arg[TARGET].tensor;
    if (ty_failure() || ty_require_companion(x, arg[WEIGHT].tensor, "weight", x->size + 1, 1))
        return ty_placeholder();
    if (target->rank > 1 || ty_numel(target) != x->size[0])
        return ty_refuse(TY_ERR_SHAPE, "input %s needs one label a row, got %s", ty_describe(x).text,
                         ty_describe(target).text);
    if (arg[P].integer != 1 && arg[P].integer != 2)
        return ty_refuse(TY_ERR_ARGUMENT, "p must be 1 or 2, got %lld", (long long)arg[P].integer);
    ty_evaluation evaluation = {TY_INPUTS(x, ty_tensor_or(arg[WEIGHT].tensor, 1), arg[MARGIN], arg[P],
                                          TY_RESHAPE(target, x->size[0], 1),
                                          ty_positions_along(0, x->size[1], 1, 2), x->size[1], ty_origin()),
                                ty_math_dtype(x->dtype), 1U << 1};
    return reduced(ty_with_shape(ty_evaluate(&formula, &evaluation, NULL), ty_shape_of(target)),
                   arg[REDUCTION], x->dtype);
}

static ty_tensor *multilabel_margin_loss(const ty_value *arg)
{
    /* What follows the first negative label names a spare class. */
    static ty_formula listed = {
        "listed_labels", "#target #place #classes #origin", "y",
        "ended = place >= amin(where(target < 0, place, classes));"
        "y = origin + where(ended, classes, label(where(ended, origin, target), classes, origin))"};
    static ty_formula hinges = {"multilabel_margin_loss", "own times other other_times classes", "y'",
                                "z = 1 - own + other; y = sum(where(times == 0 || other_times != 0 || z <= "
                                "0, 0, times * z)) / classes"};
    ty_tensor *given = arg[0].tensor, *x = score_rows(given, arg[1].tensor);
    if (ty_failure() || !ty_same_shape(&given->view, &arg[1].tensor->view))
        return ty_refuse(TY_ERR_SHAPE, "indices %s must have the shape of input %s",
                         ty_describe(arg[1].tensor).text, ty_describe(given).text);
    int64_t batch = x->size[0], classes = x->size[1];
    ty_evaluation labels = {TY_INPUTS(ty_with_shape(arg[1].tensor, ty_shape_of(x)),
                                      ty_positions_along(0, classes, 1, 2), classes, ty_origin()),
                            TY_INT64, 1U << 1};
    ty_tensor *times =
        ty_full(x->device, ty_math_dtype(x->dtype), (int64_t[]){batch, classes + 1}, 2, TY_VALUE(0));
    times = TY_OP("narrow", TY_OP("scatter_add_", times, 1, ty_evaluate(&listed, &labels, NULL), 1), 1, 0,
                  classes);
    ty_evaluation pairs = {TY_INPUTS(TY_OP("unsqueeze", x, 2), TY_OP("unsqueeze", times, 2),
                                     TY_OP("unsqueeze", x, 1), TY_OP("unsqueeze", times, 1), classes),
                           times->dtype, 3U << 1};
    return reduced(ty_reshape(ty_evaluate(&hinges, &pairs, NULL), &batch, given->rank == 2), arg[2],
                   x->dtype);
}

#define REDUCTION "*, mean|sum|none reduction=mean"
#define LOSS .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT

const ty_operator ty_margin_losses_operators[] = {
    {"triplet_margin_loss",
     "tensor anchor, tensor positive, tensor negative, real margin=1, real p=2, real eps=1e-6, bool "
     "swap=false, " REDUCTION,
     "By how much the anchor fails to be `margin` nearer to the positive than to the negative. With `swap`, "
     "the "
     "negative's distance from the positive counts if it is smaller.",
     LOSS, .run = triplet_margin_loss,
     .example = "F.triplet_margin_loss(ty.randn(4, 8), ty.randn(4, 8), ty.randn(4, 8))"},
    {"cosine_embedding_loss", "tensor input1, tensor input2, tensor target, real margin=0, " REDUCTION,
     "1 less the rows' cosine where the target is 1, and the cosine's excess over `margin` where it is -1.",
     LOSS, .run = cosine_embedding_loss,
     .example = "F.cosine_embedding_loss(ty.randn(2, 8), ty.randn(2, 8), ty.tensor({ 1, -1 }))"},
    {"multi_margin_loss",
     "tensor input, tensor target, int p=1, real margin=1, tensor weight=none, " REDUCTION,
     "The mean over the classes of how far, to the power p, the label's score fails to lead theirs by "
     "`margin`.",
     LOSS, .run = multi_margin_loss,
     .example = "F.multi_margin_loss(ty.randn(2, 5), ty.tensor({ 1, 5 }):long())"},
    {"multilabel_margin_loss", "tensor input, tensor indices, " REDUCTION,
     "multi_margin_loss for several labels a row, which `indices` lists up to its first negative number.",
     LOSS, .run = multilabel_margin_loss,
     .example = "F.multilabel_margin_loss(ty.randn(4), ty.tensor({ 1, 3, -1, -1 }):long())"},
    {0},
};
