/* The CPU's pass over a graph: it joins the matmuls of a few rows that share an input. */
#include "cpu/passes.h"

#include "cpu/gemm.h"
#include "cpu/matvecs.h"
#include "graph/matmuls.h"

enum { MOST_READERS = 16 /* of a buffer, that are looked at */ };

typedef struct {
    int count;
    ty_operand a, weight[TY_MOST_MATVECS], bias[TY_MOST_MATVECS], out[TY_MOST_MATVECS];
    ty_matvecs_parameters how;
} matvecs;

/* A matmul's operand, which has no batch, as a matrix. */
static ty_operand matrix_of(ty_operand x, int rows, int columns)
{
    x.view = (ty_view){x.storage,
                       x.offset,
                       x.dtype,
                       2,
                       {x.size[rows], x.size[columns]},
                       {x.stride[rows], x.stride[columns]}};
    return x;
}

static bool add_product(matvecs *all, ty_operand a, ty_operand weight, ty_dtype dtype, ty_operand bias,
                        ty_operand out)
{
    if (all->count == TY_MOST_MATVECS || a.size[0] > TY_MOST_DOT_ROWS || a.stride[1] != 1 ||
        weight.stride[1] != 1 || (all->count && !ty_same_view(&a.view, &all->a.view)))
        return false;
    all->a = a;
    all->weight[all->count] = weight;
    all->how.dtype[all->count] = dtype;
    all->bias[all->count] = bias;
    all->out[all->count++] = out;
    return true;
}

/* False if the task is no such matmul, or does not go with the others. */
static bool add_products(matvecs *all, const ty_task *task)
{
    const ty_operand *x = task->operand;
    if (task->kernel == TY_KERNEL_QUANTIZED_MATMUL)
        return !task->as.quantized.for_gradient &&
               add_product(all, x[TY_QUANTIZED_A], x[TY_QUANTIZED_BLOCKS], task->as.quantized.dtype,
                           (ty_operand){0}, x[TY_QUANTIZED_OUT]);
    if (task->kernel == TY_KERNEL_MATMUL)
        return ty_is_plain_matmul(task) && x->dtype != TY_FLOAT64 && x->size[0] == 1 &&
               task->as.matmul.alpha == 1 && !x[TY_MATMUL_ADDEND].kind &&
               add_product(all, matrix_of(x[TY_MATMUL_A], 1, 2), matrix_of(x[TY_MATMUL_B], 2, 1), x->dtype,
                           x[TY_MATMUL_BIAS], matrix_of(x[TY_MATMUL_OUT], 1, 2));
    bool fits = task->kernel == TY_KERNEL_MATVECS;
    for (int i = 0; fits && i < task->output_count; i++)
        fits = add_product(all, x[0], x[1 + 2 * i], task->as.matvecs.dtype[i], x[2 + 2 * i],
                           x[task->input_count + i]);
    return fits;
}

static bool join_pair(ty_graph *graph, ty_step *early, ty_step *late)
{
    matvecs all = {0};
    if (!add_products(&all, &early->task) || !add_products(&all, &late->task) ||
        !ty_can_join(graph, early, late))
        return false;
    ty_operand operand[1 + 3 * TY_MOST_MATVECS] = {all.a};
    ty_task task = {TY_KERNEL_MATVECS, late->task.device, late->task.name,      1 + 2 * all.count,
                    all.count,         operand,           .as.matvecs = all.how};
    for (int i = 0; i < all.count; i++) {
        operand[1 + 2 * i] = all.weight[i];
        operand[2 + 2 * i] = all.bias[i];
        operand[task.input_count + i] = all.out[i];
    }
    ty_join(graph, early, late, ty_new_step(graph, &task, early, late));
    return true;
}

static void join_with_sibling(ty_graph *graph, ty_step *late)
{
    const ty_buffer *input = late->buffer[0];
    for (int i = 0; input && i < TY_MIN(input->use_count, MOST_READERS); i++) {
        ty_step *early = input->uses[i].step;
        if (early->position < late->position && join_pair(graph, early, late))
            return;
    }
}

static void join_matvecs(ty_graph *graph)
{
    for (int at = 0; at < graph->count && ty_gemm_is_own(TY_FLOAT32) && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (step && ty_is_cpu(step->task.device) &&
            (step->task.kernel == TY_KERNEL_MATMUL || step->task.kernel == TY_KERNEL_QUANTIZED_MATMUL))
            join_with_sibling(graph, step);
    }
}

const ty_pass ty_cpu_passes[] = {{TY_AFTER_EPILOGUES, join_matvecs}, {0}};
