/* Rewrites a task on samples into one that does the work of them all, for one level of vmap at a time. */
#include "backend/linalg.h"
#include "backend/samples.h"
#include "backend/transfer.h"

#include <string.h>

ty_tensor *(*ty_batch_product)(const ty_task *task, ty_level level);

static int operand_count(const ty_task *task)
{
    return task->input_count + task->output_count;
}

/* A copy whose operands, in the pool, may be changed. */
static ty_task copy_of(const ty_task *task)
{
    ty_task copy = *task;
    copy.operand = ty_pool_calloc((size_t)operand_count(task), sizeof(ty_operand));
    if (copy.operand)
        memcpy(copy.operand, task->operand, (size_t)operand_count(task) * sizeof(ty_operand));
    return copy;
}

static ty_status widen_outputs(const ty_task *task, ty_levels levels, size_t alignment)
{
    for (int i = task->input_count; i < operand_count(task) && !ty_failure(); i++)
        if (task->operand[i].kind == TY_MEMORY)
            ty_widen(&task->operand[i].view, levels, alignment);
    return ty_failure();
}

/* Points the operand at the first sample, and returns how many elements on the next one is. */
static int64_t first_sample(ty_operand *operand, ty_level level)
{
    if (operand->kind != TY_MEMORY || !ty_has_level(operand->storage, level))
        return 0;
    ty_tensor *all = ty_join_samples(&(ty_view){operand->storage, 0, operand->dtype}, level);
    operand->storage = all->storage;
    return all->stride[0];
}

/* ---- Loops gain a dimension ---- */

static bool only_adds(const ty_program *program)
{
    for (int i = 0; i < program->count; i++)
        if (ty_is_write(program->code[i].opcode) && program->code[i].opcode != TY_PUT_ADD)
            return false;
    return true;
}

/* False if it has no room for one. */
static bool add_dimension(ty_task *task, ty_level level)
{
    ty_loop_parameters *loop = &task->as.loop;
    ty_simplify_loop(task);
    if (loop->rank == TY_MAX_RANK)
        return false;
    size_t bytes = (size_t)loop->rank++ * sizeof(int64_t);
    memmove(loop->size + 1, loop->size, bytes);
    loop->size[0] = level.size;
    loop->reduced <<= 1;
    for (int i = 0; i < operand_count(task); i++) {
        ty_operand *operand = &task->operand[i];
        memmove(operand->stride + 1, operand->stride, bytes);
        operand->stride[0] = first_sample(operand, level);
    }
    return true;
}

/* ---- Kernels with a batch of their own get a longer one ---- */

#define BIT(operand) (1U << (operand))

/* Sets of operands. */
typedef struct {
    bool folds;
    unsigned shared;  /* by the whole batch, and so by all samples if they are to be folded into it */
    unsigned strided; /* inputs that need not be dense */
    unsigned second; /* row-major, with the batch as their second dimension, where the others have it first */
} folding;

static folding folding_of(const ty_task *task)
{
    switch (task->kernel) {
    case TY_KERNEL_SCAN:
    case TY_KERNEL_SORT:
    case TY_KERNEL_FFT:
    case TY_KERNEL_POOL:
    case TY_KERNEL_POOL_GRAD: return (folding){true};
    case TY_KERNEL_BLEND: return (folding){true, BIT(TY_BLEND_SOURCE) | BIT(TY_BLEND_WEIGHT)};
    case TY_KERNEL_CONV: return (folding){true, BIT(1) | BIT(2)};
    case TY_KERNEL_CONV_INPUT_GRAD: return (folding){true, BIT(1)};
    case TY_KERNEL_QUANTIZED_MATMUL: return (folding){true, BIT(TY_QUANTIZED_BLOCKS)};
    case TY_KERNEL_CTC: return (folding){true, .second = BIT(TY_CTC_SCORES) | BIT(TY_CTC_LATTICES)};
    case TY_KERNEL_LINALG:
        return (folding){
            true, .strided = task->as.linalg.routine == TY_TRIANGULAR_SOLVE ? BIT(TY_LINALG_FACTOR) : 0};
    case TY_KERNEL_ATTENTION:
    case TY_KERNEL_ATTENTION_GRAD: /* dropout goes by the place in the batch */
        return (folding){task->as.attention.dropout == 0, .strided = BIT(TY_ATTENTION_SEED) - 1};
    default: return (folding){false};
    }
}

static bool can_fold(const ty_task *task, folding how, ty_level level)
{
    for (int i = 0; how.folds && i < operand_count(task); i++)
        if (how.shared >> i & 1 && task->operand[i].kind == TY_MEMORY &&
            ty_has_level(task->operand[i].storage, level))
            return false;
    return how.folds;
}

/* An operand's samples where they lie, and the same places in a folded copy if it needs one. */
typedef struct {
    ty_tensor *samples, *copy;
} detour;

static detour fold_operand(ty_view *view, int dim, bool is_strided, ty_level level)
{
    ty_tensor *samples = ty_join_samples(view, level);
    ty_view one = *view;
    int64_t step = samples->stride[0], length = one.size[dim];
    view->storage = samples->storage;
    view->size[dim] *= level.size;
    view->stride[dim] = length == 1 ? step : one.stride[dim];
    if (dim == 0 && step == length * view->stride[0] && (is_strided || (ty_is_dense(view) && step > 0)))
        return (detour){0};
    one.stride[0] = INT64_MAX;
    ty_tensor *copy =
        ty_empty_ordered(samples->device, one.dtype, view->size, one.rank, dim ? NULL : one.stride);
    ty_widen(&copy->view, ty_levels_of(samples->storage), 1);
    if (ty_failure())
        return (detour){0};
    *view = copy->view;
    ty_view split = samples->view;
    split.storage = copy->storage;
    split.offset = 0;
    split.stride[0] = length * copy->stride[dim];
    memcpy(split.stride + 1, copy->stride, (size_t)one.rank * sizeof(int64_t));
    return (detour){samples, ty_from_view(&split)};
}

static int input_in_same_place(const ty_task *task, int output)
{
    for (int i = 0; output >= task->input_count && i < task->input_count; i++)
        if (task->operand[i].kind == TY_MEMORY &&
            ty_same_view(&task->operand[i].view, &task->operand[output].view))
            return i;
    return -1;
}

/* False if the backend declines the longer batch. */
static bool run_folded(const ty_task *task, folding how, ty_level level)
{
    ty_task folded = copy_of(task);
    detour *detours = ty_pool_calloc((size_t)operand_count(task), sizeof(detour));
    for (int i = 0; i < operand_count(task) && !ty_failure(); i++) {
        if (task->operand[i].kind != TY_MEMORY || how.shared >> i & 1)
            continue;
        int input = input_in_same_place(task, i);
        if (input >= 0)
            folded.operand[i] = folded.operand[input];
        detours[i] = input >= 0 ? detours[input]
                                : fold_operand(&folded.operand[i].view, how.second >> i & 1,
                                               how.strided >> i & 1, level);
    }
    if (!ty_supports(&folded))
        return false;
    for (int i = 0; i < task->input_count; i++)
        if (detours[i].copy)
            ty_copy_elements(detours[i].copy, detours[i].samples);
    ty_run(&folded);
    for (int i = task->input_count; i < operand_count(task); i++)
        if (detours[i].copy)
            ty_copy_elements(detours[i].samples, detours[i].copy);
    return true;
}

/* ---- The rest run once for each sample ---- */

static void run_for_each(const ty_task *task, ty_level level)
{
    for (int64_t sample = 0; sample < level.size && !ty_failure(); sample++) {
        int mark = ty_pool_mark();
        ty_task one = copy_of(task);
        for (int i = 0; one.operand && i < operand_count(task); i++)
            one.operand[i].offset += sample * first_sample(&one.operand[i], level);
        ty_run(&one);
        ty_pool_drain(mark);
    }
}

static void run_level(const ty_task *task, ty_levels levels)
{
    enum { VECTOR_BYTES = 16 };
    ty_level level = levels.at[levels.count - 1];
    if (task->kernel == TY_KERNEL_LOOP) {
        ty_task wider = copy_of(task);
        ty_levels kept = {0};
        for (int i = 0; i < levels.count; i++)
            if (!ty_may_sum_over(levels.at[i]) || !only_adds(task->as.loop.program))
                kept.at[kept.count++] = levels.at[i];
        if (widen_outputs(task, kept, 1))
            return;
        if (add_dimension(&wider, level))
            ty_run(&wider);
        else
            run_for_each(task, level);
        return;
    }
    folding how = folding_of(task);
    bool folds = can_fold(task, how, level);
    ty_tensor *product = folds ? NULL : ty_batch_product(task, level);
    if (product)
        ty_move_samples(&task->operand[task->input_count].view, product);
    else if (!widen_outputs(task, levels, folds ? 1 : VECTOR_BYTES) && level.size > 0 &&
             !(folds && run_folded(task, how, level)))
        run_for_each(task, level);
}

ty_status ty_run_on_samples(const ty_task *task)
{
    /* In the order of their beginnings, so that the level to go first has its samples side by side. */
    ty_levels levels = {0};
    for (int i = 0; i < operand_count(task); i++)
        if (task->operand[i].kind == TY_MEMORY)
            ty_add_levels(&levels, ty_levels_of(task->operand[i].storage));
    for (int i = 1; i < levels.count; i++)
        for (int k = i; k > 0 && levels.at[k - 1].id > levels.at[k].id; k--) {
            ty_level later = levels.at[k - 1];
            levels.at[k - 1] = levels.at[k];
            levels.at[k] = later;
        }
    int mark = ty_pool_mark();
    if (!ty_failure())
        run_level(task, levels);
    ty_pool_drain(mark);
    return ty_failure();
}
