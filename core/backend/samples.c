/* Storages that stand for many samples. */
#include "backend/samples.h"

#include "backend/transfer.h"

#include <stdlib.h>
#include <string.h>

/* ---- Levels ---- */

ty_mapping ty_new_mapping(uint32_t size, ty_randomness randomness)
{
    static _Atomic uint32_t last_id;
    return (ty_mapping){{++last_id, size}, randomness, ty_last_storage_id(), ty_this_thread()->modes.mapping};
}

int ty_find_level(const ty_levels *levels, ty_level level)
{
    for (int i = 0; i < levels->count; i++)
        if (levels->at[i].id == level.id)
            return i;
    return -1;
}

void ty_add_levels(ty_levels *to, ty_levels more)
{
    for (int i = 0; i < more.count; i++) {
        if (ty_find_level(to, more.at[i]) >= 0)
            continue;
        if (to->count == TY_MAX_LEVELS)
            ty_note_failure(TY_ERR_UNSUPPORTED, "vmap cannot be nested more than %d deep", TY_MAX_LEVELS);
        else
            to->at[to->count++] = more.at[i];
    }
}

bool ty_has_level(const ty_storage *storage, ty_level level)
{
    return storage && storage->batch && ty_find_level(&storage->batch->levels, level) >= 0;
}

static const ty_mapping *running(ty_level level)
{
    const ty_mapping *mapping = ty_this_thread()->modes.mapping;
    while (mapping && mapping->level.id != level.id)
        mapping = mapping->outer;
    return mapping;
}

ty_status ty_require_running(ty_levels levels)
{
    for (int i = 0; i < levels.count; i++)
        if (!running(levels.at[i]) && !ty_this_thread()->pass_levels)
            return ty_fail(TY_ERR_ARGUMENT,
                           "a tensor that stands for one sample is used outside its vmap, or in "
                           "another coroutine; return it from the mapped function instead");
    return TY_OK;
}

bool ty_pass_sums_over(ty_level level)
{
    const ty_pass_levels *pass = ty_this_thread()->pass_levels;
    return pass && !running(level) && ty_find_level(&pass->own, level) < 0;
}

bool ty_may_sum_over(ty_level level)
{
    const ty_levels *target = ty_pass_sums_over(level) ? ty_this_thread()->pass_levels->target : NULL;
    return target && ty_find_level(target, level) < 0;
}

/* ---- Views ---- */

static void release_storage(void *storage)
{
    ty_storage_release(storage);
}

ty_storage *ty_borrow_samples(const ty_batch *batch, ty_storage *memory, size_t bytes)
{
    ty_storage *storage = ty_failure() ? NULL : ty_storage_wrap(memory->device, NULL, bytes, NULL, NULL);
    if (!storage || !ty_pool_add(storage, release_storage) || !(storage->batch = ty_calloc(1, sizeof *batch)))
        return NULL;
    *storage->batch = *batch;
    storage->batch->memory = ty_storage_retain(memory);
    storage->batch->is_borrowed = true;
    storage->read_only = memory->read_only;
    for (int i = 0; i < batch->levels.count; i++)
        storage->read_only |= batch->step[i] == 0 && batch->levels.at[i].size > 1 && bytes > 0;
    return storage;
}

static size_t bytes_reached(const ty_view *view)
{
    return (size_t)(view->offset + ty_span(view)) * ty_dtype_size(view->dtype);
}

ty_tensor *ty_split_samples(const ty_view *all, ty_level level)
{
    if (ty_failure() || ty_require_unquantized(all->dtype))
        return ty_placeholder();
    ty_view view = {NULL, all->offset, all->dtype, all->rank - 1};
    memcpy(view.size, all->size + 1, (size_t)view.rank * sizeof(int64_t));
    memcpy(view.stride, all->stride + 1, (size_t)view.rank * sizeof(int64_t));
    ty_batch batch = all->storage->batch ? *all->storage->batch : (ty_batch){all->storage};
    ty_add_levels(&batch.levels, (ty_levels){1, {level}});
    if (ty_failure())
        return ty_placeholder();
    batch.step[batch.levels.count - 1] = all->stride[0] * (int64_t)ty_dtype_size(all->dtype);
    view.storage = ty_borrow_samples(&batch, batch.memory, bytes_reached(&view));
    if (view.storage)
        view.storage->read_only |= all->storage->read_only;
    return ty_from_view(&view);
}

ty_tensor *ty_join_samples(const ty_view *sample, ty_level level)
{
    if (sample->rank == TY_MAX_RANK)
        return ty_refuse(TY_ERR_SHAPE, "under vmap, a tensor and its batches can have %d dimensions in all",
                         TY_MAX_RANK);
    ty_view view = {sample->storage, sample->offset, sample->dtype, sample->rank + 1, {level.size}};
    memcpy(view.size + 1, sample->size, (size_t)sample->rank * sizeof(int64_t));
    memcpy(view.stride + 1, sample->stride, (size_t)sample->rank * sizeof(int64_t));
    if (!ty_has_level(sample->storage, level))
        return ty_from_view(&view);
    ty_require_unquantized(view.dtype);
    ty_batch batch = *sample->storage->batch;
    int at = ty_find_level(&batch.levels, level);
    int64_t element = (int64_t)ty_dtype_size(view.dtype);
    if (batch.step[at] % element)
        return ty_refuse(TY_ERR_SHAPE,
                         "the samples of this %s view do not start at whole elements; clone() it first",
                         ty_dtype_name(view.dtype));
    view.stride[0] = batch.step[at] / element;
    size_t bytes = sample->storage->bytes + (size_t)batch.step[at] * (TY_MAX(level.size, 1) - 1);
    for (batch.levels.count--; at < batch.levels.count; at++) {
        batch.levels.at[at] = batch.levels.at[at + 1];
        batch.step[at] = batch.step[at + 1];
    }
    view.storage = batch.levels.count ? ty_borrow_samples(&batch, batch.memory, bytes) : batch.memory;
    return ty_from_view(&view);
}

ty_tensor *ty_join_all_samples(ty_tensor *x)
{
    while (ty_is_sample(x))
        x = ty_join_samples(&x->view, x->storage->batch->levels.at[x->storage->batch->levels.count - 1]);
    return x;
}

/* ---- Writing ---- */

ty_status ty_require_room(const ty_storage *storage, ty_levels levels)
{
    const ty_pass_levels *pass = ty_this_thread()->pass_levels;
    TY_TRY(ty_require_running(levels));
    for (int i = 0; i < levels.count; i++) {
        const ty_mapping *mapping = running(levels.at[i]);
        bool is_own = storage->id > (mapping ? mapping->last_old_storage : pass->last_old_storage) &&
                      !storage->release && !storage->is_on_demand &&
                      !(storage->batch && storage->batch->is_borrowed);
        is_own &= !(ty_this_thread()->recorder && storage->data); /* state that outlasts a compiled call */
        if (!is_own && !ty_has_level(storage, levels.at[i]))
            return ty_fail(
                TY_ERR_ARGUMENT,
                "under vmap, cannot put a value for each sample into a tensor that all samples share; "
                "return the value, or map over that tensor too. Batch norm in training mode does this to "
                "its running statistics, and backward() to a grad: use eval(), and ty.func.grad");
    }
    return TY_OK;
}

static bool is_blank(const ty_storage *storage)
{
    return storage->id > ty_this_thread()->last_old_storage && ty_storage_version(storage) == 0;
}

/* `storage` comes to stand for the samples that `samples` does. */
static void take_over(ty_storage *storage, ty_storage *samples)
{
    if (storage->block && is_blank(storage)) { /* or else a pointer may still lead there */
        ty_deallocate(storage->device, storage->block);
        storage->block = NULL;
    }
    ty_batch *old = storage->batch;
    storage->version = ty_storage_version(storage);
    storage->data = NULL;
    storage->batch = samples->batch;
    storage->batch->is_borrowed = false;
    samples->batch = old;
}

static ty_tensor *all_of(ty_storage *storage, ty_dtype dtype)
{
    return ty_from_view(
        &(ty_view){storage, 0, dtype, 1, {(int64_t)(storage->bytes / ty_dtype_size(dtype))}, {1}});
}

ty_status ty_widen(const ty_view *view, ty_levels levels, size_t alignment)
{
    ty_storage *storage = view->storage;
    ty_batch batch = {.levels = levels};
    ty_add_levels(&batch.levels, ty_levels_of(storage));
    TY_TRY(ty_require_room(storage, levels));
    if (ty_failure() || batch.levels.count == ty_levels_of(storage).count)
        return ty_failure();
    int count = batch.levels.count;
    int64_t size[TY_MAX_LEVELS + 1];
    for (int i = 0; i < count; i++)
        size[i] = batch.levels.at[i].size;
    size[count] = (int64_t)((storage->bytes + alignment - 1) / alignment * alignment);
    ty_tensor *memory = ty_empty(storage->device, TY_UINT8, size, count + 1);
    memcpy(batch.step, memory->stride, sizeof batch.step);
    ty_storage *samples = ty_borrow_samples(&batch, memory->storage, storage->bytes);
    if (samples && !is_blank(storage))
        ty_copy_elements(all_of(samples, view->dtype), all_of(storage, view->dtype));
    if (samples && !ty_failure())
        take_over(storage, samples);
    return ty_failure();
}

ty_status ty_move_samples(const ty_view *to, ty_tensor *from)
{
    TY_TRY(ty_failure());
    bool fits = ty_is_sample(from) && is_blank(to->storage) && from->offset == 0 && ty_is_dense(to) &&
                bytes_reached(to) == to->storage->bytes && to->offset == 0 &&
                ty_has_strides(to, from->stride) && !from->storage->read_only;
    if (!fits)
        return ty_copy_elements(ty_from_view(to), from);
    TY_TRY(ty_require_room(to->storage, ty_levels_of(from->storage)));
    take_over(to->storage, from->storage);
    return TY_OK;
}
