#include "io/deflate.h"

#include <limits.h>
#include <unistd.h>

#define ZLIB_CONST
#include <zlib.h>

enum { MAX_DEFLATE_RATIO = 1032, GZIP_WRAPPER = 16 };

/* zlib counts in 32 bits, so long buffers go to it in pieces. */
static int inflate_all(z_stream *stream, size_t length, size_t size)
{
    int result = Z_OK;
    while (result == Z_OK) {
        stream->avail_in = (uInt)TY_MIN(length - stream->total_in, UINT_MAX);
        stream->avail_out = (uInt)TY_MIN(size - stream->total_out, UINT_MAX);
        result = inflate(stream, Z_NO_FLUSH);
    }
    return result;
}

ty_tensor *ty_inflate(const char *name, const uint8_t *packed, size_t length, bool gzip, int64_t size)
{
    if (size < 0 || (uint64_t)size / MAX_DEFLATE_RATIO > length)
        return ty_refuse(TY_ERR_FILE, "%s: truncated or damaged: %zu bytes cannot unpack to %s", name, length,
                         ty_format_bytes((size_t)size).text);
    if (size / sysconf(_SC_PAGESIZE) > sysconf(_SC_PHYS_PAGES))
        return ty_refuse(TY_ERR_FILE, "%s: too large: it unpacks to %s, more than this machine's memory",
                         name, ty_format_bytes((size_t)size).text);
    ty_tensor *bytes = ty_empty(ty_cpu(), TY_UINT8, &size, 1);
    if (ty_failure())
        return bytes;

    uint8_t unused = 0;
    z_stream stream = {.next_in = packed, .next_out = size ? ty_view_data(&bytes->view) : &unused};
    if (inflateInit2(&stream, gzip ? MAX_WBITS + GZIP_WRAPPER : -MAX_WBITS) != Z_OK)
        return ty_refuse(TY_ERR_MEMORY, "%s: out of memory while unpacking", name);
    int result = inflate_all(&stream, length, (size_t)size);
    if (result != Z_STREAM_END || stream.total_out != (uint64_t)size)
        bytes = ty_refuse(TY_ERR_FILE, "%s: truncated or damaged: %s", name,
                          stream.msg ? stream.msg : "the packed data does not have the size it states");
    inflateEnd(&stream);
    return bytes;
}

uint32_t ty_crc32(uint32_t so_far, const void *bytes, size_t length)
{
    return length ? (uint32_t)crc32_z(so_far, bytes, length) : so_far;
}

uint32_t ty_join_crc32(uint32_t first, uint32_t second, int64_t second_length)
{
    return (uint32_t)crc32_combine(first, second, second_length);
}
