#include "cuda/boxes.h"

#include "cuda/gpu.h"

enum { LINE = 64, MOST_DIMS = 4 };

static CUresult encode(ty_box_map *map, const ty_view *x, void *data, int lines)
{
    unsigned long size[MOST_DIMS], stride[MOST_DIMS];
    for (int d = 0; d < x->rank; d++) {
        size[d] = (unsigned long)x->size[x->rank - 1 - d];
        stride[d] = 2 * (unsigned long)x->stride[x->rank - 1 - d];
    }
    return ty_cu.cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, (unsigned)x->rank, data, size,
                                        stride + 1, (const unsigned[]){LINE, (unsigned)lines, 1, 1},
                                        (const unsigned[]){1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

bool ty_cuda_has_wgmma(const ty_device *device)
{
    const ty_gpu *gpu = ty_gpu_of(device);
    const ty_view tile = {.rank = 3, .size = {1, 128, 128}, .stride = {128, 128, 1}};
    ty_box_map probe;
    return gpu->architecture == 90 && !ty_cuda_enter(device) &&
           encode(&probe, &tile, gpu->faults, LINE) == CUDA_SUCCESS;
}

ty_status ty_cuda_map_boxes(ty_box_map *map, const ty_operand *x, int lines)
{
    return ty_cuda_status(encode(map, &x->view, ty_operand_data(x), lines), "cuTensorMapEncodeTiled");
}
