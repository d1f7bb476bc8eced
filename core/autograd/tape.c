#include "autograd/tape.h"

#include "autograd/recompute.h"
#include "autograd/views.h"
#include "backend/observer.h"
#include "backend/samples.h"

#include <stdlib.h>

/* ---- Nodes ---- */

ty_edge ty_retain_edge(ty_edge edge)
{
    if (edge.node)
        atomic_fetch_add_explicit(&edge.node->references, 1, memory_order_relaxed);
    return edge;
}

/* Nodes die from a list, not by recursion: a chain may be millions long. */
static ty_node *unreference(ty_node *node, ty_node *dead)
{
    if (!node || atomic_fetch_sub_explicit(&node->references, 1, memory_order_acq_rel) > 1)
        return dead;
    node->next_dead = dead;
    return node;
}

void ty_free_hooks(ty_node *node)
{
    for (int i = 0; i < node->output_count; i++)
        while (node->output[i].hooks) {
            ty_hook *hook = node->output[i].hooks;
            node->output[i].hooks = hook->next;
            hook->release(hook);
        }
}

void ty_release_node(ty_node *node)
{
    for (ty_node *dead = unreference(node, NULL); dead;) {
        node = dead;
        dead = node->next_dead;
        for (int i = 0; i < node->input_count; i++)
            dead = unreference(node->input[i].node, dead);
        for (int i = 0; i < node->saved_count; i++) {
            if (node->saved[i].edge.node != node)
                dead = unreference(node->saved[i].edge.node, dead);
            if (node->saved[i].batch)
                free(node->saved[i].batch);
        }
        ty_free_hooks(node);
        ty_free_saved(node);
        if (node->type && node->type->release)
            node->type->release(node);
        free(node);
    }
}

void ty_release_pooled_node(void *node)
{
    ty_release_node(node);
}

ty_node *ty_new_node(const ty_node_type *type, const char *name, int inputs, int outputs, int saved,
                     size_t payload_bytes)
{
    size_t bytes = sizeof(ty_node) + (size_t)inputs * sizeof(ty_edge) + (size_t)outputs * sizeof(ty_slot) +
                   (size_t)saved * sizeof(ty_saved) + payload_bytes;
    ty_node *node = ty_failure() ? NULL : ty_calloc(1, bytes);
    if (!node)
        return NULL;
    atomic_init(&node->references, 1);
    node->type = type;
    node->name = name;
    node->site = ty_site();
    node->origin = ty_origin();
    node->input_count = inputs;
    node->output_count = outputs;
    node->saved_count = saved;
    node->input = (ty_edge *)(node + 1);
    node->output = (ty_slot *)(node->input + inputs);
    node->saved = (ty_saved *)(node->output + outputs);
    node->payload = node->saved + saved;
    return ty_pool_add(node, ty_release_pooled_node) ? node : NULL;
}

void ty_connect_input(ty_node *node, int index, ty_tensor *x)
{
    if (x)
        node->input[index] = ty_retain_edge(ty_edge_of(x));
}

static ty_slot *slot_at(ty_edge edge)
{
    return edge.node ? &edge.node->output[edge.output] : NULL;
}

static void set_edge(ty_tensor *x, ty_edge edge)
{
    ty_history *history = ty_history_of(x);
    if (!history)
        return;
    ty_edge old = history->edge;
    if (old.node && slot_at(old)->keeper == x) {
        slot_at(old)->keeper = NULL;
        if (edge.node && old.node->type)
            slot_at(edge)->keeper = x;
    }
    history->edge = ty_retain_edge(edge);
    x->requires_grad = edge.node != NULL;
    ty_release_node(old.node);
}

static _Atomic uint64_t last_sequence;

uint64_t ty_last_sequence(void)
{
    return atomic_load_explicit(&last_sequence, memory_order_relaxed);
}

void ty_connect_output(ty_node *node, int index, ty_tensor *y)
{
    if (node->type && !node->sequence)
        node->sequence = atomic_fetch_add_explicit(&last_sequence, 1, memory_order_relaxed) + 1;
    ty_slot *slot = &node->output[index];
    slot->view = y->view;
    slot->view.storage = NULL;
    slot->since = slot->device ? ty_last_sequence() : 0; /* it may pass from a proxy to its argument */
    slot->device = y->device;
    if (ty_is_sample(y))
        slot->levels = y->storage->batch->levels;
    if (ty_is_inexact(y->dtype))
        set_edge(y, (ty_edge){node, index});
}

ty_node *ty_connect(const ty_node_type *type, const char *name, ty_tensor *x, ty_tensor *y,
                    size_t payload_bytes)
{
    ty_node *node = ty_new_node(type, name, 1, 1, 0, payload_bytes);
    if (node) {
        ty_connect_input(node, 0, x);
        ty_connect_output(node, 0, y);
    }
    return node;
}

/* ---- Histories ---- */

/* From a list too: a gradient may have a gradient, and so on without end. */
static void release_history(ty_history *history)
{
    static _Thread_local ty_history *dying; /* the one being released, then those that wait for it */
    ty_slot *slot = slot_at(history->edge);
    if (slot && slot->keeper == history->owner)
        slot->keeper = NULL;
    if (dying) {
        history->next_dead = dying->next_dead;
        dying->next_dead = history;
        return;
    }
    for (dying = history; dying; free(history)) {
        history = dying;
        ty_release_node(history->edge.node);
        ty_release(history->grad);
        ty_release(history->base);
        dying = history->next_dead;
    }
}

__attribute__((constructor)) static void install_history_release(void)
{
    ty_release_history = release_history;
}

ty_history *ty_history_of(ty_tensor *x)
{
    if (ty_failure())
        return NULL;
    if (!x->history) {
        x->history = ty_calloc(1, sizeof *x->history);
        if (x->history)
            x->history->owner = x;
    }
    return x->history;
}

bool ty_is_leaf(const ty_tensor *x)
{
    const ty_history *history = x->history;
    if (!history || !ty_requires_grad(x))
        return true;
    const ty_node *node = history->edge.node;
    return !history->base && (!node || (!node->type && node->output->keeper == x));
}

ty_edge ty_edge_of(ty_tensor *x)
{
    ty_refresh_view(x);
    if (!x->requires_grad)
        return (ty_edge){0};
    if (!x->history || !x->history->edge.node) {
        ty_node *node = ty_new_node(NULL, "a leaf", 0, 1, 0, 0);
        if (node)
            ty_connect_output(node, 0, x);
        if (!node || ty_failure())
            return (ty_edge){0};
        node->output->keeper = x;
    }
    return x->history->edge;
}

/* ---- Saved tensors ---- */

void ty_save(ty_node *node, int index, ty_tensor *x, bool keep)
{
    ty_saved *saved = &node->saved[index];
    *saved = (ty_saved){.view = x->view, .device = x->device, .is_positions = x->is_positions};
    saved->kept = keep && x->storage;
    ty_storage *memory = saved->kept ? x->storage : NULL;
    if (memory && memory->batch && (saved->batch = ty_calloc(1, sizeof(ty_batch)))) {
        *saved->batch = *memory->batch;
        memory = memory->batch->memory;
    }
    saved->view.storage = ty_storage_retain(memory);
    if (memory) {
        saved->version = ty_storage_version(memory);
        saved->edge = ty_edge_of(x);
        if (saved->edge.node != node)
            ty_retain_edge(saved->edge);
        if (ty_this_thread()->task_log)
            ty_note_saved(node, index);
        ty_recorder *recorder = ty_this_thread()->recorder;
        if (recorder && recorder->tensor_saved)
            recorder->tensor_saved(recorder, node, index);
    }
}

ty_tensor *ty_unpack(ty_node *node, int index)
{
    ty_saved *saved = &node->saved[index];
    if (saved->region && ty_recompute(saved))
        return ty_placeholder();
    ty_tensor *x = ty_from_view(&saved->view);
    x->device = saved->device;
    x->is_positions = saved->is_positions;
    if (!saved->kept || ty_failure())
        return ty_failure() ? ty_placeholder() : x;
    if (!x->storage)
        return ty_refuse(TY_ERR_GRADIENT,
                         "the values that %s saved were freed by an earlier backward pass; give that one "
                         "{ retain_graph = true }, or detach() what you carry from step to step",
                         node->name);
    if (ty_storage_version(x->storage) != saved->version)
        return ty_refuse(TY_ERR_GRADIENT,
                         "a %s that %s needs for its gradient was changed in place afterwards; use the "
                         "operator without the trailing _, or clone() the tensor first",
                         ty_describe(x).text, node->name);
    if (saved->batch) {
        ty_view sample = x->view;
        sample.storage = ty_borrow_samples(saved->batch, x->storage, x->storage->bytes);
        x = ty_from_view(&sample);
    }
    if (saved->edge.node && ty_this_thread()->modes.grad)
        set_edge(x, saved->edge);
    return x;
}

void ty_free_saved(ty_node *node)
{
    for (int i = 0; i < node->saved_count; i++) {
        if (node->saved[i].region)
            ty_leave_region(&node->saved[i]);
        ty_storage_release(node->saved[i].view.storage);
        node->saved[i].view.storage = NULL;
    }
}
