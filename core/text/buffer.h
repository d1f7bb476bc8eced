/* Runs of UTF-8, and the growing arrays that the tokenizers work in. */
#ifndef TY_TEXT_BUFFER_H
#define TY_TEXT_BUFFER_H

#include "base/status.h"

#include <string.h>

typedef struct {
    const char *data;
    size_t length;
} ty_string;

/* Starts zeroed; free(data) when done. `length` counts bytes, whatever it holds. */
typedef struct {
    char *data;
    size_t length, capacity;
} ty_buffer;

ty_status ty_buffer_grow(ty_buffer *buffer, size_t capacity);

/* Makes room for `more` bytes after those that it holds. */
static inline ty_status ty_buffer_reserve(ty_buffer *buffer, size_t more)
{
    return buffer->length + more < buffer->capacity ? TY_OK : ty_buffer_grow(buffer, buffer->length + more);
}

static inline ty_status ty_buffer_add(ty_buffer *buffer, const void *bytes, size_t length)
{
    TY_TRY(ty_buffer_reserve(buffer, length));
    if (length)
        memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    return TY_OK;
}

static inline ty_status ty_buffer_add_id(ty_buffer *ids, int32_t id)
{
    return ty_buffer_add(ids, &id, sizeof id);
}

static inline ty_string ty_buffer_string(const ty_buffer *buffer)
{
    return (ty_string){buffer->data, buffer->length};
}

static inline ty_string ty_substring(ty_string text, size_t start, size_t end)
{
    return (ty_string){text.data + start, end - start};
}

/* The functions on characters take text that is known to be UTF-8. */
static inline size_t ty_character_length(char first)
{
    uint8_t byte = (uint8_t)first;
    return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

static inline bool ty_is_continuation(char byte)
{
    return ((uint8_t)byte & 0xC0) == 0x80;
}

/* Where the character that ends at `end` starts. */
static inline size_t ty_character_before(ty_string text, size_t end)
{
    while (ty_is_continuation(text.data[--end])) {
    }
    return end;
}

static inline int32_t ty_code_point(const char *character)
{
    size_t length = ty_character_length(*character);
    int32_t code = (uint8_t)*character & (length == 1 ? 0x7F : 0x7F >> length);
    for (size_t i = 1; i < length; i++)
        code = code << 6 | ((uint8_t)character[i] & 0x3F);
    return code;
}

static inline ty_status ty_buffer_add_character(ty_buffer *buffer, int32_t code)
{
    static const uint8_t marks[] = {0, 0, 0xC0, 0xE0, 0xF0};
    TY_TRY(ty_buffer_reserve(buffer, 4));
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char *character = buffer->data + buffer->length;
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        character[i] = (char)(0x80 | (code & 0x3F));
    character[0] = (char)(marks[length] | code);
    buffer->length += length;
    return TY_OK;
}

#endif
