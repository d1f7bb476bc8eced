#include "autograd/transforms.h"

#include "autograd/copies.h"
#include "autograd/views.h"
#include "base/index.h"

#include <stdlib.h>

/* ---- Samples ---- */

static ty_tensor *record(const ty_node_type *type, ty_tensor *x, ty_tensor *y, ty_level level)
{
    ty_node *node = ty_needs_grad(x) ? ty_connect(type, "vmap", x, y, sizeof level) : NULL;
    if (node)
        *(ty_level *)node->payload = level;
    return y;
}

static void unstack_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    d[0] = ty_stack_samples(grad[0], *(ty_level *)node->payload);
}

static void stack_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    d[0] = ty_unstack_samples(grad[0], *(ty_level *)node->payload);
}

ty_tensor *ty_unstack_samples(ty_tensor *x, ty_level level)
{
    static const ty_node_type type = {unstack_backward};
    return record(&type, x, ty_split_samples(&x->view, level), level);
}

ty_tensor *ty_stack_samples(ty_tensor *x, ty_level level)
{
    static const ty_node_type type = {stack_backward};
    return record(&type, x, ty_join_samples(&x->view, level), level);
}

ty_tensor *ty_repeat_for_samples(ty_tensor *x, ty_levels levels)
{
    for (int i = 0; i < levels.count; i++)
        if (!ty_has_level(x->storage, levels.at[i]))
            x = ty_unstack_samples(ty_stack_samples(x, levels.at[i]), levels.at[i]);
    return x;
}

ty_tensor *ty_conform_levels(ty_tensor *grad, const ty_levels *levels)
{
    ty_levels own = ty_levels_of(grad->storage);
    for (int i = 0; i < own.count; i++)
        if (ty_pass_sums_over(own.at[i]) && ty_find_level(levels, own.at[i]) < 0)
            grad =
                ty_drop_dims(ty_sum_over(ty_stack_samples(grad, own.at[i]), 1, grad->dtype, TY_DEFAULT), 1);
    for (int i = 0; i < levels->count; i++)
        if (ty_pass_sums_over(levels->at[i]))
            grad = ty_repeat_for_samples(grad, (ty_levels){1, {levels->at[i]}});
    return grad;
}

void ty_computes_gradient_of(int input)
{
    ty_pass_levels *pass = ty_this_thread()->pass_levels;
    ty_edge edge = input < 0 ? (ty_edge){0} : pass->node->input[input];
    pass->target = edge.node ? &edge.node->output[edge.output].levels : NULL;
}

/* ---- Variables ---- */

static void pass_on(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    d[0] = grad[0];
}

static const ty_node_type variable_type = {pass_on}; /* the payload says whether it is closed */

typedef struct {
    ty_node **nodes;
    int count, capacity;
    ty_index seen;
} walk;

static void reach(walk *w, ty_node *node)
{
    if (node && ty_index_get(&w->seen, node) < 0 && ty_index_put(&w->seen, node, 0) &&
        ty_grow((void *)&w->nodes, w->count, &w->capacity, sizeof(ty_node *)))
        w->nodes[w->count++] = node;
}

/* The nearest leaf or open variable that the tensors come from, if any. */
static ty_node *find_source(ty_tensor *const *tensors, int count)
{
    walk w = {0};
    ty_node *found = NULL;
    for (int i = 0; i < count; i++)
        reach(&w, ty_edge_of(tensors[i]).node);
    for (int next = 0; next < w.count && !found; next++) {
        ty_node *node = w.nodes[next];
        found = !node->type || (node->type == &variable_type && !*(bool *)node->payload) ? node : NULL;
        for (int i = 0; i < node->input_count; i++)
            reach(&w, node->input[i].node);
    }
    free((void *)w.nodes);
    ty_index_free(&w.seen);
    return found;
}

bool ty_is_differentiated(ty_tensor *const *tensors, int count)
{
    return find_source(tensors, count) != NULL;
}

/* Its second input gets no gradient. It is a short cut for find_source, which a transform at each step of a
 * long loop would otherwise send through all the earlier steps. */
ty_tensor *ty_new_variable(ty_tensor *x)
{
    ty_tensor *variable = ty_detach(x);
    ty_node *node = ty_new_node(&variable_type, "ty.func", 2, 1, 0, sizeof(bool));
    if (!node)
        return variable;
    ty_connect_input(node, 0, ty_needs_grad(x) ? x : NULL);
    if (node->input[0].node && !ty_this_thread()->recorder) /* whose history ends at its own inputs */
        node->input[1] = ty_retain_edge((ty_edge){find_source(&x, 1)});
    ty_connect_output(node, 0, variable);
    return variable;
}

bool ty_close_variable(ty_tensor *variable)
{
    ty_node *node = ty_edge_of(variable).node;
    if (!node || node->type != &variable_type)
        return false;
    *(bool *)node->payload = true;
    return true;
}
