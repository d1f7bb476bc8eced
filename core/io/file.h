/* Open files. They are mapped only on request: another program could change a mapped file under our
 * tensors, or shorten it and so end the process. A "byte tensor" is a contiguous uint8 tensor of one
 * dimension on the CPU. */
#ifndef TY_IO_FILE_H
#define TY_IO_FILE_H

#include "tensor/tensor.h"

/* Records that `path` cannot be read, written or listed (the `verb`), with errno's reason. */
ty_status ty_fail_on_file(const char *verb, const char *path);

/* The collector cannot see descriptors or threads, so it gets a turn whenever the number `held` has doubled.
 */
void ty_collect_if_doubled(const atomic_int *held, int *after_collection);

/* Any number of files may be open, and any number of threads may read one. */
typedef struct ty_file ty_file;

typedef enum {
    TY_FILE_READ,   /* a regular file */
    TY_FILE_APPEND, /* anything that can be written, made if absent */
} ty_file_mode;

typedef struct {
    int64_t size, modified; /* in bytes, and nanoseconds */
} ty_file_facts;

/* May run the collector, since files that were dropped unclosed hold descriptors. */
ty_status ty_file_open(const char *path, ty_file_mode mode, ty_file **out);
void ty_file_close(ty_file *file);
ty_status ty_file_describe(const ty_file *file, ty_file_facts *facts);
/* Fails if the file is no longer as described: what was read since may be a mix of old and new. */
ty_status ty_file_check_unchanged(const ty_file *file, const ty_file_facts *facts);
/* Reads exactly `length` bytes, on the thread pool. */
ty_status ty_file_read(const ty_file *file, int64_t offset, int64_t length, void *to);
/* Continues the CRC-32 at `crc` over a part of the file. */
ty_status ty_file_crc32(const ty_file *file, int64_t offset, int64_t length, uint32_t *crc);
/* Adds all of the bytes or, on a full disk, none. */
ty_status ty_file_append(const ty_file *file, const void *bytes, size_t length);
/* Waits until what was appended is on disk. Fails if it is lost, as the file has been removed. */
ty_status ty_file_sync(const ty_file *file);

/* An empty tensor that owns an open file, in which form worker threads can share it. */
ty_tensor *ty_file_handle(const char *path, ty_file_mode mode);
/* NULL if x is no such tensor. */
const ty_file *ty_file_of(const ty_tensor *x);

/* A whole file as a byte tensor. One of more than `limit` bytes is refused. */
ty_tensor *ty_read_file(const char *path, int64_t limit);
/* The same, mapped copy-on-write. */
ty_tensor *ty_map_file(const ty_file *file);
/* The row-major tensor that starts `offset` bytes into a byte tensor. It has a storage of its own over the
 * same memory, unless the elements are misaligned and must be copied. */
ty_tensor *ty_tensor_in_bytes(ty_tensor *bytes, int64_t offset, ty_dtype dtype, const int64_t *size,
                              int rank);

#endif
