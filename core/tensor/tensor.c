#include "tensor/tensor.h"

#include "base/spares.h"

#include <stdio.h>
#include <string.h>

void (*ty_release_history)(struct ty_history *history);

ty_tensor *ty_placeholder(void)
{
    /* Per thread and remade each time, since code that has not yet noticed the failure may write to it. */
    static _Thread_local struct {
        ty_tensor tensor;
        ty_storage storage;
        double element;
    } own;
    own.storage = (ty_storage){.references = 1 << 30, .data = &own.element, .device = ty_cpu()};
    own.tensor = (ty_tensor){.references = 1 << 30, .device = ty_cpu()};
    own.tensor.storage = &own.storage;
    own.tensor.dtype = TY_FLOAT32;
    for (int d = 0; d < TY_MAX_RANK; d++)
        own.tensor.size[d] = 1;
    return &own.tensor;
}

ty_tensor *ty_retain(ty_tensor *tensor)
{
    if (tensor)
        atomic_fetch_add_explicit(&tensor->references, 1, memory_order_relaxed);
    return tensor;
}

void ty_release(ty_tensor *tensor)
{
    if (!tensor || !ty_drop_reference(&tensor->references))
        return;
    if (tensor->history)
        ty_release_history(tensor->history);
    ty_storage_release(tensor->storage);
    ty_give_spare(tensor, ty_spare_lines(sizeof *tensor));
}

static void release_pooled(void *tensor)
{
    ty_release(tensor);
}

ty_tensor *ty_pooled_tensor(ty_tensor *x)
{
    return ty_pool_add(x, release_pooled) ? x : ty_placeholder();
}

ty_tensor *ty_pool_keep(int mark, ty_tensor *x)
{
    ty_thread *thread = ty_this_thread();
    if (thread->pool_count == mark + 1 && thread->pool[mark].object == x)
        return x;
    ty_retain(x);
    ty_pool_drain(mark);
    return ty_pooled_tensor(x);
}

static inline void set_up(ty_tensor *x, ty_storage *storage, ty_device *device, ty_dtype dtype, int rank)
{
    x->storage = storage;
    x->offset = 0;
    x->dtype = dtype;
    x->rank = rank;
    x->device = device;
    atomic_init(&x->references, 1);
    x->role = TY_PLAIN;
    x->requires_grad = x->is_positions = x->is_copied_view = x->hides_base = false;
    x->history = NULL;
}

/* Takes over the reference to `storage`. The caller fills in sizes and strides. */
static ty_tensor *new_tensor(ty_storage *storage, ty_device *device, ty_dtype dtype, int rank)
{
    ty_tensor *x = ty_take_spare(ty_spare_lines(sizeof *x));
    if (!x) {
        ty_storage_release(storage);
        return ty_refuse(TY_ERR_MEMORY, "out of host memory for a tensor");
    }
    set_up(x, storage, device, dtype, rank);
    return ty_pooled_tensor(x);
}

ty_tensor *ty_empty_ordered(ty_device *device, ty_dtype dtype, const int64_t *size, int rank,
                            const int64_t *order)
{
    if (ty_failure() || ty_check_shape(size, rank))
        return ty_placeholder();
    if (ty_is_quantized(dtype) && (rank == 0 || size[rank - 1] % ty_traits_of(dtype)->block_length))
        return ty_refuse(TY_ERR_SHAPE, "%s needs a last size that is a multiple of %d, but the shape is %s",
                         ty_dtype_name(dtype), ty_traits_of(dtype)->block_length,
                         ty_format_shape(size, rank).text);
    ty_storage *storage = ty_storage_create(device, (size_t)ty_bytes_for(dtype, ty_product(size, rank)));
    if (!storage)
        return ty_placeholder();
    ty_tensor *x = new_tensor(storage, device, dtype, rank);
    for (int d = 0; d < rank; d++)
        x->size[d] = size[d];
    if (order && rank > 1 && !ty_is_quantized(dtype))
        ty_ordered_strides(size, rank, order, x->stride);
    else
        ty_row_major_strides(size, rank, x->stride);
    return x;
}

ty_tensor *ty_empty(ty_device *device, ty_dtype dtype, const int64_t *size, int rank)
{
    return ty_empty_ordered(device, dtype, size, rank, NULL);
}

ty_tensor *ty_empty_like(const ty_tensor *x, ty_dtype dtype)
{
    return ty_empty_ordered(x->device, dtype, x->size, x->rank, x->stride);
}

ty_tensor *ty_empty_twin(const ty_tensor *x)
{
    ty_storage *storage =
        ty_failure() ? NULL : ty_storage_create(x->device, (size_t)ty_numel(x) * ty_dtype_size(x->dtype));
    if (!storage)
        return ty_placeholder();
    ty_tensor *twin = new_tensor(storage, x->device, x->dtype, x->rank);
    memcpy(twin->size, x->size, sizeof x->size);
    memcpy(twin->stride, x->stride, sizeof x->stride);
    return twin;
}

ty_tensor *ty_small_twin(const ty_tensor *x)
{
    ty_storage *storage = ty_storage_create_inline(x->device, (size_t)ty_numel(x) * ty_dtype_size(x->dtype));
    ty_tensor *twin = storage ? ty_take_spare(ty_spare_lines(sizeof *twin)) : NULL;
    if (!twin) {
        ty_storage_release(storage);
        return NULL;
    }
    set_up(twin, storage, x->device, x->dtype, x->rank);
    memcpy(twin->size, x->size, sizeof x->size);
    memcpy(twin->stride, x->stride, sizeof x->stride);
    return twin;
}

ty_tensor *ty_empty_channels_last(ty_device *device, ty_dtype dtype, const int64_t *size, int rank)
{
    ty_tensor *x = ty_empty(device, dtype, size, rank);
    if (x->rank > 2)
        ty_channels_last_strides(size, rank, x->stride);
    return x;
}

ty_tensor *ty_from_view(const ty_view *view)
{
    if (ty_failure())
        return ty_placeholder();
    ty_device *device = view->storage ? view->storage->device : ty_cpu();
    ty_tensor *x = new_tensor(ty_storage_retain(view->storage), device, view->dtype, view->rank);
    if (!ty_failure())
        x->view = *view;
    return x;
}

ty_tensor *ty_positions(int64_t first, const int64_t *size, const int64_t *stride, int rank)
{
    if (ty_check_shape(size, rank))
        return ty_placeholder();
    ty_view view = {.offset = first, .dtype = TY_INT64, .rank = rank};
    ty_row_major_strides(size, rank, view.stride);
    for (int d = 0; d < rank; d++) {
        view.size[d] = size[d];
        view.stride[d] = stride ? stride[d] : view.stride[d];
    }
    ty_tensor *x = ty_from_view(&view);
    x->is_positions = true;
    return x;
}

ty_tensor *ty_positions_along(int64_t first, int64_t length, int dim, int rank)
{
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < TY_MAX_RANK; d++)
        size[d] = d == dim ? length : 1;
    return ty_positions(first, size, NULL, rank);
}

ty_phrase ty_describe(const ty_tensor *x)
{
    ty_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%s%.180s", ty_dtype_name(x->dtype),
             ty_format_shape(x->size, x->rank).text);
    return phrase;
}

ty_status ty_require_unquantized(ty_dtype dtype)
{
    if (!ty_is_quantized(dtype))
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE,
                   "cannot take a quantised tensor (%s), which serves as the weight of linear and embedding; "
                   "convert it with :float() first",
                   ty_dtype_name(dtype));
}

ty_status ty_require_current(const ty_tensor *x)
{
    const ty_storage *original = x->is_copied_view && x->storage ? x->storage->original : NULL;
    if (!original || ty_storage_version(original) == x->storage->original_version)
        return TY_OK;
    return ty_fail(
        TY_ERR_ARGUMENT,
        "%s is a view of a channels-last image that had to be a copy, and the image has changed since; "
        "take the view again, or use reshape() if a copy will do",
        ty_describe(x).text);
}
