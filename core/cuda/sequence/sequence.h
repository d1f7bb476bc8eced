/* The GPU's attention and recurrent kernels. Each function also runs its kernel's gradient. */
#ifndef TY_CUDA_SEQUENCE_SEQUENCE_H
#define TY_CUDA_SEQUENCE_SEQUENCE_H

#include "backend/task.h"

ty_status ty_cuda_attention(const ty_task *task, ty_execution *execution);
bool ty_cuda_attention_supports(const ty_task *task);

bool ty_decoding_suits(const ty_task *task);
ty_status ty_run_decoding(const ty_task *task, ty_execution *execution);

bool ty_short_attention_suits(const ty_task *task);
ty_status ty_run_short_attention(const ty_task *task, ty_execution *execution);

/* The part of attention that cuDNN runs. */
ty_status ty_cuda_flash_attention(const ty_task *task, ty_execution *execution);
bool ty_cuda_flash_attention_supports(const ty_task *task);

ty_status ty_cuda_recurrence(const ty_task *task, ty_execution *execution);
bool ty_cuda_recurrence_supports(const ty_task *task);

ty_status ty_cuda_rnn(const ty_task *task, ty_execution *execution);
bool ty_cuda_rnn_supports(const ty_task *task);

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
