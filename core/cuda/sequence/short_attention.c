/* Launches kernels/short_attention.cu, where a trip through shared memory would cost more than the
 * arithmetic. */
#include "cuda/launch.h"
#include "cuda/sequence/attention.h"

enum { TILE = 32, MOST_TILES = 4, WIDEST = 64, LONGEST_STRIDE = 1 << 22 };
/* Matmuls of two tiles for each multiprocessor, beyond which flash attention is faster. */
enum { MOST_PRODUCTS = 32 };

static int64_t span_of(const ty_task *task)
{
    return ty_ceil_div(TY_MAX(task->operand[TY_ATTENTION_Q].size[2], task->operand[TY_ATTENTION_K].size[2]),
                       TILE);
}

bool ty_short_attention_suits(const ty_task *task)
{
    const ty_operand *x = task->operand, *q = &x[TY_ATTENTION_Q];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t span = span_of(task), tiles = span * ty_ceil_div(q->size[3], TILE);
    bool fits = ty_is_half(q->dtype) && gpu->architecture >= 80 && ty_is_plain_attention(task) &&
                tiles <= MOST_TILES && q->size[3] <= WIDEST && ty_has_aligned_heads(task) &&
                q->size[1] * q->size[3] < LONGEST_STRIDE;
    for (int i = TY_ATTENTION_Q; i <= TY_ATTENTION_V; i++)
        fits &= x[i].size[1] == q->size[1] && x[i].size[3] == q->size[3] && x[i].stride[2] < LONGEST_STRIDE;
    return fits && q->size[0] * q->size[1] * span * tiles <= (int64_t)MOST_PRODUCTS * gpu->multiprocessors;
}

ty_status ty_run_short_attention(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source forward = {"short_attention.cu", "short_attention", "DTYPE COLUMNS"};
    static const ty_cuda_source backward = {"short_attention.cu", "short_attention_grad", "DTYPE COLUMNS"};
    const ty_operand *q = &task->operand[TY_ATTENTION_Q];
    ty_flash_arguments arguments = ty_flash_arguments_of(task);
    bool is_gradient = task->kernel == TY_KERNEL_ATTENTION_GRAD;
    ty_cuda_grid grid = {{q->size[0] * q->size[1], is_gradient ? 3 : 1}, 32 * (int)span_of(task)};
    return ty_cuda_launch(execution, is_gradient ? &backward : &forward,
                          (const int64_t[]){q->dtype, q->size[3]}, &grid, &arguments);
}
