/* The public C interface: each function is one stay in the core, which leaves the pool as it found it. */
#include "dispatch/common.h"
#include "dispatch/table.h"

#include <string.h>

static int enter(void)
{
    ty_clear_failure();
    return ty_pool_mark();
}

static ty_status leave(int mark)
{
    ty_pool_drain(mark);
    return ty_failure();
}

static bool is_given(const void *pointer, const char *what)
{
    if (!pointer)
        ty_note_failure(TY_ERR_ARGUMENT, "%s is NULL", what);
    return !ty_failure();
}

static bool are_usable(const ty_value *args, int count)
{
    for (int i = 0; i < count && is_given(args, "the list of arguments"); i++) {
        ty_kind kind = args[i].kind;
        bool is_list = kind == TY_INTEGERS || kind == TY_REALS || kind == TY_TENSORS;
        if (kind > TY_COMPLEX || (is_list && args[i].count < 0))
            ty_note_failure(TY_ERR_ARGUMENT, "argument %d is not a valid ty_value", i);
        else if (is_list ? args[i].count > 0 : kind == TY_TENSOR || kind == TY_TEXT || kind >= TY_DEVICE)
            is_given(args[i].text, "an argument");
        for (int k = 0; kind == TY_TENSORS && k < args[i].count && !ty_failure(); k++)
            is_given(args[i].tensors[k], "a tensor of a list");
    }
    return !ty_failure();
}

ty_status ty_call(const char *name, const ty_value *args, int arg_count, ty_tensor **results,
                  int result_count)
{
    int mark = enter();
    if (!is_given(name, "the operator's name") || (result_count > 0 && !is_given(results, "results")))
        return leave(mark);
    const ty_entry *entry = ty_find_entry(name);
    if (entry && entry->row->flags & TY_INTERNAL) /* these trust their callers with shapes */
        ty_note_failure(TY_ERR_ARGUMENT, "there is no public operator \"%s\"", name);
    ty_value value = are_usable(args, arg_count) ? ty_invoke(name, args, TY_MAX(arg_count, 0)) : TY_DEFAULT;
    if (value.kind == TY_BOOLEAN || value.kind == TY_INTEGER || value.kind == TY_REAL) {
        ty_dtype dtype = value.kind == TY_BOOLEAN   ? TY_BOOL
                         : value.kind == TY_INTEGER ? TY_INT64
                                                    : TY_FLOAT64;
        value = ty_tensor_value(ty_full(ty_cpu(), dtype, NULL, 0, value));
    }
    for (int i = 0; i < result_count; i++)
        results[i] = ty_result(value, i);
    for (int i = 0; i < result_count; i++)
        results[i] = ty_failure() ? NULL : ty_retain(results[i]);
    return leave(mark);
}

ty_status ty_tensor_create(const void *data, ty_dtype dtype, const int64_t *shape, int rank,
                           const char *device, ty_tensor **out)
{
    int mark = enter();
    if (!is_given(out, "out"))
        return leave(mark);
    *out = NULL;
    if (!ty_is_dtype(dtype))
        return ty_fail(TY_ERR_DTYPE, "%d is not a dtype", (int)dtype);
    ty_device *place = NULL;
    if (!is_given(device, "the device") || (rank != 0 && !is_given(shape, "the shape")) ||
        ty_check_shape(shape, rank) || (ty_product(shape, rank) > 0 && !is_given(data, "the data")) ||
        ty_find_device(device, &place))
        return leave(mark);
    ty_tensor *x = ty_from_host(place, dtype, shape, rank, data);
    *out = ty_failure() ? NULL : ty_retain(x);
    return leave(mark);
}

ty_status ty_tensor_read(ty_tensor *tensor, void *data, size_t bytes)
{
    int mark = enter();
    if (!is_given(tensor, "the tensor") || (bytes && !is_given(data, "the destination")))
        return leave(mark);
    if (bytes != (size_t)ty_numel(tensor) * ty_dtype_size(tensor->dtype) && !ty_is_quantized(tensor->dtype))
        return ty_fail(TY_ERR_SHAPE, "%s does not take up %zu bytes", ty_describe(tensor).text, bytes);
    const ty_tensor *host = ty_on_host(tensor);
    if (!ty_failure() && bytes)
        memcpy(data, ty_view_data(&host->view), bytes);
    return leave(mark);
}

ty_status ty_tensor_item(ty_tensor *tensor, double *out)
{
    int mark = enter();
    if (is_given(tensor, "the tensor") && is_given(out, "out"))
        *out = ty_as_real(ty_item(tensor));
    return leave(mark);
}

ty_dtype ty_tensor_dtype(const ty_tensor *tensor)
{
    return tensor ? tensor->dtype : TY_NO_DTYPE;
}

int ty_tensor_rank(const ty_tensor *tensor)
{
    return tensor ? tensor->rank : 0;
}

const int64_t *ty_tensor_shape(const ty_tensor *tensor)
{
    return tensor ? tensor->size : NULL;
}

const char *ty_tensor_device(const ty_tensor *tensor)
{
    return tensor ? tensor->device->name : NULL;
}

ty_status ty_tensor_set_requires_grad(ty_tensor *tensor, bool required)
{
    int mark = enter();
    if (is_given(tensor, "the tensor"))
        ty_set_requires_grad(tensor, required);
    return leave(mark);
}

ty_status ty_tensor_backward(ty_tensor *loss)
{
    int mark = enter();
    if (is_given(loss, "the loss"))
        ty_run_backward(&(ty_backward_request){.outputs = &loss, .output_count = 1});
    return leave(mark);
}

ty_tensor *ty_tensor_grad(ty_tensor *tensor)
{
    ty_clear_failure();
    return tensor ? ty_retain(ty_grad_of(tensor)) : NULL;
}

void ty_tensor_clear_grad(ty_tensor *tensor)
{
    ty_clear_failure();
    if (tensor)
        ty_set_grad(tensor, NULL);
}

bool ty_set_grad_enabled(bool enabled)
{
    bool earlier = ty_this_thread()->modes.grad;
    ty_this_thread()->modes.grad = enabled;
    return earlier;
}

void ty_manual_seed(uint64_t seed)
{
    ty_this_thread()->generator = (ty_generator){.seed = seed};
}

ty_status ty_synchronize(const char *device)
{
    ty_clear_failure();
    ty_device *found = NULL;
    if (!is_given(device, "the device") || ty_find_device(device, &found))
        return ty_failure();
    return ty_is_cpu(found) ? TY_OK : found->driver->synchronize(found, NULL);
}

const char *ty_best_device(void)
{
    ty_clear_failure();
    return ty_gpu_count() > 0 ? "cuda:0" : "cpu";
}
