/* Changing a matmul's operands and programs. */
#ifndef TY_GRAPH_MATMULS_H
#define TY_GRAPH_MATMULS_H

#include "backend/builder.h"
#include "backend/matmul.h"
#include "graph/loops.h"

/* Up to this many rows, a matmul's time goes into starting it and reading b. */
#define TY_FEW_ROWS 4

typedef struct {
    int count;
    ty_operand at[TY_MAX_LOOP_OPERANDS];
} ty_operand_list;

/* A copy of a matmul to try changes on. */
typedef struct {
    ty_task task;
    ty_operand named[TY_MATMUL_OPERANDS];
    ty_operand_list run[TY_MATMUL_RUNS];
    ty_operand packed[TY_MATMUL_OPERANDS + TY_MATMUL_RUNS * TY_MAX_LOOP_OPERANDS];
    /* While an epilogue is being written: */
    ty_builder builder;
    int stored[TY_MAX_LOOP_OPERANDS]; /* the value for each output */
    uint32_t summed;                  /* bit i: output i is a sum of columns */
    bool is_impossible;
} ty_matmul_draft;

static inline bool ty_is_matmul(const ty_step *step)
{
    return step && step->task.kernel == TY_KERNEL_MATMUL;
}

void ty_draft_matmul(ty_matmul_draft *draft, const ty_task *matmul);
/* Whether its backend takes the draft, which is then in `draft->task`. */
bool ty_draft_is_supported(ty_matmul_draft *draft);

/* An operand of a loop as [rows, columns]. The loop must have those sizes, or their product as its only one.
 */
ty_operand ty_as_matrix(const ty_task *loop, int operand, int64_t rows, int64_t columns);
bool ty_has_matrix_shape(const ty_task *loop, int64_t rows, int64_t columns);
/* A matmul's operand [batch, rows, columns], with its batches' rows in one series. */
ty_operand ty_flatten_batches(ty_operand x);
bool ty_same_matrix(const ty_operand *a, const ty_operand *b);
/* Whether a matmul's program could do what the loop does, its reductions aside. */
bool ty_is_direct(const ty_task *loop);

/* ---- An epilogue is begun in one of two ways, added to and finished. Any step may prove impossible. ---- */

void ty_continue_epilogue(ty_matmul_draft *draft, const ty_task *matmul);
/* One matmul that does the work of several which share a, as products of `width` columns each. */
void ty_slice_matmuls(ty_matmul_draft *draft, const ty_task *const *matmuls, int count, int64_t width);
/* The loop may sum columns, and may read the matmul's outputs at the position in hand. */
void ty_add_to_epilogue(ty_matmul_draft *draft, const ty_task *loop);
/* Leaves out the outputs that nothing but `reader`, which may be NULL, sees. False unless it is supported. */
bool ty_finish_epilogue(ty_matmul_draft *draft, const ty_graph *graph, const ty_step *reader);

#endif
