#include "autograd/anomaly.h"

#include "autograd/copies.h"
#include "backend/samples.h"
#include "backend/transfer.h"

static bool tensor_holds_nan(const ty_tensor *x)
{
    static ty_formula any_nan = {
        .name = "any_nan", .inputs = "x", .outputs = "y'", .body = "y = sum(real(x != x))"};
    if (!x || ty_failure() || !ty_is_inexact(x->dtype) || !x->storage || ty_numel(x) == 0)
        return false;
    ty_thread *thread = ty_this_thread();
    ty_observer *observer = thread->observer;
    thread->observer = NULL; /* the check is no part of a profile */
    int mark = ty_pool_mark();
    x = ty_join_all_samples(ty_detach(x));
    ty_evaluation evaluation = {TY_INPUTS(x), .dtype = x->dtype, .reduced = ty_all_dims(x->rank),
                                .output_dtype = {TY_FLOAT32}};
    bool found = ty_item(ty_evaluate(&any_nan, &evaluation, NULL)).real > 0;
    ty_pool_drain(mark);
    thread->observer = observer;
    return found && !ty_failure();
}

bool ty_holds_nan(ty_value value)
{
    for (int i = 0; value.kind == TY_TENSORS && i < value.count; i++)
        if (tensor_holds_nan(value.tensors[i]))
            return true;
    return value.kind == TY_TENSOR && tensor_holds_nan(value.tensor);
}

static void check_gradients(const ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    for (int i = 0; i < node->input_count; i++) {
        if (!needs[i] || !tensor_holds_nan(d[i]))
            continue;
        bool given = ty_holds_nan(ty_tensors_value(grad, node->output_count));
        ty_note_failure(TY_ERR_GRADIENT, "anomaly: the gradient of %s, called %s%s, %s a NaN (%s)",
                        node->name, node->site ? "at " : "before the mode began",
                        node->site ? node->site : "", given ? "was handed" : "made", ty_describe(d[i]).text);
    }
}

void ty_observe_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    ty_observer *observer = ty_this_thread()->observer;
    const char *outer_name = observer->backward_name, *outer_site = observer->backward_site;
    observer->backward_name = node->name;
    observer->backward_site = node->site;
    node->type->backward(node, grad, needs, d);
    observer->backward_name = outer_name;
    observer->backward_site = outer_site;
    if (ty_finds_anomalies())
        check_gradients(node, grad, needs, d);
}
