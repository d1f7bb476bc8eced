/* What an operand's layout and address allow, and stand-ins for operands. */
#ifndef TY_CUDA_OPERANDS_H
#define TY_CUDA_OPERANDS_H

#include "backend/task.h"

static inline bool ty_has_operand(const ty_task *task, int operand)
{
    return task->operand[operand].kind == TY_MEMORY;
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
