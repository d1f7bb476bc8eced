/* Files as bytes. A "byte tensor" is a contiguous uint8 tensor of one dimension on the CPU. */
#ifndef TY_IO_FILE_H
#define TY_IO_FILE_H

#include "tensor/tensor.h"

#include <limits.h>
#include <stdio.h>

/* Records that `path` cannot be read, written or listed (the `verb`), with errno's reason. */
ty_status ty_fail_on_file(const char *verb, const char *path);
/* Opens a regular file for reading. */
ty_status ty_open_file(const char *path, int *descriptor, int64_t *size);

/* The file as a byte tensor, mapped copy-on-write unless it is small. Writes to it never reach the file. */
ty_tensor *ty_map_file(const char *path);
/* The file as a byte tensor in memory of its own. One of more than `limit` bytes is refused. */
ty_tensor *ty_read_file(const char *path, int64_t limit);
/* The row-major tensor that starts `offset` bytes into a byte tensor. It has a storage of its own over the
 * same memory, unless the elements are misaligned and must be copied. */
ty_tensor *ty_tensor_in_bytes(ty_tensor *bytes, int64_t offset, ty_dtype dtype, const int64_t *size,
                              int rank);

/* A file that takes the place of `path` only once it is whole and on disk. */
typedef struct {
    FILE *stream;
    const char *path;
    char target[PATH_MAX];         /* `path` with links followed; empty for a device or pipe */
    char temporary[PATH_MAX + 48]; /* empty while the new file has no name */
} ty_new_file;

ty_status ty_new_file_open(ty_new_file *file, const char *path);
ty_status ty_new_file_write(ty_new_file *file, const void *bytes, size_t length);
/* One of these two must follow a successful open. */
ty_status ty_new_file_commit(ty_new_file *file);
void ty_new_file_discard(ty_new_file *file);

#endif
