/* The one path of every operator call: bind, check devices, autocast, run. */
#include "autograd/anomaly.h"
#include "backend/on_demand.h"
#include "dispatch/common.h"
#include "dispatch/table.h"

#include <string.h>

static int tensor_count(const ty_value *value)
{
    return value->kind == TY_TENSORS ? value->count : value->kind == TY_TENSOR;
}

static ty_tensor *tensor_at(const ty_value *value, int index)
{
    return value->kind == TY_TENSORS ? value->tensors[index] : value->tensor;
}

/* A single number held on the CPU goes wherever an operand is needed. */
static bool can_travel(const ty_entry *entry, int parameter, const ty_tensor *x)
{
    return entry->parameter[parameter].type == TY_TAKES_OPERAND && x->rank == 0 && ty_is_cpu(x->device) &&
           !(entry->in_place && parameter == 0);
}

static void gather_on_one_device(const ty_entry *entry, ty_value *arg)
{
    const ty_tensor *placed = NULL;
    for (int i = 0; i < entry->count; i++)
        for (int k = 0; k < tensor_count(&arg[i]); k++) {
            const ty_tensor *x = tensor_at(&arg[i], k);
            if (x->is_positions || can_travel(entry, i, x))
                continue;
            if (placed && x->device != placed->device)
                ty_note_failure(TY_ERR_DEVICE,
                                "%s is %s on %s, but another argument is %s on %s; move one with :to(device)",
                                entry->parameter[i].name, ty_describe(x).text, x->device->name,
                                ty_describe(placed).text, placed->device->name);
            placed = placed ? placed : x;
        }
    for (int i = 0; placed && !ty_is_cpu(placed->device) && i < entry->count; i++)
        if (arg[i].kind == TY_TENSOR && can_travel(entry, i, arg[i].tensor) && !arg[i].tensor->is_positions)
            arg[i].tensor = ty_convert(arg[i].tensor, placed->device, arg[i].tensor->dtype);
}

static ty_tensor *autocast_one(ty_tensor *x, ty_dtype target)
{
    /* The tape would keep a copy of a sharded matrix whole until the backward pass. */
    if (ty_is_on_demand(x) && x->rank > 1 && x->dtype == TY_FLOAT32 && ty_is_half(target))
        return ty_note_copy(x, ty_converted_on_demand(x, target));
    return ty_is_float(x->dtype) && x->dtype != TY_FLOAT64 ? ty_cast(x, target) : x;
}

/* TY_NO_DTYPE if the arguments stay as they are. */
static ty_dtype autocast_target(const ty_entry *entry, const ty_value *arg, ty_dtype low)
{
    unsigned flags = entry->in_place || entry->row->value ? 0 : entry->row->flags;
    if (flags & TY_AUTOCAST_WIDEST)
        return ty_promote_values(arg, entry->count);
    return flags & TY_AUTOCAST_LOW ? low : flags & TY_AUTOCAST_FLOAT ? TY_FLOAT32 : TY_NO_DTYPE;
}

static void autocast(const ty_entry *entry, ty_value *arg, ty_dtype target)
{
    for (int i = 0; i < entry->count; i++) {
        if (arg[i].kind == TY_TENSOR)
            arg[i].tensor = autocast_one(arg[i].tensor, target);
        ty_tensor **list =
            arg[i].kind == TY_TENSORS ? ty_pool_calloc((size_t)arg[i].count, sizeof(ty_tensor *)) : NULL;
        for (int k = 0; list && k < arg[i].count; k++)
            list[k] = autocast_one(arg[i].tensors[k], target);
        if (list)
            arg[i].tensors = list;
    }
}

ty_value ty_run_row(ty_entry *entry, const ty_value *arg)
{
    const ty_operator *row = entry->row;
    if (row->value)
        return ty_tensor_value(ty_run_elementwise(entry, arg, NULL));
    return row->run ? ty_tensor_value(row->run(arg)) : row->run_many(arg);
}

static bool any_needs_grad(const ty_entry *entry, const ty_value *arg)
{
    for (int i = 0; i < entry->count; i++)
        for (int k = 0; k < tensor_count(&arg[i]); k++)
            if (ty_needs_grad(tensor_at(&arg[i], k)))
                return true;
    return false;
}

/* The first argument that is complex or holds a complex tensor, or -1. */
static int find_complex(const ty_entry *entry, const ty_value *arg)
{
    for (int i = 0; i < entry->count; i++) {
        if (arg[i].kind == TY_COMPLEX || (arg[i].kind == TY_DTYPE && ty_is_complex(arg[i].dtype)))
            return i;
        for (int k = 0; k < tensor_count(&arg[i]); k++)
            if (ty_is_complex(tensor_at(&arg[i], k)->dtype))
                return i;
    }
    return -1;
}

static bool runs_complex_form(const ty_entry *entry, const ty_value *arg)
{
    return entry->complex_form && entry->complex_form->run && find_complex(entry, arg) >= 0;
}

static ty_value run(ty_entry *entry, const ty_value *arg)
{
    if (runs_complex_form(entry, arg))
        return entry->complex_form->run(entry, arg);
    if (entry->row->backward && any_needs_grad(entry, arg))
        return ty_run_primitive(entry, arg);
    return ty_run_row(entry, arg);
}

static ty_tensor *run_in_place(ty_entry *entry, ty_value *arg)
{
    if (arg[0].kind != TY_TENSOR)
        return ty_refuse(TY_ERR_ARGUMENT, "the first argument must be a tensor");
    ty_tensor *x = arg[0].tensor;
    if (ty_require_writable(x))
        return ty_placeholder();
    bool recorded = any_needs_grad(entry, arg);
    if (entry->row->value && !recorded && !runs_complex_form(entry, arg))
        return ty_run_elementwise(entry, arg, x);
    /* The gradient may need the values that are about to be overwritten. */
    for (int i = 0; recorded && i < entry->count; i++)
        if (arg[i].kind == TY_TENSOR && arg[i].tensor->storage == x->storage)
            arg[i].tensor = ty_copy(arg[i].tensor, x->device, arg[i].tensor->dtype, arg[i].tensor->stride);
    ty_tensor *y = ty_result(run(entry, arg), 0);
    if (!ty_same_shape(&x->view, &y->view))
        return ty_refuse(TY_ERR_SHAPE, "the result %s does not fit into %s", ty_describe(y).text,
                         ty_describe(x).text);
    return ty_require_castable(y->dtype, x) ? ty_placeholder() : ty_assign(x, ty_tensor_value(y));
}

static ty_value run_either_way(ty_entry *entry, ty_value *arg)
{
    return entry->in_place ? ty_tensor_value(run_in_place(entry, arg)) : run(entry, arg);
}

static void tell_recorder(ty_recorder *recorder, const ty_entry *entry, const ty_value *arg)
{
    for (int i = 0; i < entry->count; i++)
        for (int k = 0; k < tensor_count(&arg[i]); k++)
            recorder->tensor_used(recorder, tensor_at(&arg[i], k));
}

static ty_value move_cast_and_run(ty_thread *thread, ty_entry *entry, ty_value *arg)
{
    unsigned flags = entry->row->flags;
    if (!(flags & TY_MIXES_DEVICES))
        gather_on_one_device(entry, arg);
    ty_dtype low = thread->modes.autocast;
    bool is_exempt = low && find_complex(entry, arg) >= 0; /* no complex dtype has half precision */
    ty_dtype target = low && !is_exempt ? autocast_target(entry, arg, low) : TY_NO_DTYPE;
    if (target)
        autocast(entry, arg, target);
    if (target || is_exempt)
        thread->modes.autocast = TY_NO_DTYPE;
    ty_value result = TY_DEFAULT;
    if (!thread->status)
        result = thread->recorder ? ty_run_watching_for_attention(entry, arg, run_either_way)
                                  : run_either_way(entry, arg);
    thread->modes.autocast = low;
    return result;
}

static bool any_holds_nan(const ty_entry *entry, const ty_value *arg)
{
    for (int i = 0; i < entry->count; i++)
        if (ty_holds_nan(arg[i]))
            return true;
    return false;
}

static ty_value prepare_and_run(ty_thread *thread, ty_entry *entry, ty_value *arg)
{
    ty_recorder *recorder = thread->recorder;
    if (recorder)
        tell_recorder(recorder, entry, arg);
    if (recorder && recorder->around_operator)
        return recorder->around_operator(recorder, entry, arg, move_cast_and_run);
    return move_cast_and_run(thread, entry, arg);
}

/* An operator that runs no kernel, such as a view or `empty`, makes no values to check. */
static ty_value run_and_check_for_nan(ty_thread *thread, ty_entry *entry, ty_value *arg)
{
    bool handed = any_holds_nan(entry, arg);
    uint64_t tasks_before = thread->observer->tasks_run;
    ty_value result = prepare_and_run(thread, entry, arg);
    if (!ty_finds_anomalies() || thread->observer->tasks_run == tasks_before)
        return result;
    if (ty_holds_nan(result))
        ty_note_failure(TY_ERR_GRADIENT, "anomaly: this call %s a NaN", handed ? "was handed" : "made");
    else if (!result.kind && !handed && any_holds_nan(entry, arg))
        ty_note_failure(TY_ERR_GRADIENT, "anomaly: this update in place made a NaN");
    return result;
}

/* Frees the call's temporaries. */
static ty_value keep_only(int mark, ty_value result)
{
    if (ty_failure() || (result.kind != TY_TENSOR && result.kind != TY_TENSORS)) {
        ty_pool_drain(mark);
        return ty_failure() ? TY_DEFAULT : result;
    }
    if (result.kind == TY_TENSOR)
        result.tensor = ty_pool_keep(mark, result.tensor);
    return result;
}

static ty_status refuse_quantized(const ty_entry *entry, const ty_value *arg)
{
    for (int i = 0; !(entry->row->flags & TY_TAKES_QUANTIZED) && i < entry->count; i++) {
        if (arg[i].kind == TY_DTYPE && ty_is_quantized(arg[i].dtype))
            return ty_fail(TY_ERR_DTYPE,
                           "cannot make a quantised tensor; make a float one, and call :to(\"%s\")",
                           ty_dtype_name(arg[i].dtype));
        for (int k = 0; k < tensor_count(&arg[i]); k++)
            if (ty_is_quantized(tensor_at(&arg[i], k)->dtype))
                return ty_require_unquantized(tensor_at(&arg[i], k)->dtype);
    }
    return TY_OK;
}

static ty_status refuse_complex(const ty_entry *entry, const ty_value *arg)
{
    int at = entry->row->flags & TY_TAKES_COMPLEX || entry->complex_form ? -1 : find_complex(entry, arg);
    if (at < 0)
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE, "is for real numbers only, but %s is complex%s", entry->parameter[at].name,
                   tensor_count(&arg[at]) ? "; take its .real, .imag or :abs()" : "");
}

static ty_value bind_and_run(ty_thread *thread, ty_entry *entry, const ty_arguments *given, bool outermost)
{
    ty_frame frame;
    entry = ty_bind_arguments(entry, given, &frame);
    if (entry && (refuse_quantized(entry, frame.arg) || refuse_complex(entry, frame.arg)))
        return TY_DEFAULT;
    for (int i = 0; entry && outermost && i < entry->count; i++)
        for (int k = 0; k < tensor_count(&frame.arg[i]); k++)
            if (tensor_at(&frame.arg[i], k)->is_copied_view)
                ty_require_current(tensor_at(&frame.arg[i], k));
    bool checked = thread->observer && outermost && ty_finds_anomalies() && !thread->observer->backward_name;
    return !entry    ? TY_DEFAULT
           : checked ? run_and_check_for_nan(thread, entry, frame.arg)
                     : prepare_and_run(thread, entry, frame.arg);
}

ty_value ty_dispatch(ty_entry *entry, const ty_arguments *given)
{
    ty_thread *thread = ty_this_thread();
    if (thread->status)
        return TY_DEFAULT;
    const char *outer = thread->operator_name;
    if (!outer && !(entry->row->flags & TY_INTERNAL))
        thread->operator_name = entry->name;
    int mark = thread->pool_count;
    ty_tensor *y =
        thread->recorder || thread->observer || thread->task_log ? NULL : ty_try_shortcut(entry, given);
    ty_value result = keep_only(mark, y ? ty_tensor_value(y) : bind_and_run(thread, entry, given, !outer));
    thread->operator_name = outer;
    return result;
}

ty_value ty_invoke(const char *name, const ty_value *args, int count)
{
    ty_entry *entry = ty_find_entry(name);
    if (!entry) {
        ty_note_failure(TY_ERR_ARGUMENT, "there is no operator \"%.60s\"", name);
        return TY_DEFAULT;
    }
    return ty_dispatch(entry, &(ty_arguments){args, count});
}

ty_tensor *ty_result(ty_value results, int index)
{
    ty_tensor *x = index < tensor_count(&results) && !ty_failure() ? tensor_at(&results, index) : NULL;
    return x ? x : ty_refuse(TY_ERR_ARGUMENT, "an operator gave no tensor as its result %d", index);
}

ty_value ty_results(ty_tensor *const *tensors, int count)
{
    ty_tensor **copy = ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    if (!copy)
        return TY_DEFAULT;
    memcpy(copy, tensors, (size_t)count * sizeof(ty_tensor *));
    return ty_tensors_value(copy, count);
}

static ty_dtype elementwise_dtype(const ty_entry *entry, const ty_value *arg)
{
    ty_dtype dtype = ty_promote_values(arg, entry->count);
    ty_dtype_rule rule = entry->row->dtypes;
    for (int i = 1; rule == TY_LIKE_X && i < entry->count; i++) {
        dtype = arg[0].tensor->dtype;
        if (!ty_require_whole(arg[i], entry->parameter[i].name, dtype))
            ty_check_number_fits(arg[i], dtype);
    }
    if ((rule == TY_NUMBERS || rule == TY_LIKE_X) && dtype == TY_BOOL)
        ty_note_failure(TY_ERR_DTYPE,
                        "does not take bool tensors; convert with :long(), or use the logical_ operators");
    if (rule == TY_INTEGRAL && ty_is_float(dtype))
        ty_note_failure(TY_ERR_DTYPE, "takes integers and booleans, not %s", ty_dtype_name(dtype));
    return rule == TY_FLOATS && !ty_is_inexact(dtype) ? TY_FLOAT32 : dtype;
}

ty_tensor *ty_run_elementwise(ty_entry *entry, const ty_value *arg, ty_tensor *into)
{
    ty_evaluation evaluation = {arg, entry->count, elementwise_dtype(entry, arg), .into = {into}};
    ty_value rounded[TY_MAX_ARGS];
    if (entry->row->dtypes == TY_PREDICATE) {
        evaluation.output_dtype[0] = TY_BOOL;
        /* A half-precision 0.1 equals the number 0.1. */
        for (int i = 0; ty_is_half(evaluation.dtype) && i < entry->count; i++) {
            rounded[i] = arg[i].kind == TY_TENSOR ? arg[i] : ty_round_to(arg[i], evaluation.dtype);
            evaluation.inputs = rounded;
        }
    } else if (into) {
        ty_require_castable(evaluation.dtype, into);
    } else if (entry->row->flags & TY_AUTOCAST_FLOAT && ty_is_half(evaluation.dtype) &&
               ty_this_thread()->modes.autocast) {
        evaluation.dtype = TY_FLOAT32;
    }
    return ty_evaluate(&entry->formula, &evaluation, NULL);
}
