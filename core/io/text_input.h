/* A text file, read in pieces as UTF-8 whatever its encoding. */
#ifndef TY_IO_TEXT_INPUT_H
#define TY_IO_TEXT_INPUT_H

#include "io/file.h"

#include <iconv.h>

typedef struct {
    const char *path;
    char encoding[40];
    ty_file *file;
    ty_file_facts facts;
    int64_t offset; /* in the file's own bytes */
    iconv_t converter;
    bool may_have_zeros;
} ty_text_input;

/* Without an `encoding`, which is one of iconv's names, it is what a byte-order mark declares, or else UTF-8.
 * `path` must outlive the input, and ty_text_input_close must follow, even after a failure. */
ty_status ty_text_input_open(ty_text_input *input, const char *path, const char *encoding);
/* Reads on, leaving out a byte-order mark. `room` is at least 16; *length is 0 only at the end. */
ty_status ty_text_input_read(ty_text_input *input, char *to, size_t room, size_t *length);
ty_status ty_text_input_rewind(ty_text_input *input);
void ty_text_input_close(ty_text_input *input);

/* All of such a file, as a byte tensor. With an `encoding` it may have zero bytes. */
ty_tensor *ty_read_text(const char *path, const char *encoding);

/* How many of the bytes, from the first, are whole and valid UTF-8 characters. */
size_t ty_utf8_prefix(const char *text, size_t length);

#endif
