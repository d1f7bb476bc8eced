/* The GPU's attention and recurrent kernels. Each function also runs its kernel's gradient. */
#ifndef TY_CUDA_SEQUENCE_SEQUENCE_H
#define TY_CUDA_SEQUENCE_SEQUENCE_H

#include "backend/task.h"

ty_status ty_cuda_attention(const ty_task *task, ty_execution *execution);
bool ty_cuda_attention_supports(const ty_task *task);

bool ty_decoding_suits(const ty_task *task);
ty_status ty_run_decoding(const ty_task *task, ty_execution *execution);

ty_status ty_cuda_recurrence(const ty_task *task, ty_execution *execution);
bool ty_cuda_recurrence_supports(const ty_task *task);
ty_status ty_cuda_ctc(const ty_task *task, ty_execution *execution);

ty_status ty_cuda_rnn(const ty_task *task, ty_execution *execution);
bool ty_cuda_rnn_supports(const ty_task *task);

#endif
