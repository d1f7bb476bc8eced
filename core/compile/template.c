/* Turning the tape of a recording into a template. */
#include "compile/backward.h"

#include <stdlib.h>

typedef struct {
    ty_recording *recording;
    TY_LIST(ty_node *) nodes; /* those that the function made, and its results lead to */
    ty_index numbers;
    bool is_spent;   /* a backward pass inside the function has used it, or a write has spoiled it */
    bool is_unusual; /* it does what only its own call's tape can */
} walk;

static bool is_inside(const ty_recording *r, const ty_node *node)
{
    return node && node->type && node->sequence > r->first_sequence;
}

static void add_node(walk *w, ty_node *node)
{
    ty_node **added =
        is_inside(w->recording, node) && ty_index_get(&w->numbers, node) < 0 ? TY_ADD(w->nodes) : NULL;
    if (added)
        ty_index_put(&w->numbers, *added = node, 0);
}

static void inspect(walk *w, const ty_node *node)
{
    w->is_unusual |= node->type->release != NULL; /* it calls the host's code */
    for (int i = 0; i < node->output_count; i++)
        w->is_unusual |= node->output[i].hooks || node->output[i].keeper;
    for (int i = 0; i < node->saved_count; i++) {
        const ty_saved *saved = &node->saved[i];
        w->is_unusual |= saved->region || (saved->view.storage && saved->view.storage->is_on_demand);
        if (saved->kept && !saved->region)
            w->is_spent |= !saved->view.storage || ty_storage_version(saved->view.storage) != saved->version;
    }
    for (int i = 0; i < node->input_count; i++)
        add_node(w, node->input[i].node);
}

/* Views of other results, of arguments and of captured tensors get their history from their bases. */
static bool is_output(const ty_outcome *outcome)
{
    return outcome->requires_grad && outcome->export >= 0 && outcome->twin < 0 && outcome->base_result < 0;
}

static ty_tensor *outline_of(ty_view view, ty_device *device)
{
    view.storage = NULL;
    ty_tensor *x = ty_from_view(&view);
    if (!ty_failure())
        x->device = device;
    return x;
}

static int argument_with_node(const ty_recording *r, const ty_node *node)
{
    for (int i = 0; i < r->arguments.count; i++)
        if (r->arguments.at[i].node == node)
            return i;
    return -1;
}

/* The leaf that takes the place of an edge out of the function; NULL if the edge leads to one that the
 * function made, whose gradient nothing will see. */
static ty_tensor *leaf_for(ty_recording *r, ty_edge edge, ty_index *numbers)
{
    ty_template *t = r->template;
    const ty_slot *slot = &edge.node->output[edge.output];
    int number = ty_index_get(numbers, slot);
    if (number >= 0)
        return t->inputs.at[number].leaf;
    if (!edge.node->type && !(slot->keeper && slot->keeper->storage && !ty_is_planned(slot->keeper->storage)))
        return NULL;
    ty_tensor *leaf = outline_of(slot->view, slot->device);
    ty_tape_input *input = ty_failure() || ty_set_requires_grad(leaf, true) ? NULL : TY_ADD(t->inputs);
    if (!input)
        return NULL;
    *input = (ty_tape_input){ty_retain(leaf), argument_with_node(r, edge.node)};
    if (input->argument < 0)
        input->edge = ty_retain_edge(edge);
    r->uses_older_history |= input->argument < 0 && edge.node->type;
    ty_index_put(numbers, slot, t->inputs.count - 1);
    return leaf;
}

static int storage_for(ty_recording *r, const ty_view *view, ty_index *numbers)
{
    ty_template *t = r->template;
    int number = ty_index_get(numbers, view->storage);
    if (number >= 0)
        return number;
    ty_buffer *buffer = view->storage->data ? NULL : ty_buffer_of(&r->replay.graph, view->storage);
    ty_saved_storage *storage = ty_failure() ? NULL : TY_ADD(t->storages);
    if (!storage)
        return -1;
    *storage = (ty_saved_storage){-1, buffer ? ty_input_number(r, buffer) : -1, .dtype = view->dtype};
    if (!buffer)
        storage->captured = ty_storage_retain(view->storage);
    else if (storage->input < 0)
        storage->export = ty_export_number(r, buffer);
    if (storage->export >= 0)
        r->exports.at[storage->export].stays = true;
    for (int i = 0; i < r->randoms.count; i++)
        storage->is_overwritten |= r->randoms.at[i].state->storage == view->storage;
    ty_index_put(numbers, view->storage, t->storages.count - 1);
    return t->storages.count - 1;
}

/* Cuts a node off from this call's values, and from the tape outside. */
static void detach_node(ty_recording *r, ty_node *node, ty_index *numbers)
{
    for (int i = 0; i < node->saved_count && !ty_failure(); i++) {
        ty_saved *saved = &node->saved[i];
        int storage = saved->kept ? storage_for(r, &saved->view, numbers) : -1;
        ty_saved_use *use = storage < 0 ? NULL : TY_ADD(r->template->uses);
        if (use)
            *use = (ty_saved_use){saved, storage, saved->view.offset};
        if (saved->edge.node != node)
            ty_release_node(saved->edge.node);
        saved->edge = (ty_edge){0};
    }
    ty_free_saved(node);
    for (int i = 0; i < node->input_count && !ty_failure(); i++) {
        ty_edge edge = node->input[i];
        if (!edge.node || is_inside(r, edge.node))
            continue;
        node->input[i] = (ty_edge){0};
        ty_connect_input(node, i, leaf_for(r, edge, numbers));
        ty_pool_add(edge.node, ty_release_pooled_node); /* its address is a key until the end */
    }
}

static void find_feeding_results(const walk *w, ty_tensor *const *results)
{
    ty_recording *r = w->recording;
    ty_index fed_from = {0}; /* slots */
    for (int i = 0; i < w->nodes.count; i++)
        for (int k = 0; k < w->nodes.at[i]->input_count; k++) {
            ty_edge edge = w->nodes.at[i]->input[k];
            if (is_inside(r, edge.node) && ty_index_get(&fed_from, &edge.node->output[edge.output]) < 0)
                ty_index_put(&fed_from, &edge.node->output[edge.output], 0);
        }
    for (int i = 0; i < r->results.count; i++) {
        ty_edge edge = ty_edge_of(results[i]);
        r->results.at[i].feeds_others =
            edge.node && ty_index_get(&fed_from, &edge.node->output[edge.output]) >= 0;
    }
    ty_index_free(&fed_from);
}

static void make_template(const walk *w, ty_tensor *const *results)
{
    ty_recording *r = w->recording;
    ty_template *t = r->template = ty_calloc(1, sizeof *t);
    if (!t)
        return;
    t->references = 1;
    find_feeding_results(w, results);
    for (int i = 0; i < r->results.count && !ty_failure(); i++) {
        if (!is_output(&r->results.at[i]))
            continue;
        ty_tensor *end = outline_of(results[i]->view, results[i]->device);
        ty_tape_output *output =
            ty_connect(&ty_passing_node, "ty.compile", results[i], end, 0) ? TY_ADD(t->outputs) : NULL;
        if (output)
            *output = (ty_tape_output){ty_retain(end), i};
    }
    ty_index numbers = {0}; /* of storages, and of the slots that edges lead to */
    for (int i = 0; i < w->nodes.count && !ty_failure(); i++)
        detach_node(r, w->nodes.at[i], &numbers);
    ty_index_free(&numbers);
}

void ty_keep_tape(ty_recording *r, ty_tensor *const *results, bool will_replay)
{
    r->keeps_tape = ty_hand_over_hooks(r);
    for (int i = 0; i < r->results.count; i++) /* a result that a call made anew would have no `grad` */
        r->keeps_tape |= r->results.at[i].export >= 0 && ty_peek_grad(results[i]);
    if (r->keeps_tape)
        return;
    walk w = {r};
    bool has_outputs = false;
    for (int i = 0; i < r->gradients.count; i++) { /* dropping gradients spends nothing */
        const ty_gradient_use *use = &r->gradients.at[i];
        w.is_spent |= use->found || (use->replaced && ty_gradient_left(r, use));
    }
    for (int i = 0; i < r->results.count && !w.is_spent; i++)
        if (is_output(&r->results.at[i])) {
            has_outputs = true;
            w.is_unusual |= ty_is_leaf(results[i]);
            add_node(&w, ty_edge_of(results[i]).node);
        }
    for (int i = 0; i < w.nodes.count && !w.is_spent && !ty_failure(); i++)
        inspect(&w, w.nodes.at[i]);
    if (has_outputs && !w.is_spent && !ty_failure()) {
        r->keeps_tape = w.is_unusual || !will_replay;
        if (!r->keeps_tape)
            make_template(&w, results);
    }
    free((void *)w.nodes.at);
    ty_index_free(&w.numbers);
}

void ty_release_template(ty_template *t)
{
    if (!t || --t->references > 0)
        return;
    for (int i = 0; i < t->storages.count; i++)
        ty_storage_release(t->storages.at[i].captured);
    for (int i = 0; i < t->inputs.count; i++) {
        ty_release(t->inputs.at[i].leaf);
        ty_release_node(t->inputs.at[i].edge.node);
    }
    for (int i = 0; i < t->outputs.count; i++)
        ty_release(t->outputs.at[i].end);
    for (int i = 0; i < TY_COUNT(t->compiled); i++) {
        ty_free_recording(t->compiled[i].recording);
        free(t->compiled[i].pattern);
    }
    ty_release_arena(t->arena);
    void *lists[] = {t->storages.at, t->uses.at, t->inputs.at, t->outputs.at, t};
    for (int i = 0; i < TY_COUNT(lists); i++)
        free(lists[i]);
}
