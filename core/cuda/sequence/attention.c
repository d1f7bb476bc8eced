/* Chooses among the GPU's ways to attend. */
#include "cuda/sequence/attention.h"

#include "cuda/gpu.h"

#include <math.h>
#include <string.h>

enum { LONGEST = 1 << 29 };

ty_heads ty_heads_of(const ty_task *task, int operand)
{
    ty_heads heads = {0};
    if (operand < task->input_count + task->output_count) {
        heads.data = ty_operand_data(&task->operand[operand]);
        memcpy(heads.stride, task->operand[operand].stride, sizeof heads.stride);
    }
    return heads;
}

ty_attention_arguments ty_attention_arguments_of(const ty_task *task)
{
    const ty_attention_parameters *how = &task->as.attention;
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *k = task->operand[TY_ATTENTION_K].size;
    bool appends = task->kernel == TY_KERNEL_APPENDING_ATTENTION;
    return (ty_attention_arguments){.q = ty_heads_of(task, TY_ATTENTION_Q),
                                    .k = ty_heads_of(task, TY_ATTENTION_K),
                                    .v = ty_heads_of(task, TY_ATTENTION_V),
                                    .mask = ty_heads_of(task, TY_ATTENTION_MASK),
                                    .first = ty_heads_of(task, TY_ATTENTION_FIRST),
                                    .last = ty_heads_of(task, TY_ATTENTION_LAST),
                                    .out = ty_heads_of(task, appends ? TY_APPENDING_OUT : TY_ATTENTION_OUT),
                                    .batch = (int)q[0],
                                    .heads = (int)q[1],
                                    .group = (int)(q[1] / k[1]),
                                    .queries = (int)q[2],
                                    .keys = (int)k[2],
                                    .diagonal = (int)(how->causal ? how->diagonal : k[2]),
                                    .origin = how->origin,
                                    .scale = (float)how->scale};
}

ty_flash_arguments ty_flash_arguments_of(const ty_task *task)
{
    double dropout = task->as.attention.dropout;
    return (ty_flash_arguments){
        .call = ty_attention_arguments_of(task),
        .d_out = ty_heads_of(task, TY_ATTENTION_D_OUT),
        .d_q = ty_heads_of(task, TY_ATTENTION_D_Q),
        .d_k = ty_heads_of(task, TY_ATTENTION_D_K),
        .d_v = ty_heads_of(task, TY_ATTENTION_D_V),
        .d_mask = ty_heads_of(task, TY_ATTENTION_D_MASK),
        .log_sum = ty_operand_data(&task->operand[TY_ATTENTION_LOG_SUM]),
        .seed = ty_operand_data(&task->operand[TY_ATTENTION_SEED]),
        .dropped =
            (unsigned)(task->as.attention.draws_each ? ceil((float)dropout * 0x1p24) : dropout * 0x1p32),
        .kept_factor = (float)(1 / (1 - dropout))};
}

bool ty_cuda_attention_supports(const ty_task *task)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size;
    return ty_product(q, 3) <= LONGEST && task->operand[TY_ATTENTION_K].size[2] <= LONGEST &&
           (ty_decoding_suits(task) || ty_flash_attention_suits(task));
}

/* cuDNN takes 0.1 to 1 s to plan for a new length, so it gets only lengths that tend to stay, and large work.
 * On compute capability 9.0, for which our kernels are tuned, it is faster only on long sequences. */
static bool is_worth_a_plan(const ty_task *task)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, keys = task->operand[TY_ATTENTION_K].size[2];
    bool is_long = keys >= (task->as.attention.causal ? 4096 : 1024);
    return q[2] % 128 == 0 && keys % 128 == 0 && ty_product(q, 3) * keys >= 1 << 24 &&
           (is_long || ty_gpu_of(task->device)->architecture != 90);
}

/* All keep the log-sum alike, so the two passes need not choose the same. */
ty_status ty_cuda_attention(const ty_task *task, ty_execution *execution)
{
    if (ty_decoding_suits(task))
        return ty_run_decoding(task, execution);
    if (execution->sizes_vary)
        return ty_run_flash_attention(task, execution);
    if (ty_short_attention_suits(task))
        return ty_run_short_attention(task, execution);
    if (is_worth_a_plan(task) && ty_cudnn_attention_suits(task))
        return ty_run_cudnn_attention(task, execution);
    TY_TRY(ty_failure());
    return ty_run_flash_attention(task, execution);
}
