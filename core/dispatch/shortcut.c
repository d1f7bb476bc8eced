/* The commonest small call, with nothing to convert, broadcast, record or observe: an element-wise operator
 * on numbers and on contiguous float tensors of one shape. It runs the task that the full path would. */
#include "autograd/function.h"
#include "autograd/tape.h"
#include "dispatch/table.h"

static inline bool has_values_off_the_tape(const ty_tensor *x, bool taping)
{
    return x->storage && x->storage->data && !x->is_copied_view && !(taping && ty_requires_grad(x));
}

static bool is_flat_and_real(const ty_tensor *x)
{
    int64_t step = 1;
    for (int d = x->rank - 1; d >= 0; step *= x->size[d--])
        if (x->stride[d] != step)
            return false;
    return step > 0 && (x->dtype == TY_FLOAT32 || x->dtype == TY_FLOAT64);
}

static bool is_laid_out_like(const ty_tensor *x, const ty_tensor *first)
{
    if (x->dtype != first->dtype || x->rank != first->rank || x->device != first->device)
        return false;
    for (int d = 0; d < x->rank; d++)
        if (x->size[d] != first->size[d] || x->stride[d] != first->stride[d])
            return false;
    return true;
}

static void set_flat_operand(ty_operand *operand, const ty_tensor *x)
{
    operand->kind = TY_MEMORY;
    operand->storage = x->storage;
    operand->offset = x->offset;
    operand->dtype = x->dtype;
    operand->rank = 0;
    operand->stride[0] = 1;
}

/* The first tensor, or NULL if the arguments need the full path. */
static inline const ty_tensor *read_operands(const ty_entry *entry, const ty_value *arg, bool taping,
                                             ty_operand *operand)
{
    const ty_tensor *first = NULL;
    for (int i = 0; i < entry->count; i++) {
        ty_parameter_type type = entry->parameter[i].type;
        if (arg[i].kind == TY_TENSOR && (type == TY_TAKES_OPERAND || type == TY_TAKES_TENSOR)) {
            const ty_tensor *x = arg[i].tensor;
            if (!has_values_off_the_tape(x, taping) ||
                !(first ? is_laid_out_like(x, first) : is_flat_and_real(x)))
                return NULL;
            first = first ? first : x;
            set_flat_operand(&operand[i], x);
        } else if ((arg[i].kind == TY_REAL || arg[i].kind == TY_INTEGER) && type == TY_TAKES_OPERAND) {
            operand[i] = ty_number_operand(arg[i]);
        } else {
            return NULL;
        }
    }
    return first;
}

bool ty_has_shortcut(const ty_entry *entry)
{
    const ty_operator *row = entry->row;
    return row->value && row->dtypes != TY_PREDICATE && row->dtypes != TY_INTEGRAL && !entry->in_place &&
           entry->count <= entry->positional;
}

/* NULL if the formula cannot be compiled, or leaves an input unread. */
static inline const ty_function *function_for(ty_entry *entry, const ty_tensor *first)
{
    const ty_function *function = first ? ty_compile_formula(&entry->formula, first->dtype) : NULL;
    return function && function->program->read_inputs == (1U << entry->count) - 1 ? function : NULL;
}

static inline void run(const ty_function *function, ty_operand *operand, int count, const ty_tensor *y)
{
    set_flat_operand(&operand[count], y);
    ty_task task; /* not zeroed, as its parameters are large */
    task.kernel = TY_KERNEL_LOOP;
    task.device = y->device;
    task.name = function->name;
    task.input_count = count;
    task.output_count = 1;
    task.operand = operand;
    task.as.loop.program = function->program;
    task.as.loop.rank = 1;
    task.as.loop.reduced = 0;
    task.as.loop.size[0] = ty_numel(y);
    ty_storage_written(y->storage);
    ty_execute(&task, &(ty_execution){.device = y->device, .stream = ty_current_stream(y->device)});
}

ty_tensor *ty_try_shortcut(ty_entry *entry, const ty_arguments *given)
{
    if (!ty_has_shortcut(entry) || given->named_count || given->count != entry->count)
        return NULL;
    ty_operand operand[TY_MAX_ARGS + 1];
    const ty_tensor *first = read_operands(entry, given->positional, ty_this_thread()->modes.grad, operand);
    const ty_function *function = function_for(entry, first);
    ty_tensor *y = function ? ty_empty_twin(first) : NULL;
    if (y && !ty_failure())
        run(function, operand, entry->count, y);
    return y;
}

ty_tensor *ty_try_small_call(ty_entry *entry, const ty_value *arg)
{
    const ty_thread *thread = ty_this_thread();
    if (thread->status || thread->recorder || thread->observer)
        return NULL;
    ty_operand operand[TY_MAX_ARGS + 1];
    const ty_tensor *first = read_operands(entry, arg, true, operand);
    const ty_function *function = function_for(entry, first);
    ty_tensor *y = function ? ty_small_twin(first) : NULL;
    if (y)
        run(function, operand, entry->count, y);
    if (!thread->status)
        return y;
    ty_clear_failure(); /* the full path will meet it again, and report it */
    ty_release(y);
    return NULL;
}
