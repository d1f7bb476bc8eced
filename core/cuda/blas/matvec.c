#include "cuda/blas/matvec.h"

#include "cuda/blas/programs.h"
#include "cuda/kernels/matvec.h"
#include "cuda/operands.h"

enum { MOST_ROWS = 4, SHORTEST_SUM = 32, LONGEST_SUM = 1 << 15, MOST_BATCHES = 65535, MOST_WARPS = 8 };
/* Each column reads all the rows again, which with more than a pair only pays while b is small. */
enum { MOST_ROWS_FOR_LARGE_B = 2, LARGE_B = 4 << 20 };
/* Vectors of b that a lane holds: of one column with one row, or with several; and of two long columns, which
 * then share the loads of a. */
enum { MOST_LOADS = 12, MOST_SHARED_LOADS = 8, MOST_PAIRED_LOADS = 16 };
/* Every block repeats a prologue, which must fit its threads' registers and cost less than a kernel of its
 * own.
 */
enum {
    MOST_HELD_BYTES = 192,
    MOST_PROLOGUE_INPUTS = 8,
    MOST_PROLOGUE_WORK = 640,
    MOST_STAGED_BYTES = 32 << 10
};

static int64_t stride_if_used(const ty_operand *x, int dim)
{
    return x->size[dim] > 1 ? x->stride[dim] : 0;
}

static int lanes_of(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    int lanes = 16 / (int)ty_dtype_size(a->dtype);
    lanes = ty_cuda_lanes(a, stride_if_used(a, 0) | stride_if_used(a, 1), lanes);
    for (int i = 0; i < ty_product_count(task) && !task->as.matmul.b_format; i++) {
        const ty_operand *b = ty_matmul_factor(task, i);
        lanes = ty_cuda_lanes(b, b->stride[0] | b->size[1] | stride_if_used(b, 2), lanes);
    }
    return lanes;
}

/* How many vectors of a row each lane of a warp takes. */
static int64_t loads_of(const ty_task *task)
{
    return ty_ceil_div(task->operand[TY_MATMUL_A].size[2], INT64_C(32) * lanes_of(task));
}

static bool prologue_pays(const ty_task *task)
{
    const ty_program *program = task->as.matmul.prologue;
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    ty_operands inputs = ty_matmul_operands(task, TY_PROLOGUE_INPUTS);
    int64_t size = (int64_t)ty_dtype_size(a->dtype), bytes = 0;
    int64_t elements =
        a->size[1] * ty_ceil_div(loads_of(task), MOST_WARPS) * lanes_of(task); /* of a thread */
    for (int i = 0; i < inputs.count; i++)
        bytes += inputs.at[i].kind == TY_MEMORY
                     ? inputs.at[i].stride[1] * (int64_t)ty_dtype_size(inputs.at[i].dtype)
                     : 0;
    for (int i = 0; i < program->count; i++)
        if (ty_is_reduction(program->code[i].opcode) && program->code[i].type != TY_FLOAT32)
            return false;
    return a->dtype != TY_FLOAT64 && inputs.count <= MOST_PROLOGUE_INPUTS &&
           elements * bytes <= MOST_HELD_BYTES &&
           elements * ty_instructions_for(program) <= MOST_PROLOGUE_WORK &&
           a->size[1] * a->size[2] * size <= MOST_STAGED_BYTES;
}

bool ty_programs_suit_matvec(const ty_task *task)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    return !ty_matmul_has(task, TY_MATMUL_A_SUMS) && !ty_matmul_has(task, TY_MATMUL_MOMENTS) &&
           !(how->epilogue && how->epilogue->summed_outputs) && (!how->prologue || prologue_pays(task));
}

/* A warp sums each column of b, so columns must be dense and neither very short nor very long. */
bool ty_matvec_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    bool is_large = b->size[1] * b->size[2] * ty_product_count(task) >= LARGE_B;
    if (a->size[1] > (is_large ? MOST_ROWS_FOR_LARGE_B : MOST_ROWS) || a->size[2] < SHORTEST_SUM ||
        a->size[2] > LONGEST_SUM || a->stride[2] != 1 || b->size[2] > INT32_MAX / 2 ||
        a->size[0] > MOST_BATCHES)
        return false;
    for (int i = 0; i < ty_product_count(task); i++)
        if (ty_matmul_factor(task, i)->stride[1] != 1 || ty_matmul_factor(task, i)->stride[0] != b->stride[0])
            return false;
    return ty_programs_suit_matvec(task);
}

bool ty_has_read_only_factors(const ty_task *task, const ty_execution *execution)
{
    bool all = execution->replayed;
    for (int i = 0; i < ty_product_count(task); i++)
        all &= task->as.matmul.read_only >> (ty_matmul_factor(task, i) - task->operand) & 1;
    return all;
}

ty_status ty_run_matvec(const ty_task *task, const ty_groups *groups, ty_execution *execution)
{
    static const ty_cuda_source source = {"matvec.cu", "matvec",
                                          "DTYPE ROWS LENGTH LANES DEPTH COLUMNS READ_ONLY GROUPED"};
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    const ty_program *prologue = task->as.matmul.prologue;
    bool read_only = ty_has_read_only_factors(task, execution);
    /* A weight keeps its sizes, whatever else varies. */
    bool specialised = ty_specialises(execution) || read_only || prologue || groups;
    /* One block for each multiprocessor, where that can hold all of b. */
    int64_t products = ty_product_count(task), batches = a->size[0], loads = loads_of(task);
    int64_t share = ty_ceil_div(batches * products * b->size[2], ty_gpu_of(task->device)->multiprocessors);
    int64_t depth = 4, columns = 1, warps = share < 32 ? 2 : MOST_WARPS;
    if (specialised) {
        bool pairs = a->size[1] == 1 && loads > MOST_LOADS && share > INT64_C(2) * MOST_WARPS;
        depth = ty_ceil_div(loads,
                            ty_ceil_div(loads, a->size[1] == 1 && !pairs ? MOST_LOADS : MOST_SHARED_LOADS));
        columns = TY_MIN(ty_ceil_div(share, MOST_WARPS),
                         TY_MIN((pairs ? MOST_PAIRED_LOADS : MOST_LOADS) / depth, 4));
        warps = TY_MIN(TY_MAX(ty_ceil_div(share, columns), prologue ? loads : 1), MOST_WARPS);
    }
    int64_t teams = TY_MAX(warps / products, 1);
    ty_matvec_arguments arguments = {.a = ty_operand_data(a),
                                     .a_batch = stride_if_used(a, 0),
                                     .a_row = stride_if_used(a, 1),
                                     .b_batch = b->stride[0],
                                     .columns = (int32_t)b->size[2],
                                     .length = (int32_t)a->size[2],
                                     .groups = groups ? *groups : (ty_groups){0}};
    const int64_t defines[] = {a->dtype,       a->size[1],    specialised ? a->size[2] : 0,
                               lanes_of(task), depth,         columns,
                               read_only,      groups != NULL};
    ty_cuda_grid grid = {{ty_ceil_div(b->size[2], teams * columns), batches}, 32 * (int)(teams * products)};
    return ty_launch_matmul(task, execution, &source, defines, &grid, &arguments, arguments.operand);
}
