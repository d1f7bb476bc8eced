/* Chooses how to run a convolution, and runs the general case. */
#include "base/log.h"
#include "cuda/dnn/dnn.h"
#include "cuda/window/window.h"

#include <string.h>

enum { TRIES = 8 };
/* Outside a replayed step, timing the plans pays only from this many multiplications. */
#define WORTH_TIMING 1e8

/* ---- cuDNN ---- */

enum { X, WEIGHT, Y, ROLES };

typedef struct {
    ty_kernel kernel;
    ty_dtype dtype;
    int rank, slot[ROLES], alignment[ROLES];
    int64_t size[ROLES][5];
    ty_conv_parameters how;
} conv_key;

static void build_graph(ty_dnn_graph *graph, const void *context)
{
    const conv_key *key = context;
    ty_dnn_tensor tensor[ROLES];
    for (int role = 0; role < ROLES; role++) {
        ty_dnn_shape shape = {.rank = key->rank, .stride[1] = 1};
        memcpy(shape.size, key->size[role], sizeof shape.size);
        shape.stride[0] = shape.size[1];
        for (int d = key->rank - 1; d >= 2; d--) {
            shape.stride[d] = shape.stride[0];
            shape.stride[0] *= shape.size[d];
        }
        tensor[role] = ty_dnn_real(graph, key->slot[role], key->dtype, shape, key->alignment[role]);
    }
    ty_dnn_convolution(graph, key->kernel, &key->how, ty_math_dtype(key->dtype), tensor[X], tensor[WEIGHT],
                       tensor[Y]);
}

static ty_dnn_problem describe(const ty_task *task, conv_key *key)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const ty_operand *operand[ROLES] = {roles.x, roles.weight, roles.y};
    memset(key, 0, sizeof *key);
    key->kernel = task->kernel, key->dtype = roles.x->dtype, key->rank = roles.x->rank;
    for (int role = 0; role < ROLES; role++) {
        key->slot[role] = (int)(operand[role] - task->operand);
        key->alignment[role] = ty_cuda_alignment(operand[role]);
        memcpy(key->size[role], operand[role]->size, (size_t)key->rank * sizeof(int64_t));
    }
    for (int d = 0; d < key->rank - 2; d++) {
        key->how.stride[d] = how->stride[d], key->how.dilation[d] = how->dilation[d];
        key->how.pad_before[d] = how->pad_before[d], key->how.pad_after[d] = how->pad_after[d];
    }
    return (ty_dnn_problem){.name = "convolution 1",
                            .build = build_graph,
                            .key = key,
                            .key_bytes = sizeof *key,
                            .exact_float32 = key->dtype == TY_FLOAT32 && !how->tf32,
                            .deterministic = how->deterministic,
                            .task = task};
}

bool ty_cudnn_conv_suits(const ty_task *task)
{
    conv_key key;
    ty_dnn_problem problem = describe(task, &key);
    return ty_dnn_supports(task->device, &problem);
}

static ty_status run_cudnn(const ty_task *task, ty_execution *execution)
{
    conv_key key;
    ty_dnn_problem problem = describe(task, &key);
    ty_conv_roles roles = ty_roles_of(task);
    double work =
        (double)ty_element_count(roles.y) * (double)ty_product(roles.weight->size + 1, key.rank - 1);
    problem.tries = !execution->sizes_vary && (execution->replayed || work >= WORTH_TIMING) ? TRIES : 1;
    void *addresses[4] = {0};
    for (int role = 0; role < ROLES; role++)
        addresses[key.slot[role]] = ty_operand_data(&task->operand[key.slot[role]]);
    return ty_dnn_run(&problem, addresses, execution);
}

/* ---- From the definition ---- */

static ty_status run_direct(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source sources[TY_KERNEL_COUNT] = {
        [TY_KERNEL_CONV] = {"direct_conv.cu", "direct_conv", "DTYPE"},
        [TY_KERNEL_CONV_INPUT_GRAD] = {"direct_conv.cu", "direct_conv_input_grad", "DTYPE"},
        [TY_KERNEL_CONV_WEIGHT_GRAD] = {"direct_conv.cu", "direct_conv_weight_grad", "DTYPE"}};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    int rank = roles.x->rank;
    ty_direct_conv_arguments arguments = {.x = ty_operand_data(roles.x),
                                          .weight = ty_operand_data(roles.weight),
                                          .y = ty_operand_data(roles.y),
                                          .batch = roles.x->size[0],
                                          .groups = how->groups,
                                          .inputs = roles.weight->size[1],
                                          .outputs = roles.weight->size[0] / how->groups,
                                          .count = ty_element_count(&task->operand[task->input_count])};
    for (int d = 0; d < 3; d++) {
        arguments.input[d] = ty_spatial(roles.x->size + 2, rank, d, 1);
        arguments.output[d] = ty_spatial(roles.y->size + 2, rank, d, 1);
        arguments.window[d] = ty_spatial(roles.weight->size + 2, rank, d, 1);
        arguments.stride[d] = ty_spatial(how->stride, rank, d, 1);
        arguments.pad[d] = ty_spatial(how->pad_before, rank, d, 0);
        arguments.dilation[d] = ty_spatial(how->dilation, rank, d, 1);
    }
    ty_log(TY_LOG_INFO, "%s: cuDNN has no plan for %s%s with weight %s; using a slower kernel", task->name,
           ty_dtype_name(roles.x->dtype), ty_format_shape(roles.x->size, rank).text,
           ty_format_shape(roles.weight->size, rank).text);
    int64_t threads = arguments.count * (task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? 32 : 1);
    ty_cuda_grid grid = {{ty_ceil_div(threads, 128)}, 128};
    return ty_cuda_launch(execution, &sources[task->kernel], (const int64_t[]){roles.x->dtype}, &grid,
                          &arguments);
}

/* ---- The choice ---- */

ty_status ty_run_general_conv(const ty_task *task, ty_execution *execution)
{
    if (ty_narrow_conv_suits(task, execution))
        return ty_run_narrow_conv(task, execution);
    if (ty_cudnn_conv_suits(task))
        return run_cudnn(task, execution);
    TY_TRY(ty_failure());
    return run_direct(task, execution);
}

bool ty_cuda_conv_supports(const ty_task *task)
{
    return task->kernel != TY_KERNEL_CONV || task->operand[2].kind == TY_ABSENT || ty_stem_conv_suits(task) ||
           ty_thin_conv_suits(task) || ty_depthwise_conv_suits(task);
}

ty_status ty_cuda_conv(const ty_task *task, ty_execution *execution)
{
    if (ty_depthwise_conv_suits(task))
        return ty_run_depthwise_conv(task, execution);
    if (ty_stem_conv_suits(task))
        return ty_run_stem_conv(task, execution);
    if (ty_head_conv_suits(task))
        return ty_run_head_conv(task, execution);
    if (ty_thin_conv_suits(task))
        return ty_run_thin_conv(task, execution);
    return ty_space_to_depth_conv_suits(task) ? ty_run_space_to_depth_conv(task, execution)
                                              : ty_run_general_conv(task, execution);
}
