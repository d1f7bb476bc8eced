/* From the notes of a recording to something that can be called. */
#include "autograd/views.h"
#include "compile/backward.h"
#include "graph/passes.h"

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
        int guard = x ? ty_index_get(&r->guard_numbers, x) : -1;
        if (!x || (guard >= 0 && r->guards.at[guard].is_named))
            continue;
        int holders =
            1 + (guard >= 0) + (ty_index_get(&r->gradient_numbers, x) >= 0); /* the host's, and ours */
        for (int k = 0; k < r->results.count; k++)
            holders += r->results.at[k].tensor == x;
        outcome->is_pattern = x->references == holders;
    }
    /* The first caller gets the view that the function made, and may change it. */
    for (int i = 0; i < r->results.count && !ty_failure(); i++) {
        ty_tensor *x = r->results.at[i].tensor;
        if (!r->results.at[i].is_pattern)
            continue;
        ty_tensor *own = ty_root_of(x) == x ? ty_from_view(&x->view) : ty_restride(ty_root_of(x), &x->view);
        r->results.at[i].tensor = ty_retain(own);
        ty_release(x);
    }
}

static void drop_needless_notes(ty_recording *r)
{
    int kept = 0;
    ty_index supplied = {0}; /* the storages of gradients that are inputs */
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].input >= 0)
            ty_index_put(&supplied, r->gradients.at[i].before.storage, i);
    for (int i = r->guards.count - 1; i >= 0; i--) { /* views go before their bases */
        ty_guard *guard = &r->guards.at[i];
        int gradient = ty_index_get(&r->gradient_numbers, guard->tensor);
        guard->requires_grad_after = guard->tensor->requires_grad;
        bool abandoned = is_abandoned(r, guard->tensor);
        if (abandoned && gradient >= 0 && !r->gradients.at[gradient].found) {
            ty_release(r->gradients.at[gradient].owner);
            r->gradients.at[gradient] = (ty_gradient_use){.argument = -1, .input = -1};
        }
        if (abandoned || ty_index_get(&supplied, guard->view.storage) >= 0) {
            ty_release(guard->tensor);
            ty_storage_release(guard->view.storage);
            guard->tensor = NULL;
        }
    }
    for (int i = 0; i < r->guards.count; i++)
        if (r->guards.at[i].tensor)
            r->guards.at[kept++] = r->guards.at[i];
    r->guards.count = kept;
    ty_index_free(&supplied);
    ty_index_free(&r->guard_numbers);
    ty_index_free(&r->gradient_numbers);
}

static void note_final_gradients(ty_recording *r)
{
    for (int i = 0; i < r->gradients.count && !ty_failure(); i++) {
        ty_gradient_use *use = &r->gradients.at[i];
        if (!use->replaced)
            continue;
        ty_tensor *grad = ty_gradient_left(r, use);
        use->left = grad != NULL;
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
        ty_storage **added =
            !buffer->planned && buffer->storage->data && ty_is_written(buffer) ? TY_ADD(r->written) : NULL;
        if (added)
            *added = buffer->storage;
    }
}

static void show_exports(ty_recording *r)
{
    for (int i = 0; i < r->exports.count; i++) {
        const ty_export *export = &r->exports.at[i];
        const ty_storage *own = export->buffer->storage;
        if (export->shown && !ty_is_fresh(export))
            ty_lend_memory(export->shown, r->replay.arena->memory[own->device->slot], own->data);
    }
}

static bool adds_to_gradients(const ty_recording *r)
{
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].found)
            return true;
    return false;
}

/* Whether all that stays in the arena is gradients that only their owners lead to. */
static bool leaves_only_gradients(const ty_recording *r)
{
    for (int i = 0; i < r->gradients.count; i++)
        if (r->gradients.at[i].left && !r->gradients.at[i].owner)
            return false;
    for (int i = 0; i < r->exports.count; i++)
        if (r->exports.at[i].stays && r->exports.at[i].is_result)
            return false;
    return !r->template;
}

static bool leaves_room_for_another(const ty_arena *arena)
{
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++) {
        const ty_storage *memory = arena->memory[slot];
        if (memory && memory->bytes + memory->bytes / 4 > ty_available_memory(memory->device))
            return false;
    }
    return true;
}

static ty_status compile_graph(ty_recording *r, const ty_siblings *siblings)
{
    /* One that adds to the gradients of another would have to move them out of a shared arena first. */
    for (int i = 0; i < siblings->count && !r->replay.arena; i++)
        if (siblings->all[i]->replay.arena && adds_to_gradients(siblings->all[i]) == adds_to_gradients(r))
            r->replay.arena = ty_share_arena(siblings->all[i]->replay.arena);
    /* That copy is still better than running out of memory. */
    for (int i = 0; i < siblings->count && !r->replay.arena; i++)
        if (siblings->all[i]->replay.arena && !leaves_room_for_another(siblings->all[i]->replay.arena))
            r->replay.arena = ty_share_arena(siblings->all[i]->replay.arena);
    if (!r->replay.arena)
        r->replay.arena = ty_share_arena(NULL);
    TY_TRY(ty_failure());
    TY_TRY(ty_optimise_graph(&r->replay.graph, r->replay.arena));
    r->replay.capturer = ty_capturer_of(&r->replay.graph);
    for (int i = 0; r->replay.capturer && i < r->exports.count; i++)
        r->exports.at[i].buffer->lent = false; /* a capture holds addresses */
    return ty_prepare_replay(&r->replay);
}

int ty_finish_recording(ty_recording *r, bool sizes_vary, const ty_siblings *siblings)
{
    /* Which kernels a shape gets would depend on the shapes before it, and so would the last bits of results.
     */
    r->replay.graph.sizes_vary = sizes_vary && !r->deterministic;
    find_patterns(r);
    drop_needless_notes(r);
    note_final_gradients(r);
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
    for (int i = 0; i < r->exports.count; i++) {
        r->exports.at[i].buffer->is_result = r->exports.at[i].is_result;
        r->exports.at[i].buffer->lent = ty_is_fresh(&r->exports.at[i]);
    }
    r->replay.graph.may_put_off = leaves_only_gradients(r) && ty_capturer_of(&r->replay.graph);
    ty_sign_recording(r);
    int donor = -1;
    for (int i = 0; i < siblings->donor_count && donor < 0 && !ty_failure(); i++)
        donor = ty_can_take_over(r, siblings->donors[i]) ? i : -1;
    if (!ty_failure() &&
        !(donor < 0 ? compile_graph(r, siblings) : ty_take_over(r, siblings->donors[donor]))) {
        list_written(r);
        ty_make_anchor(r);
    }
    r->is_finished = !ty_failure();
    if (!r->is_finished)
        ty_drop_gradients(r, false);
    return donor;
}

ty_status ty_allocate_recording(ty_recording *r)
{
    if (r->template && r->replay.arena && !r->template->arena) {
        ty_arena **companion = &r->replay.arena->companion;
        *companion = *companion ? *companion : ty_share_arena(NULL);
        r->template->arena = *companion ? ty_share_arena(*companion) : NULL;
        r->template->sizes_vary = r->replay.graph.sizes_vary;
    }
    r->is_ready = r->is_finished && !ty_failure() && !ty_occupy_arena(r);
    if (r->is_ready)
        show_exports(r);
    else
        ty_drop_gradients(r, false); /* a later first call assigns them again */
    return ty_failure();
}
