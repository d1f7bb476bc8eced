/* Where the tape meets the edge of a compiled function. A replay gives history only to results, so a gradient
 * that would enter through anything else that it wrote, or that an alias would hide, is an error. */
#include "autograd/views.h"
#include "compile/parts.h"

/* ---- Arguments ---- */

static void pass_on(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    d[0] = grad[0];
}

const ty_node_type ty_passing_node = {pass_on};

bool ty_is_view_of_leaf(const ty_tensor *argument)
{
    return ty_requires_grad(argument) && ty_is_leaf(ty_root_of(argument));
}

ty_node *ty_link_proxy(ty_tensor *proxy, ty_tensor *argument)
{
    ty_node *node =
        ty_requires_grad(argument) ? ty_connect(&ty_passing_node, "ty.compile", argument, proxy, 0) : NULL;
    if (node && ty_is_view_of_leaf(argument)) { /* the proxy must refuse the same writes */
        ty_tensor *leaf = ty_from_view(&proxy->view);
        if (!ty_failure() && !ty_set_requires_grad(leaf, true))
            proxy->history->base = ty_retain(leaf);
    }
    return node;
}

void ty_hand_over_leaves(ty_recording *r)
{
    for (int i = 0; i < r->arguments.count && !ty_failure(); i++) {
        ty_argument *argument = &r->arguments.at[i];
        ty_tensor *proxy = argument->tensor;
        if (argument->input < 0 || argument->twin < i || argument->requires_grad || !proxy->requires_grad ||
            !ty_is_leaf(proxy))
            continue;
        argument->becomes_leaf = true;
        argument->node = ty_retain_edge(ty_edge_of(proxy)).node;
        if (!argument->node || ty_set_requires_grad(argument->original, true))
            continue;
        ty_connect_output(argument->node, 0, argument->original);
        argument->node->output->keeper = ty_failure() ? NULL : argument->original;
    }
}

bool ty_hand_over_hooks(const ty_recording *r)
{
    bool found = false;
    for (int i = 0; i < r->arguments.count; i++) {
        const ty_argument *argument = &r->arguments.at[i];
        ty_slot *own = argument->node ? argument->node->output : NULL;
        found |= argument->becomes_leaf && own && own->hooks;
        if (!own || argument->becomes_leaf || !(own->hooks || own->keeper))
            continue;
        ty_edge edge = argument->node->input[0];
        ty_hook **end = &edge.node->output[edge.output].hooks;
        while (*end)
            end = &(*end)->next;
        *end = own->hooks;
        if (own->keeper)
            ty_retain_grad(argument->original);
        own->hooks = NULL;
        own->keeper = NULL;
        found = true;
    }
    return found;
}

void ty_note_saved_tensor(ty_recorder *recorder, ty_node *node, int index)
{
    ty_recording *r = (ty_recording *)recorder;
    const ty_buffer *buffer = ty_find_buffer(&r->replay.graph, node->saved[index].view.storage);
    int input = buffer && !buffer->planned && !buffer->storage->data ? ty_input_number(r, buffer) : -1;
    ty_saved_argument *added = input < 0 ? NULL : TY_ADD(r->saved_arguments);
    if (added)
        *added = (ty_saved_argument){ty_retain_edge((ty_edge){node}).node, index, input};
}

void ty_redirect_saved_arguments(ty_recording *r)
{
    for (; r->saved_arguments.count > 0; r->saved_arguments.count--) {
        const ty_saved_argument *use = &r->saved_arguments.at[r->saved_arguments.count - 1];
        const ty_input *input = &r->inputs.at[use->input];
        ty_saved *saved = &use->node->saved[use->index];
        if (saved->view.storage && saved->version == ty_storage_version(saved->view.storage)) {
            ty_storage_release(saved->view.storage);
            saved->view.storage = ty_storage_retain(input->source);
            saved->view.offset += input->start / (int64_t)ty_dtype_size(saved->view.dtype);
            saved->version = ty_storage_version(input->source);
        }
        ty_release_node(use->node);
    }
}

static bool has_hooks(const ty_node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->output[i].hooks)
            return true;
    return false;
}

void ty_note_node(ty_recorder *recorder, const ty_node *node)
{
    ty_recording *r = (ty_recording *)recorder;
    if (!node->type || node->sequence > r->first_sequence)
        return;
    r->uses_older_history = true;
    /* A view's node is the same for as long as its base's is. Any other can be used up or spoiled. */
    r->is_single_use |= node->type == &ty_passing_node || node->saved_count > 0 || has_hooks(node);
}

/* ---- Aliases: a proxy has a storage and a history of its own, though the argument may share both ---- */

static bool has_new_history(const ty_recording *r, const ty_tensor *x)
{
    return ty_sequence_of(ty_root_of(x)) > r->first_sequence;
}

static bool overlaps(const ty_input *input, const ty_view *view)
{
    int64_t size = (int64_t)ty_dtype_size(view->dtype), start = view->offset * size;
    return view->storage == input->source && start < input->start + (int64_t)input->buffer->storage->bytes &&
           input->start < start + ty_span(view) * size;
}

void ty_note_write(ty_recording *r, const ty_storage *storage)
{
    const ty_storage *source = storage;
    for (int i = 0; i < r->inputs.count; i++)
        if (r->inputs.at[i].buffer->storage == storage)
            source = r->inputs.at[i].source;
    /* Backward must see that a value it saved was overwritten, under whichever name. */
    for (int i = 0; i < r->inputs.count; i++)
        if (r->inputs.at[i].source == source) {
            r->writes_arguments = true;
            ty_storage_written(r->inputs.at[i].source);
            ty_storage_written(r->inputs.at[i].buffer->storage);
        }
}

static bool misses_history(const ty_recording *r, const ty_tensor *x)
{
    int number = ty_proxy_number(r, ty_root_of(x));
    int own = number < 0 ? -1 : r->arguments.at[number].input;
    for (int i = 0; i < r->arguments.count; i++) {
        const ty_argument *other = &r->arguments.at[i];
        if (other->input >= 0 && other->tensor != ty_root_of(x) && has_new_history(r, other->tensor) &&
            (other->input == own || overlaps(&r->inputs.at[other->input], &x->view)))
            return true;
    }
    for (int i = 0; own >= 0 && i < r->guards.count; i++)
        if (overlaps(&r->inputs.at[own], &r->guards.at[i].view) && has_new_history(r, r->guards.at[i].tensor))
            return true;
    return false;
}

void ty_refuse_hidden_history(const ty_recording *r, const ty_tensor *x)
{
    if (r->writes_arguments && misses_history(r, x))
        ty_note_failure(
            TY_ERR_COMPILE,
            "an argument of the compiled function overlaps another tensor, and one of them was "
            "given values that need a gradient; pass a :clone() of it, or write them with :detach()");
}

/* ---- Barriers: without them, a gradient from outside would silently stop short ---- */

static void refuse_entering(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)grad, (void)needs, (void)d;
    ty_note_failure(
        TY_ERR_COMPILE,
        "a gradient cannot flow back into a compiled function through a tensor that it wrote into, or "
        "after its own backward pass; :detach() what it carries from call to call, or return the value");
}

static const ty_node_type barrier_node = {refuse_entering};

void ty_make_anchor(ty_recording *r)
{
    bool is_needed = false;
    for (int i = 0; i < r->guards.count; i++)
        is_needed |= r->guards.at[i].gains_history = has_new_history(r, r->guards.at[i].tensor);
    for (int i = 0; i < r->arguments.count; i++)
        is_needed |= r->arguments.at[i].gains_history;
    for (int i = 0; i < r->results.count; i++)
        is_needed |= r->results.at[i].requires_grad;
    ty_node *node = is_needed ? ty_new_node(&barrier_node, "ty.compile", r->guards.count, 1, 0, 0) : NULL;
    ty_tensor *anchor = node ? ty_empty(ty_cpu(), TY_FLOAT32, NULL, 0) : NULL;
    if (!anchor || ty_failure())
        return;
    for (int i = 0; i < r->guards.count; i++)
        ty_connect_input(node, i, r->guards.at[i].tensor);
    ty_connect_output(node, 0, anchor);
    r->anchor = ty_retain(anchor);
}

void ty_bar_backward(const ty_recording *r, ty_tensor *x, ty_tensor *const *arguments)
{
    ty_node *node = ty_new_node(&barrier_node, "ty.compile", r->arguments.count + 1, 1, 0, 0);
    if (!node)
        return;
    for (int i = 0; i <= r->arguments.count; i++)
        ty_connect_input(node, i, i < r->arguments.count ? arguments[i] : r->anchor);
    ty_connect_output(node, 0, x);
}

void ty_bar_written(const ty_recording *r, ty_tensor *const *arguments)
{
    for (int i = 0; i < r->guards.count; i++)
        if (r->guards.at[i].gains_history)
            ty_bar_backward(r, ty_root_of(r->guards.at[i].tensor), arguments);
    for (int i = 0; i < r->arguments.count; i++)
        if (r->arguments.at[i].gains_history)
            ty_bar_backward(r, ty_root_of(arguments[i]), arguments);
}
