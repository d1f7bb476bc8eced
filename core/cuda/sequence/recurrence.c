/* Launches kernels/recurrence.cu for the layers whose weights fit in the GPU's registers and shared memory.
 */
#include "cuda/launch.h"
#include "cuda/sequence/sequence.h"

#include "cuda/kernels/recurrence.h"

enum {
    TILE = TY_RECURRENCE_TILE,
    THREADS = TILE * TILE,
    OWN_SHARED_BYTES = 42 << 10, /* what the kernels need besides the weights */
    MOST_SLICES = 64,
    MOST_PASSES = 4, /* over the batch; beyond that, one large matmul a step is faster */
};

static const ty_cuda_source forward = {"recurrence.cu", "recurrence_forward", "CELL HIDDEN TF32"};
static const ty_cuda_source backward = {"recurrence.cu", "recurrence_backward", "CELL HIDDEN TF32"};

static int64_t slices_of(const ty_task *task)
{
    return ty_ceil_div(task->operand[TY_RECURRENCE_WEIGHT].size[1], TILE);
}

static int64_t overflow_bytes(const ty_task *task)
{
    int64_t fours = 2 * ty_ceil_div(slices_of(task), THREADS / 32) * ty_gate_count(task->as.rnn.cell);
    return (fours - TY_RECURRENCE_HELD(fours)) * THREADS * 16;
}

/* Every block needs a multiprocessor of its own. */
static int64_t most_teams(const ty_task *task)
{
    return TY_MIN(ty_gpu_of(task->device)->multiprocessors / slices_of(task),
                  TY_CUDA_COUNTERS / TY_RECURRENCE_COUNTER_GAP);
}

bool ty_cuda_recurrence_supports(const ty_task *task)
{
    int64_t slices = slices_of(task), teams = most_teams(task);
    int64_t passes = overflow_bytes(task) ? MOST_PASSES - 1 : MOST_PASSES;
    /* cuDNN cannot take lengths that are on the device, so with them this kernel is always the better. */
    bool has_lengths = task->operand[TY_RECURRENCE_LENGTHS].kind != TY_ABSENT;
    int64_t most_sequences = has_lengths ? INT32_MAX / 2 : passes * teams * TILE;
    return ty_gpu_of(task->device)->architecture >= 80 && slices <= MOST_SLICES &&
           OWN_SHARED_BYTES + overflow_bytes(task) <= ty_gpu_of(task->device)->shared_bytes && teams > 0 &&
           task->operand[TY_RECURRENCE_H].size[0] <= most_sequences;
}

ty_status ty_cuda_recurrence(const ty_task *task, ty_execution *execution)
{
    void *data[TY_RECURRENCE_OPERANDS] = {0};
    for (int i = 0; i < task->input_count + task->output_count; i++)
        data[i] = ty_operand_data(&task->operand[i]);
    const int64_t *size = task->operand[TY_RECURRENCE_STATES].size;
    int64_t slices = slices_of(task), teams = TY_MIN(most_teams(task), ty_ceil_div(size[1], TILE));
    ty_recurrence_arguments arguments = {.projected = data[TY_RECURRENCE_PROJECTED],
                                         .weight = data[TY_RECURRENCE_WEIGHT],
                                         .bias = data[TY_RECURRENCE_BIAS],
                                         .lengths = data[TY_RECURRENCE_LENGTHS],
                                         .h = data[TY_RECURRENCE_H],
                                         .c = data[TY_RECURRENCE_C],
                                         .states = data[TY_RECURRENCE_STATES],
                                         .cells = data[TY_RECURRENCE_CELLS],
                                         .gates = data[TY_RECURRENCE_GATES],
                                         .d_states = data[TY_RECURRENCE_D_STATES],
                                         .d_cells = data[TY_RECURRENCE_D_CELLS],
                                         .d_projected = data[TY_RECURRENCE_D_PROJECTED],
                                         .d_recurrent = data[TY_RECURRENCE_D_RECURRENT],
                                         .d_h = data[TY_RECURRENCE_D_H],
                                         .d_c = data[TY_RECURRENCE_D_C],
                                         .steps = (int)size[0] - 1,
                                         .batch = (int)size[1],
                                         .reverse = task->as.rnn.reverse};
    TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    bool is_gradient = task->kernel == TY_KERNEL_RECURRENCE_GRAD;
    if (is_gradient) {
        size_t bytes = (size_t)(teams * 2 * slices * slices * THREADS) * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.exchange));
    }
    const int64_t defines[] = {task->as.rnn.cell, size[2], task->as.rnn.tf32};
    ty_cuda_grid grid = {{slices, teams}, THREADS, (size_t)overflow_bytes(task), .cooperative = slices > 1};
    return ty_cuda_launch(execution, is_gradient ? &backward : &forward, defines, &grid, &arguments);
}
