/* What an operand's layout and address allow, and stand-ins for operands. */
#ifndef TY_CUDA_OPERANDS_H
#define TY_CUDA_OPERANDS_H

#include "backend/task.h"

static inline bool ty_has_operand(const ty_task *task, int operand)
{
    return task->operand[operand].kind == TY_MEMORY;
}

static inline int64_t ty_last_size(const ty_operand *x)
{
    return x->size[x->rank - 1];
}

/* The dimension along which the elements of x[batch, rows, columns] are neighbours. */
static inline int ty_dense_dim(const ty_operand *x)
{
    return x->stride[2] == 1 ? 2 : 1;
}

/* The largest power of two, up to 16, that divides the address. An absent operand gives 16. */
static inline int ty_cuda_alignment(const ty_operand *operand)
{
    uintptr_t address = (uintptr_t)ty_operand_data(operand) | 16;
    return (int)(address & -address);
}

/* Halves `lanes`, a power of two, until vectors of that many elements are aligned in the operand when they
 * start at multiples of `step` elements. */
static inline int ty_cuda_lanes(const ty_operand *operand, int64_t step, int lanes)
{
    if (operand->kind != TY_MEMORY)
        return lanes;
    int size = (int)ty_dtype_size(operand->dtype);
    while (lanes > 1 && (step % lanes != 0 || ty_cuda_alignment(operand) < TY_MIN(lanes * size, 16)))
        lanes /= 2;
    return lanes;
}

typedef struct {
    int64_t by_rows; /* the sums run along neighbouring elements */
    int64_t step;    /* the stride that is not 1 */
    int64_t lanes;
} ty_factor_layout;

/* Of x[batch, rows, columns] in a matmul whose sums run along dimension `inner`. */
static inline ty_factor_layout ty_layout_of_factor(const ty_operand *x, int inner)
{
    int dense = x->stride[inner] == 1 ? inner : 3 - inner;
    int64_t step = x->size[3 - dense] > 1 ? x->stride[3 - dense] : 0;
    return (ty_factor_layout){dense == inner, step,
                              ty_cuda_lanes(x, step | x->size[dense], 16 / (int)ty_dtype_size(x->dtype))};
}

/* Points the operand, which has its new sizes, at scratch for that many elements. `storage` stands for it. */
static inline ty_status ty_cuda_move_to_scratch(ty_operand *operand, ty_storage *storage,
                                                ty_execution *execution)
{
    storage->device = execution->device;
    storage->bytes = (size_t)ty_product(operand->size, operand->rank) * ty_dtype_size(operand->dtype);
    operand->storage = storage;
    operand->offset = 0;
    return ty_scratch(execution, storage->bytes, &storage->data);
}

#endif
