#include "backend/on_demand.h"

#include <stdlib.h>

static void release_supplier(void *supplier)
{
    ((ty_supplier *)supplier)->release(supplier);
}

static ty_tensor *view_over(ty_view view, ty_storage *storage, ty_storage *source)
{
    if (!storage)
        return ty_placeholder();
    storage->is_on_demand = true;
    storage->original = ty_storage_retain(source);
    view.storage = storage;
    ty_tensor *x = ty_from_view(&view);
    ty_storage_release(storage);
    return x;
}

ty_tensor *ty_on_demand(const ty_view *like, ty_storage *source, ty_supplier *supplier)
{
    size_t bytes = (size_t)ty_bytes_for(like->dtype, ty_product(like->size, like->rank));
    return view_over(*like, ty_storage_wrap(source->device, NULL, bytes, release_supplier, supplier), source);
}

/* A converted storage has the one that it converts as its `original`, and owns its dtype. */
ty_tensor *ty_converted_on_demand(const ty_tensor *x, ty_dtype dtype)
{
    ty_dtype *owned = ty_calloc(1, sizeof *owned);
    if (!owned)
        return ty_placeholder();
    ty_view view = x->view;
    view.dtype = *owned = dtype;
    size_t bytes = x->storage->bytes / ty_dtype_size(x->dtype) * ty_dtype_size(dtype);
    ty_storage *storage = ty_storage_wrap(x->device, NULL, bytes, free, owned);
    if (storage)
        storage->read_only = true;
    return view_over(view, storage, x->storage);
}

static ty_tensor *fetch(const ty_storage *storage)
{
    bool is_converted = storage->original->is_on_demand;
    ty_supplier *supplier = is_converted ? storage->original->owner : storage->owner;
    ty_tensor *x = supplier->fetch(supplier, is_converted ? *(ty_dtype *)storage->owner : TY_NO_DTYPE);
    if (!ty_failure() &&
        (ty_is_on_demand(x) || !x->storage || x->offset || x->storage->bytes < storage->bytes))
        return ty_refuse(TY_ERR_ARGUMENT, "%s cannot be the values that were fetched", ty_describe(x).text);
    return x;
}

ty_status ty_run_on_demand(const ty_task *task)
{
    ty_thread *thread = ty_this_thread();
    int count = task->input_count + task->output_count, mark = ty_pool_mark();
    ty_task supplied = *task;
    ty_tensor **fetched = ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    supplied.operand = ty_pool_calloc((size_t)count, sizeof(ty_operand));
    for (int i = 0; i < count && !ty_failure(); i++) {
        const ty_operand *operand = &task->operand[i];
        supplied.operand[i] = *operand;
        if (operand->kind == TY_MEMORY && operand->storage->is_on_demand) {
            fetched[i] = fetch(operand->storage);
            supplied.operand[i].storage = fetched[i]->storage;
        }
    }
    ty_task_log *log = thread->task_log;
    thread->task_log = NULL; /* it has the task as it was given */
    ty_run(&supplied);
    thread->task_log = log;
    for (int i = task->input_count; i < count && !ty_failure(); i++)
        if (fetched[i]) {
            ty_supplier *supplier = task->operand[i].storage->owner;
            supplier->store(supplier, fetched[i]);
        }
    ty_pool_drain(mark);
    return ty_failure();
}
