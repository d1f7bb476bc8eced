/* Work that a matmul can do as it writes its result. Backends take only what pays. */
#include "graph/passes.h"

#include <string.h>

typedef struct {
    ty_step *step;
    ty_task task; /* a copy to try changes on */
    ty_operand operand[TY_MATMUL_OPERANDS];
} matmul;

static bool has(const matmul *p, int operand)
{
    return p->operand[operand].kind != TY_ABSENT;
}

static void open_matmul(matmul *p, ty_step *step)
{
    p->step = step;
    p->task = step->task;
    p->task.operand = memcpy(p->operand, step->task.operand, sizeof p->operand);
}

/* Whether the loop goes through whole storages, all in step. */
static bool is_flat(const ty_step *step, int inputs)
{
    if (!ty_is_loop(step) || step->task.as.loop.rank != 1 || ty_loop_reduces(&step->task) ||
        step->task.output_count != 1 || step->task.input_count != inputs)
        return false;
    for (int i = 0; i <= inputs; i++)
        if (!ty_covers_storage(&step->task, i) || step->task.operand[i].stride[0] != 1)
            return false;
    return true;
}

/* Finds the matmul that makes an input of the loop. */
static bool find_matmul(const ty_step *loop, int input, matmul *p)
{
    ty_step *writer = ty_only_writer(loop->buffer[input]);
    if (!writer || writer->task.kernel != TY_KERNEL_MATMUL ||
        writer->buffer[TY_MATMUL_OUT] != loop->buffer[input])
        return false;
    open_matmul(p, writer);
    return ty_covers_storage(&p->task, TY_MATMUL_OUT) &&
           p->operand[TY_MATMUL_OUT].dtype == loop->task.operand[input].dtype;
}

/* An operand of the loop, laid out as the matmul's result. */
static ty_operand like_result(const matmul *p, const ty_step *loop, int operand)
{
    ty_operand like = p->step->task.operand[TY_MATMUL_OUT];
    like.storage = loop->task.operand[operand].storage;
    like.dtype = loop->task.operand[operand].dtype;
    return like;
}

/* Makes the changed matmul write what the loop would. */
static bool absorb(ty_graph *graph, matmul *p, ty_step *loop)
{
    int output = loop->task.input_count;
    if (ty_only_writer(loop->buffer[output]) != loop)
        return false;
    p->operand[TY_MATMUL_OUT] = like_result(p, loop, output);
    if (!ty_supports(&p->task) || !ty_can_join(graph, p->step, loop))
        return false;
    ty_join(graph, p->step, loop, ty_new_step(graph, &p->task, p->step, loop));
    return true;
}

static bool has_one_dtype(const ty_task *task)
{
    for (int i = 1; i < ty_operands_of(task); i++)
        if (task->operand[i].dtype != task->operand[0].dtype)
            return false;
    return true;
}

static ty_activation activation_named(const ty_step *step, const char *relu, const char *gelu)
{
    if (!ty_is_loop(step) || !has_one_dtype(&step->task))
        return TY_NO_ACTIVATION;
    return !strcmp(step->task.name, relu)   ? TY_RELU
           : !strcmp(step->task.name, gelu) ? TY_GELU_TANH
                                            : TY_NO_ACTIVATION;
}

static void fold_activation(ty_graph *graph, ty_step *loop)
{
    matmul p;
    ty_activation activation = activation_named(loop, TY_RELU_TASK, TY_GELU_TANH_TASK);
    if (!activation || !is_flat(loop, 1) || !find_matmul(loop, 0, &p) || p.task.as.matmul.activation)
        return;
    p.task.as.matmul.activation = activation;
    if (ty_seen_elsewhere(loop->buffer[0], loop, NULL))
        p.operand[TY_MATMUL_BEFORE] = p.operand[TY_MATMUL_OUT];
    absorb(graph, &p, loop);
}

/* In an activation's gradient, the input that the last instruction scales or passes on; or -1. */
static int incoming_gradient(const ty_program *program)
{
    const ty_instruction *result = &program->code[program->code[program->count - 1].a];
    const int operands[] = {result->a, result->b, result->c};
    for (int i = 0; i < TY_COUNT(operands); i++)
        if (operands[i] >= 0 && program->code[operands[i]].opcode == TY_LOAD)
            return program->code[operands[i]].index;
    return -1;
}

static void fold_activation_grad(ty_graph *graph, ty_step *loop)
{
    matmul p;
    ty_activation activation = activation_named(loop, TY_RELU_TASK "_grad", TY_GELU_TANH_TASK "_grad");
    int grad = activation && is_flat(loop, 2) ? incoming_gradient(ty_program_of(&loop->task)) : -1;
    if (grad < 0 || loop->buffer[0] == loop->buffer[1] || !find_matmul(loop, grad, &p) ||
        p.task.as.matmul.activation || ty_seen_elsewhere(loop->buffer[grad], loop, NULL))
        return;
    p.task.as.matmul.activation = activation;
    p.operand[TY_MATMUL_GRAD_AT] = like_result(&p, loop, 1 - grad);
    absorb(graph, &p, loop);
}

void ty_fold_activations(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        fold_activation(graph, graph->order[at]);
        fold_activation_grad(graph, graph->order[at]);
    }
}

/* ---- Sums and casts ---- */

/* The program's one instruction between its loads and its store: TY_LOAD if there is none, else -1. */
static int only_opcode(const ty_program *program)
{
    int loads = 0;
    for (int i = 0; i < program->count; i++)
        loads += program->code[i].opcode == TY_LOAD;
    const ty_instruction *store = &program->code[program->count - 1];
    bool is_short = loads == program->input_count && program->count <= loads + 2 && store->opcode == TY_STORE;
    return is_short ? program->code[store->a].opcode : -1;
}

static bool is_unfinished(const matmul *p, const ty_step *loop, int input)
{
    return !p->task.as.matmul.activation && !ty_seen_elsewhere(loop->buffer[input], loop, NULL);
}

static bool fold_addend(ty_graph *graph, ty_step *loop, int input)
{
    matmul p;
    if (only_opcode(ty_program_of(&loop->task)) != TY_ADD || loop->buffer[0] == loop->buffer[1] ||
        !find_matmul(loop, input, &p) || !is_unfinished(&p, loop, input) || has(&p, TY_MATMUL_ADDEND) ||
        !has_one_dtype(&loop->task))
        return false;
    p.task.as.matmul.beta = 1;
    p.operand[TY_MATMUL_ADDEND] = like_result(&p, loop, 1 - input);
    return absorb(graph, &p, loop);
}

static void fold_widening(ty_graph *graph, ty_step *loop)
{
    matmul p;
    if (only_opcode(ty_program_of(&loop->task)) == TY_LOAD && ty_is_half(loop->task.operand[0].dtype) &&
        loop->task.operand[1].dtype == TY_FLOAT32 && find_matmul(loop, 0, &p) && is_unfinished(&p, loop, 0) &&
        !has(&p, TY_MATMUL_ADDEND) && !has(&p, TY_MATMUL_BIAS))
        absorb(graph, &p, loop);
}

static bool sums_rows_of(const ty_task *sum, const ty_operand *a)
{
    const ty_loop_parameters *loop = &sum->as.loop;
    const ty_operand *x = &sum->operand[0];
    int inner = loop->reduced == 1 ? 0 : 1, rows = 1 - inner;
    return x->storage == a->storage && x->offset == a->offset && x->dtype == a->dtype && a->size[0] == 1 &&
           loop->size[rows] == a->size[1] && x->stride[rows] == a->stride[1] &&
           loop->size[inner] == a->size[2] && x->stride[inner] == a->stride[2] &&
           sum->operand[1].stride[rows] == 1 && !sum->operand[1].stride[inner];
}

/* A bias's gradient is the sum of the rows that the weight's gradient multiplies. */
static bool is_row_sum(const ty_step *step)
{
    if (!ty_is_loop(step) || step->task.input_count != 1 || step->task.output_count != 1 || !step->buffer[0])
        return false;
    const ty_loop_parameters *loop = &step->task.as.loop;
    const ty_instruction *code = loop->program->code;
    /* Rounding the sum on its way to a wider result may be left out. */
    bool is_sum = loop->program->count == 3 || (loop->program->count == 4 && code[2].opcode == TY_NARROW);
    return is_sum && code[0].opcode == TY_LOAD && code[1].opcode == TY_REDUCE_SUM && loop->rank == 2 &&
           (loop->reduced == 1 || loop->reduced == 2) && ty_only_writer(step->buffer[1]) == step;
}

static void fold_row_sums(ty_graph *graph, ty_step *sum)
{
    const ty_buffer *buffer = sum->buffer[0];
    for (int i = 0; i < buffer->use_count; i++) {
        ty_step *step = buffer->uses[i].step;
        if (step->task.kernel != TY_KERNEL_MATMUL)
            continue;
        matmul p;
        open_matmul(&p, step);
        ty_operand *sums = &p.operand[TY_MATMUL_A_SUMS];
        ty_step *early = step->position < sum->position ? step : sum, *late = early == sum ? step : sum;
        if (has(&p, TY_MATMUL_A_SUMS) || !sums_rows_of(&sum->task, &p.operand[TY_MATMUL_A]) ||
            sum->task.operand[1].dtype != p.operand[TY_MATMUL_OUT].dtype || buffer->uses[i].writes)
            continue;
        *sums = sum->task.operand[1];
        sums->view =
            (ty_view){sums->storage, sums->offset, sums->dtype, 1, {p.operand[TY_MATMUL_A].size[1]}, {1}};
        bool is_read = false;
        for (int k = 0; k < TY_MATMUL_INPUTS; k++)
            is_read |= step->buffer[k] == sum->buffer[1];
        if (!is_read && ty_supports(&p.task) && ty_can_join(graph, early, late)) {
            ty_join(graph, early, late, ty_new_step(graph, &p.task, step, sum));
            return;
        }
    }
}

/* The same sums, from the matmul that writes those rows. */
static bool fold_result_sums(ty_graph *graph, ty_step *sum)
{
    matmul p;
    if (!find_matmul(sum, 0, &p) || has(&p, TY_MATMUL_A_SUMS))
        return false;
    ty_operand turned = p.operand[TY_MATMUL_OUT], *sums = &p.operand[TY_SUMMED_COLUMNS];
    turned.size[1] = turned.size[2], turned.size[2] = p.operand[TY_MATMUL_OUT].size[1];
    turned.stride[2] = turned.stride[1], turned.stride[1] = 1;
    *sums = sum->task.operand[1];
    sums->view = (ty_view){sums->storage, sums->offset, sums->dtype, 1, {turned.size[1]}, {1}};
    p.task.kernel = TY_KERNEL_SUMMED_MATMUL;
    if (!sums_rows_of(&sum->task, &turned) || !ty_is_float(sums->dtype) || !ty_supports(&p.task) ||
        !ty_can_join(graph, p.step, sum))
        return false;
    ty_join(graph, p.step, sum, ty_new_step(graph, &p.task, p.step, sum));
    return true;
}

void ty_fold_leftovers(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (is_flat(step, 1))
            fold_widening(graph, step);
        else if (is_flat(step, 2) && !fold_addend(graph, step, 1))
            fold_addend(graph, step, 0);
    }
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (is_row_sum(graph->order[at]) && !fold_result_sums(graph, graph->order[at]))
            fold_row_sums(graph, graph->order[at]);
}
