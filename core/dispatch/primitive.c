/* The tape's node for a row with its own `backward`. A place is an argument, or one tensor of a list. */
#include "dispatch/common.h"
#include "dispatch/table.h"

#include <string.h>

typedef struct {
    const ty_entry *entry;
    ty_value arg[TY_MAX_ARGS];
    int64_t lists[]; /* copies of what the arguments point to */
} payload;

static int places_of(ty_value value)
{
    return value.kind == TY_TENSORS ? value.count : 1;
}

static size_t borrowed_bytes(ty_value value)
{
    if (value.kind == TY_TEXT)
        return strlen(value.text) + 1;
    if (value.kind == TY_COMPLEX)
        return 2 * sizeof(double);
    return value.kind == TY_INTEGERS || value.kind == TY_REALS ? (size_t)value.count * sizeof(int64_t) : 0;
}

static size_t words_for(size_t bytes)
{
    return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t);
}

static void refuse_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)grad, (void)needs, (void)d;
    ty_note_failure(TY_ERR_GRADIENT, "%s cannot be differentiated twice", node->name);
}

/* Makes the gradients depend on all they came from, through a node that refuses to go on. */
static void forbid_second_derivative(const ty_node *node, ty_tensor *const *grad, ty_tensor **d)
{
    static const ty_node_type type = {refuse_backward};
    ty_node *guard =
        ty_new_node(&type, node->name, node->input_count + node->output_count, node->input_count, 0, 0);
    if (!guard)
        return;
    for (int i = 0; i < node->input_count; i++) {
        guard->input[i] = node->input[i];
        if (guard->input[i].node)
            atomic_fetch_add(&guard->input[i].node->references, 1);
    }
    for (int i = 0; i < node->output_count; i++)
        ty_connect_input(guard, node->input_count + i, grad[i]);
    for (int i = 0; i < node->input_count; i++)
        if (d[i]) {
            d[i] = ty_detach(d[i]);
            ty_connect_output(guard, i, d[i]);
        }
}

static void backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    const payload *p = node->payload;
    const ty_operator *row = p->entry->row;
    ty_thread *thread = ty_this_thread();
    bool records = thread->modes.grad;
    bool is_last = records && row->flags & TY_ONCE_DIFFERENTIABLE;
    ty_tensor **saved = ty_pool_calloc((size_t)node->saved_count, sizeof(ty_tensor *));
    if (!saved)
        return;
    thread->modes.grad = records && !is_last;
    for (int i = 0; i < node->saved_count; i++)
        saved[i] = node->saved[i].device ? ty_unpack(node, i) : NULL;
    ty_value arg[TY_MAX_ARGS];
    for (int i = 0, place = 0; i < p->entry->count; place += places_of(arg[i++])) {
        arg[i] = p->arg[i];
        if (arg[i].kind == TY_TENSOR)
            arg[i].tensor = saved[place];
        else if (arg[i].kind == TY_TENSORS)
            arg[i].tensors = saved + place;
    }
    if (!ty_failure())
        row->backward(&(ty_backward){arg, saved + node->input_count, grad, node->output_count, needs, d,
                                     node->is_in_last_pass});
    thread->modes.grad = records;
    if (is_last)
        forbid_second_derivative(node, grad, d);
}

static ty_node *record_arguments(const ty_entry *entry, const ty_value *arg, int result_count)
{
    static const ty_node_type type = {backward};
    int places = 0;
    size_t words = 0;
    for (int i = 0; i < entry->count; i++) {
        places += places_of(arg[i]);
        words += words_for(borrowed_bytes(arg[i]));
    }
    const char *caller = ty_this_thread()->operator_name;
    const char *name = entry->row->flags & TY_INTERNAL && caller ? caller : entry->row->name;
    ty_node *node = ty_new_node(&type, name, places, result_count, places + result_count,
                                sizeof(payload) + words * sizeof(int64_t));
    if (!node)
        return NULL;
    payload *p = node->payload;
    p->entry = entry;
    int64_t *spare = p->lists;
    for (int i = 0, place = 0; i < entry->count; i++) {
        p->arg[i] = arg[i];
        size_t bytes = borrowed_bytes(arg[i]);
        if (bytes)
            p->arg[i].integers = memcpy(spare, arg[i].integers, bytes);
        spare += words_for(bytes);
        for (int k = 0; k < places_of(arg[i]); k++, place++)
            if (arg[i].kind == TY_TENSOR || arg[i].kind == TY_TENSORS) {
                ty_tensor *x = arg[i].kind == TY_TENSOR ? arg[i].tensor : arg[i].tensors[k];
                ty_connect_input(node, place, x);
                ty_save(node, place, x, entry->parameter[i].is_saved);
            }
    }
    return node;
}

ty_value ty_run_primitive(ty_entry *entry, const ty_value *arg)
{
    ty_thread *thread = ty_this_thread();
    thread->modes.grad = false;
    ty_value result = ty_run_row(entry, arg);
    thread->modes.grad = true;
    if (result.kind != TY_TENSOR && result.kind != TY_TENSORS)
        return result;
    /* Both kinds of list that a row can return are the pool's or this frame's own. */
    ty_tensor **y = result.kind == TY_TENSOR ? &result.tensor : (ty_tensor **)result.tensors;
    ty_node *node = record_arguments(entry, arg, places_of(result));
    for (int i = 0; node && i < node->output_count; i++) {
        if (!y[i])
            continue;
        if (y[i]->references > 1 || y[i]->history || y[i]->requires_grad)
            y[i] = ty_detach(y[i]);
        ty_connect_output(node, i, y[i]);
        if (arg[0].kind == TY_TENSOR && y[i]->storage == arg[0].tensor->storage)
            ty_link_view(y[i], arg[0].tensor);
        ty_save(node, node->input_count + i, y[i], i < 32 && entry->saved_results >> i & 1);
    }
    return result;
}
