/* Attention on the GPU: our own kernels for decoding and for short sequences, and cuDNN's for the rest. */
#include "cuda/sequence/sequence.h"

bool ty_cuda_attention_supports(const ty_task *task)
{
    return ty_decoding_suits(task) || ty_short_attention_suits(task) ||
           ty_cuda_flash_attention_supports(task);
}

ty_status ty_cuda_attention(const ty_task *task, ty_execution *execution)
{
    if (ty_decoding_suits(task))
        return ty_run_decoding(task, execution);
    return ty_short_attention_suits(task) ? ty_run_short_attention(task, execution)
                                          : ty_cuda_flash_attention(task, execution);
}
