/* Decompression and checksums, by zlib. */
#ifndef TY_IO_DEFLATE_H
#define TY_IO_DEFLATE_H

#include "tensor/tensor.h"

/* The byte tensor of exactly `size` bytes that a gzip file, or else a bare deflate stream, unpacks to.
 * `name` starts each message. */
ty_tensor *ty_inflate(const char *name, const uint8_t *packed, size_t length, bool gzip, int64_t size);
/* Continues the CRC-32 `so_far`, which starts at 0. */
uint32_t ty_crc32(uint32_t so_far, const void *bytes, size_t length);
/* The CRC-32 of two runs of bytes in a row, from that of each. */
uint32_t ty_join_crc32(uint32_t first, uint32_t second, int64_t second_length);

#endif
