/* Bringing each call's memory to the graph. A capture holds addresses: it reads an input where it lies for
 * as long as that stays put, and through a copy once it moves often. */
#include "backend/transfer.h"
#include "compile/parts.h"

#include <string.h>

#define STEADY_CALLS 32 /* calls at one address that make a new capture cheaper than more copies */
#define SMALL_INPUT (4 << 20)

void ty_release_storage(void *storage)
{
    ty_storage_release(storage);
}

void ty_lend_memory(ty_storage *storage, ty_storage *owner, void *data)
{
    storage->data = data;
    storage->owner = ty_storage_retain(owner);
    storage->release = ty_release_storage;
}

ty_status ty_copy_bytes(ty_device *device, void *to, const void *from, size_t bytes)
{
    if (ty_failure() || bytes == 0)
        return ty_failure();
    return device->driver->copy(device, to, from, bytes, TY_BETWEEN_DEVICES, ty_current_stream(device));
}

static char *address_of(const ty_input *input)
{
    return (char *)input->source->data + input->start;
}

static ty_status exchange(const ty_recording *r, const ty_input *input, ty_tensor *const *arguments,
                          bool back)
{
    ty_storage *staging = input->place.staging;
    ty_tensor *x = input->sole_argument < 0 ? NULL : arguments[input->sole_argument];
    if (!x || ty_span(&x->view) <= 2 * ty_numel(x) || ty_overlaps_itself(&x->view))
        return ty_copy_bytes(staging->device, back ? address_of(input) : staging->data,
                             back ? staging->data : address_of(input), staging->bytes);
    /* A few columns of a wide matrix are not worth copying all its rows for. */
    ty_view view = r->arguments.at[input->sole_argument].view;
    view.storage = staging;
    return back ? ty_copy_elements(x, ty_from_view(&view)) : ty_copy_elements(ty_from_view(&view), x);
}

static void choose_staging(const ty_recording *r, ty_input *input)
{
    ty_input_place *place = &input->place;
    const char *address = address_of(input);
    /* Batches of many shapes each lie elsewhere, and finding that out would cost each shape a second capture.
     */
    if (!place->last_address)
        place->staged = r->replay.graph.sizes_vary && input->sole_argument >= 0 && !input->is_steady &&
                        input->buffer->storage->bytes <= SMALL_INPUT;
    bool moved = place->last_address && address != place->last_address;
    bool is_restless = (moved || place->staged) && place->calls_in_place < STEADY_CALLS;
    place->calls_in_place = moved ? 0 : TY_MIN(place->calls_in_place + 1, STEADY_CALLS);
    place->last_address = address;
    place->staged = (r->replay.capturer && is_restless) || (uintptr_t)address % TY_BUFFER_ALIGNMENT != 0;
}

ty_status ty_bind_inputs(ty_recording *r, ty_tensor *const *arguments)
{
    for (int i = 0; i < r->inputs.count; i++) {
        ty_input *input = &r->inputs.at[i];
        ty_storage *own = input->buffer->storage;
        if (input->buffer->use_count == 0)
            continue;
        if (!ty_is_cpu(own->device))
            choose_staging(r, input);
        if (input->place.staged && !input->place.staging)
            input->place.staging = ty_storage_create(own->device, own->bytes);
        if (input->place.staged && (!input->place.staging || exchange(r, input, arguments, false)))
            return ty_failure();
        void *data = input->place.staged ? input->place.staging->data : address_of(input);
        if (data != own->data)
            ty_forget_capture(&r->replay);
        own->data = data;
        ty_storage_written(own);
    }
    return TY_OK;
}

ty_status ty_return_inputs(ty_recording *r, ty_tensor *const *arguments)
{
    for (int i = 0; i < r->inputs.count; i++) {
        const ty_input *input = &r->inputs.at[i];
        if (input->written && r->was_called) /* the recording has done so for the first call */
            ty_storage_written(input->source);
        if (input->written && input->place.staged && !ty_failure())
            exchange(r, input, arguments, true);
    }
    return ty_failure();
}
