#include "cuda/blas/matvec.h"

#include "cuda/kernels/matvec.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

enum { MOST_ROWS = 4, SHORTEST_SUM = 32, LONGEST_SUM = 1 << 15, MOST_BATCHES = 65535, MOST_WARPS = 8 };
/* Vectors that a lane has registers for: of b, and of a row that passes through a norm. */
enum { MOST_LOADS = 12, MOST_NORMED_LOADS = 8 };

static bool is_normed(const ty_task *task)
{
    return task->kernel == TY_KERNEL_NORMED_MATMUL;
}

static int64_t stride_if_used(const ty_operand *x, int dim)
{
    return x->size[dim] > 1 ? x->stride[dim] : 0;
}

static int lanes_of(const ty_task *task)
{
    int lanes = 16 / (int)ty_dtype_size(task->operand[TY_MATMUL_A].dtype);
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    lanes = ty_cuda_lanes(a, a->size[2] | stride_if_used(a, 0) | stride_if_used(a, 1), lanes);
    for (int i = TY_NORMED_WEIGHT; is_normed(task) && i <= TY_NORMED_BIAS; i++)
        lanes = ty_cuda_lanes(&task->operand[i], 0, lanes);
    return ty_cuda_lanes(b, stride_if_used(b, 0) | stride_if_used(b, 2), lanes);
}

/* How many vectors of a row each lane of a warp takes. */
static int64_t loads_of(const ty_task *task)
{
    return ty_ceil_div(task->operand[TY_MATMUL_A].size[2], INT64_C(32) * lanes_of(task));
}

/* A warp sums each column of b, so columns must be dense and neither very short nor very long. */
bool ty_matvec_suits(const ty_task *task)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B];
    if (a->size[1] > MOST_ROWS || a->size[2] < SHORTEST_SUM || a->size[2] > LONGEST_SUM ||
        a->stride[2] != 1 || b->stride[1] != 1 || b->size[2] > INT32_MAX / 2 ||
        operand[task->input_count].size[0] > MOST_BATCHES)
        return false;
    /* Every warp works out the norm for itself, which for several rows costs more than a kernel. */
    if (is_normed(task))
        return a->dtype != TY_FLOAT64 && a->size[1] <= 2 && loads_of(task) <= MOST_NORMED_LOADS;
    return operand[TY_MATMUL_GRAD_AT].kind == TY_ABSENT && operand[TY_MATMUL_BEFORE].kind == TY_ABSENT &&
           operand[TY_MATMUL_A_SUMS].kind == TY_ABSENT;
}

static ty_matvec_arguments arguments_of(const ty_task *task)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B];
    const ty_matmul_parameters *how = &task->as.matmul;
    return (ty_matvec_arguments){
        .a = ty_operand_data(a),
        .b = ty_operand_data(b),
        .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
        .addend = how->beta != 0 ? ty_operand_data(&operand[TY_MATMUL_ADDEND]) : NULL,
        .norm_weight = is_normed(task) ? ty_operand_data(&operand[TY_NORMED_WEIGHT]) : NULL,
        .norm_bias = is_normed(task) ? ty_operand_data(&operand[TY_NORMED_BIAS]) : NULL,
        .out = ty_operand_data(&operand[task->input_count]),
        .alpha = how->alpha,
        .beta = how->beta,
        .a_batch = stride_if_used(a, 0),
        .a_row = stride_if_used(a, 1),
        .b_batch = stride_if_used(b, 0),
        .b_column = stride_if_used(b, 2),
        .columns = (int32_t)b->size[2],
        .length = (int32_t)a->size[2],
        .eps = (float)how->eps};
}

ty_status ty_run_matvec(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {
        "matvec.cu", "matvec", "DTYPE OUT_DTYPE ROWS LENGTH LANES DEPTH COLUMNS ACTIVATION NORM READ_ONLY"};
    const ty_operand *a = &task->operand[TY_MATMUL_A], *out = &task->operand[task->input_count];
    const ty_matmul_parameters *how = &task->as.matmul;
    bool specialised = ty_specialises(execution) || is_normed(task);
    /* One block for each multiprocessor, where that can hold all of b. */
    int64_t share = ty_ceil_div(out->size[0] * out->size[2], ty_gpu_of(task->device)->multiprocessors);
    int64_t depth = 4, columns = 1, warps = share < 32 ? 2 : MOST_WARPS;
    if (specialised) {
        int64_t loads = loads_of(task);
        depth = ty_ceil_div(loads, ty_ceil_div(loads, a->size[1] == 1 ? MOST_LOADS : MOST_NORMED_LOADS));
        columns = TY_MIN(ty_ceil_div(share, MOST_WARPS), TY_MIN(MOST_LOADS / depth, 4));
        warps = TY_MIN(ty_ceil_div(share, columns), MOST_WARPS);
    }
    ty_matvec_arguments arguments = arguments_of(task);
    int norm = !is_normed(task) ? TY_NO_NORM : how->centers ? TY_LAYER_NORM : TY_RMS_NORM;
    const int64_t defines[] = {
        a->dtype, out->dtype,      a->size[1], specialised ? a->size[2] : 0,         lanes_of(task), depth,
        columns,  how->activation, norm,       how->read_only && execution->replayed};
    ty_cuda_grid grid = {{ty_ceil_div(out->size[2], warps * columns), out->size[0]}, 32 * (int)warps};
    return ty_cuda_launch(execution, &source, defines, &grid, &arguments);
}
