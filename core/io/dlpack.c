/* DLPack, both ways. */
#include "tycho/exchange.h"

#include "tensor/tensor.h"

#if __has_include(<dlpack/dlpack.h>)

#include <dlpack/dlpack.h>
#include <stdio.h>
#include <stdlib.h>

enum { BOOL_CODE = 6 }; /* kDLBool, which headers before 0.8 lack */

static DLDataType element_type(ty_dtype dtype)
{
    int code = dtype == TY_BOOL       ? BOOL_CODE
               : dtype == TY_UINT8    ? kDLUInt
               : dtype == TY_BFLOAT16 ? kDLBfloat
               : ty_is_complex(dtype) ? kDLComplex
               : ty_is_float(dtype)   ? kDLFloat
                                      : kDLInt;
    return (DLDataType){(uint8_t)code, (uint8_t)(8 * ty_dtype_size(dtype)), 1};
}

static ty_dtype find_dtype(DLDataType type)
{
    TY_EACH_DTYPE (dtype)
        if (element_type(dtype).code == type.code && element_type(dtype).bits == type.bits && type.lanes == 1)
            return dtype;
    return TY_NO_DTYPE;
}

static void call_deleter(void *owner)
{
    DLManagedTensor *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

ty_status ty_tensor_from_dlpack(DLManagedTensor *managed, ty_tensor **out)
{
    ty_clear_failure();
    if (out)
        *out = NULL;
    if (!managed)
        return ty_fail(TY_ERR_ARGUMENT, "the DLManagedTensor is NULL");
    const DLTensor *given = &managed->dl_tensor;
    int place = (int)given->device.device_type;
    char device[32] = "cpu";
    if (place == kDLCUDA || place == kDLCUDAManaged)
        (void)snprintf(device, sizeof device, "cuda:%d", given->device.device_id);
    else if (place != kDLCPU && place != kDLCUDAHost)
        return ty_fail(TY_ERR_DEVICE, "DLPack's device type %d is neither the CPU nor a CUDA GPU", place);
    ty_dtype dtype = find_dtype(given->dtype);
    if (!dtype)
        return ty_fail(TY_ERR_DTYPE, "Tycho has no dtype for DLPack's type %d of %d bits and %d lanes",
                       given->dtype.code, given->dtype.bits, given->dtype.lanes);
    ty_memory memory = {.data = given->data ? (void *)((uintptr_t)given->data + given->byte_offset) : NULL,
                        .dtype = dtype,
                        .rank = given->ndim,
                        .shape = given->shape,
                        .strides = given->strides,
                        .device = device,
                        .release = call_deleter,
                        .owner = managed};
    return ty_tensor_wrap(&memory, out);
}

typedef struct {
    DLManagedTensor managed;
    ty_view view; /* holds the storage, and the sizes and strides that `managed` points to */
} lent_view;

static void delete_export(DLManagedTensor *managed)
{
    lent_view *own = managed->manager_ctx;
    ty_storage_release(own->view.storage);
    free(own);
}

ty_status ty_tensor_to_dlpack(ty_tensor *tensor, DLManagedTensor **out)
{
    ty_clear_failure();
    if (out)
        *out = NULL;
    if (!tensor || !out)
        return ty_fail(TY_ERR_ARGUMENT, "%s is NULL", tensor ? "out" : "the tensor");
    if (tensor->storage && tensor->storage->is_on_demand)
        return ty_fail(TY_ERR_ARGUMENT, "a sharded weight has no memory of its own; share a clone");
    if (tensor->storage && tensor->storage->batch)
        return ty_fail(TY_ERR_ARGUMENT,
                       "under vmap a tensor stands for many samples; share it after the call");
    if (ty_this_thread()->recorder || !tensor->storage || !tensor->storage->data)
        return ty_fail(TY_ERR_COMPILE,
                       "a tensor has no values inside a compiled function; share it after the call");
    if (tensor->storage->read_only || tensor->is_copied_view)
        return ty_fail(TY_ERR_ARGUMENT, "this tensor is read-only, which DLPack cannot say; share a clone");
    TY_TRY(ty_require_unquantized(tensor->dtype));
    TY_TRY(ty_wait_for(tensor->device));
    lent_view *own = ty_calloc(1, sizeof *own);
    if (!own)
        return ty_failure();
    own->view = tensor->view;
    ty_storage_retain(tensor->storage);
    ty_storage_written(tensor->storage);
    bool is_cpu = ty_is_cpu(tensor->device);
    /* The offset goes into the address, as PyTorch and others ignore byte_offset. */
    DLTensor described = {.data = ty_view_data(&own->view),
                          .device = {is_cpu ? kDLCPU : kDLCUDA, is_cpu ? 0 : tensor->device->slot - 1},
                          .ndim = tensor->rank,
                          .dtype = element_type(tensor->dtype),
                          .shape = own->view.size,
                          .strides = own->view.stride};
    own->managed = (DLManagedTensor){described, own, delete_export};
    *out = &own->managed;
    return TY_OK;
}

#else

static ty_status refuse(void)
{
    ty_clear_failure();
    return ty_fail(TY_ERR_LIBRARY, "Tycho was built without DLPack; install libdlpack-dev, then build again");
}

ty_status ty_tensor_from_dlpack(struct DLManagedTensor *managed, ty_tensor **out)
{
    (void)managed;
    if (out)
        *out = NULL;
    return refuse();
}

ty_status ty_tensor_to_dlpack(ty_tensor *tensor, struct DLManagedTensor **out)
{
    (void)tensor;
    if (out)
        *out = NULL;
    return refuse();
}

#endif
