/* The node that a call leaves on the tape, and its backward pass. */
#include "compile/backward.h"

#include "autograd/copies.h"
#include "backend/observer.h"
#include "backend/samples.h"

#include <stdlib.h>
#include <string.h>

/* The arguments of a backward pass are the template's storages, then the gradients that its outputs have. */

/* Runs the template's backward pass, or records it. `d` has room for each input. */
static void run_template(const ty_template *t, const bool *pattern, ty_tensor *const *arguments,
                         ty_tensor **d)
{
    const bool *needs = pattern + t->outputs.count;
    ty_tensor **outputs =
        ty_pool_calloc((size_t)t->outputs.count + 2 * (size_t)t->inputs.count, sizeof(ty_tensor *));
    if (!outputs)
        return;
    ty_tensor **inputs = outputs + t->outputs.count, **results = inputs + t->inputs.count;
    ty_backward_request request = {outputs, arguments + t->storages.count, 0, inputs,
                                   results, .retain_graph = true};
    for (int i = 0; i < t->outputs.count; i++)
        if (pattern[i])
            outputs[request.output_count++] = t->outputs.at[i].end;
    for (int i = 0; i < t->inputs.count; i++)
        if (needs[i])
            inputs[request.input_count++] = t->inputs.at[i].leaf;
    for (int i = 0; i < t->uses.count; i++) {
        ty_saved *saved = t->uses.at[i].saved;
        const ty_tensor *whole = arguments[t->uses.at[i].storage];
        int64_t start = whole->offset * (int64_t)ty_dtype_size(whole->dtype);
        saved->view.storage = ty_storage_retain(whole->storage);
        saved->view.offset = t->uses.at[i].offset + start / (int64_t)ty_dtype_size(saved->view.dtype);
        saved->version = ty_storage_version(whole->storage);
    }
    ty_run_backward(&request);
    for (int i = 0; i < t->uses.count; i++) {
        ty_storage_release(t->uses.at[i].saved->view.storage);
        t->uses.at[i].saved->view.storage = NULL;
    }
    for (int i = 0, count = 0; i < t->inputs.count; i++)
        d[i] = needs[i] ? results[count++] : NULL;
}

/* Fills in the last part of `pattern`. NULL on failure. */
static ty_recording *record(ty_template *t, bool *pattern, ty_tensor *const *arguments, int count)
{
    int mark = ty_pool_mark(), result_count = 0;
    bool *gets = pattern + t->outputs.count + t->inputs.count;
    ty_tensor **proxies = ty_pool_calloc((size_t)count + (size_t)t->inputs.count, sizeof(ty_tensor *));
    ty_recording *r = proxies ? ty_start_recording(arguments, count, proxies) : NULL;
    if (r) {
        ty_tensor **d = proxies + count;
        run_template(t, pattern, proxies, d);
        for (int i = 0; i < t->inputs.count; i++)
            if ((gets[i] = d[i] != NULL))
                d[result_count++] = d[i];
        ty_stop_recording(r, d, result_count, true);
        for (int i = 0; i < t->storages.count; i++)
            r->inputs.at[r->arguments.at[i].input].is_steady = t->storages.at[i].input < 0;
        r->replay.arena = ty_share_arena(t->arena);
    }
    ty_pool_drain(mark);
    if (!ty_failure())
        ty_finish_recording(r, t->sizes_vary, &(ty_siblings){0});
    if (!ty_failure() && !ty_allocate_recording(r))
        return r;
    ty_free_recording(r);
    return NULL;
}

static const ty_compiled_backward *find_or_record(ty_template *t, const bool *pattern,
                                                  ty_tensor *const *arguments, int count)
{
    size_t known = (size_t)t->outputs.count + (size_t)t->inputs.count;
    for (int i = 0; i < TY_COUNT(t->compiled) && t->compiled[i].recording; i++)
        if (memcmp(t->compiled[i].pattern, pattern, known) == 0 &&
            ty_recording_fits(t->compiled[i].recording, arguments, count, NULL))
            return &t->compiled[i];
    ty_compiled_backward made = {.pattern = ty_calloc(known + (size_t)t->inputs.count, sizeof(bool))};
    made.recording = made.pattern ? record(t, memcpy(made.pattern, pattern, known), arguments, count) : NULL;
    ty_compiled_backward dropped = made.recording ? t->compiled[TY_COUNT(t->compiled) - 1] : made;
    ty_free_recording(dropped.recording);
    free(dropped.pattern);
    if (!made.recording)
        return NULL;
    memmove(t->compiled + 1, t->compiled, sizeof t->compiled - sizeof *t->compiled);
    t->compiled[0] = made;
    return t->compiled;
}

static void backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    ty_template *t = *(ty_template **)node->payload;
    if (ty_this_thread()->modes.grad) {
        ty_note_failure(TY_ERR_COMPILE,
                        "a compiled function has no second derivative; take the first one inside it, "
                        "or call the function itself");
        return;
    }
    int count = t->storages.count;
    ty_tensor **arguments = ty_pool_calloc((size_t)count + (size_t)t->outputs.count, sizeof(ty_tensor *));
    bool *pattern = ty_pool_calloc((size_t)t->outputs.count + (size_t)t->inputs.count, sizeof(bool));
    for (int i = 0; i < t->storages.count && !ty_failure(); i++)
        arguments[i] = ty_unpack(node, i);
    for (int i = 0; i < t->outputs.count && !ty_failure(); i++)
        if ((pattern[i] = grad[i] != NULL))
            arguments[count++] = ty_from_view(&grad[i]->view);
    if (ty_failure())
        return;
    memcpy(pattern + t->outputs.count, needs, (size_t)t->inputs.count);
    const ty_thread *thread = ty_this_thread();
    bool has_samples = false;
    for (int i = 0; i < count; i++)
        has_samples |= ty_is_sample(arguments[i]);
    if (thread->recorder || has_samples ||
        (thread->observer && thread->observer->finds_anomalies)) { /* these see each task */
        run_template(t, pattern, arguments, d);
        return;
    }
    const ty_compiled_backward *compiled = find_or_record(t, pattern, arguments, count);
    ty_value results = compiled ? ty_call_recording(compiled->recording, arguments) : TY_DEFAULT;
    for (int i = 0, used = 0; i < t->inputs.count && !ty_failure(); i++)
        if (compiled->pattern[t->outputs.count + t->inputs.count + i])
            d[i] = results.tensors[used++];
}

static void release(ty_node *node)
{
    ty_release_template(*(ty_template **)node->payload);
}

const ty_node_type ty_call_node = {backward, release};

/* All of the storage as this call has it. */
static ty_tensor *values_of(const ty_recording *r, const ty_saved_storage *saved)
{
    const ty_input *input = saved->input < 0 ? NULL : &r->inputs.at[saved->input];
    ty_storage *storage = input             ? input->source
                          : saved->captured ? saved->captured
                                            : r->exports.at[saved->export].shown;
    int64_t size = (int64_t)ty_dtype_size(saved->dtype);
    int64_t length = (int64_t)(input ? input->buffer->storage->bytes : storage->bytes) / size;
    ty_tensor *x =
        ty_from_view(&(ty_view){storage, input ? input->start / size : 0, saved->dtype, 1, {length}, {1}});
    return saved->is_overwritten ? ty_copy(x, x->device, x->dtype, x->stride) : x;
}

ty_node *ty_node_of_call(const ty_recording *r, ty_tensor *const *arguments)
{
    ty_template *t = r->template;
    ty_node *node = t ? ty_new_node(&ty_call_node, "a compiled function", t->inputs.count, t->outputs.count,
                                    t->storages.count, sizeof(ty_template *))
                      : NULL;
    if (!node)
        return NULL;
    t->references++;
    *(ty_template **)node->payload = t;
    for (int i = 0; i < t->inputs.count; i++)
        if (t->inputs.at[i].argument >= 0)
            ty_connect_input(node, i, arguments[t->inputs.at[i].argument]);
        else
            node->input[i] = ty_retain_edge(t->inputs.at[i].edge);
    for (int i = 0; i < t->storages.count && !ty_failure(); i++)
        ty_save(node, i, values_of(r, &t->storages.at[i]), true);
    return ty_failure() ? NULL : node;
}
