/* One formula over many groups of tensors. */
#include "autograd/complex.h"
#include "autograd/copies.h"

#include <string.h>

typedef struct {
    ty_formula *formula;
    const ty_value *inputs, *outputs;
    int input_count, output_count;
    bool reduces;
} lists;

/* Operand `index`, counting inputs and then outputs, of one group. */
static ty_value member(const lists *l, int group, int index)
{
    ty_value value = index < l->input_count ? l->inputs[index] : l->outputs[index - l->input_count];
    return value.kind == TY_TENSORS ? ty_tensor_value(value.tensors[group]) : value;
}

static const ty_tensor *leader(const lists *l, int group)
{
    return (l->reduces ? l->inputs : l->outputs)[0].tensors[group];
}

static bool is_repeated(const lists *l, int group, int index)
{
    if (index >= l->input_count)
        return false;
    return l->inputs[index].kind != TY_TENSORS ||
           (ty_numel(member(l, group, index).tensor) == 1 && ty_numel(leader(l, group)) != 1);
}

/* Whether the group's tensors can be walked as flat arrays. */
static bool is_flat(const lists *l, int group)
{
    const ty_tensor *first = leader(l, group);
    bool flat = ty_is_dense(&first->view);
    for (int i = 0; i < l->input_count + l->output_count; i++) {
        ty_value value = member(l, group, i);
        if (value.kind != TY_TENSOR)
            continue;
        const ty_tensor *x = value.tensor;
        bool is_single = ty_numel(x) == 1 && (is_repeated(l, group, i) || ty_numel(first) == 1);
        if (!is_single && (is_repeated(l, group, i) || !ty_same_shape(&x->view, &first->view)))
            ty_note_failure(TY_ERR_SHAPE, "%s does not go with %s", ty_describe(x).text,
                            ty_describe(first).text);
        flat &= is_single || ty_has_strides(&x->view, first->stride);
    }
    return flat;
}

static bool alike(const lists *l, int a, int b)
{
    for (int i = 0; i < l->input_count + l->output_count; i++) {
        ty_value x = member(l, a, i);
        ty_value y = member(l, b, i);
        if (x.kind == TY_TENSOR &&
            (x.tensor->dtype != y.tensor->dtype || x.tensor->device != y.tensor->device ||
             is_repeated(l, a, i) != is_repeated(l, b, i)))
            return false;
    }
    return true;
}

static void run_alone(const lists *l, int group)
{
    ty_value inputs[TY_MAX_LOOP_OPERANDS];
    ty_evaluation evaluation = {inputs, l->input_count, leader(l, group)->dtype};
    for (int i = 0; i < l->input_count; i++)
        inputs[i] = member(l, group, i);
    for (int i = 0; i < l->output_count; i++)
        evaluation.into[i] = l->outputs[i].tensors[group];
    ty_evaluate(l->formula, &evaluation, NULL);
}

static ty_operand flat_operand(const lists *l, int group, int index)
{
    ty_value value = member(l, group, index);
    ty_operand operand = value.kind == TY_TENSOR ? ty_operand_of(value.tensor) : ty_number_operand(value);
    operand.rank = 1;
    operand.size[0] = ty_numel(index < l->input_count ? leader(l, group) : value.tensor);
    operand.stride[0] = !is_repeated(l, group, index);
    return operand;
}

static void run_together(const lists *l, const int *groups, int count)
{
    const ty_tensor *first = l->outputs[0].tensors[groups[0]];
    const ty_function *function = ty_compile_formula(l->formula, ty_math_dtype(first->dtype));
    ty_operand *operand =
        ty_pool_calloc((size_t)count * (size_t)(l->input_count + l->output_count), sizeof *operand);
    if (!function || !operand)
        return;
    ty_task task = {TY_KERNEL_EACH,
                    first->device,
                    function->name,
                    count * l->input_count,
                    count * l->output_count,
                    operand,
                    {.each = {function->program, count}}};
    for (int g = 0; g < count; g++) {
        for (int i = 0; i < l->input_count; i++)
            operand[g * l->input_count + i] = flat_operand(l, groups[g], i);
        for (int i = 0; i < l->output_count; i++)
            operand[task.input_count + g * l->output_count + i] =
                flat_operand(l, groups[g], l->input_count + i);
    }
    ty_run(&task);
}

static ty_status run_all(const lists *l, int count)
{
    int *left = ty_pool_calloc(2 * (size_t)count, sizeof(int));
    if (!left)
        return ty_failure();
    int *taken = left + count;
    int left_count = 0;
    for (int group = 0; group < count; group++)
        if (!l->reduces && !is_flat(l, group))
            run_alone(l, group);
        else if (ty_numel(leader(l, group)) > 0)
            left[left_count++] = group;
    while (left_count > 0 && !ty_failure()) {
        int taken_count = 0;
        int kept = 0;
        for (int i = 0, first = left[0]; i < left_count; i++)
            if (alike(l, first, left[i]))
                taken[taken_count++] = left[i];
            else
                left[kept++] = left[i];
        left_count = kept;
        run_together(l, taken, taken_count);
    }
    return ty_failure();
}

/* A list in which each complex tensor has become its real view. */
static ty_value as_real(ty_value list)
{
    ty_tensor **own = NULL;
    for (int i = 0; list.kind == TY_TENSORS && i < list.count; i++) {
        if (!ty_is_complex(list.tensors[i]->dtype))
            continue;
        if (!own && (own = ty_pool_calloc((size_t)list.count, sizeof(ty_tensor *))))
            list.tensors = memcpy(own, list.tensors, (size_t)list.count * sizeof(ty_tensor *));
        if (own)
            own[i] = ty_view_as_real(ty_detach(own[i]));
    }
    return list;
}

ty_status ty_evaluate_each(ty_formula *formula, const ty_value *inputs, int input_count,
                           const ty_value *outputs, int output_count)
{
    int count = outputs[0].count;
    ty_value list[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < input_count + output_count; i++) {
        list[i] = as_real(i < input_count ? inputs[i] : outputs[i - input_count]);
        if (list[i].kind == TY_TENSORS && list[i].count != count)
            return ty_fail(TY_ERR_ARGUMENT, "lists of %d and %d tensors do not pair up", list[i].count,
                           count);
    }
    return run_all(&(lists){formula, list, list + input_count, input_count, output_count}, count);
}

ty_tensor *ty_reduce_each(ty_formula *formula, const ty_value *inputs, int input_count, ty_device *device,
                          ty_dtype dtype)
{
    int count = inputs[0].count;
    int64_t length = 0;
    for (int group = 0; group < count; group++)
        length += ty_ceil_div(ty_numel(inputs[0].tensors[group]), TY_EACH_RUN);
    ty_tensor *all = ty_empty(device, dtype, &length, 1);
    ty_tensor **parts = ty_pool_calloc((size_t)count + 1, sizeof(ty_tensor *));
    ty_view part = all->view;
    for (int group = 0; parts && group < count; group++) {
        part.size[0] = ty_ceil_div(ty_numel(inputs[0].tensors[group]), TY_EACH_RUN);
        parts[group] = ty_from_view(&part);
        part.offset += part.size[0];
    }
    if (!ty_failure())
        run_all(&(lists){formula, inputs, TY_VALUES(ty_tensors_value(parts, count)), input_count, 1, true},
                count);
    return ty_failure() ? ty_placeholder() : all;
}
