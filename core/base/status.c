#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void ty_note_failure(ty_status status, const char *format, ...)
{
    ty_thread *thread = ty_this_thread();
    if (thread->status)
        return;
    /* An argument may be the previous message. */
    char text[sizeof thread->message];
    int used = thread->operator_name ? snprintf(text, 128, "%.100s: ", thread->operator_name) : 0;
    va_list args;
    va_start(args, format);
    vsnprintf(text + used, sizeof text - (size_t)used, format, args);
    va_end(args);
    memcpy(thread->message, text, strlen(text) + 1);
    thread->status = status;
}

const char *ty_error_message(void)
{
    return ty_this_thread()->message;
}

void *ty_calloc(size_t count, size_t size)
{
    void *memory = calloc(TY_MAX(count, 1), TY_MAX(size, 1));
    if (!memory)
        ty_note_failure(TY_ERR_MEMORY, "out of host memory for %zu items of %zu bytes", count, size);
    return memory;
}

bool ty_grow(void *items, int count, int *capacity, size_t item_size)
{
    if (count < *capacity)
        return true;
    void *array = NULL;
    memcpy(&array, items, sizeof array);
    int wanted = count < 2 ? 4 : count < INT32_MAX / 2 ? 2 * count : 0;
    array = wanted ? realloc(array, (size_t)wanted * item_size) : NULL;
    if (!array) {
        ty_note_failure(TY_ERR_MEMORY, "out of host memory for a list of %d items", count);
        return false;
    }
    memcpy(items, &array, sizeof array);
    *capacity = wanted;
    return true;
}
