/* One call of a recording. Results get memory of their own. Gradients stay in the arena, and move out only
 * if something still holds them when the next call is about to overwrite them. */
#include "autograd/views.h"
#include "compile/backward.h"

static ty_status move_out(ty_storage *shown)
{
    const void *data = shown->data;
    TY_TRY(ty_storage_allocate(shown));
    ty_copy_bytes(shown->device, shown->data, data, shown->bytes);
    shown->release(shown->owner);
    shown->release = NULL;
    return ty_failure();
}

static ty_status give_up(ty_export *export)
{
    if (export->shown->references > 1) {
        TY_TRY(ty_settle(export->shown));
        TY_TRY(move_out(export->shown));
    }
    ty_release_debt(export->shown->debt);
    export->shown->debt = NULL;
    ty_storage_release(export->shown);
    export->shown = NULL;
    return TY_OK;
}

static bool is_held_only_by(const ty_recording *r, const ty_gradient_use *use, bool owner)
{
    const ty_tensor *grad = use->after.tensor;
    owner = owner && use->owner && ty_peek_grad(use->owner) == grad;
    return grad->references == 1 + owner && !grad->history && !grad->requires_grad &&
           grad->storage == r->exports.at[use->after.export].shown;
}

/* An owner's reference does not count if the next call replaces the gradient unread. */
static bool is_untouched(const ty_recording *r, const ty_gradient_use *use)
{
    return is_held_only_by(r, use, !use->read);
}

static bool is_shown(const ty_gradient_use *use)
{
    return use->left && use->after.export >= 0 && use->after.tensor;
}

static void count_own_references(ty_recording *r, bool with_all_owners)
{
    for (int i = 0; i < r->exports.count; i++)
        r->exports.at[i].own_references = 1;
    for (int i = 0; i < r->gradients.count; i++) {
        const ty_gradient_use *use = &r->gradients.at[i];
        if (is_shown(use))
            r->exports.at[use->after.export].own_references +=
                is_held_only_by(r, use, with_all_owners || !use->read);
    }
}

static ty_status clear_arena(ty_recording *r)
{
    count_own_references(r, false);
    for (int i = 0; i < r->gradients.count; i++) {
        ty_outcome *after = &r->gradients.at[i].after;
        if (!is_shown(&r->gradients.at[i]))
            continue;
        ty_export *export = &r->exports.at[after->export];
        if (!is_untouched(r, &r->gradients.at[i]) || export->shown->references != export->own_references) {
            ty_release(after->tensor);
            after->tensor = NULL;
            export->own_references = 0;
        }
    }
    for (int i = 0; i < r->exports.count; i++) {
        ty_export *export = &r->exports.at[i];
        if (export->shown && export->shown->references != export->own_references)
            TY_TRY(give_up(export));
    }
    return TY_OK;
}

static void release_shown_gradients(ty_recording *r)
{
    for (int i = 0; i < r->gradients.count; i++)
        if (is_shown(&r->gradients.at[i])) {
            ty_release(r->gradients.at[i].after.tensor);
            r->gradients.at[i].after.tensor = NULL;
        }
}

ty_status ty_vacate_arena(ty_recording *r)
{
    release_shown_gradients(r);
    for (int i = 0; i < r->exports.count; i++)
        if (r->exports.at[i].shown)
            TY_TRY(give_up(&r->exports.at[i]));
    if (r->replay.arena->tenant == r)
        r->replay.arena->tenant = NULL;
    return TY_OK;
}

void ty_leave_arena(ty_recording *r)
{
    ty_arena *arena = r->replay.arena;
    if (!arena || arena->tenant != r)
        return;
    arena->tenant = NULL;
    release_shown_gradients(r);
    for (int i = 0; i < r->exports.count; i++)
        if (r->exports.at[i].shown && r->exports.at[i].shown->references > 1)
            ty_abandon_arena_memory(arena);
}

ty_status ty_occupy_arena(ty_recording *r)
{
    ty_arena *arena = r->replay.arena;
    if (arena->tenant && arena->tenant != r) {
        if (r->was_called) /* gradients that are about to be replaced are not worth moving out */
            ty_drop_gradients(r, true);
        TY_TRY(ty_vacate_arena(arena->tenant));
    }
    TY_TRY(ty_allocate_replay(&r->replay));
    arena->tenant = r;
    return TY_OK;
}

static ty_status upload_random_states(const ty_recording *r)
{
    for (int i = 0; i < r->randoms.count; i++) {
        const ty_tensor *state = r->randoms.at[i].state;
        uint64_t word = ty_random_state(ty_generator_of(&r->randoms.at[i]));
        TY_TRY(state->device->driver->copy(state->device, state->storage->data, &word, sizeof word,
                                           TY_TO_DEVICE, ty_current_stream(state->device)));
        r->randoms.at[i].start = ty_generator_of(&r->randoms.at[i])->counter;
    }
    for (int i = 0; i < r->randoms.count; i++)
        ty_generator_of(&r->randoms.at[i])->counter = r->randoms.at[i].start + r->randoms.at[i].drawn;
    return TY_OK;
}

static ty_status allocate_results(ty_recording *r)
{
    for (int i = 0; i < r->exports.count; i++) {
        ty_export *export = &r->exports.at[i];
        ty_storage *own = export->buffer->storage;
        if (!export->is_result)
            continue;
        /* On the first call, other views of a result may have outlived the function. */
        bool has_views = export->shown && ty_is_fresh(export);
        export->fresh = has_views ? export->shown : ty_storage_create(own->device, own->bytes);
        export->shown = has_views ? NULL : export->shown;
        if (!export->fresh || !ty_pool_add(export->fresh, ty_release_storage) ||
            (has_views && ty_storage_allocate(export->fresh)))
            return ty_failure();
        if (export->buffer->lent)
            own->data = export->fresh->data;
    }
    return TY_OK;
}

static void leave_owing(ty_storage *shown, ty_debt *debt)
{
    if (shown && debt && !shown->debt) {
        shown->debt = debt;
        debt->references++;
    }
}

/* Whoever already holds a gradient will read it without asking. */
static void settle_for_holders(ty_recording *r)
{
    count_own_references(r, true);
    for (int i = 0; i < r->exports.count; i++)
        if (r->exports.at[i].shown && r->exports.at[i].shown->references != r->exports.at[i].own_references)
            ty_settle(r->exports.at[i].shown);
}

static void publish_exports(ty_recording *r)
{
    for (int i = 0; i < r->exports.count && !ty_failure(); i++) {
        ty_export *export = &r->exports.at[i];
        const ty_storage *own = export->buffer->storage;
        if (export->is_result && !export->buffer->lent)
            ty_copy_bytes(own->device, export->fresh->data, own->data, own->bytes);
        if (export->stays && !export->shown) {
            export->shown = ty_storage_wrap(own->device, NULL, own->bytes, NULL, NULL);
            if (export->shown)
                ty_lend_memory(export->shown, r->replay.arena->memory[own->device->slot], own->data);
        }
        leave_owing(export->shown, r->replay.debt);
        if (export->shown && !export->stays)
            give_up(export);
    }
}

/* A new tensor, in the pool, unless it is one that exists already. */
static ty_tensor *make_outcome(const ty_recording *r, const ty_outcome *outcome, ty_tensor *const *arguments,
                               ty_tensor *base, bool is_gradient)
{
    if (outcome->is_pattern)
        return ty_reshape(outcome->tensor, outcome->view.size, outcome->view.rank);
    if (outcome->argument >= 0 || outcome->tensor)
        return outcome->tensor ? outcome->tensor : arguments[outcome->argument];
    ty_view view = outcome->view;
    if (outcome->input >= 0) {
        view.storage = r->inputs.at[outcome->input].source;
        view.offset += r->inputs.at[outcome->input].start / (int64_t)ty_dtype_size(view.dtype);
    } else {
        view.storage =
            is_gradient ? r->exports.at[outcome->export].shown : r->exports.at[outcome->export].fresh;
    }
    ty_tensor *made = base ? ty_restride(base, &view) : ty_from_view(&view);
    if (!ty_failure())
        made->is_copied_view = outcome->is_copied_view;
    return made;
}

static void assign_gradients(ty_recording *r, ty_tensor *const *arguments)
{
    for (int i = 0; i < r->arguments.count; i++)
        if (r->arguments.at[i].becomes_leaf)
            ty_set_requires_grad(arguments[i], true);
    for (int i = 0; i < r->gradients.count && !ty_failure(); i++) {
        ty_gradient_use *use = &r->gradients.at[i];
        if (!use->replaced)
            continue;
        ty_tensor *owner = use->owner ? use->owner : arguments[use->argument];
        ty_tensor *grad = use->left ? make_outcome(r, &use->after, arguments, NULL, true) : NULL;
        if (ty_failure())
            return;
        if (grad && use->after.export >= 0 && !use->after.tensor)
            use->after.tensor = ty_retain(grad);
        if (grad != ty_peek_grad(owner))
            ty_set_grad(owner, grad);
    }
    for (int i = 0; i < r->guards.count; i++)
        r->guards.at[i].tensor->requires_grad = r->guards.at[i].requires_grad_after;
}

void ty_drop_gradients(ty_recording *r, bool only_unread)
{
    for (int i = 0; i < r->gradients.count; i++) {
        ty_tensor *owner = r->gradients.at[i].owner, *grad = owner ? ty_peek_grad(owner) : NULL;
        if (grad && r->gradients.at[i].replaced && !(only_unread && r->gradients.at[i].read)) {
            owner->history->grad = NULL;
            ty_release(grad);
        }
    }
}

static ty_tensor *make_result(const ty_recording *r, int i, ty_tensor *const *arguments, ty_tensor **results)
{
    const ty_outcome *outcome = &r->results.at[i];
    if (outcome->twin >= 0)
        return results[outcome->twin];
    ty_tensor *base = outcome->base_argument >= 0 ? arguments[outcome->base_argument]
                      : outcome->base_result >= 0 ? results[outcome->base_result]
                                                  : NULL;
    return make_outcome(r, outcome, arguments, base, false);
}

static ty_value make_results(const ty_recording *r, ty_tensor *const *arguments, ty_node *node)
{
    ty_tensor **results = ty_pool_calloc((size_t)r->results.count + 1, sizeof(ty_tensor *));
    for (int views = 0, output = 0; views < 2; views++) /* bases come first */
        for (int i = 0; i < r->results.count && !ty_failure(); i++) {
            if ((r->results.at[i].base_result >= 0) != views)
                continue;
            results[i] = make_result(r, i, arguments, results);
            if (node && output < node->output_count && r->template->outputs.at[output].result == i)
                ty_connect_output(node, output++, results[i]);
            else if (r->results.at[i].requires_grad && !ty_failure() && !ty_requires_grad(results[i]))
                ty_bar_backward(r, results[i], arguments);
            ty_edge edge =
                r->results.at[i].feeds_others && !ty_failure() ? ty_edge_of(results[i]) : (ty_edge){0};
            if (edge.node && edge.node->type)
                edge.node->output[edge.output].is_partial = true;
        }
    return ty_failure() ? TY_DEFAULT : ty_tensors_value(results, r->returned_count);
}

ty_value ty_call_recording(ty_recording *r, ty_tensor *const *arguments)
{
    /* The first call fills what the recording itself left behind. */
    if (r->was_called && (ty_occupy_arena(r) || clear_arena(r)))
        return TY_DEFAULT;
    for (int i = 0; i < r->inputs.count; i++)
        ty_pool_add(ty_storage_retain(r->inputs.at[i].source), ty_release_storage);
    if (!ty_failure() && !allocate_results(r) && !upload_random_states(r) && !ty_bind_inputs(r, arguments))
        ty_run_replay(&r->replay);
    ty_return_inputs(r, arguments);
    for (int i = 0; i < r->written.count; i++)
        ty_storage_written(r->written.at[i]);
    for (; r->held.count > 0; r->held.count--)
        ty_storage_release(r->held.at[r->held.count - 1]);
    if (!ty_failure())
        ty_end_run(&r->replay);
    r->was_called = true;
    publish_exports(r);
    int mark = ty_pool_mark();
    assign_gradients(r, arguments);
    ty_pool_drain(mark);
    if (r->replay.debt && !ty_failure())
        settle_for_holders(r);
    if (ty_failure())
        ty_drop_gradients(r, false);
    ty_node *node = ty_node_of_call(r, arguments);
    ty_bar_written(r, arguments);
    return make_results(r, arguments, node);
}
