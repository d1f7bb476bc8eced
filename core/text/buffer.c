#include "text/buffer.h"

#include <stdlib.h>

ty_status ty_buffer_grow(ty_buffer *buffer, size_t capacity)
{
    capacity += capacity / 2 + 256;
    char *data = realloc(buffer->data, capacity);
    if (!data)
        return ty_fail(TY_ERR_MEMORY, "out of host memory for %zu bytes of text", capacity);
    buffer->data = data;
    buffer->capacity = capacity;
    return TY_OK;
}
