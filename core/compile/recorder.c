/* Taking notes while the function runs. */
#include "compile/backward.h"

#include <stdlib.h>

static ty_status record(ty_recorder *recorder, const ty_task *task)
{
    ty_recording *r = (ty_recording *)recorder;
    TY_TRY(ty_append_task(&r->replay.graph, task));
    const ty_step *step = r->replay.graph.order[r->replay.graph.count - 1];
    for (int i = task->input_count; i < ty_operands_of(task); i++)
        if (step->buffer[i] && !step->buffer[i]->planned)
            ty_note_write(r, step->buffer[i]->storage);
    return TY_OK;
}

static ty_tensor *random_state(ty_recorder *recorder, ty_generator *generator, ty_device *device,
                               uint64_t *drawn)
{
    ty_recording *r = (ty_recording *)recorder;
    ty_random_use use = {generator == &ty_this_thread()->generator ? NULL : generator, NULL,
                         generator->counter};
    for (int i = 0; i < r->randoms.count; i++)
        if (r->randoms.at[i].generator == use.generator) {
            use.start = r->randoms.at[i].start;
            use.state = r->randoms.at[i].state->device == device ? r->randoms.at[i].state : use.state;
        }
    *drawn = generator->counter - use.start;
    if (use.state)
        return use.state;
    ty_this_thread()->recorder = NULL;
    use.state = ty_empty(device, TY_INT64, NULL, 0);
    ty_this_thread()->recorder = recorder;
    ty_random_use *added = ty_failure() ? NULL : TY_ADD(r->randoms);
    if (added) {
        *added = use;
        ty_retain(use.state);
    }
    return use.state;
}

int ty_proxy_number(const ty_recording *r, const ty_tensor *x)
{
    for (int i = 0; i < r->arguments.count; i++)
        if (r->arguments.at[i].tensor == x && r->arguments.at[i].input >= 0)
            return i;
    return -1;
}

static ty_guard *guard_tensor(ty_recording *r, ty_tensor *x)
{
    if (!x->storage || ty_is_planned(x->storage))
        return NULL;
    int number = ty_index_get(&r->guard_numbers, x);
    if (number >= 0)
        return &r->guards.at[number];
    ty_guard *guard = TY_ADD(r->guards);
    if (guard) {
        *guard = (ty_guard){ty_retain(x), x->view, x->storage->data, x->requires_grad};
        guard->needed_grad = ty_requires_grad(x);
        guard->sequence = ty_sequence_of(ty_root_of(x));
        ty_storage_retain(x->storage);
        ty_index_put(&r->guard_numbers, x, r->guards.count - 1);
    }
    return guard;
}

static void tensor_used(ty_recorder *recorder, ty_tensor *x)
{
    guard_tensor((ty_recording *)recorder, x);
    ty_refuse_hidden_history((ty_recording *)recorder, x);
}

void ty_watch_tensor(ty_recording *recording, ty_tensor *x)
{
    ty_guard *guard = guard_tensor(recording, x);
    if (guard)
        guard->is_named = true;
}

static void grad_used(ty_recorder *recorder, ty_tensor *x, bool replaced)
{
    ty_recording *r = (ty_recording *)recorder;
    int number = ty_index_get(&r->gradient_numbers, x);
    if (number >= 0) {
        r->gradients.at[number].replaced |= replaced;
        return;
    }
    int argument = guard_tensor(r, x) ? -1 : ty_proxy_number(r, x);
    if (argument < 0 && !(x->storage && x->storage->data))
        return;
    ty_gradient_use *use = TY_ADD(r->gradients);
    if (!use)
        return;
    *use = (ty_gradient_use){argument < 0 ? ty_retain(x) : NULL, argument, !replaced, replaced, .input = -1};
    const ty_tensor *grad = ty_peek_grad(x);
    if (use->read && grad) {
        use->found = true;
        use->before = grad->view;
        ty_storage_retain(grad->storage);
    }
    ty_index_put(&r->gradient_numbers, x, r->gradients.count - 1);
}

static int64_t start_used(ty_recorder *recorder, const ty_storage *storage)
{
    ty_recording *r = (ty_recording *)recorder;
    int number = storage ? ty_input_number(r, ty_find_buffer(&r->replay.graph, storage)) : -1;
    if (number < 0)
        return 0;
    ty_input *input = &r->inputs.at[number];
    input->is_start_used = true;
    return input->pinned_start = input->start;
}

/* ---- Starting ---- */

static int add_input(ty_recording *r, ty_tensor *x, const ty_extent *extent, int argument)
{
    ty_storage *storage = ty_storage_wrap(x->device, NULL, (size_t)(extent->end - extent->start), NULL, NULL);
    ty_buffer *buffer = storage ? ty_buffer_of(&r->replay.graph, storage) : NULL;
    ty_storage_release(storage);
    ty_input *input = buffer ? TY_ADD(r->inputs) : NULL;
    if (!input)
        return -1;
    buffer->planned = false;
    buffer->storage->read_only = x->storage->read_only;
    *input = (ty_input){buffer, .source = x->storage, .start = extent->start, .sole_argument = argument};
    return r->inputs.count - 1;
}

static ty_tensor *add_argument(ty_recording *r, ty_tensor *const *arguments, int i)
{
    ty_tensor *x = arguments[i];
    const ty_extent *extent = &r->extents[i];
    ty_argument argument = {
        x->view, x->device, ty_requires_grad(x), x->role == TY_BUFFER, extent->first, extent->twin, -1, x};
    argument.view.storage = NULL;
    argument.view.offset -= extent->start / (int64_t)ty_dtype_size(x->dtype);
    if (ty_is_passed_itself(x)) {
        ty_watch_tensor(r, x);
    } else if (extent->twin < i) {
        argument = r->arguments.at[extent->twin];
    } else {
        argument.input =
            extent->first == i ? add_input(r, x, extent, i) : r->arguments.at[extent->first].input;
        if (argument.input < 0)
            return NULL;
        ty_input *input = &r->inputs.at[argument.input];
        input->sole_argument = extent->first == i ? i : -1;
        ty_view view = argument.view;
        view.storage = input->buffer->storage;
        argument.tensor = ty_from_view(&view);
        if (ty_failure())
            return NULL;
        argument.tensor->is_copied_view = x->is_copied_view;
        argument.tensor->hides_base = x->hides_base;
        argument.tensor->role = x->role;
        argument.node = ty_link_proxy(argument.tensor, x);
        argument.original = x;
    }
    ty_argument *added = ty_failure() ? NULL : TY_ADD(r->arguments);
    if (!added)
        return NULL;
    *added = argument;
    ty_retain_edge((ty_edge){argument.node});
    return ty_retain(argument.tensor);
}

ty_recording *ty_start_recording(ty_tensor *const *arguments, int count, ty_tensor **proxies)
{
    ty_thread *thread = ty_this_thread();
    for (int i = 0; i < count; i++)
        if (!arguments[i]->storage || !arguments[i]->storage->data)
            ty_note_failure(TY_ERR_COMPILE,
                            "an argument was made inside a compiled function and has no values");
    ty_recording *r = ty_failure() ? NULL : ty_calloc(1, sizeof *r);
    if (!r)
        return NULL;
    r->recorder = (ty_recorder){.record = record,
                                .random_state = random_state,
                                .grad_used = grad_used,
                                .tensor_used = tensor_used,
                                .start_used = start_used,
                                .node_used = ty_note_node,
                                .tensor_saved = ty_note_saved_tensor};
    r->modes = thread->modes;
    r->tf32 = ty_settings.tf32;
    r->deterministic = ty_settings.deterministic;
    r->extents = ty_calloc((size_t)count + 1, sizeof(ty_extent));
    if (r->extents)
        ty_group_arguments(arguments, count, r->extents);
    for (int i = 0; i < count && !ty_failure(); i++)
        proxies[i] = add_argument(r, arguments, i);
    if (ty_failure()) {
        ty_free_recording(r);
        return NULL;
    }
    r->first_sequence = ty_last_sequence();
    thread->recorder = &r->recorder;
    return r;
}

/* ---- Stopping ---- */

int ty_export_number(ty_recording *r, ty_buffer *buffer)
{
    for (int i = r->exports.count - 1; buffer->kept && i >= 0; i--)
        if (r->exports.at[i].buffer == buffer)
            return i;
    ty_export *export = TY_ADD(r->exports);
    if (export)
        *export = (ty_export){buffer};
    buffer->kept = true;
    return export ? r->exports.count - 1 : -1;
}

int ty_input_number(const ty_recording *r, const ty_buffer *buffer)
{
    for (int i = 0; i < r->inputs.count; i++)
        if (r->inputs.at[i].buffer == buffer)
            return i;
    return -1;
}

ty_outcome ty_outcome_of(ty_recording *r, ty_tensor *x, bool is_gradient)
{
    ty_outcome outcome = {x->view, ty_requires_grad(x), x->is_copied_view, ty_proxy_number(r, x), -1, -1, -1};
    outcome.view.storage = NULL;
    outcome.base_argument = is_gradient || ty_root_of(x) == x ? -1 : ty_proxy_number(r, ty_root_of(x));
    outcome.base_result = -1;
    ty_buffer *buffer = ty_buffer_of(&r->replay.graph, x->storage);
    if (!buffer || outcome.argument >= 0)
        return outcome;
    outcome.input = ty_input_number(r, buffer);
    outcome.export = buffer->planned ? ty_export_number(r, buffer) : -1;
    if (outcome.export >= 0) {
        r->exports.at[outcome.export].stays |= is_gradient;
        r->exports.at[outcome.export].is_result |= !is_gradient;
    } else if (outcome.input < 0) {
        outcome.tensor = ty_retain(x);
    }
    return outcome;
}

static void supply_gradient(ty_recording *r, ty_gradient_use *use)
{
    ty_storage *storage = use->before.storage;
    int64_t elements = ty_product(use->before.size, use->before.rank);
    if (storage->bytes != (size_t)elements * ty_dtype_size(use->before.dtype) || !ty_is_dense(&use->before))
        return;
    ty_buffer *buffer = ty_buffer_of(&r->replay.graph, storage);
    ty_input *input = buffer ? TY_ADD(r->inputs) : NULL;
    if (input) {
        *input = (ty_input){buffer, .source = storage, .sole_argument = -1};
        use->input = r->inputs.count - 1;
    }
}

/* A gradient found in place may be another tensor on each call, unless something else names its memory. */
static void supply_gradients(ty_recording *r)
{
    ty_index is_shared = {0}; /* by storage */
    for (int i = 0; i < r->gradients.count; i++) {
        const ty_storage *storage = r->gradients.at[i].before.storage;
        if (storage)
            ty_index_put(&is_shared, storage, ty_index_get(&is_shared, storage) >= 0);
    }
    for (int i = 0; i < r->guards.count && is_shared.count; i++)
        if (r->guards.at[i].is_named && ty_index_get(&is_shared, r->guards.at[i].view.storage) == 0)
            ty_index_put(&is_shared, r->guards.at[i].view.storage, true);
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].found && ty_index_get(&is_shared, r->gradients.at[i].before.storage) == 0)
            supply_gradient(r, &r->gradients.at[i]);
    ty_index_free(&is_shared);
}

static void add_result(ty_recording *r, ty_tensor *x, ty_tensor **all, ty_index *numbers)
{
    all[r->results.count] = x;
    ty_outcome outcome = ty_outcome_of(r, x, false);
    outcome.twin = ty_index_get(numbers, x);
    ty_outcome *added = TY_ADD(r->results);
    if (!added) {
        ty_release(outcome.tensor);
        return;
    }
    *added = outcome;
    if (outcome.twin < 0)
        ty_index_put(numbers, x, r->results.count - 1);
}

/* Results that are views of one tensor stay so, since a write through one gives history to all. */
static void add_results(ty_recording *r, ty_tensor *const *results, int count, bool will_replay)
{
    ty_tensor **all = ty_pool_calloc(2 * (size_t)count + 1, sizeof(ty_tensor *));
    ty_index numbers = {0}, first_views = {0};
    r->returned_count = count;
    for (int i = 0; i < count && !ty_failure(); i++)
        add_result(r, results[i], all, &numbers);
    for (int i = 0; i < count && !ty_failure(); i++) {
        ty_tensor *base = ty_root_of(results[i]);
        if (base == results[i] || base->storage != results[i]->storage || r->results.at[i].export < 0)
            continue;
        int other = ty_index_get(&first_views, base);
        if (other < 0)
            ty_index_put(&first_views, base, i);
        else if (ty_index_get(&numbers, base) < 0)
            add_result(r, base, all, &numbers);
        r->results.at[i].base_result = r->results.at[other < 0 ? i : other].base_result =
            ty_index_get(&numbers, base);
    }
    ty_index_free(&numbers);
    ty_index_free(&first_views);
    if (!ty_failure())
        ty_keep_tape(r, all, will_replay && !r->is_single_use);
}

static void close_lineage(ty_recorder *recorder, ty_tensor *const *results, int count, bool will_replay)
{
    if (recorder->lineage)
        recorder->lineage->close(recorder->lineage, results, count, will_replay);
    recorder->lineage = NULL;
}

ty_status ty_stop_recording(ty_recording *r, ty_tensor *const *results, int count, bool will_replay)
{
    ty_this_thread()->recorder = NULL;
    close_lineage(&r->recorder, results, count, will_replay && !r->is_single_use);
    for (int i = 0; i < r->randoms.count; i++)
        r->randoms.at[i].drawn = ty_generator_of(&r->randoms.at[i])->counter - r->randoms.at[i].start;
    for (int i = 0; i < r->randoms.count; i++)
        ty_generator_of(&r->randoms.at[i])->counter = r->randoms.at[i].start;
    supply_gradients(r);
    for (int i = 0; i < r->arguments.count; i++) {
        ty_argument *argument = &r->arguments.at[i];
        argument->gains_history =
            argument->input >= 0 && ty_sequence_of(argument->tensor) > r->first_sequence;
    }
    ty_hand_over_leaves(r);
    add_results(r, results, count, will_replay);
    ty_redirect_saved_arguments(r);
    for (int i = 0; i < r->arguments.count; i++) {
        ty_release_node(r->arguments.at[i].node);
        r->arguments.at[i].node = NULL;
    }
    return ty_failure();
}

void ty_keep_leftovers(ty_recording *r)
{
    for (int i = 0; i < r->replay.graph.buffer_count && !ty_failure(); i++) {
        ty_buffer *buffer = r->replay.graph.buffers[i];
        int export = buffer->planned && buffer->storage->references > 1 ? ty_export_number(r, buffer) : -1;
        if (export < 0)
            continue;
        ty_storage *own = ty_storage_wrap(buffer->storage->device, NULL, buffer->storage->bytes, NULL, NULL);
        r->exports.at[export].shown = ty_storage_retain(buffer->storage);
        ty_rehouse_buffer(&r->replay.graph, buffer, own, 0);
        ty_storage_release(own);
    }
}

void ty_free_recording(ty_recording *r)
{
    if (!r)
        return;
    if (ty_this_thread()->recorder == &r->recorder)
        ty_this_thread()->recorder = NULL;
    close_lineage(&r->recorder, NULL, 0, false);
    ty_leave_arena(r);
    for (int i = 0; i < r->arguments.count; i++) {
        ty_release(r->arguments.at[i].tensor);
        ty_release_node(r->arguments.at[i].node);
    }
    for (int i = 0; i < r->inputs.count; i++) {
        ty_storage_release(r->inputs.at[i].place.staging);
        ty_storage_release(r->inputs.at[i].pinned);
    }
    for (int i = 0; i < r->guards.count; i++) {
        ty_release(r->guards.at[i].tensor);
        ty_storage_release(r->guards.at[i].view.storage);
    }
    for (int i = 0; i < r->gradients.count; i++) {
        ty_release(r->gradients.at[i].owner);
        ty_release(r->gradients.at[i].after.tensor);
        ty_storage_release(r->gradients.at[i].before.storage);
    }
    for (int i = 0; i < r->randoms.count; i++)
        ty_release(r->randoms.at[i].state);
    for (int i = 0; i < r->exports.count; i++)
        ty_storage_release(r->exports.at[i].shown);
    for (int i = 0; i < r->results.count; i++)
        ty_release(r->results.at[i].tensor);
    for (int i = 0; i < r->held.count; i++)
        ty_storage_release(r->held.at[i]);
    for (int i = 0; i < r->saved_arguments.count; i++)
        ty_release_node(r->saved_arguments.at[i].node);
    ty_release_template(r->template);
    ty_release(r->anchor);
    ty_free_replay(&r->replay);
    ty_index_free(&r->guard_numbers);
    ty_index_free(&r->gradient_numbers);
    void *lists[] = {r->arguments.at, r->inputs.at,          r->guards.at,  r->gradients.at,
                     r->randoms.at,   r->exports.at,         r->results.at, r->written.at,
                     r->held.at,      r->saved_arguments.at, r->extents,    r};
    for (int i = 0; i < TY_COUNT(lists); i++)
        free(lists[i]);
}

void ty_explain_recording(const ty_recording *recording, ty_text *text)
{
    ty_explain_replay(&recording->replay, text);
}
