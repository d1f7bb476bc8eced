/* Builds cuDNN's operation graphs. */
#include "cuda/dnn/graph.h"

#include "base/log.h"

#include <stdlib.h>

/* ---- Descriptors ---- */

bool ty_dnn_note(ty_dnn_graph *graph, cudnnStatus_t status, const char *what)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return true;
    graph->status = status;
    if (status < CUDNN_STATUS_BAD_PARAM || status >= CUDNN_STATUS_INTERNAL_ERROR ||
        status == CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE) {
        ty_dnn_check(status, what);
        return false;
    }
    char detail[512] = "";
    ty_cudnn.cudnnGetLastErrorString(detail, sizeof detail);
    ty_log(TY_LOG_DEBUG, "cuDNN refuses %s: %s %s", what, ty_cudnn.cudnnGetErrorString(status), detail);
    return false;
}

ty_descriptor ty_dnn_new(ty_dnn_graph *graph, int kind)
{
    ty_descriptor descriptor = NULL;
    if (graph->status)
        return NULL;
    if (!ty_grow((void *)&graph->owned, graph->owned_count, &graph->owned_capacity, sizeof *graph->owned))
        graph->status = CUDNN_STATUS_INTERNAL_ERROR;
    else if (ty_dnn_note(graph, ty_cudnn.cudnnBackendCreateDescriptor(kind, &descriptor), "a descriptor"))
        graph->owned[graph->owned_count++] = descriptor;
    return descriptor;
}

void ty_dnn_set(ty_dnn_graph *graph, ty_descriptor descriptor, int attribute, int type, int64_t count,
                const void *values)
{
    if (!graph->status)
        ty_dnn_note(graph, ty_cudnn.cudnnBackendSetAttribute(descriptor, attribute, type, count, values),
                    "an attribute");
}

ty_descriptor ty_dnn_finalize(ty_dnn_graph *graph, ty_descriptor descriptor, const char *what)
{
    if (!graph->status)
        ty_dnn_note(graph, ty_cudnn.cudnnBackendFinalize(descriptor), what);
    return descriptor;
}

void ty_dnn_disown(ty_dnn_graph *graph, ty_descriptor descriptor)
{
    for (int i = 0; i < graph->owned_count; i++)
        if (graph->owned[i] == descriptor)
            graph->owned[i] = NULL;
}

void ty_dnn_free_graph(ty_dnn_graph *graph)
{
    for (int i = graph->owned_count - 1; i >= 0; i--)
        if (graph->owned[i])
            ty_cudnn.cudnnBackendDestroyDescriptor(graph->owned[i]);
    free((void *)graph->owned);
}

/* ---- Tensors ---- */

enum { NO_SLOT = -1 };

static ty_dnn_tensor make_tensor(ty_dnn_graph *graph, int slot, ty_dtype dtype, ty_dnn_shape shape,
                                 int64_t alignment, bool by_value)
{
    bool is_virtual = slot == NO_SLOT;
    int64_t id = is_virtual ? TY_DNN_MAX_SLOTS + ++graph->virtual_count : slot + 1;
    graph->slots |= is_virtual ? 0 : 1U << slot;
    ty_descriptor tensor = TY_DNN_NEW(graph, TENSOR);
    TY_DNN_SET(graph, tensor, TENSOR_UNIQUE_ID, INT64, 1, &id);
    TY_DNN_SET(graph, tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &(int){ty_dnn_data_type(dtype)});
    TY_DNN_SET(graph, tensor, TENSOR_DIMENSIONS, INT64, shape.rank, shape.size);
    TY_DNN_SET(graph, tensor, TENSOR_STRIDES, INT64, shape.rank, shape.stride);
    TY_DNN_SET(graph, tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &alignment);
    TY_DNN_SET(graph, tensor, TENSOR_IS_VIRTUAL, BOOLEAN, 1, &is_virtual);
    TY_DNN_SET(graph, tensor, TENSOR_IS_BY_VALUE, BOOLEAN, 1, &by_value);
    return (ty_dnn_tensor){ty_dnn_finalize(graph, tensor, "a tensor"), shape};
}

ty_dnn_tensor ty_dnn_real(ty_dnn_graph *graph, int slot, ty_dtype dtype, ty_dnn_shape shape, int alignment)
{
    return make_tensor(graph, slot, dtype, shape, alignment, false);
}

ty_dnn_tensor ty_dnn_virtual(ty_dnn_graph *graph, ty_dtype dtype, ty_dnn_shape shape)
{
    return make_tensor(graph, NO_SLOT, dtype, shape, 16, false);
}

ty_dnn_tensor ty_dnn_scalar(ty_dnn_graph *graph, int slot)
{
    return make_tensor(graph, slot, TY_FLOAT32, (ty_dnn_shape){4, {1, 1, 1, 1}, {1, 1, 1, 1}}, 16, true);
}

/* ---- Operations ---- */

static void add_operation(ty_dnn_graph *graph, ty_descriptor operation, const char *what)
{
    if (graph->operation_count == TY_COUNT(graph->operations))
        ty_dnn_note(graph, CUDNN_STATUS_BAD_PARAM, "so many operations");
    else
        graph->operations[graph->operation_count++] = ty_dnn_finalize(graph, operation, what);
}

ty_dnn_tensor ty_dnn_pointwise(ty_dnn_graph *graph, ty_dnn_elementwise how, ty_dnn_tensor y)
{
    ty_descriptor mode = TY_DNN_NEW(graph, POINTWISE), operation = TY_DNN_NEW(graph, OPERATION_POINTWISE);
    TY_DNN_SET(graph, mode, POINTWISE_MODE, POINTWISE_MODE, 1, &how.mode);
    TY_DNN_SET(graph, mode, POINTWISE_MATH_PREC, DATA_TYPE, 1,
               &(int){ty_dnn_data_type(how.math ? how.math : TY_FLOAT32)});
    if (how.mode == CUDNN_POINTWISE_GEN_INDEX)
        TY_DNN_SET(graph, mode, POINTWISE_AXIS, INT64, 1, &how.axis);
    TY_DNN_LINK(graph, operation, OPERATION_POINTWISE_PW_DESCRIPTOR,
                ty_dnn_finalize(graph, mode, "a pointwise mode"));
    TY_DNN_LINK(graph, operation, OPERATION_POINTWISE_XDESC, how.x.descriptor);
    if (how.b.descriptor)
        TY_DNN_LINK(graph, operation, OPERATION_POINTWISE_BDESC, how.b.descriptor);
    if (how.condition.descriptor)
        TY_DNN_LINK(graph, operation, OPERATION_POINTWISE_TDESC, how.condition.descriptor);
    TY_DNN_LINK(graph, operation, OPERATION_POINTWISE_YDESC, y.descriptor);
    add_operation(graph, operation, "a pointwise operation");
    return y;
}

ty_dnn_tensor ty_dnn_matmul(ty_dnn_graph *graph, ty_dnn_tensor a, ty_dnn_tensor b, ty_dnn_tensor c)
{
    ty_descriptor mode = TY_DNN_NEW(graph, MATMUL), operation = TY_DNN_NEW(graph, OPERATION_MATMUL);
    TY_DNN_SET(graph, mode, MATMUL_COMP_TYPE, DATA_TYPE, 1, &(int){CUDNN_DATA_FLOAT});
    TY_DNN_LINK(graph, operation, OPERATION_MATMUL_DESC, ty_dnn_finalize(graph, mode, "a matmul mode"));
    TY_DNN_LINK(graph, operation, OPERATION_MATMUL_ADESC, a.descriptor);
    TY_DNN_LINK(graph, operation, OPERATION_MATMUL_BDESC, b.descriptor);
    TY_DNN_LINK(graph, operation, OPERATION_MATMUL_CDESC, c.descriptor);
    add_operation(graph, operation, "a matmul");
    return c;
}

ty_dnn_tensor ty_dnn_reduce(ty_dnn_graph *graph, int mode, ty_dnn_tensor x, ty_dnn_tensor y)
{
    ty_descriptor how = TY_DNN_NEW(graph, REDUCTION), operation = TY_DNN_NEW(graph, OPERATION_REDUCTION);
    TY_DNN_SET(graph, how, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, 1, &mode);
    TY_DNN_SET(graph, how, REDUCTION_COMP_TYPE, DATA_TYPE, 1, &(int){CUDNN_DATA_FLOAT});
    TY_DNN_LINK(graph, operation, OPERATION_REDUCTION_DESC, ty_dnn_finalize(graph, how, "a reduction mode"));
    TY_DNN_LINK(graph, operation, OPERATION_REDUCTION_XDESC, x.descriptor);
    TY_DNN_LINK(graph, operation, OPERATION_REDUCTION_YDESC, y.descriptor);
    add_operation(graph, operation, "a reduction");
    return y;
}

ty_dnn_tensor ty_dnn_reshape(ty_dnn_graph *graph, ty_dnn_tensor x, ty_dnn_tensor y)
{
    ty_descriptor operation = TY_DNN_NEW(graph, OPERATION_RESHAPE);
    TY_DNN_LINK(graph, operation, OPERATION_RESHAPE_XDESC, x.descriptor);
    TY_DNN_LINK(graph, operation, OPERATION_RESHAPE_YDESC, y.descriptor);
    add_operation(graph, operation, "a reshape");
    return y;
}

static ty_descriptor convolution_mode(ty_dnn_graph *graph, const ty_conv_parameters *how, ty_dtype math,
                                      int64_t dims)
{
    ty_descriptor mode = TY_DNN_NEW(graph, CONVOLUTION);
    TY_DNN_SET(graph, mode, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(int){ty_dnn_data_type(math)});
    TY_DNN_SET(graph, mode, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &(int){CUDNN_CROSS_CORRELATION});
    TY_DNN_SET(graph, mode, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &dims);
    TY_DNN_SET(graph, mode, CONVOLUTION_PRE_PADDINGS, INT64, dims, how->pad_before);
    TY_DNN_SET(graph, mode, CONVOLUTION_POST_PADDINGS, INT64, dims, how->pad_after);
    TY_DNN_SET(graph, mode, CONVOLUTION_FILTER_STRIDES, INT64, dims, how->stride);
    TY_DNN_SET(graph, mode, CONVOLUTION_DILATIONS, INT64, dims, how->dilation);
    return ty_dnn_finalize(graph, mode, "a convolution mode");
}

void ty_dnn_convolution(ty_dnn_graph *graph, ty_kernel kernel, const ty_conv_parameters *how, ty_dtype math,
                        ty_dnn_tensor x, ty_dnn_tensor weight, ty_dnn_tensor y)
{
#define NAMES(kind, form, X, W, Y) \
    { \
        CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR, \
            {ATTRIBUTE(form, CONV_DESC), ATTRIBUTE(form, X), ATTRIBUTE(form, W), ATTRIBUTE(form, Y)}, \
        { \
            ATTRIBUTE(form, ALPHA), ATTRIBUTE(form, BETA) \
        } \
    }
#define ATTRIBUTE(form, name) CUDNN_ATTR_OPERATION_CONVOLUTION_##form##_##name
    static const struct {
        int kind, links[4], factors[2];
    } names[TY_KERNEL_COUNT] = {[TY_KERNEL_CONV] = NAMES(FORWARD, FORWARD, X, W, Y),
                                [TY_KERNEL_CONV_INPUT_GRAD] = NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                [TY_KERNEL_CONV_WEIGHT_GRAD] = NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};

    ty_descriptor linked[] = {convolution_mode(graph, how, math, x.shape.rank - 2), x.descriptor,
                              weight.descriptor, y.descriptor};
    ty_descriptor operation = ty_dnn_new(graph, names[kernel].kind);
    for (int i = 0; i < TY_COUNT(linked); i++)
        ty_dnn_set(graph, operation, names[kernel].links[i], CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                   (const void *)&linked[i]);
    for (int i = 0; i < 2; i++) /* the result is 1 times the product plus 0 times what was there */
        if (math == TY_FLOAT64)
            ty_dnn_set(graph, operation, names[kernel].factors[i], CUDNN_TYPE_DOUBLE, 1, &(double){i == 0});
        else
            ty_dnn_set(graph, operation, names[kernel].factors[i], CUDNN_TYPE_FLOAT, 1,
                       &(float){i == 0 ? 1.0F : 0.0F});
    add_operation(graph, operation, "a convolution");
}
