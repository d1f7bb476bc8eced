/* Making a MATMUL, and finding its operands, whose places depend on its programs. */
#ifndef TY_BACKEND_MATMUL_H
#define TY_BACKEND_MATMUL_H

#include "backend/task.h"

/* The runs of operands that follow a MATMUL's named inputs, and the one that follows its named outputs. */
typedef enum {
    TY_FURTHER_FACTORS,
    TY_PROLOGUE_INPUTS,
    TY_EPILOGUE_INPUTS, /* after the products */
    TY_FURTHER_TERMS,   /* each one's a, then its b */
    TY_GROUP_ENDS,
    TY_EPILOGUE_OUTPUTS,
    TY_MATMUL_RUNS
} ty_matmul_run;

typedef struct {
    ty_operand *at;
    int count;
} ty_operands;

/* out = a @ b, on TY_MATMUL_OPERANDS operands that stand at their names. */
static inline ty_task ty_plain_matmul(ty_device *device, const char *name, ty_operand *operand)
{
    enum { OUTPUTS = TY_MATMUL_OPERANDS - TY_MATMUL_INPUTS };
    return (ty_task){TY_KERNEL_MATMUL,    device, name, TY_MATMUL_INPUTS, OUTPUTS, operand,
                     .as.matmul.alpha = 1};
}

/* Of a factor or result with one batch. */
static inline ty_operand ty_transposed_matrix(ty_operand x)
{
    x.view =
        (ty_view){x.storage, x.offset, x.dtype, 3, {1, x.size[2], x.size[1]}, {0, x.stride[2], x.stride[1]}};
    return x;
}

/* `name` is one of TY_MATMUL_A to TY_MATMUL_MOMENTS. */
static inline ty_operand *ty_matmul_operand(const ty_task *task, int name)
{
    return &task->operand[name < TY_MATMUL_INPUTS ? name : name - TY_MATMUL_INPUTS + task->input_count];
}

static inline bool ty_matmul_has(const ty_task *task, int name)
{
    return ty_matmul_operand(task, name)->kind != TY_ABSENT;
}

static inline int ty_product_count(const ty_task *task)
{
    return 1 + task->as.matmul.further_factors;
}

/* The b of a product. */
static inline const ty_operand *ty_matmul_factor(const ty_task *task, int product)
{
    return &task->operand[product ? TY_MATMUL_INPUTS + product - 1 : TY_MATMUL_B];
}

static inline ty_operands ty_matmul_operands(const ty_task *task, ty_matmul_run run)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    int prologue = TY_MATMUL_INPUTS + how->further_factors, ends = task->input_count - (how->groups != 0);
    const int start[] = {TY_MATMUL_INPUTS,
                         prologue,
                         prologue + (how->prologue ? how->prologue->input_count : 0),
                         ends - 2 * how->further_terms,
                         ends,
                         task->input_count + TY_MATMUL_OPERANDS - TY_MATMUL_INPUTS};
    const int end[] = {start[1], start[2],          start[3],
                       ends,     task->input_count, task->input_count + task->output_count};
    return (ty_operands){task->operand + start[run], end[run] - start[run]};
}

/* Whether it has no programs, sums or groups. Then the operands' names are their numbers. */
static inline bool ty_is_plain_matmul(const ty_task *task)
{
    return !task->as.matmul.prologue && !task->as.matmul.epilogue && !task->as.matmul.further_terms &&
           !task->as.matmul.groups && !ty_matmul_has(task, TY_MATMUL_A_SUMS) &&
           !ty_matmul_has(task, TY_MATMUL_MOMENTS);
}

/* The terms of each result's sum. */
static inline int64_t ty_matmul_length(const ty_task *task)
{
    ty_operands terms = ty_matmul_operands(task, TY_FURTHER_TERMS);
    int64_t length = task->operand[TY_MATMUL_A].size[2];
    for (int i = 0; i < terms.count; i += 2)
        length += terms.at[i].size[2];
    return length;
}

/* The batches' rows count as one series, as they do for the programs. */
static inline int64_t ty_matmul_rows(const ty_task *task)
{
    return ty_product(ty_matmul_operand(task, TY_MATMUL_OUT)->size, 2);
}

#endif
