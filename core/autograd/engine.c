/* The backward pass. */
#include "autograd/anomaly.h"
#include "autograd/complex.h"
#include "autograd/copies.h"
#include "autograd/transforms.h"
#include "autograd/views.h"
#include "base/index.h"

#include <stdlib.h>

typedef struct {
    ty_node *node;
    ty_tensor **grad; /* counted; one for each output */
    int waiting;      /* edges that have not delivered yet */
    int parts;        /* added to its gradient or taken out, here and before that was passed on */
    int last_target;  /* among the request's inputs, counted from 1; 0 for none */
    bool wanted;      /* leads to a gradient that the caller asked for */
    ty_edge base;     /* of a view whose gradient nobody sees: where parts of that may go straight away */
} visit;

typedef struct {
    ty_edge edge;
    int earlier; /* the one before it with the same node, counted as `last_target` is */
} target;

typedef struct {
    const ty_backward_request *request;
    visit *visits;
    int count, capacity;
    ty_index numbers;
    const visit *running;
    target *targets; /* of the request's inputs */
    uint64_t oldest; /* the least sequence among those: no older node can lead to one */
} pass;

static _Thread_local pass *innermost;

static visit *find(const pass *p, const ty_node *node)
{
    int number = node ? ty_index_get(&p->numbers, node) : -1;
    return number < 0 ? NULL : &p->visits[number];
}

static void reach(pass *p, ty_node *node)
{
    if (!node || node->sequence < p->oldest)
        return;
    visit *known = find(p, node);
    if (known) {
        known->waiting++;
    } else if (ty_grow(&p->visits, p->count, &p->capacity, sizeof(visit)) &&
               ty_index_put(&p->numbers, node, p->count)) {
        /* A hook may drop the last other reference. */
        atomic_fetch_add_explicit(&node->references, 1, memory_order_relaxed);
        p->visits[p->count++] = (visit){node, ty_calloc((size_t)node->output_count, sizeof(ty_tensor *)), 1};
    }
}

static int latest_first(const void *a, const void *b)
{
    uint64_t first = ((const visit *)a)->node->sequence;
    uint64_t second = ((const visit *)b)->node->sequence;
    return (first < second) - (first > second);
}

static bool leads_to_wanted(const pass *p, ty_edge edge)
{
    const visit *next = find(p, edge.node);
    return next && next->wanted;
}

static ty_edge base_of(const pass *p, ty_edge edge)
{
    const visit *v = find(p, edge.node);
    return v && v->base.node ? v->base : edge;
}

static bool sees_as_recorded(const ty_node *node, int input)
{
    ty_edge edge = node->input[input];
    return node->sequence > edge.node->output[edge.output].since;
}

static ty_edge find_base(const pass *p, const ty_node *node)
{
    const ty_slot *own = node->output;
    if (!node->is_view || own->is_observed || own->hooks || own->keeper || !sees_as_recorded(node, 0))
        return (ty_edge){0};
    ty_edge base = base_of(p, node->input[0]);
    return ty_is_plain_part(&base.node->output[base.output].view, &own->view) ? base : (ty_edge){0};
}

static ty_status plan(pass *p)
{
    const ty_backward_request *request = p->request;
    for (int i = 0; i < request->input_count; i++) {
        uint64_t sequence = p->targets[i].edge.node ? p->targets[i].edge.node->sequence : 0;
        p->oldest = i == 0 ? sequence : TY_MIN(p->oldest, sequence);
    }
    for (int i = 0; i < request->output_count; i++)
        reach(p, ty_edge_of(request->outputs[i]).node);
    for (int i = 0; i < p->count && !ty_failure(); i++)
        for (int k = 0; k < p->visits[i].node->input_count; k++)
            reach(p, p->visits[i].node->input[k].node);
    if (ty_failure() || p->count == 0)
        return ty_failure();
    qsort(p->visits, (size_t)p->count, sizeof(visit), latest_first);
    for (int i = 0; i < p->count; i++)
        ty_index_put(&p->numbers, p->visits[i].node, i);
    ty_recorder *recorder = ty_this_thread()->recorder;
    for (int i = 0; recorder && recorder->node_used && i < p->count; i++)
        recorder->node_used(recorder, p->visits[i].node);

    for (int i = 0; i < request->input_count; i++) {
        visit *v = find(p, p->targets[i].edge.node);
        if (v) {
            p->targets[i].earlier = v->last_target;
            v->last_target = i + 1;
        }
    }
    for (int i = p->count - 1; i >= 0; i--) {
        visit *v = &p->visits[i];
        v->base = find_base(p, v->node);
        v->wanted = v->last_target || !request->inputs;
        for (int k = 0; k < v->node->input_count && !v->wanted; k++)
            v->wanted = leads_to_wanted(p, v->node->input[k]);
    }
    return ty_failure();
}

static ty_tensor *add(ty_tensor *a, ty_tensor *b, ty_tensor *into)
{
    static ty_formula sum = {.name = "accumulate", .inputs = "a b", .outputs = "y", .body = "y = a + b"};
    return ty_evaluate(&sum, &(ty_evaluation){TY_INPUTS(a, b), .dtype = a->dtype, .into = {into}}, NULL);
}

static void replace(ty_tensor **place, ty_tensor *value)
{
    ty_tensor *old = *place;
    *place = ty_failure() ? NULL : ty_retain(value);
    ty_release(old);
}

/* Brings a gradient to the shape, dtype and device of the output that it belongs to. */
static ty_tensor *conform(ty_tensor *grad, const ty_slot *slot, const char *source)
{
    if (!ty_broadcasts_to(&slot->view, &grad->view))
        return ty_refuse(TY_ERR_GRADIENT, "%s gave the gradient %s for a tensor of shape %s", source,
                         ty_describe(grad).text, ty_format_shape(slot->view.size, slot->view.rank).text);
    if (ty_is_complex(grad->dtype) && !ty_is_complex(slot->view.dtype))
        grad = ty_parts_of(grad).re;
    grad = ty_sum_to(grad, slot->view.size, slot->view.rank);
    if (ty_is_sample(grad) || slot->levels.count)
        grad = ty_conform_levels(grad, &slot->levels);
    return ty_convert(grad, slot->device, slot->view.dtype);
}

static void deliver(pass *p, ty_edge edge, ty_tensor *grad, const char *source)
{
    visit *to = find(p, edge.node);
    if (!to)
        return;
    to->waiting--;
    if (!grad || ty_failure())
        return;
    if (p->running && grad == p->running->grad[0] && p->running->parts > to->parts)
        to->parts = p->running->parts;
    ty_tensor **place = &to->grad[edge.output];
    grad = conform(grad, &edge.node->output[edge.output], source);
    replace(place, *place ? add(*place, grad, NULL) : grad);
}

bool ty_is_private(const ty_tensor *grad)
{
    const ty_storage *storage = grad->storage;
    const ty_storage *memory = storage->batch ? storage->batch->memory : storage;
    int holders = memory->data ? 1 : 2; /* a recording holds what it plans */
    if (storage->batch && (storage->batch->is_borrowed || storage->references > 1))
        return false;
    return grad->references == 1 && memory->references == holders && !grad->is_copied_view &&
           !storage->release && !storage->read_only &&
           storage->bytes == (size_t)ty_numel(grad) * ty_dtype_size(grad->dtype);
}

static void accumulate(ty_tensor *keeper, ty_tensor *grad)
{
    ty_tensor *held = ty_grad_of(keeper);
    if (held && (ty_needs_grad(held) || ty_needs_grad(grad) || ty_overlaps_itself(&held->view))) {
        ty_set_grad(keeper, add(held, grad, NULL));
    } else if (held) {
        add(held, grad, held);
    } else {
        int64_t stride[TY_MAX_RANK];
        ty_ordered_strides(keeper->size, keeper->rank, keeper->stride, stride);
        if (!ty_is_private(grad) || !ty_has_strides(&grad->view, stride))
            grad = ty_copy(grad, grad->device, grad->dtype, stride);
        if (!ty_failure())
            ty_set_grad(keeper, grad);
    }
}

static void run_hooks(ty_hook *first, bool after_accumulation, ty_tensor **grad)
{
    for (ty_hook *hook = first; hook && *grad && !ty_failure(); hook = hook->next) {
        if (hook->is_removed || hook->after_accumulation != after_accumulation)
            continue;
        ty_tensor *changed = hook->run(hook, *grad);
        if (!changed || after_accumulation || ty_failure())
            continue;
        if (!ty_same_shape(&changed->view, &(*grad)->view))
            ty_note_failure(TY_ERR_GRADIENT, "a hook replaced the gradient %s with %s",
                            ty_describe(*grad).text, ty_describe(changed).text);
        replace(grad, ty_convert(changed, (*grad)->device, (*grad)->dtype));
    }
}

/* Hands a node's complete gradients to hooks, to the caller and to tensors that keep theirs. */
static void publish(pass *p, visit *v)
{
    const ty_backward_request *request = p->request;
    for (int output = 0; output < v->node->output_count && v->wanted; output++) {
        ty_slot *slot = &v->node->output[output];
        run_hooks(slot->hooks, false, &v->grad[output]);
        if (!v->grad[output] || ty_failure())
            continue;
        for (int i = v->last_target - 1; i >= 0; i = p->targets[i].earlier - 1)
            if (p->targets[i].edge.output == output)
                replace(&request->results[i], v->grad[output]);
        if (!request->inputs && slot->keeper && slot->keeper->requires_grad) {
            ty_tensor *keeper = ty_pooled_tensor(ty_retain(slot->keeper));
            accumulate(keeper, v->grad[output]);
            /* Held, since a hook may clear `grad`. */
            ty_tensor *total = ty_failure() ? NULL : ty_pooled_tensor(ty_retain(keeper->history->grad));
            run_hooks(slot->hooks, true, &total);
        }
    }
}

static void drop_grads(visit *v)
{
    for (int output = 0; v->grad && output < v->node->output_count; output++)
        replace(&v->grad[output], NULL);
}

static bool has_levels_of(const ty_tensor *total, const ty_tensor *grad)
{
    ty_levels levels = ty_levels_of(grad->storage);
    for (int i = 0; i < levels.count; i++)
        if (!total || !ty_has_level(total->storage, levels.at[i]))
            return false;
    return true;
}

/* In a recording this many parts are best left as whole gradients, since the compiler fuses them. */
enum { FUSED_PARTS = 16 };

bool ty_works_on_part(int input)
{
    const pass *p = innermost;
    visit *next = find(p, p->running->node->input[input].node);
    if (next)
        next->parts = TY_MAX(next->parts, p->running->parts + 1);
    return !ty_this_thread()->recorder || p->running->parts >= FUSED_PARTS;
}

/* Only many parts are worth setting up a total for. */
ty_tensor *ty_open_total(int input)
{
    const pass *p = innermost;
    const ty_node *node = p->running->node;
    if (!sees_as_recorded(node, input))
        return NULL;
    bool is_recorded = ty_this_thread()->recorder;
    ty_edge edge = node->input[input], base = base_of(p, edge);
    bool is_one_of_many = ++find(p, base.node)->parts > (is_recorded ? FUSED_PARTS : 1);
    bool is_scattered = node->saved_count > 0; /* by an index */
    if (is_recorded && !is_one_of_many && (is_scattered || p->request->create_graph))
        return NULL;
    base = is_one_of_many ? base : edge;
    const ty_slot *whole = &base.node->output[base.output];
    ty_tensor **total = &find(p, base.node)->grad[base.output];
    if (!has_levels_of(*total, p->running->grad[0]) || (!*total && whole->levels.count))
        return NULL;
    bool is_direct = base.node == edge.node;
    if (!*total || !ty_is_private(*total) ||
        !(is_direct ? ty_is_dense(&(*total)->view) : ty_has_strides(&(*total)->view, whole->view.stride))) {
        if (!is_one_of_many)
            return NULL;
        const ty_view *like = &whole->view;
        replace(total, *total ? ty_copy(*total, whole->device, like->dtype, like->stride)
                              : ty_fill(ty_empty_ordered(whole->device, like->dtype, like->size, like->rank,
                                                         like->stride),
                                        ty_integer_value(0)));
    }
    return is_direct || ty_failure()
               ? *total
               : ty_same_part(*total, &whole->view, &edge.node->output[edge.output].view);
}

static void propagate(pass *p, visit *v)
{
    ty_node *node = v->node;
    ty_tensor **d = ty_pool_calloc((size_t)node->input_count, sizeof(ty_tensor *) + sizeof(bool));
    if (!d)
        return;
    bool *needs = (bool *)(d + node->input_count);
    bool has_grad = false;
    bool is_needed = false;
    for (int output = 0; output < node->output_count; output++)
        has_grad |= v->grad[output] != NULL;
    for (int i = 0; i < node->input_count; i++)
        is_needed |= needs[i] = leads_to_wanted(p, node->input[i]);
    if (has_grad && is_needed) {
        ty_this_thread()->modes.origin = node->origin;
        ty_this_thread()->pass_levels->node = node;
        p->running = v;
        /* Under vmap, what it saved may have no room for each sample's gradient. */
        node->is_in_last_pass =
            !p->request->retain_graph && !node->output->levels.count && !ty_this_thread()->modes.mapping;
        if (ty_this_thread()->observer)
            ty_observe_backward(node, v->grad, needs, d);
        else
            node->type->backward(node, v->grad, needs, d);
        if (!p->request->retain_graph)
            ty_free_saved(node);
    }
    for (int i = 0; i < node->input_count; i++)
        deliver(p, node->input[i], needs[i] ? d[i] : NULL, node->name);
}

static void run(pass *p, visit *v)
{
    int mark = ty_pool_mark();
    v->node->hooks_running++;
    publish(p, v);
    v->node->hooks_running--;
    if (v->node->type)
        propagate(p, v);
    /* At once, since a hook may hold large tensors. */
    if (v->node->type && v->wanted && !p->request->retain_graph && !v->node->hooks_running)
        ty_free_hooks(v->node);
    drop_grads(v);
    ty_pool_drain(mark);
}

static void seed(pass *p, ty_tensor *output, ty_tensor *grad)
{
    if (!ty_requires_grad(output))
        ty_note_failure(
            TY_ERR_GRADIENT,
            "%s does not require a gradient: nothing it came from does, or it was made under no_grad",
            ty_describe(output).text);
    else if (!grad && ty_numel(output) != 1 && !p->request->inputs)
        ty_note_failure(TY_ERR_GRADIENT,
                        "%s is not a single number; reduce it, as in loss:mean(), or pass its "
                        "gradient",
                        ty_describe(output).text);
    else if (!grad && ty_is_complex(output->dtype))
        ty_note_failure(TY_ERR_GRADIENT,
                        "a loss must be real, not %s; take its .real or :abs(), or pass its gradient",
                        ty_describe(output).text);
    else if (grad && !ty_same_shape(&grad->view, &output->view))
        ty_note_failure(TY_ERR_SHAPE, "the gradient %s does not have the shape of %s", ty_describe(grad).text,
                        ty_describe(output).text);
    if (!grad)
        grad = ty_full(output->device, output->dtype, output->size, output->rank, ty_integer_value(1));
    deliver(p, ty_edge_of(output), grad, "the caller");
}

static void run_all(pass *p)
{
    const ty_backward_request *request = p->request;
    int mark = ty_pool_mark();
    for (int i = 0; i < request->output_count; i++)
        seed(p, request->outputs[i], request->output_grads ? request->output_grads[i] : NULL);
    ty_pool_drain(mark);
    for (int i = 0; i < p->count && !ty_failure(); i++) {
        const ty_node *node = p->visits[i].node;
        run(p, &p->visits[i]);
        /* A leaf gets its gradient as soon as it is whole, which lets an exchange overlap the rest. */
        for (int k = 0; k < node->input_count && !ty_failure(); k++) {
            visit *next = find(p, node->input[k].node);
            if (next && !next->node->type && next->waiting == 0)
                run(p, next);
        }
    }
}

ty_status ty_run_backward(const ty_backward_request *request)
{
    ty_thread *thread = ty_this_thread();
    ty_modes outer = thread->modes;
    pass p = {.request = request, .targets = ty_pool_calloc((size_t)request->input_count, sizeof(target))};
    for (int i = 0; i < request->input_count; i++) {
        request->results[i] = NULL;
        if (!ty_requires_grad(request->inputs[i]))
            ty_note_failure(TY_ERR_GRADIENT, "input %d, %s, does not require a gradient", i + ty_origin(),
                            ty_describe(request->inputs[i]).text);
        if (p.targets)
            p.targets[i].edge = ty_observed_edge(request->inputs[i]);
    }
    ty_pass_levels levels = {.last_old_storage = ty_last_storage_id()}, *outer_levels = thread->pass_levels;
    for (int i = 0; i < request->output_count; i++) {
        const ty_tensor *grad = request->output_grads ? request->output_grads[i] : NULL;
        ty_add_levels(&levels.own, ty_levels_of(request->outputs[i]->storage));
        ty_add_levels(&levels.own, ty_levels_of(grad ? grad->storage : NULL));
    }
    ty_require_running(levels.own);
    pass *outer_pass = innermost;
    innermost = &p;
    thread->pass_levels = &levels;
    thread->modes.grad = request->create_graph;
    thread->modes.autocast = TY_NO_DTYPE;
    if (p.targets && !plan(&p))
        run_all(&p);
    thread->modes = outer;
    thread->pass_levels = outer_levels;
    innermost = outer_pass;

    for (int i = 0; i < p.count; i++) {
        drop_grads(&p.visits[i]);
        free(p.visits[i].grad);
        ty_release_node(p.visits[i].node);
    }
    free(p.visits);
    ty_index_free(&p.numbers);
    for (int i = 0; i < request->input_count; i++)
        if (request->results[i])
            request->results[i] = ty_pooled_tensor(request->results[i]);
    return ty_failure();
}
