/* What users do to a tensor's gradient. */
#include "autograd/tape.h"
#include "backend/samples.h"

static void forget_base(ty_tensor *x)
{
    if (x->history) {
        ty_release(x->history->base);
        x->history->base = NULL;
    }
}

ty_status ty_set_requires_grad(ty_tensor *x, bool required)
{
    if (required && !ty_is_inexact(x->dtype))
        return ty_fail(TY_ERR_DTYPE, "only float and complex tensors can require gradients, not %s",
                       ty_describe(x).text);
    if (ty_is_leaf(x)) {
        if (required)
            forget_base(x);
        x->requires_grad = required;
    } else if (!required) {
        return ty_fail(TY_ERR_GRADIENT,
                       "%s is the result of an operator, so its requires_grad is fixed; use "
                       ":detach()",
                       ty_describe(x).text);
    }
    return TY_OK;
}

static void tell_recorder(ty_tensor *x, bool replaced)
{
    ty_recorder *recorder = ty_this_thread()->recorder;
    if (recorder)
        recorder->grad_used(recorder, x, replaced);
}

ty_tensor *ty_grad_of(ty_tensor *x)
{
    ty_tensor *grad = x->history ? x->history->grad : NULL;
    if (grad && ty_settle(grad->storage))
        return NULL;
    tell_recorder(x, false);
    return grad;
}

static bool fits(const ty_tensor *grad, const ty_tensor *x)
{
    return grad->dtype == x->dtype && grad->device == x->device && ty_same_shape(&grad->view, &x->view);
}

ty_status ty_set_grad(ty_tensor *x, ty_tensor *grad)
{
    if (grad == x)
        return ty_fail(TY_ERR_GRADIENT, "a tensor cannot be its own gradient");
    if (grad && !fits(grad, x))
        return ty_fail(TY_ERR_GRADIENT, "%s on %s cannot be the gradient of %s on %s", ty_describe(grad).text,
                       grad->device->name, ty_describe(x).text, x->device->name);
    if (grad && ty_is_sample(grad) && x->storage)
        TY_TRY(ty_require_room(x->storage, ty_levels_of(grad->storage)));
    ty_history *history = ty_history_of(x);
    if (!history)
        return ty_failure();
    tell_recorder(x, true);
    ty_tensor *old = history->grad;
    history->grad = ty_retain(grad);
    ty_storage_is_for(grad ? grad->storage : NULL, TY_GRADIENTS);
    ty_release(old);
    return TY_OK;
}

ty_edge ty_observed_edge(ty_tensor *x)
{
    ty_edge edge = ty_edge_of(x);
    if (!edge.node)
        ty_note_failure(TY_ERR_GRADIENT, "%s does not require a gradient", ty_describe(x).text);
    else if (edge.node->output[edge.output].is_partial)
        ty_note_failure(
            TY_ERR_COMPILE,
            "the gradient of %s cannot be seen, since a compiled function returned it and computed "
            "another result from it; compile the parts before and after it as two functions",
            ty_describe(x).text);
    else
        edge.node->output[edge.output].is_observed = true;
    return ty_failure() ? (ty_edge){0} : edge;
}

static ty_slot *slot_of(ty_tensor *x)
{
    ty_edge edge = ty_observed_edge(x);
    return edge.node ? &edge.node->output[edge.output] : NULL;
}

ty_status ty_retain_grad(ty_tensor *x)
{
    ty_slot *slot = slot_of(x);
    if (slot && !slot->keeper)
        slot->keeper = x;
    return ty_failure();
}

uint64_t ty_add_hook(ty_tensor *x, ty_hook *hook)
{
    static _Atomic uint64_t last_number;
    ty_slot *slot = slot_of(x);
    if (!slot) {
        hook->release(hook);
        return 0;
    }
    ty_remove_hook(x, 0); /* frees those that were removed while they ran */
    ty_hook **end = &slot->hooks;
    while (*end)
        end = &(*end)->next;
    *end = hook;
    return hook->number = ++last_number;
}

void ty_remove_hook(ty_tensor *x, uint64_t number)
{
    ty_edge edge = x->history ? x->history->edge : (ty_edge){0};
    for (ty_hook **link = edge.node ? &edge.node->output[edge.output].hooks : NULL; link && *link;) {
        ty_hook *hook = *link;
        hook->is_removed |= hook->number == number;
        if (hook->is_removed && !edge.node->hooks_running) {
            *link = hook->next;
            hook->release(hook);
        } else {
            link = &hook->next;
        }
    }
}

ty_status ty_set_data(ty_tensor *x, const ty_tensor *data)
{
    if (ty_this_thread()->recorder)
        return ty_fail(TY_ERR_COMPILE,
                       "cannot replace a tensor's data inside a compiled function; write into "
                       "it with :copy_(value)");
    if (!ty_is_leaf(x) || (x->requires_grad && !ty_is_inexact(data->dtype)))
        return ty_fail(TY_ERR_GRADIENT, "cannot give %s the data %s: its gradient is being recorded",
                       ty_describe(x).text, ty_describe(data).text);
    if (ty_is_sample(data) && x->storage)
        TY_TRY(ty_require_room(x->storage, ty_levels_of(data->storage)));
    ty_storage *old = x->storage;
    x->view = data->view;
    x->device = data->device;
    x->is_copied_view = x->hides_base = false;
    ty_storage_retain(x->storage);
    ty_storage_release(old);
    if (x->role != TY_PLAIN)
        ty_storage_is_for(x->storage, TY_WEIGHTS);
    forget_base(x);
    ty_history *history = x->history;
    if (history && history->edge.node) {
        ty_slot *slot = history->edge.node->output;
        slot->view = x->view;
        slot->view.storage = NULL;
        slot->device = x->device;
        slot->since = ty_last_sequence();
    }
    return history && history->grad && !fits(history->grad, x) ? ty_set_grad(x, NULL) : TY_OK;
}
