/* From the notes of a recording to something that can be called. */
#include "compile/parts.h"
#include "graph/passes.h"

static bool is_supplied_gradient(const ty_recording *r, const ty_storage *storage)
{
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].input >= 0 && r->gradients.at[i].before.storage == storage)
            return true;
    return false;
}

/* A tensor that only the recording holds was made by the function, and nothing can change it. */
static bool is_abandoned(const ty_recording *r, const ty_tensor *x)
{
    return x->references == 1 + (ty_index_get(&r->gradient_numbers, x) >= 0);
}

static void find_patterns(ty_recording *r)
{
    for (int i = 0; i < r->results.count; i++) {
        ty_outcome *outcome = &r->results.at[i];
        const ty_tensor *x = outcome->tensor;
        if (!x)
            continue;
        int holders =
            (ty_index_get(&r->guard_numbers, x) >= 0) + (ty_index_get(&r->gradient_numbers, x) >= 0);
        for (int k = 0; k < r->results.count; k++)
            holders += r->results.at[k].tensor == x;
        outcome->is_pattern = x->references == holders;
    }
}

static void drop_needless_notes(ty_recording *r)
{
    int kept = 0;
    for (int i = r->guards.count - 1; i >= 0; i--) { /* views go before their bases */
        ty_guard *guard = &r->guards.at[i];
        int gradient = ty_index_get(&r->gradient_numbers, guard->tensor);
        guard->requires_grad_after = guard->tensor->requires_grad;
        bool abandoned = is_abandoned(r, guard->tensor);
        if (abandoned && gradient >= 0 && !r->gradients.at[gradient].found) {
            ty_release(r->gradients.at[gradient].owner);
            r->gradients.at[gradient] = (ty_gradient_use){.argument = -1, .input = -1};
        }
        if (abandoned || is_supplied_gradient(r, guard->view.storage)) {
            ty_release(guard->tensor);
            ty_storage_release(guard->view.storage);
            guard->tensor = NULL;
        }
    }
    for (int i = 0; i < r->guards.count; i++)
        if (r->guards.at[i].tensor)
            r->guards.at[kept++] = r->guards.at[i];
    r->guards.count = kept;
    ty_index_free(&r->guard_numbers);
    ty_index_free(&r->gradient_numbers);
}

static void settle_gradients(ty_recording *r)
{
    for (int i = 0; i < r->gradients.count && !ty_failure(); i++) {
        ty_gradient_use *use = &r->gradients.at[i];
        if (!use->replaced)
            continue;
        ty_tensor *grad = ty_peek_grad(use->owner ? use->owner : r->arguments.at[use->argument].tensor);
        use->left = grad != NULL;
        if (grad && !use->owner && r->arguments.at[use->argument].requires_grad)
            ty_note_failure(
                TY_ERR_COMPILE,
                "backward cannot go on past a compiled function's argument; compute that argument "
                "inside the function, or pass it with :detach()");
        if (grad)
            use->after = ty_outcome_of(r, grad, true);
    }
}

/* Buffers of inputs get storages that only the graph holds, since each call points them elsewhere. */
static void free_inputs(ty_recording *r)
{
    for (int i = 0; i < r->inputs.count && !ty_failure(); i++) {
        ty_input *input = &r->inputs.at[i];
        ty_storage *seen = ty_storage_retain(input->buffer->storage), **held = TY_ADD(r->held);
        ty_storage *own = ty_storage_wrap(seen->device, NULL, seen->bytes, NULL, NULL);
        if (!seen->data)
            ty_lend_memory(seen, input->source, (char *)input->source->data + input->start);
        if (held)
            *held = ty_storage_retain(input->source);
        ty_rehouse_buffer(&r->replay.graph, input->buffer, own, 0);
        ty_storage_release(own);
        ty_storage_release(seen);
        input->written = ty_is_written(input->buffer);
    }
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].input >= 0) {
            ty_storage_release(r->gradients.at[i].before.storage);
            r->gradients.at[i].before.storage = NULL;
        }
}

/* Operators guard against a write that overlaps a read, but took these two for separate tensors. */
static bool mixes(const ty_buffer *a, const ty_buffer *b)
{
    for (int i = 0; i < a->use_count; i++)
        for (int k = 0; k < b->use_count; k++)
            if (a->uses[i].step == b->uses[k].step && (a->uses[i].writes || b->uses[k].writes))
                return true;
    return false;
}

static bool writes_across(const ty_step *step, const ty_buffer *buffer)
{
    const ty_task *task = &step->task;
    for (int o = task->input_count; o < ty_operands_of(task); o++)
        for (int i = 0; step->buffer[o] == buffer && i < task->input_count; i++) {
            ty_view views[] = {task->operand[o].view, task->operand[i].view};
            if (step->buffer[i] != buffer || (ty_is_loop(step) && ty_is_scattered(task, o)))
                continue;
            if (!ty_is_loop(step) || ty_is_scattered(task, i))
                return true;
            for (int v = 0; v < 2; v++)
                for (views[v].rank = 0; views[v].rank < task->as.loop.rank; views[v].rank++)
                    views[v].size[views[v].rank] = task->as.loop.size[views[v].rank];
            if (!ty_same_view(&views[0], &views[1]) && ty_may_overlap(&views[0], &views[1]))
                return true;
        }
    return false;
}

static void pin_input(ty_recording *r, ty_input *input)
{
    ty_buffer *captured = ty_find_buffer(&r->replay.graph, input->source);
    bool mixed = mixes(input->buffer, captured);
    input->pinned = ty_storage_retain(input->source);
    input->pinned_start = input->start;
    ty_redirect(input->buffer, captured, input->start, 0);
    for (int i = 0; mixed && i < captured->use_count; i++)
        if (writes_across(captured->uses[i].step, captured))
            ty_note_failure(TY_ERR_COMPILE,
                            "an argument overlaps a tensor that the compiled function writes in the same "
                            "operator; pass a :clone() of it");
}

static void list_written(ty_recording *r)
{
    for (int i = 0; i < r->replay.graph.buffer_count; i++) {
        ty_buffer *buffer = r->replay.graph.buffers[i];
        ty_storage **added = buffer->storage->data && ty_is_written(buffer) ? TY_ADD(r->written) : NULL;
        if (added)
            *added = buffer->storage;
    }
}

/* Never runs: the results' own nodes refuse first. */
static void pass_nothing(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)grad, (void)needs, (void)d;
}

/* The history that a recording leaves describes its own call, and no later one. A function with a backward
 * pass has used that history up. */
static bool find_new_histories(ty_recording *r)
{
    bool found = false;
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].left || r->gradients.at[i].found)
            return false;
    for (int i = 0; i < r->guards.count; i++) {
        ty_guard *guard = &r->guards.at[i];
        guard->gains_history = ty_sequence_of(ty_root_of(guard->tensor)) > guard->sequence;
        found |= guard->gains_history;
    }
    return found;
}

static void make_anchor(ty_recording *r)
{
    static const ty_node_type type = {pass_nothing};
    bool is_needed = find_new_histories(r);
    for (int i = 0; i < r->results.count; i++)
        is_needed |= r->results.at[i].requires_grad;
    ty_node *node = is_needed ? ty_new_node(&type, "ty.compile", r->guards.count, 1, 0, 0) : NULL;
    ty_tensor *anchor = node ? ty_empty(ty_cpu(), TY_FLOAT32, NULL, 0) : NULL;
    if (!anchor || ty_failure())
        return;
    for (int i = 0; i < r->guards.count; i++)
        ty_connect_input(node, i, r->guards.at[i].tensor);
    ty_connect_output(node, 0, anchor);
    r->anchor = ty_retain(anchor);
}

static void show_exports(ty_recording *r)
{
    for (int i = 0; i < r->exports.count; i++) {
        const ty_export *export = &r->exports.at[i];
        const ty_storage *own = export->buffer->storage;
        if (export->shown)
            ty_lend_memory(export->shown, r->replay.arena[own->device->slot], own->data);
    }
}

ty_status ty_finish_recording(ty_recording *r)
{
    find_patterns(r);
    drop_needless_notes(r);
    settle_gradients(r);
    for (int i = 0; i < r->arguments.count; i++)
        if (r->arguments.at[i].input >= 0) {
            ty_release(r->arguments.at[i].tensor);
            r->arguments.at[i].tensor = NULL;
        }
    ty_keep_leftovers(r);
    free_inputs(r);
    for (int i = 0; i < r->inputs.count && !ty_failure(); i++)
        if (ty_meets_captured(r, &r->inputs.at[i]))
            pin_input(r, &r->inputs.at[i]);
    if (!ty_failure() && !ty_optimise_graph(&r->replay.graph)) {
        list_written(r);
        make_anchor(r);
        r->replay.capturer = ty_capturer_of(&r->replay.graph);
        for (int i = 0; i < r->exports.count; i++) {
            ty_export *export = &r->exports.at[i];
            export->buffer->lent = !r->replay.capturer && !export->shown && !export->is_gradient;
        }
    }
    r->is_finished = !ty_failure() && !ty_prepare_replay(&r->replay);
    if (!r->is_finished)
        ty_drop_gradients(r);
    return ty_failure();
}

ty_status ty_allocate_recording(ty_recording *r)
{
    r->is_ready = r->is_finished && !ty_allocate_replay(&r->replay);
    if (r->is_ready)
        show_exports(r);
    else
        ty_drop_gradients(r); /* a later first call assigns them again */
    return ty_failure();
}
