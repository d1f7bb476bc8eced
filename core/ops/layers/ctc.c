/* Connectionist temporal classification (Graves et al., 2006): the loss of a sequence of labels against
 * frames whose alignment with them is unknown. A path's states are the labels with a blank around each. */
#include "backend/samples.h"
#include "ops/geometry.h"
#include "ops/layers/layers.h"

enum { SCORES, TARGETS, FRAMES, LENGTHS, BLANK, REDUCTION, ZERO_INFINITY };

/* Each state's class, counted from 0: [batch, 2 * width + 1]. */
static ty_tensor *state_classes(ty_tensor *targets, ty_tensor *lengths, int64_t width, int64_t classes,
                                int64_t blank)
{
    static ty_formula formula = {
        "ctc_states", "#targets #stride #size #end #length #state #classes #blank #origin #rule", "y",
        "fits = check(count, end <= size, end, size); is_label = fits && state % 2 && state < 2 * length;"
        "own = at(targets, where(is_label, end - length + state / 2, 0) * stride);"
        "y = label(where(is_label, own, blank + origin), classes, origin) *"
        "    check(assertion, !is_label || own != blank + origin, rule, 0)"};
    int last = targets->rank - 1;
    int64_t size[] = {ty_numel(lengths), 2 * width + 1};
    if (width == 0)
        return ty_full(lengths->device, TY_INT64, size, 2, TY_VALUE(blank));
    ty_tensor *length = TY_OP("unsqueeze", lengths, 1), *end = last ? length : TY_OP("cumsum", length, 0);
    ty_evaluation evaluation = {
        TY_INPUTS(ty_first_along(targets, 1U << last), targets->stride[last], targets->size[last], end,
                  length, ty_positions_along(0, size[1], 1, 2), classes, blank, ty_origin(),
                  ty_assertion("a target is the blank, which by default is the first class")),
        TY_INT64, .into = {ty_empty(lengths->device, TY_INT64, size, 2)}};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *checked_lengths(const ty_tensor *scores, ty_tensor *lengths, const char *what, int64_t most)
{
    static ty_formula checked = {
        "ctc_lengths", "#length #most", "y",
        "y = where(check(count, length >= 0 && length <= most, length, most), length, 0)"};
    if (ty_require_integer(lengths, what) || ty_numel(lengths) != scores->size[1])
        return ty_refuse(TY_ERR_SHAPE, "%s must have one length for each of %lld sequences, got %lld", what,
                         (long long)scores->size[1], (long long)ty_numel(lengths));
    return ty_evaluate(&checked, &(ty_evaluation){TY_INPUTS(ty_flat(lengths), most), TY_INT64}, NULL);
}

/* A path ends in the last label or in the blank after it. */
static ty_tensor *losses_of(const ty_tensor *lattices, ty_tensor *frames, ty_tensor *states)
{
    static ty_formula formula = {"ctc_total", "lattice #frames #states #width", "y",
                                 "end = max(frames - 1, 0) * width + states - 1; a = at(lattice, end);"
                                 "b = where(states > 1, at(lattice, max(end - 1, 0)), -inf); top = max(a, b);"
                                 "y = where(frames == 0, where(states > 1, inf, 0), where(top == -inf, inf, "
                                 "-top - log1p(exp(-abs(a - b)))))"};
    ty_view starts = lattices->view;
    starts.rank = 1, starts.size[0] = lattices->size[1], starts.stride[0] = lattices->stride[1];
    ty_evaluation evaluation = {TY_INPUTS(ty_from_view(&starts), frames, states, lattices->size[3]),
                                lattices->dtype};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_value ctc_paths(const ty_value *arg)
{
    enum { LONGEST = BLANK + 1, BOTH_WAYS };
    static ty_formula count_states = {"ctc_states", "#length #width", "y", "y = 2 * min(length, width) + 1"};
    ty_tensor *x = arg[SCORES].tensor, *targets = arg[TARGETS].tensor;
    int64_t blank;
    if (x->rank != 3 || x->size[0] == 0 || targets->rank < 1 || targets->rank > 2 ||
        (targets->rank == 2 && targets->size[0] != x->size[1]))
        return TY_VALUE(ty_refuse(TY_ERR_SHAPE,
                                  "needs log_probs [frames, batch, classes], and targets [batch, length] or "
                                  "joined in a vector; got %s and %s",
                                  ty_describe(x).text, ty_describe(targets).text));
    if (ty_require_float(x, "log_probs") || ty_require_integer(targets, "targets") ||
        ty_check_position(arg[BLANK].integer, x->size[2], &blank))
        return TY_DEFAULT;
    ty_tensor *frames = checked_lengths(x, arg[FRAMES].tensor, "input_lengths", x->size[0]);
    ty_tensor *lengths = checked_lengths(x, arg[LENGTHS].tensor, "target_lengths", ty_size(targets, -1));
    /* A target that is longer than the frames has no path, and neither has this much of it. */
    int64_t width = TY_MIN(ty_size(targets, -1), x->size[0] + 1);
    width = arg[LONGEST].kind ? TY_MAX(TY_MIN(width, arg[LONGEST].integer), 0) : width;
    ty_tensor *classes = state_classes(targets, lengths, width, x->size[2], blank);
    ty_tensor *states =
        ty_evaluate(&count_states, &(ty_evaluation){TY_INPUTS(lengths, width), TY_INT64}, NULL);
    int64_t size[] = {1 + arg[BOTH_WAYS].integer, x->size[1], x->size[0], 2 * width + 1};
    ty_tensor *lattices = ty_empty(x->device, ty_math_dtype(x->dtype), size, 4);
    ty_operand operands[] = {ty_operand_of(ty_contiguous(ty_cast(x, lattices->dtype))),
                             ty_operand_of(classes), ty_operand_of(frames), ty_operand_of(states),
                             ty_operand_of(lattices)};
    ty_run(&(ty_task){.kernel = TY_KERNEL_CTC,
                      .device = x->device,
                      .name = "ctc",
                      .input_count = 4,
                      .output_count = 1,
                      .operand = operands});
    return ty_failure() ? TY_DEFAULT
                        : TY_RESULTS(losses_of(lattices, frames, states), lattices, classes, frames);
}

/* Each class's probability, less the share of the paths that pass through it. */
static void ctc_paths_backward(const ty_backward *b)
{
    static ty_formula probabilities = {
        "ctc_grad", "x g loss #frame #frames", "y",
        "y = where(frame >= frames || g == 0, 0, where(loss == inf, nan, g * exp(x)))"};
    static ty_formula shares = {"ctc_shares", "x g loss forward backward #class #stride", "y",
                                "both = forward + backward; share = exp(both - at(x, class * stride) + loss);"
                                "put_add(y, class, where(both == -inf || g == 0, 0, -g * share))"};
    ty_tensor *x = b->arg[0].tensor, *lattices = ty_transpose(b->result[1], 1, 2);
    if (!b->grad[0])
        return;
    ty_tensor *g = TY_OP("unsqueeze", b->grad[0], 1), *loss = TY_OP("unsqueeze", b->result[0], 1);
    ty_evaluation dense = {
        TY_INPUTS(x, g, loss, ty_positions_along(0, x->size[0], 0, 3), TY_OP("unsqueeze", b->result[3], 1)),
        loss->dtype, .into = {ty_empty(x->device, loss->dtype, x->size, 3)}};
    b->d[0] = ty_evaluate(&probabilities, &dense, NULL);
    if (ty_failure())
        return;
    ty_evaluation sparse = {TY_INPUTS(ty_first_along(x, 1U << 2), g, loss, TY_OP("select", lattices, 0, 0),
                                      TY_OP("select", lattices, 0, 1), b->result[2], x->stride[2]),
                            loss->dtype, .into = {ty_first_along(b->d[0], 1U << 2)}};
    ty_evaluate(&shares, &sparse, NULL);
}

static ty_tensor *lengths_on(ty_device *device, ty_value given)
{
    if (given.kind == TY_TENSOR)
        return ty_convert(given.tensor, device, given.tensor->dtype);
    return ty_from_host(device, TY_INT64, (int64_t[]){given.count}, 1, given.integers);
}

/* Joined targets' size says little of the longest, which is worth a wait where one is possible. */
static ty_value longest_target(const ty_value *arg)
{
    ty_value lengths = arg[LENGTHS];
    int64_t longest = 0;
    if (arg[TARGETS].tensor->rank != 1)
        return TY_DEFAULT;
    if (lengths.kind == TY_TENSOR)
        return ty_this_thread()->recorder || ty_is_sample(lengths.tensor) || !ty_numel(lengths.tensor) ||
                       !ty_is_integer(lengths.tensor->dtype)
                   ? TY_DEFAULT
                   : ty_item(TY_OP("amax", lengths));
    for (int i = 0; i < lengths.count; i++)
        longest = TY_MAX(longest, lengths.integers[i]);
    return TY_VALUE(longest);
}

static ty_tensor *ctc_loss(const ty_value *arg)
{
    static ty_formula finish = {
        "ctc_loss", "loss #length #averages #forgives", "y",
        "y = where(forgives && loss == inf, 0, loss) / where(averages, max(length, 1), 1)"};
    ty_tensor *x = arg[SCORES].tensor, *targets = arg[TARGETS].tensor,
              *lengths = lengths_on(x->device, arg[LENGTHS]);
    bool averages = arg[REDUCTION].integer == TY_LOSS_MEAN;
    ty_tensor *y = TY_OP("ctc_paths", x->rank == 2 ? TY_OP("unsqueeze", x, 1) : x,
                         ty_convert(targets, x->device, targets->dtype), lengths_on(x->device, arg[FRAMES]),
                         lengths, arg[BLANK], longest_target(arg), ty_needs_grad(x));
    y = ty_evaluate(&finish,
                    &(ty_evaluation){TY_INPUTS(y, ty_flat(lengths), averages, arg[ZERO_INFINITY]), y->dtype},
                    NULL);
    if (arg[REDUCTION].integer != TY_LOSS_EACH || x->rank == 2)
        y = TY_OP(averages ? "mean" : "sum", y);
    return ty_cast(y, ty_precise_dtype(x));
}

#define ARGS(kind) \
    "tensor log_probs, tensor targets, " kind " input_lengths, " kind " target_lengths, position blank=0, " \
    "mean|sum|none reduction=mean, bool zero_infinity=false"

const ty_operator ty_ctc_operators[] = {
    {"ctc_loss", ARGS("tensor"),
     "Minus the log-probability of the targets over all alignments with log_probs [frames, batch, classes], "
     "which "
     "must come from log_softmax. The targets are padded to [batch, length], or joined in a vector. The mean "
     "divides "
     "each loss by its target's length first. `zero_infinity` lets a target that cannot fit its frames count "
     "for nothing.",
     .flags = TY_FUNCTIONAL | TY_MIXES_DEVICES, .run = ctc_loss,
     .example =
         "F.ctc_loss(ty.randn(9, 2, 5):log_softmax(3), ty.randint(2, 5, { 2, 3 }), { 9, 7 }, { 3, 2 })"},
    {"ctc_loss", ARGS("ints"), "The same, with lists of lengths.", .flags = TY_FUNCTIONAL | TY_MIXES_DEVICES,
     .run = ctc_loss},
    {"ctc_paths",
     "tensor log_probs, tensor targets, tensor input_lengths, tensor target_lengths, position blank=0, "
     "int longest=none, bool both_ways=true",
     "The loss of each sequence, and what its gradient needs: the kernel's result, labels and frames.",
     .returns = "tensor loss, tensor lattices, tensor labels, tensor frames",
     .flags = TY_INTERNAL | TY_ONCE_DIFFERENTIABLE, .run_many = ctc_paths, .backward = ctc_paths_backward,
     .saves = "log_probs result result2 result3 result4"},
    {0},
};
