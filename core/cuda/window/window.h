/* Convolution and pooling on the GPU. */
#ifndef TY_CUDA_WINDOW_WINDOW_H
#define TY_CUDA_WINDOW_WINDOW_H

#include "cuda/launch.h"
#include "cuda/operands.h"
#include "cuda/partials.h"

#include "cuda/kernels/window.h"

/* The three convolution kernels, and the two of pooling. */
ty_status ty_cuda_conv(const ty_task *task, ty_execution *execution);
bool ty_cuda_conv_supports(const ty_task *task);
ty_status ty_cuda_pool(const ty_task *task, ty_execution *execution);

/* ---- The ways to run a convolution, in the order of preference ---- */

bool ty_depthwise_conv_suits(const ty_task *task);
ty_status ty_run_depthwise_conv(const ty_task *task, ty_execution *execution);
bool ty_stem_conv_suits(const ty_task *task);
ty_status ty_run_stem_conv(const ty_task *task, ty_execution *execution);
bool ty_head_conv_suits(const ty_task *task);
ty_status ty_run_head_conv(const ty_task *task, ty_execution *execution);
bool ty_thin_conv_suits(const ty_task *task);
ty_status ty_run_thin_conv(const ty_task *task, ty_execution *execution);
bool ty_space_to_depth_conv_suits(const ty_task *task);
ty_status ty_run_space_to_depth_conv(const ty_task *task, ty_execution *execution);
bool ty_narrow_conv_suits(const ty_task *task, const ty_execution *execution);
ty_status ty_run_narrow_conv(const ty_task *task, ty_execution *execution);
bool ty_cudnn_conv_suits(const ty_task *task); /* a failure is pending if cuDNN is missing */
/* As a narrow one, by cuDNN or, where that has no plan, from the definition. */
ty_status ty_run_general_conv(const ty_task *task, ty_execution *execution);

static inline bool ty_uses_tensor_cores(const ty_task *task)
{
    ty_dtype dtype = task->operand[0].dtype;
    return ty_is_half(dtype) || (dtype == TY_FLOAT32 && task->as.conv.tf32);
}

/* A convolution's operands in their forward roles, whichever is written. */
typedef struct {
    ty_operand *x, *weight, *y;
} ty_conv_roles;

static inline ty_conv_roles ty_roles_of(const ty_task *task)
{
    ty_operand *operand = task->operand;
    if (task->kernel == TY_KERNEL_CONV)
        return (ty_conv_roles){&operand[0], &operand[1], &operand[3]};
    if (task->kernel == TY_KERNEL_CONV_INPUT_GRAD)
        return (ty_conv_roles){&operand[2], &operand[1], &operand[0]};
    return (ty_conv_roles){&operand[1], &operand[2], &operand[0]};
}

static inline int64_t ty_element_count(const ty_operand *operand)
{
    return ty_product(operand->size, operand->rank);
}

/* Entry `d` of depth, height and width, from a list with one for each spatial dimension of an image of
 * `rank`. */
static inline int64_t ty_spatial(const int64_t *list, int rank, int d, int64_t without_depth)
{
    return rank == 5 ? list[d] : d ? list[d - 1] : without_depth;
}

#endif
