/* A batch norm's first pass, taken over by the pointwise convolution that writes its input. That convolution
 * is a matmul, and sums its results and their squares before they leave the chip. */
#include "backend/builder.h"
#include "cuda/passes/passes.h"

/* x[N, C, ...], channels-last, as [1, pixels, C]. */
static ty_operand as_matrix(ty_operand x)
{
    int64_t channels = x.size[1];
    x.view =
        (ty_view){x.storage,       x.offset, x.dtype, 3, {1, ty_product(x.size, x.rank) / channels, channels},
                  {0, channels, 1}};
    return x;
}

/* False unless the task is a convolution that takes each pixel alone. */
static bool as_matmul(const ty_task *conv, ty_operand *operand)
{
    const ty_conv_parameters *how = &conv->as.conv;
    if (conv->kernel != TY_KERNEL_CONV || how->groups != 1 || conv->operand[2].kind != TY_ABSENT)
        return false;
    const ty_operand *weight = &conv->operand[1];
    for (int d = 0; d < weight->rank - 2; d++)
        if (weight->size[2 + d] != 1 || how->stride[d] != 1 || how->pad_before[d] || how->pad_after[d])
            return false;
    ty_operand *b = &operand[TY_MATMUL_B];
    *b = *weight;
    b->view = (ty_view){b->storage, b->offset, b->dtype, 3, {1, b->size[1], b->size[0]}, {0, 1, b->size[1]}};
    operand[TY_MATMUL_A] = as_matrix(conv->operand[0]);
    operand[TY_MATMUL_OUT] = as_matrix(conv->operand[3]);
    return true;
}

/* The loop's one operand that varies along the reduced rows, or -1. */
static int varying_input(const ty_task *task)
{
    const ty_program *program = ty_program_of(task);
    int found = -1, count = 0;
    if (task->as.loop.rank != 2 || task->as.loop.reduced != 1 || program->stages != 1 || program->checks ||
        program->indirect_inputs || program->indirect_outputs || program->summed_outputs ||
        ty_operands_of(task) == TY_MAX_LOOP_OPERANDS || program->count + 24 > TY_MAX_INSTRUCTIONS)
        return -1;
    for (int i = 0; i < ty_operands_of(task); i++)
        if (task->operand[i].stride[0])
            found = i, count++;
    return count == 1 && found < task->input_count ? found : -1;
}

/* For a sum of (x - pivot) or of its square, in float32: the pivot's instruction. Otherwise -1. */
static int pivot_of(const ty_program *program, const ty_instruction *sum, int x, bool *squared)
{
    const ty_instruction *code = program->code, *term = &code[sum->a];
    *squared = term->opcode == TY_MUL && term->a == term->b;
    term = *squared ? &code[term->a] : term;
    bool fits = sum->opcode == TY_REDUCE_SUM && sum->type == TY_FLOAT32 && term->opcode == TY_SUB &&
                code[term->a].opcode == TY_LOAD && code[term->a].index == x &&
                !(code[term->b].inputs >> x & 1);
    return fits ? term->b : -1;
}

static int emit(ty_builder *builder, int opcode, int a, int b)
{
    return ty_emit(builder, opcode, TY_FLOAT64, 0, a, b, -1);
}

/* The program that takes the sum of x as input x, and the sum of its squares as a new last input. NULL if it
 * reduces anything else. */
static const ty_program *from_moments(const ty_task *task, int x, ty_builder *builder)
{
    const ty_program *program = ty_program_of(task);
    builder->count = 0;
    int renamed[TY_MAX_INSTRUCTIONS], sum = ty_emit_load(builder, TY_FLOAT64, x);
    int squares = ty_emit_load(builder, TY_FLOAT64, task->input_count);
    int rows = ty_emit_constant(builder, TY_FLOAT64, ty_real_value((double)task->as.loop.size[0]));
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (!ty_is_reduction(at->opcode)) {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
            continue;
        }
        bool squared;
        int pivot = pivot_of(program, at, x, &squared);
        if (pivot < 0)
            return NULL;
        pivot = ty_emit_convert(builder, TY_FLOAT64, renamed[pivot]);
        int apart = emit(builder, TY_SUB, sum, emit(builder, TY_MUL, rows, pivot));
        int excess = emit(builder, TY_MUL, pivot, emit(builder, TY_ADD, sum, apart));
        renamed[i] =
            ty_emit_convert(builder, TY_FLOAT32, squared ? emit(builder, TY_SUB, squares, excess) : apart);
    }
    return ty_finish_program(builder, task->input_count + 1, task->output_count);
}

static ty_step *finishing_step(ty_graph *graph, const ty_step *old, int x, const ty_program *program,
                               const ty_operand *moments)
{
    ty_loop loop;
    ty_copy_loop(&loop, &old->task);
    int squares = loop.task.input_count++;
    for (int i = 0; i < old->task.output_count; i++)
        loop.operand[squares + 1 + i] = old->task.operand[squares + i];
    loop.operand[x] = *moments;
    loop.operand[squares] = *moments;
    loop.operand[squares].offset = moments->size[1];
    loop.task.as.loop = (ty_loop_parameters){program, 2, 0, {1, moments->size[1]}};
    ty_simplify_loop(&loop.task);
    return ty_new_step(graph, &loop.task, old, NULL);
}

static void fold(ty_graph *graph, ty_step *step, ty_builder *builder)
{
    int x = varying_input(&step->task);
    ty_step *conv = x >= 0 && step->buffer[x] ? ty_only_writer(step->buffer[x]) : NULL;
    ty_operand operand[TY_MATMUL_OPERANDS] = {0}, *moments = &operand[TY_MATMUL_MOMENTS];
    if (!conv || !as_matmul(&conv->task, operand))
        return;
    const ty_operand *out = &operand[TY_MATMUL_OUT], *read = &step->task.operand[x];
    const int64_t *size = step->task.as.loop.size;
    if (read->offset != out->offset || read->dtype != out->dtype || size[0] != out->size[1] ||
        size[1] != out->size[2] || read->stride[0] != size[1] || read->stride[1] != 1)
        return;
    ty_device *device = conv->task.device;
    ty_storage *storage = ty_storage_wrap(device, NULL, 2 * (size_t)size[1] * sizeof(double), NULL, NULL);
    *moments =
        (ty_operand){.view = {storage, 0, TY_FLOAT64, 2, {2, size[1]}, {size[1], 1}}, .kind = TY_MEMORY};
    ty_task matmul = {TY_KERNEL_MATMUL,
                      device,
                      conv->task.name,
                      TY_MATMUL_INPUTS,
                      TY_MATMUL_OPERANDS - TY_MATMUL_INPUTS,
                      operand,
                      .as.matmul.alpha = 1};
    const ty_program *program =
        storage && ty_supports(&matmul) ? from_moments(&step->task, x, builder) : NULL;
    ty_step *measuring = program ? ty_new_step(graph, &matmul, conv, NULL) : NULL;
    ty_step *finishing = measuring ? finishing_step(graph, step, x, program, moments) : NULL;
    ty_storage_release(storage);
    if (!finishing)
        return;
    ty_replace_step(graph, conv, measuring);
    ty_replace_step(graph, step, finishing);
}

void ty_fold_moments(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_builder *builder = ty_new_builder();
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (ty_is_loop(graph->order[at]))
            fold(graph, graph->order[at], builder);
    ty_pool_drain(mark);
}
