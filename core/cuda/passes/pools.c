/* Pooling whose windows tile the image is a loop, and as one it can be joined to the loops beside it. */
#include "backend/parser.h"
#include "cuda/passes/passes.h"

#define LARGEST_WINDOW 16

static bool tiles_image(const ty_pool_parameters *how, const ty_operand *image, const ty_operand *pooled)
{
    for (int d = 0; d < image->rank - 2; d++)
        if (how->stride[d] != how->window[d] || how->pad[d] || how->dilation[d] != 1 ||
            image->size[d + 2] != how->window[d] * pooled->size[d + 2])
            return false;
    return !how->adaptive && ty_product(how->window, image->rank - 2) <= LARGEST_WINDOW;
}

/* The loop's dimensions are the images, then for each axis the windows and their taps, then the channels. */
static ty_loop_parameters shape_of(const ty_pool_parameters *how, const ty_operand *pooled, bool reduces)
{
    ty_loop_parameters loop = {.rank = 2 * pooled->rank - 2, .size = {pooled->size[0]}};
    for (int d = 0; d < pooled->rank - 2; d++) {
        loop.size[2 * d + 1] = pooled->size[d + 2];
        loop.size[2 * d + 2] = how->window[d];
        loop.reduced |= (unsigned)reduces << (2 * d + 2);
    }
    loop.size[loop.rank - 1] = pooled->size[1];
    return loop;
}

/* Makes the operand dense over the dimensions that are taps, over the others, or over both. */
static ty_operand spread(const ty_loop_parameters *loop, ty_operand operand, bool taps, bool others)
{
    int64_t next = 1;
    for (int d = loop->rank - 1; d >= 0; d--) {
        bool moves = d > 0 && d % 2 == 0 ? taps : others;
        operand.stride[d] = moves ? next : 0;
        next *= moves ? loop->size[d] : 1;
    }
    return operand;
}

/* Every operand has a name of one letter: inputs' first, then outputs'. */
static void write_program(ty_task *task, const char *names, const char *body)
{
    int mark = ty_pool_mark();
    ty_scope scope = {ty_new_builder(), ty_math_dtype(task->operand[0].dtype)};
    for (int i = 0; scope.builder && i < task->input_count; i++)
        ty_bind(&scope, &names[i], 1,
                ty_emit_load(scope.builder, ty_is_float(task->operand[i].dtype) ? scope.real : TY_INT64, i),
                -1);
    if (scope.builder)
        ty_parse(&scope, body, scope.real);
    for (int i = 0; !ty_failure() && i < task->output_count; i++)
        ty_emit_store(scope.builder, i, ty_lookup(&scope, &names[task->input_count + i], 1, scope.real));
    if (!ty_failure())
        task->as.loop.program = ty_finish_program(scope.builder, task->input_count, task->output_count);
    ty_pool_drain(mark);
}

static void restate(ty_graph *graph, ty_step *step)
{
    const ty_task *task = &step->task;
    const ty_pool_parameters *how = &task->as.pool;
    bool forward = task->kernel == TY_KERNEL_POOL;
    const ty_operand *image = &task->operand[forward ? 0 : 2], *pooled = &task->operand[forward ? 1 : 0];
    const ty_operand *choice = &task->operand[forward ? 2 : 1];
    if (!tiles_image(how, image, pooled))
        return;
    ty_loop_parameters shape = shape_of(how, pooled, forward);
    ty_operand x = spread(&shape, *image, true, true), y = spread(&shape, *pooled, false, true);
    ty_operand chosen = spread(&shape, *choice, false, true), other = {.kind = TY_POSITION};
    other.dtype = TY_INT64;
    if (how->maximum) {
        other = spread(&shape, other, true, false);
    } else {
        other.kind = TY_NUMBER;
        other.integer = how->divisor ? how->divisor : ty_product(how->window, image->rank - 2);
    }
    ty_operand forwards[] = {x, other, y, chosen}, backwards[] = {y, other, how->maximum ? chosen : x, x};
    int with_choice = choice->kind == TY_MEMORY;
    ty_task loop = {TY_KERNEL_LOOP,
                    task->device,
                    task->name,
                    forward ? 2 : 2 + with_choice,
                    forward ? 1 + with_choice : 1,
                    forward ? forwards : backwards};
    loop.as.loop = shape;
    if (how->maximum && forward)
        write_program(&loop, "xtyc", "y = amax(x); c = amin(where(x == y || x != x, t, 255))");
    else if (how->maximum)
        write_program(&loop, "ytcx", "x = where(c == t, y, 0)");
    else
        write_program(&loop, forward ? "xny" : "ynx", forward ? "y = sum(x) / n" : "x = y / n");
    if (ty_failure())
        return;
    ty_simplify_loop(&loop);
    ty_replace_step(graph, step, ty_new_step(graph, &loop, step, NULL));
}

void ty_restate_pools(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        bool pools =
            step && (step->task.kernel == TY_KERNEL_POOL || step->task.kernel == TY_KERNEL_POOL_GRAD);
        if (pools && ty_is_cuda_step(step))
            restate(graph, step);
    }
}
