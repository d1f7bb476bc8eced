/* Activation checkpointing: a stretch of the tape lets go of its saved tensors, and gets them back from a
 * second run of the same code. The tape itself stays, so gradients of any kind flow as they would without. */
#include "autograd/tape.h"
#include "dispatch/common.h"

#include <string.h>

static ty_value tape_position(const ty_value *arg)
{
    (void)arg;
    static const ty_node_type marker = {0};
    ty_node *node = ty_new_node(&marker, "a marker", 0, 1, 0, 0);
    ty_tensor *unconnected = ty_positions(0, NULL, NULL, 0);
    if (!node || ty_failure())
        return TY_DEFAULT;
    ty_connect_output(node, 0, unconnected);
    return ty_integer_value((int64_t)node->sequence);
}

/* The nodes made after some position that lead to some tensors and saved something, newest first. */
typedef struct {
    ty_node **node;
    int64_t count;
    int64_t length; /* counts those that saved nothing too */
} stretch;

static int64_t age(const ty_node *node, int64_t position)
{
    return node ? (int64_t)node->sequence - position : 0;
}

static bool keeps_tensors(const ty_node *node)
{
    for (int i = 0; i < node->saved_count; i++)
        if (node->saved[i].kept)
            return true;
    return false;
}

static stretch stretch_of(ty_value outputs, int64_t position)
{
    int64_t span = 0;
    for (int i = 0; i < outputs.count; i++)
        span = TY_MAX(span, age(ty_edge_of(outputs.tensors[i]).node, position));
    ty_node **by_age = ty_pool_calloc(2 * ((size_t)span + 1), sizeof(ty_node *));
    if (!by_age)
        return (stretch){0};
    for (int i = 0; i < outputs.count; i++) {
        ty_node *root = ty_edge_of(outputs.tensors[i]).node;
        by_age[TY_MAX(age(root, position), 0)] = root;
    }
    stretch found = {by_age + span + 1, 0};
    for (int64_t at = span; at > 0; at--) {
        ty_node *node = by_age[at];
        for (int i = 0; node && i < node->input_count; i++)
            by_age[TY_MAX(age(node->input[i].node, position), 0)] = node->input[i].node;
        found.length += node != NULL;
        if (node && keeps_tensors(node))
            found.node[found.count++] = node;
    }
    return found;
}

static ty_value forget_saved(const ty_value *arg)
{
    stretch nodes = stretch_of(arg[0], TY_MAX(arg[1].integer, 0));
    for (int64_t i = 0; i < nodes.count; i++)
        ty_free_saved(nodes.node[i]);
    return TY_DEFAULT;
}

static bool saved_alike(const ty_node *a, const ty_node *b)
{
    bool alike = strcmp(a->name, b->name) == 0 && a->saved_count == b->saved_count;
    for (int i = 0; alike && i < a->saved_count; i++) {
        const ty_saved *x = &a->saved[i], *y = &b->saved[i];
        alike = x->kept == y->kept && x->version == y->version && x->device == y->device &&
                x->view.dtype == y->view.dtype && ty_same_shape(&x->view, &y->view);
    }
    return alike;
}

static ty_value restore_saved(const ty_value *arg)
{
    stretch first = stretch_of(arg[0], TY_MAX(arg[1].integer, 0));
    stretch second = stretch_of(arg[2], TY_MAX(arg[3].integer, 0));
    bool alike = first.count == second.count && first.length == second.length;
    for (int64_t i = 0; alike && i < first.count; i++)
        alike = saved_alike(first.node[i], second.node[i]);
    if (!alike)
        ty_note_failure(
            TY_ERR_GRADIENT,
            "a checkpointed function ran other operators, or met changed weights, the second time; it must "
            "depend only on its arguments and on what stays the same until backward");
    for (int64_t i = 0; !ty_failure() && i < first.count; i++)
        for (int k = 0; k < first.node[i]->saved_count; k++) {
            ty_saved *to = &first.node[i]->saved[k];
            const ty_saved *from = &second.node[i]->saved[k];
            ty_storage_retain(from->view.storage);
            ty_storage_release(to->view.storage);
            to->view = from->view;
            to->version = from->version;
        }
    return TY_DEFAULT;
}

const ty_operator ty_recompute_operators[] = {
    {.name = "tape_position",
     .args = "",
     .flags = TY_INTERNAL,
     .run_many = tape_position,
     .returns = "int position",
     .doc = "A number that parts the tape so far from what follows."},
    {.name = "forget_saved",
     .args = "tensors outputs, int position",
     .flags = TY_INTERNAL | TY_MIXES_DEVICES,
     .run_many = forget_saved,
     .returns = "",
     .doc = "Frees what the tape saved between `position` and the outputs."},
    {.name = "restore_saved",
     .args = "tensors outputs, int position, tensors repeated, int repeat_position",
     .flags = TY_INTERNAL | TY_MIXES_DEVICES,
     .run_many = restore_saved,
     .returns = "",
     .doc = "Undoes forget_saved with the tensors that a repetition of the same operators saved."},
    {0},
};
