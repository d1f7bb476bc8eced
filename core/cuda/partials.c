#include "cuda/partials.h"

#include "cuda/kernels/add_partials.h"
#include "cuda/launch.h"

ty_status ty_add_partials(const ty_operand *total, const void *partials, int64_t blocks,
                          ty_execution *execution)
{
    static const ty_cuda_source source = {"add_partials.cu", "add_partials", "DTYPE LANES"};
    int64_t count = ty_product(total->size, total->rank), lanes = count % 4 == 0 && count > 2048 ? 4 : 1;
    ty_partials_arguments arguments = {partials, ty_operand_data(total), (int32_t)blocks, (int32_t)count};
    ty_cuda_grid grid = {{ty_ceil_div(count, 8 * lanes)}, lanes == 1 ? 512 : 256};
    return ty_cuda_launch(execution, &source, (const int64_t[]){total->dtype, lanes}, &grid, &arguments);
}
