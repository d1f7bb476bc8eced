/* A file that takes the place of a path only once it is whole and on disk. */
#ifndef TY_IO_NEW_FILE_H
#define TY_IO_NEW_FILE_H

#include "base/status.h"

#include <limits.h>
#include <stdio.h>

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
