/* The GPU's ways to attend. Each runs the gradient too, if it suits that. */
#ifndef TY_CUDA_SEQUENCE_ATTENTION_H
#define TY_CUDA_SEQUENCE_ATTENTION_H

#include "cuda/sequence/sequence.h"

#include <stdalign.h>

#include "cuda/kernels/attention.h"

bool ty_short_attention_suits(const ty_task *task);
ty_status ty_run_short_attention(const ty_task *task, ty_execution *execution);

bool ty_flash_attention_suits(const ty_task *task);
ty_status ty_run_flash_attention(const ty_task *task, ty_execution *execution);

/* Whether this cuDNN is known to be right on the task, and has a plan for it. */
bool ty_cudnn_attention_suits(const ty_task *task);
ty_status ty_run_cudnn_attention(const ty_task *task, ty_execution *execution);

/* Absent past the task's last operand. */
ty_heads ty_heads_of(const ty_task *task, int operand);
ty_attention_arguments ty_attention_arguments_of(const ty_task *task);
/* With the gradients and the log-sum. */
ty_flash_arguments ty_flash_arguments_of(const ty_task *task);

static inline ty_dtype ty_mask_dtype(const ty_task *task)
{
    const ty_operand *mask = &task->operand[TY_ATTENTION_MASK];
    return mask->kind == TY_ABSENT ? TY_NO_DTYPE : mask->dtype;
}

/* Whether no more than the causal rule decides which weights count. */
static inline bool ty_is_plain_attention(const ty_task *task)
{
    const ty_operand *x = task->operand;
    return !x[TY_ATTENTION_MASK].kind && !x[TY_ATTENTION_FIRST].kind && !x[TY_ATTENTION_LAST].kind &&
           task->as.attention.dropout == 0;
}

/* Whether each row of x[batch, heads, positions, width] is made of whole, aligned 16-byte vectors. */
static inline bool ty_has_aligned_rows(const ty_operand *x)
{
    int64_t each = 16 / (int64_t)ty_dtype_size(x->dtype);
    bool aligned = (uintptr_t)ty_operand_data(x) % 16 == 0 && x->size[3] % each == 0;
    for (int d = 0; d < 3; d++)
        aligned &= x->size[d] == 1 || x->stride[d] % each == 0;
    return aligned;
}

static inline bool ty_has_aligned_heads(const ty_task *task)
{
    const ty_operand *x = task->operand;
    return ty_has_aligned_rows(&x[TY_ATTENTION_Q]) && ty_has_aligned_rows(&x[TY_ATTENTION_K]) &&
           ty_has_aligned_rows(&x[TY_ATTENTION_V]);
}

#endif
