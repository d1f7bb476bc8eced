/* Whether a call would record the same again. */
#include "compile/parts.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define FEW_ARGUMENTS 64

bool ty_is_passed_itself(const ty_tensor *x)
{
    ty_edge edge = x->history ? x->history->edge : (ty_edge){0};
    bool keeps_grad = edge.node && edge.node->output[edge.output].keeper == x;
    return x->role == TY_PARAMETER || ty_peek_grad(x) || keeps_grad || (ty_requires_grad(x) && ty_is_leaf(x));
}

void ty_group_arguments(ty_tensor *const *arguments, int count, ty_extent *extents)
{
    ty_index firsts = {0}; /* of many arguments, the first with each storage */
    for (int i = 0; i < count; i++) {
        const ty_tensor *x = arguments[i];
        int first_alike = count > FEW_ARGUMENTS ? ty_index_get(&firsts, x->storage) : 0;
        if (first_alike < 0)
            ty_index_put(&firsts, x->storage, first_alike = i);
        int64_t size = (int64_t)ty_dtype_size(x->dtype);
        ty_extent *own = &extents[i];
        *own =
            (ty_extent){x->offset * size, x->offset * size + ty_bytes_for(x->dtype, ty_span(&x->view)), i, i};
        for (int k = first_alike; k < i; k++) {
            own->twin = arguments[k] == x ? extents[k].twin : own->twin;
            const ty_extent other = extents[k];
            if (arguments[k]->storage != x->storage || other.first == own->first || other.end <= own->start ||
                own->end <= other.start || ty_is_passed_itself(x) || ty_is_passed_itself(arguments[k]))
                continue;
            ty_extent both = {TY_MIN(own->start, other.start), TY_MAX(own->end, other.end),
                              TY_MIN(own->first, other.first)};
            for (int member = 0, first = own->first; member <= i; member++)
                if (extents[member].first == first || extents[member].first == other.first) {
                    both.twin = extents[member].twin;
                    extents[member] = both;
                }
        }
    }
    ty_index_free(&firsts);
}

bool ty_meets_captured(const ty_recording *recording, const ty_input *input)
{
    const ty_buffer *captured = ty_find_buffer(&recording->replay.graph, input->source);
    return captured && (input->written || ty_is_written(captured));
}

TY_PRINTF(2, 3) static bool differs(ty_phrase *why, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    if (why)
        vsnprintf(why->text, sizeof why->text, format, args);
    va_end(args);
    return false;
}

static bool same_layout(const ty_view *a, const ty_view *b)
{
    return a->dtype == b->dtype && ty_same_shape(a, b) && ty_has_strides(a, b->stride);
}

static bool modes_fit(const ty_recording *r, ty_phrase *why)
{
    const ty_modes *modes = &ty_this_thread()->modes;
    const char *changed = modes->grad != r->modes.grad                    ? "the gradient mode"
                          : modes->autocast != r->modes.autocast          ? "autocast"
                          : ty_settings.tf32 != r->tf32                   ? "set_tf32"
                          : ty_settings.deterministic != r->deterministic ? "set_deterministic"
                                                                          : NULL;
    return !changed || differs(why, "%s changed", changed);
}

static bool argument_fits(ty_recording *r, ty_tensor *x, int i, ty_phrase *why)
{
    const ty_argument *was = &r->arguments.at[i];
    const ty_extent *extent = &r->extents[i];
    if (x->dtype != was->view.dtype || !ty_same_shape(&x->view, &was->view))
        return why && differs(why, "tensor argument %d changed from %s%s to %s", i + 1,
                              ty_dtype_name(was->view.dtype),
                              ty_format_shape(was->view.size, was->view.rank).text, ty_describe(x).text);
    if (x->device != was->device)
        return differs(why, "tensor argument %d moved from %s to %s", i + 1, was->device->name,
                       x->device->name);
    if (!ty_has_strides(&x->view, was->view.stride))
        return differs(why, "the strides of tensor argument %d changed", i + 1);
    if (ty_requires_grad(x) != was->requires_grad)
        return differs(why, "requires_grad of tensor argument %d changed", i + 1);
    if (was->input < 0 ? x != was->tensor : ty_is_passed_itself(x))
        return differs(why, "tensor argument %d is another tensor that collects a gradient", i + 1);
    if (was->input < 0)
        return true;
    if (extent->first != was->first || extent->twin != was->twin ||
        x->offset - extent->start / (int64_t)ty_dtype_size(x->dtype) != was->view.offset)
        return differs(why, "tensor argument %d overlaps the others differently", i + 1);
    if ((x->role == TY_BUFFER) != was->is_buffer)
        return differs(why, "tensor argument %d is, or was, a buffer", i + 1);
    ty_input *input = &r->inputs.at[was->input];
    if (input->is_start_used && extent->start != input->pinned_start)
        return differs(why, "the storage offset of tensor argument %d changed", i + 1);
    input->source = x->storage;
    input->start = extent->start;
    bool is_refused = (input->written && (x->storage->read_only || x->is_copied_view)) ||
                      (was->gains_history && (x->hides_base || ty_is_view_of_leaf(x)));
    return !is_refused || differs(why, "tensor argument %d cannot be written", i + 1);
}

static bool has_moved(const ty_guard *guard)
{
    const ty_tensor *x = guard->tensor;
    return !ty_same_view(&x->view, &guard->view) || x->storage->data != guard->data;
}

static const char *change_of(const ty_recording *r, const ty_guard *guard)
{
    const ty_tensor *x = guard->tensor;
    if (has_moved(guard))
        return "was given other data";
    if (x->requires_grad != guard->required_grad || ty_requires_grad(x) != guard->needed_grad)
        return guard->needed_grad ? "was frozen" : "now needs a gradient";
    /* A backward pass that stopped short of a tensor's history does so whatever that has become. */
    uint64_t sequence = ty_sequence_of(ty_root_of(x));
    bool has_same_history =
        r->uses_older_history ? sequence == guard->sequence : !sequence == !guard->sequence;
    return has_same_history ? NULL : "has another history";
}

static bool guard_fits(const ty_recording *r, const ty_guard *guard, ty_phrase *why)
{
    const char *change = change_of(r, guard);
    return !change || (why && differs(why, "a captured %s %s", ty_describe(guard->tensor).text, change));
}

static bool gradient_fits(ty_recording *r, const ty_gradient_use *use, ty_phrase *why)
{
    if (!use->read || !use->owner) /* an argument with a gradient is passed itself */
        return true;
    const ty_tensor *grad = ty_peek_grad(use->owner);
    const char *change = NULL;
    if (!grad != !use->found)
        change = grad ? "now exists" : "is now nil";
    else if (grad && use->input < 0 && !ty_same_view(&grad->view, &use->before))
        change = "is another tensor";
    else if (grad && (!same_layout(&grad->view, &use->before) || grad->storage->read_only))
        change = "has other strides";
    if (change)
        return why && differs(why, "the gradient of %s %s", ty_describe(use->owner).text, change);
    if (grad && ty_settle(grad->storage))
        return false;
    if (use->input >= 0) {
        r->inputs.at[use->input].source = grad->storage;
        r->inputs.at[use->input].start = grad->offset * (int64_t)ty_dtype_size(grad->dtype);
    }
    return true;
}

static bool overlap(const ty_input *a, const ty_input *b)
{
    return a->source == b->source && a->start < b->start + (int64_t)b->buffer->storage->bytes &&
           b->start < a->start + (int64_t)a->buffer->storage->bytes;
}

static bool inputs_stay_apart(const ty_recording *r, ty_phrase *why)
{
    int of_arguments = 0;
    for (int i = 0; i < r->arguments.count; i++)
        of_arguments = TY_MAX(of_arguments, r->arguments.at[i].input + 1);
    for (int i = 0; i < r->inputs.count; i++) {
        const ty_input *input = &r->inputs.at[i];
        bool fits = input->pinned ? input->source == input->pinned && input->start == input->pinned_start
                                  : !ty_meets_captured(r, input);
        int others = i < of_arguments ? 0 : input->pinned ? i : of_arguments;
        for (int k = 0; fits && k < others; k++)
            fits = !overlap(input, &r->inputs.at[k]) || !(input->written || r->inputs.at[k].written);
        if (!fits)
            return differs(why, "an argument overlaps a captured tensor differently");
    }
    return true;
}

bool ty_recording_fits(ty_recording *r, ty_tensor *const *arguments, int count, ty_phrase *why)
{
    if (!r->is_ready || count != r->arguments.count)
        return differs(why, "the number of tensor arguments changed");
    for (int i = 0; i < count; i++)
        if (!arguments[i]->storage || !arguments[i]->storage->data)
            return differs(why, "tensor argument %d has no values", i + 1);
    ty_group_arguments(arguments, count, r->extents);
    bool fits = modes_fit(r, why);
    for (int i = 0; fits && i < count; i++)
        fits = argument_fits(r, arguments[i], i, why);
    for (int i = 0; fits && i < r->guards.count; i++)
        fits = guard_fits(r, &r->guards.at[i], why);
    for (int i = 0; fits && i < r->gradients.count; i++)
        fits = gradient_fits(r, &r->gradients.at[i], why);
    return fits && inputs_stay_apart(r, why);
}

bool ty_recording_is_single_use(const ty_recording *recording)
{
    return recording->is_single_use;
}

bool ty_recording_keeps_tape(const ty_recording *recording)
{
    return recording->keeps_tape;
}

bool ty_recording_is_stale(const ty_recording *recording)
{
    for (int i = 0; i < recording->guards.count; i++)
        if (has_moved(&recording->guards.at[i]))
            return true;
    return false;
}
