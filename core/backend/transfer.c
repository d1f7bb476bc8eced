#include "backend/transfer.h"

#include "backend/builder.h"
#include "backend/complex.h"
#include "backend/on_demand.h"
#include "backend/quantized.h"
#include "backend/samples.h"

#include <string.h>

const ty_program *ty_copy_program(ty_dtype source)
{
    static _Atomic(const ty_program *) programs[TY_DTYPE_COUNT];
    ty_dtype type = ty_math_dtype(source);
    ty_builder *builder = programs[type] ? NULL : ty_new_builder();
    if (builder) {
        ty_emit_store(builder, 0, ty_emit_load(builder, type, 0));
        programs[type] = ty_finish_program(builder, 1, 1);
    }
    return programs[type];
}

/* Adds x, or its two parts, and returns how many that is. */
static int add_operands(ty_operand *operand, const ty_tensor *x)
{
    for (int part = 0; part < ty_part_count(x->dtype); part++)
        operand[part] = ty_operand_of(ty_is_complex(x->dtype) ? ty_part_of(x, part) : x);
    return ty_part_count(x->dtype);
}

static ty_status copy_on_device(ty_tensor *to, const ty_tensor *from)
{
    if (ty_is_complex(to->dtype) && ty_is_complex(from->dtype) && ty_is_dense(&to->view) &&
        ty_has_strides(&to->view, from->stride))
        return copy_on_device(ty_all_parts(to), ty_all_parts(from));
    ty_operand operand[4];
    int inputs = add_operands(operand, from), outputs = add_operands(operand + inputs, to);
    /* Small integers are exact as floats, whose vectors hold twice as many. */
    bool as_floats = ty_dtype_size(from->dtype) <= 2 && ty_is_float(to->dtype);
    const ty_program *program = ty_copy_program(as_floats ? TY_FLOAT32 : ty_part_dtype(from->dtype));
    if (outputs > 1 && program)
        program = ty_lower_program(program, inputs > 1, 1);
    ty_task task = {TY_KERNEL_LOOP, to->device, "copy", inputs, outputs, operand};
    task.as.loop = (ty_loop_parameters){.program = program, .rank = to->rank};
    memcpy(task.as.loop.size, to->size, (size_t)to->rank * sizeof(int64_t));
    return ty_run(&task);
}

static ty_tensor *copy_like(const ty_tensor *from, const ty_tensor *layout, ty_dtype dtype)
{
    ty_tensor *copy = ty_empty_ordered(from->device, dtype, layout->size, layout->rank, layout->stride);
    copy_on_device(copy, from);
    return copy;
}

/* Both are dense, with one dtype and the same strides. */
static ty_status copy_bytes(ty_tensor *to, const ty_tensor *from)
{
    TY_TRY(ty_failure());
    if (!to->storage || !from->storage || !to->storage->data || !from->storage->data)
        return ty_fail(TY_ERR_ARGUMENT, "a tensor has no memory to copy");
    bool to_host = ty_is_cpu(to->device);
    ty_device *device = to_host ? from->device : to->device;
    ty_direction direction = to_host                   ? TY_TO_HOST
                             : ty_is_cpu(from->device) ? TY_TO_DEVICE
                                                       : TY_BETWEEN_DEVICES;
    if (direction == TY_BETWEEN_DEVICES)
        TY_TRY(ty_wait_for(from->device));
    ty_storage_written(to->storage);
    TY_TRY(device->driver->copy(device, ty_view_data(&to->view), ty_view_data(&from->view),
                                (size_t)ty_numel(to) * ty_dtype_size(to->dtype), direction,
                                ty_current_stream(device)));
    /* Memory that is not the allocator's may be pinned, and is then read after the call returns. */
    bool source_is_free = direction == TY_TO_DEVICE && (from->storage->block || from->storage->is_inline);
    return source_is_free ? TY_OK : ty_wait_for(device);
}

ty_status ty_copy_elements(ty_tensor *to, ty_tensor *from)
{
    if (ty_is_complex(from->dtype) && !ty_is_complex(to->dtype))
        return ty_fail(TY_ERR_DTYPE,
                       "%s would lose its imaginary part in %s; take its .real, .imag or :abs()",
                       ty_describe(from).text, ty_dtype_name(to->dtype));
    if (ty_failure() || ty_numel(to) == 0)
        return ty_failure();
    if (ty_is_quantized(to->dtype) || ty_is_quantized(from->dtype))
        return ty_copy_quantized(to, from);
    if (to->device == from->device || from->is_positions) {
        if (ty_may_overlap(&to->view, &from->view) && !ty_same_view(&to->view, &from->view))
            from = copy_like(from, from, from->dtype);
        return copy_on_device(to, from);
    }
    if (ty_this_thread()->recorder)
        return ty_fail(TY_ERR_COMPILE,
                       "cannot copy from %s to %s inside a compiled function; move the tensor before the "
                       "call, or make it with { device = ... }",
                       from->device->name, to->device->name);
    if (ty_is_sample(to) || ty_is_sample(from)) {
        TY_TRY(ty_widen(&to->view, ty_levels_of(from->storage), 1));
        ty_level level = to->storage->batch->levels.at[0];
        return ty_copy_elements(ty_join_samples(&to->view, level), ty_join_samples(&from->view, level));
    }
    if (!ty_is_dense(&from->view) || ty_is_on_demand(from))
        from = copy_like(from, to, from->dtype);
    if (to->dtype == from->dtype && ty_has_strides(&to->view, from->stride) && !ty_is_on_demand(to))
        return copy_bytes(to, from);
    ty_tensor *arrived = ty_empty_ordered(to->device, from->dtype, from->size, from->rank, from->stride);
    TY_TRY(copy_bytes(arrived, from));
    return copy_on_device(to, arrived);
}

ty_tensor *ty_from_host(ty_device *device, ty_dtype dtype, const int64_t *size, int rank, const void *data)
{
    ty_thread *thread = ty_this_thread();
    ty_recorder *recorder = thread->recorder;
    thread->recorder = NULL;
    ty_tensor *x = ty_empty(device, dtype, size, rank);
    thread->recorder = recorder;
    size_t bytes = (size_t)ty_numel(x) * ty_dtype_size(dtype);
    if (ty_failure() || bytes == 0)
        return x;
    ty_storage_written(x->storage);
    if (ty_is_cpu(device))
        memcpy(x->storage->data, data, bytes);
    else
        device->driver->copy(device, x->storage->data, data, bytes, TY_TO_DEVICE, ty_current_stream(device));
    /* Each call of a compiled step must start from these values, whatever it then writes. */
    return recorder ? copy_like(x, x, dtype) : x;
}

ty_tensor *ty_on_host(ty_tensor *x)
{
    if (ty_is_sample(x))
        return ty_refuse(
            TY_ERR_ARGUMENT,
            "under vmap, values differ among the samples, so they cannot be read or decide a shape; "
            "return the tensor, and choose between values with ty.where");
    if (ty_this_thread()->recorder || (x->storage && ty_is_planned(x->storage)))
        return ty_refuse(
            TY_ERR_COMPILE,
            "cannot read a tensor's values inside a compiled function, where nothing has run yet; "
            "return the tensor and read it after the call, and choose between values with ty.where");
    if (ty_require_current(x) || ty_require_unquantized(x->dtype))
        return ty_placeholder();
    ty_tensor *ordered = x;
    if (!x->storage || !ty_is_contiguous(&x->view) || ty_is_on_demand(x)) {
        ordered = ty_empty(x->device, x->dtype, x->size, x->rank);
        ty_copy_elements(ordered, x);
    }
    if (ty_is_cpu(x->device))
        return ty_failure() ? ty_placeholder() : ordered;
    ty_tensor *copy = ty_empty(ty_cpu(), x->dtype, x->size, x->rank);
    return ty_copy_elements(copy, ordered) ? ty_placeholder() : copy;
}

ty_value ty_item(ty_tensor *x)
{
    if (ty_numel(x) != 1)
        x = ty_refuse(TY_ERR_SHAPE, "%s does not hold exactly one element", ty_describe(x).text);
    if (ty_is_complex(x->dtype))
        x = ty_refuse(TY_ERR_DTYPE, "%s is no real number", ty_describe(x).text);
    ty_tensor *host = ty_on_host(x);
    return ty_load_element(ty_view_data(&host->view), host->dtype);
}
