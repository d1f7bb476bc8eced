/* Running formulas over tensors. */
#include "autograd/complex.h"
#include "autograd/copies.h"
#include "autograd/function.h"
#include "backend/samples.h"

#include <string.h>

/* The broadcast of an evaluation's tensors. */
typedef struct {
    ty_view shape;           /* its strides give the order of new outputs */
    const ty_tensor *placed; /* a tensor that fixes the device */
} extent;

static void broadcast_with(extent *e, const ty_tensor *x)
{
    ty_view *shape = &e->shape;
    if (x->rank > shape->rank) {
        int added = x->rank - shape->rank;
        for (int d = x->rank - 1; d >= 0; d--)
            shape->size[d] = d < added ? 1 : shape->size[d - added];
        shape->rank = x->rank;
    }
    int64_t *size = shape->size + shape->rank - x->rank;
    for (int d = 0; d < x->rank; d++) {
        if (size[d] != 1 && x->size[d] != 1 && size[d] != x->size[d])
            ty_note_failure(TY_ERR_SHAPE, "cannot broadcast %s with %s: the sizes %lld and %lld differ",
                            e->placed ? ty_describe(e->placed).text : "the other inputs", ty_describe(x).text,
                            (long long)size[d], (long long)x->size[d]);
        if (size[d] == 1)
            size[d] = x->size[d];
    }
    if (!e->placed && !x->is_positions)
        e->placed = x;
}

static void broadcast_strides(const ty_tensor *x, int rank, int64_t *stride)
{
    for (int d = 0, own = x->rank - rank; d < rank; d++, own++)
        stride[d] = own >= 0 && x->size[own] != 1 ? x->stride[own] : 0;
}

/* How many elements x really holds, not counting expanded dimensions. */
static int64_t distinct_elements(const ty_tensor *x)
{
    int64_t count = 1;
    for (int d = 0; d < x->rank; d++)
        count *= x->stride[d] ? x->size[d] : 1;
    return x->is_positions ? 0 : count;
}

static void measure(const ty_evaluation *evaluation, int output_count, extent *e)
{
    const ty_tensor *largest = NULL;
    e->shape.rank = 0;
    e->placed = NULL;
    for (int i = 0; i < evaluation->input_count; i++)
        if (evaluation->inputs[i].kind == TY_TENSOR) {
            const ty_tensor *x = evaluation->inputs[i].tensor;
            broadcast_with(e, x);
            if (!largest || (e->shape.rank > 1 && distinct_elements(x) > distinct_elements(largest)))
                largest = x;
        }
    for (int i = 0; i < output_count; i++)
        if (evaluation->into[i])
            broadcast_with(e, evaluation->into[i]);
    if (evaluation->like) {
        broadcast_with(e, evaluation->like);
        largest = evaluation->like;
    }
    if (largest)
        broadcast_strides(largest, e->shape.rank, e->shape.stride);
    else
        ty_row_major_strides(e->shape.size, e->shape.rank, e->shape.stride);
}

static void set_tensor_operand(ty_operand *operand, const ty_tensor *x, int rank)
{
    operand->kind = x->is_positions ? TY_POSITION : TY_MEMORY;
    operand->storage = x->storage;
    operand->offset = x->offset;
    operand->dtype = x->dtype;
    operand->rank = 0;
    operand->integer = 0;
    broadcast_strides(x, rank, operand->stride);
}

ty_operand ty_number_operand(ty_value number)
{
    if (number.kind == TY_COMPLEX)
        ty_note_failure(TY_ERR_DTYPE, "needs a real number here, not a complex one");
    ty_operand operand = {.kind = TY_NUMBER, .integer = number.integer};
    operand.dtype = number.kind == TY_REAL ? TY_FLOAT64 : TY_INT64;
    return operand;
}

int64_t ty_reduced_count(const ty_view *loop, ty_dims reduced)
{
    int64_t count = 1;
    for (int d = 0; d < loop->rank; d++)
        count *= reduced >> d & 1 ? loop->size[d] : 1;
    return count;
}

/* An input that a write could change before it is read gets a copy. */
static ty_tensor *safe_to_read(const ty_program *program, int input, ty_tensor *x, ty_tensor *const *into)
{
    for (int i = 0; i < program->output_count; i++) {
        if (!into[i] || into[i]->storage != x->storage || program->indirect_inputs >> input & 1)
            continue;
        bool is_put = program->indirect_outputs >> i & 1;
        if (is_put || (!ty_same_view(&x->view, &into[i]->view) && ty_may_overlap(&x->view, &into[i]->view)))
            return ty_copy(ty_detach(x), x->device, x->dtype, x->stride);
    }
    return x;
}

static ty_tensor *make_output(const ty_function *function, const ty_evaluation *evaluation, int i,
                              const extent *e, ty_device *device)
{
    ty_dims reduced = function->reduced_outputs >> i & 1 ? evaluation->reduced : 0;
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < e->shape.rank; d++)
        size[d] = reduced >> d & 1 ? 1 : e->shape.size[d];
    ty_tensor *into = evaluation->into[i];
    if (!into) {
        ty_dtype dtype = evaluation->output_dtype[i] ? evaluation->output_dtype[i] : evaluation->dtype;
        return ty_empty_ordered(device, dtype, size, e->shape.rank, e->shape.stride);
    }
    if (!(function->program->indirect_outputs >> i & 1) && ty_numel(into) != ty_product(size, e->shape.rank))
        return ty_refuse(TY_ERR_SHAPE, "a result of shape %s does not fit into %s",
                         ty_format_shape(size, e->shape.rank).text, ty_describe(into).text);
    return into;
}

void ty_apply_function(ty_function *function, const ty_evaluation *evaluation, ty_tensor **outputs)
{
    const ty_program *program = function->program;
    if (evaluation->input_count + function->counts != program->input_count)
        ty_note_failure(TY_ERR_ARGUMENT, "the formula %s got %d inputs", function->name,
                        evaluation->input_count);
    extent e;
    measure(evaluation, program->output_count, &e);
    ty_device *device = e.placed ? e.placed->device : ty_cpu();
    int rank = e.shape.rank;
    bool writes_in_place = false;
    ty_tensor *made = NULL;
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < program->output_count; i++) {
        writes_in_place |= evaluation->into[i] != NULL;
        bool is_imaginary = i > 0 && ty_is_complex(evaluation->output_dtype[i - 1]);
        made = is_imaginary ? made : make_output(function, evaluation, i, &e, device);
        outputs[i] =
            ty_is_complex(made->dtype) && !evaluation->into[i] ? ty_part_of(made, is_imaginary) : made;
        set_tensor_operand(&operand[program->input_count + i], outputs[i], rank);
    }
    if (ty_failure())
        return;

    ty_value inputs[TY_MAX_LOOP_OPERANDS];
    bool needs_grad = false;
    for (int i = 0; i < program->input_count; i++) {
        inputs[i] = i < evaluation->input_count
                        ? evaluation->inputs[i]
                        : ty_integer_value(ty_reduced_count(&e.shape, evaluation->reduced));
        ty_tensor *x = inputs[i].kind == TY_TENSOR ? inputs[i].tensor : NULL;
        needs_grad |= ty_needs_grad(x);
        if (!(program->read_inputs >> i & 1))
            operand[i] = (ty_operand){.kind = TY_ABSENT};
        else if (!x)
            operand[i] = ty_number_operand(inputs[i]);
        else
            set_tensor_operand(&operand[i],
                               writes_in_place ? safe_to_read(program, i, x, evaluation->into) : x, rank);
    }

    ty_task task; /* not zeroed: its parameters are large, and this path is hot */
    task.kernel = TY_KERNEL_LOOP;
    task.device = device;
    task.name = function->name;
    task.input_count = program->input_count;
    task.output_count = program->output_count;
    task.operand = operand;
    task.as.loop.program = program;
    task.as.loop.rank = rank;
    task.as.loop.reduced =
        program->stages || function->reduced_outputs ? evaluation->reduced & ty_all_dims(rank) : 0;
    memcpy(task.as.loop.size, e.shape.size, sizeof e.shape.size);
    if (!ty_run(&task) && needs_grad && !writes_in_place)
        ty_record_function(function, inputs, outputs, &e.shape, evaluation->reduced);
}

ty_tensor *ty_evaluate(ty_formula *formula, const ty_evaluation *evaluation, ty_tensor **outputs)
{
    ty_tensor *own[TY_MAX_FORMULA_OUTPUTS];
    ty_tensor **results = outputs ? outputs : own;
    ty_function *function = ty_compile_formula(formula, ty_math_dtype(ty_part_dtype(evaluation->dtype)));
    bool is_complex = ty_is_complex(evaluation->dtype) ||
                      (evaluation->into[0] && ty_is_complex(evaluation->into[0]->dtype));
    if (function && !ty_failure())
        (is_complex ? ty_apply_to_parts : ty_apply_function)(function, evaluation, results);
    if (!ty_failure())
        return results[0];
    int count = 1;
    for (const char *name = formula->outputs; *name; name++)
        count += *name == ' ';
    for (int i = 0; i < count; i++)
        results[i] = ty_placeholder();
    return results[0];
}

/* Each sample's stream starts from a draw of this one. */
static ty_tensor *state_for_each(ty_value state, uint64_t drawn, ty_device *device, ty_level level)
{
    static ty_formula split = {"split_stream", "#state #position", "y", "y = random_bits(state, position)"};
    int64_t size = level.size;
    ty_tensor *states = ty_empty(device, TY_INT64, &size, 1),
              *position = ty_positions((int64_t)drawn, &size, NULL, 1);
    ty_evaluate(&split, &(ty_evaluation){TY_INPUTS(state, position), TY_INT64, .into = {states}}, NULL);
    return ty_split_samples(&states->view, level);
}

ty_draws ty_draw(ty_generator *generator, ty_device *device, const int64_t *size, int rank)
{
    ty_thread *thread = ty_this_thread();
    generator = generator ? generator : &thread->generator;
    ty_value state = ty_integer_value((int64_t)ty_random_state(generator));
    uint64_t drawn = 0;
    if (thread->recorder && !thread->status)
        state = ty_tensor_value(thread->recorder->random_state(thread->recorder, generator, device, &drawn));
    for (const ty_mapping *mapping = thread->modes.mapping; mapping; mapping = mapping->outer) {
        if (mapping->randomness == TY_DRAWS_REFUSED)
            ty_note_failure(TY_ERR_ARGUMENT,
                            "draws random numbers under vmap; give that { randomness = "
                            "\"different\" } or \"same\", or call eval() to turn dropout off");
        if (mapping->randomness != TY_DRAWS_DIFFER || thread->status)
            continue;
        state = ty_tensor_value(state_for_each(state, drawn, device, mapping->level));
        generator->counter += mapping->level.size;
        drawn = 0;
    }
    ty_tensor *position = ty_positions((int64_t)drawn, size, NULL, rank);
    if (!thread->status)
        generator->counter += (uint64_t)ty_numel(position);
    return (ty_draws){state, ty_tensor_value(position)};
}
