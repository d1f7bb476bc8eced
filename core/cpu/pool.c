/* POOL and POOL_GRAD. Half-precision images are pooled as float32 copies. */
#include "cpu/pool.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

static ty_pool_parameters in_three_dims(const ty_pool_parameters *given, int rank)
{
    static const int64_t ones[3] = {1, 1, 1};
    ty_pool_parameters as = *given;
    ty_three_dims(as.window, given->window, rank, 1);
    ty_three_dims(as.stride, given->stride, rank, 1);
    ty_three_dims(as.pad, given->pad, rank, 0);
    ty_three_dims(as.dilation, given->adaptive ? ones : given->dilation, rank, 1);
    return as;
}

static size_t count_of(const ty_operand *x)
{
    return (size_t)ty_product(x->size, x->rank);
}

ty_status ty_cpu_pool(const ty_task *task, ty_execution *execution)
{
    bool backward = task->kernel == TY_KERNEL_POOL_GRAD;
    const ty_operand *input = &task->operand[0], *output = &task->operand[task->input_count];
    void *from = ty_operand_data(input), *to = ty_operand_data(output);
    if (ty_is_half(input->dtype)) {
        TY_TRY(ty_scratch(execution, count_of(input) * sizeof(float), &from));
        TY_TRY(ty_scratch(execution, count_of(output) * sizeof(float), &to));
        ty_tile.load[input->dtype][ty_type_slot(TY_FLOAT32)](from, ty_operand_data(input), count_of(input));
    }
    ty_pooling p = {in_three_dims(&task->as.pool, input->rank),
                    ty_image_of(backward ? output : input),
                    ty_image_of(backward ? input : output),
                    backward ? to : from,
                    backward ? from : to,
                    .dtype = ty_math_dtype(input->dtype),
                    .backward = backward};
    if (p.as.maximum && task->input_count + task->output_count > 2) {
        p.choice = ty_operand_data(&task->operand[backward ? 1 : 2]);
        p.choice_dtype = task->operand[backward ? 1 : 2].dtype;
    }
    int64_t items = p.small.batch * (backward ? 1 : p.small.pixels);
    double cost = 0.3 * (double)count_of(backward ? output : input) / (double)items;
    ty_parallel_for(items, cost, TY_SIMD_BEST(ty_pool_range), &p);
    if (ty_is_half(output->dtype))
        ty_tile.store[output->dtype][ty_type_slot(TY_FLOAT32)](ty_operand_data(output), to, count_of(output));
    return TY_OK;
}
