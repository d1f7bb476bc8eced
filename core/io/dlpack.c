/* DLPack, both ways. */
#include "tycho/exchange.h"

#include "tensor/tensor.h"

#if __has_include(<dlpack/dlpack.h>)

#include <dlpack/dlpack.h>
#include <stdio.h>
#include <stdlib.h>

enum { BOOL_CODE = 6 }; /* kDLBool, which headers before 0.8 lack */

#ifndef DLPACK_MAJOR_VERSION /* headers before 1.0 lack the struct, whose layout the standard fixes */
typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#define DLPACK_FLAG_BITMASK_READ_ONLY 1U
#endif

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

static void call_versioned_deleter(void *owner)
{
    DLManagedTensorVersioned *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static ty_status take(const DLTensor *given, bool read_only, void (*release)(void *), void *owner,
                      ty_tensor **out)
{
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
                        .read_only = read_only,
                        .release = release,
                        .owner = owner};
    return ty_tensor_wrap(&memory, out);
}

ty_status ty_tensor_from_dlpack(DLManagedTensor *managed, ty_tensor **out)
{
    ty_clear_failure();
    if (out)
        *out = NULL;
    if (!managed)
        return ty_fail(TY_ERR_ARGUMENT, "the DLManagedTensor is NULL");
    return take(&managed->dl_tensor, false, call_deleter, managed, out);
}

ty_status ty_tensor_from_dlpack_versioned(DLManagedTensorVersioned *managed, ty_tensor **out)
{
    ty_clear_failure();
    if (out)
        *out = NULL;
    if (!managed)
        return ty_fail(TY_ERR_ARGUMENT, "the DLManagedTensorVersioned is NULL");
    if (managed->version.major != 1)
        return ty_fail(TY_ERR_UNSUPPORTED,
                       "this is no DLManagedTensorVersioned of DLPack 1.x: its version reads %u.%u",
                       managed->version.major, managed->version.minor);
    return take(&managed->dl_tensor, managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY, call_versioned_deleter,
                managed, out);
}

typedef struct {
    DLManagedTensor managed;
    DLManagedTensorVersioned versioned; /* the consumer is given one of the two */
    ty_view view;                       /* holds the storage, and the sizes and strides that they point to */
} lent_view;

static void end_loan(lent_view *own)
{
    ty_storage_release(own->view.storage);
    free(own);
}

static void delete_export(DLManagedTensor *managed)
{
    end_loan(managed->manager_ctx);
}

static void delete_versioned_export(DLManagedTensorVersioned *managed)
{
    end_loan(managed->manager_ctx);
}

static ty_status lend(ty_tensor *tensor, bool is_versioned, lent_view **out)
{
    if (!tensor)
        return ty_fail(TY_ERR_ARGUMENT, "the tensor is NULL");
    if (tensor->storage && tensor->storage->is_on_demand)
        return ty_fail(TY_ERR_ARGUMENT, "a sharded weight has no memory of its own; share a clone");
    if (tensor->storage && tensor->storage->batch)
        return ty_fail(TY_ERR_ARGUMENT,
                       "under vmap a tensor stands for many samples; share it after the call");
    if (ty_this_thread()->recorder || !tensor->storage || !tensor->storage->data)
        return ty_fail(TY_ERR_COMPILE,
                       "a tensor has no values inside a compiled function; share it after the call");
    bool read_only = tensor->storage->read_only || tensor->is_copied_view;
    if (read_only && !is_versioned)
        return ty_fail(TY_ERR_ARGUMENT,
                       "this tensor is read-only, which only DLPack's versioned struct can say; "
                       "use that, or share a clone");
    TY_TRY(ty_require_unquantized(tensor->dtype));
    TY_TRY(ty_wait_for(tensor->device));
    lent_view *own = ty_calloc(1, sizeof *own);
    if (!own)
        return ty_failure();
    own->view = tensor->view;
    ty_storage_retain(tensor->storage);
    if (!read_only)
        ty_storage_exposed(tensor->storage);
    bool is_cpu = ty_is_cpu(tensor->device);
    /* The offset goes into the address, as PyTorch and others ignore byte_offset. */
    DLTensor described = {.data = ty_view_data(&own->view),
                          .device = {is_cpu ? kDLCPU : kDLCUDA, is_cpu ? 0 : tensor->device->slot - 1},
                          .ndim = tensor->rank,
                          .dtype = element_type(tensor->dtype),
                          .shape = own->view.size,
                          .strides = own->view.stride};
    own->managed = (DLManagedTensor){described, own, delete_export};
    own->versioned = (DLManagedTensorVersioned){
        {1, 0}, own, delete_versioned_export, read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0, described};
    *out = own;
    return TY_OK;
}

ty_status ty_tensor_to_dlpack(ty_tensor *tensor, DLManagedTensor **out)
{
    ty_clear_failure();
    if (!out)
        return ty_fail(TY_ERR_ARGUMENT, "out is NULL");
    lent_view *own = NULL;
    ty_status status = lend(tensor, false, &own);
    *out = own ? &own->managed : NULL;
    return status;
}

ty_status ty_tensor_to_dlpack_versioned(ty_tensor *tensor, DLManagedTensorVersioned **out)
{
    ty_clear_failure();
    if (!out)
        return ty_fail(TY_ERR_ARGUMENT, "out is NULL");
    lent_view *own = NULL;
    ty_status status = lend(tensor, true, &own);
    *out = own ? &own->versioned : NULL;
    return status;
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

ty_status ty_tensor_from_dlpack_versioned(struct DLManagedTensorVersioned *managed, ty_tensor **out)
{
    (void)managed;
    return ty_tensor_from_dlpack(NULL, out);
}

ty_status ty_tensor_to_dlpack_versioned(ty_tensor *tensor, struct DLManagedTensorVersioned **out)
{
    (void)tensor;
    if (out)
        *out = NULL;
    return refuse();
}

#endif
