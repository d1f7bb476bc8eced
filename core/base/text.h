/* Growing strings, short formatted ones, and spelling suggestions. */
#ifndef TY_BASE_TEXT_H
#define TY_BASE_TEXT_H

#include "base/status.h"

/* Starts zeroed; free(data) when done. After a failed append, a failure is pending. */
typedef struct {
    char *data;
    size_t length, capacity;
} ty_text;

void ty_append(ty_text *text, const char *format, ...) TY_PRINTF(2, 3);

/* A phrase returned by value, for use inside one message: ty_describe(x).text. */
typedef struct {
    char text[200];
} ty_phrase;

ty_phrase ty_format_bytes(size_t bytes);                    /* "1.5 GiB" */
ty_phrase ty_format_shape(const int64_t *sizes, int count); /* "[64, 8]" */

/* The number of edits between two names, swaps of neighbours included; 1 if b is the initials of a. */
int ty_edit_distance(const char *a, const char *b);

#endif
