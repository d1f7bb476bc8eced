/* PNG, by libpng. Samples are taken as stored: gamma and colour profiles are not applied. */
#include "io/codec.h"

#ifdef TY_HAVE_PNG

#include "io/file.h"

#include <png.h>
#include <string.h>

typedef struct {
    const char *name;
    const uint8_t *next;
    size_t left;
} input;

static void leave(png_structp codec, const char *reason)
{
    const input *file = png_get_error_ptr(codec);
    ty_note_failure(TY_ERR_FILE, "%s: damaged PNG: %s", file->name, reason);
    png_longjmp(codec, 1);
}

static void ignore_warning(png_structp codec, const char *warning)
{
    (void)codec, (void)warning;
}

static void supply(png_structp codec, png_bytep to, size_t length)
{
    input *file = png_get_io_ptr(codec);
    /* libpng allocates and clears what a chunk says it holds before it reads any of it. */
    bool is_header = png_get_io_state(codec) & PNG_IO_CHUNK_HDR;
    if (length > file->left || (is_header && png_get_uint_32(file->next) > file->left - length)) {
        ty_note_failure(TY_ERR_FILE, "%s: truncated: the PNG data ends early", file->name);
        png_longjmp(codec, 1);
    }
    memcpy(to, file->next, length);
    file->next += length;
    file->left -= length;
}

static void read_image(png_structp codec, png_infop info, const char *name, ty_raster *out)
{
    png_set_user_limits(codec, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    /* Text and profiles are of no use here, and can unpack to far more than the image. */
    png_set_keep_unknown_chunks(codec, PNG_HANDLE_CHUNK_NEVER, (png_const_bytep) "zTXt\0iTXt\0iCCP", 3);
    png_read_info(codec, info);
    int64_t height = png_get_image_height(codec, info), width = png_get_image_width(codec, info);
    if (ty_check_image_size(name, height, width))
        return;
    png_set_expand(codec);
    int passes = png_set_interlace_handling(codec);
    png_read_update_info(codec, info);
    const int64_t size[] = {height, width, png_get_channels(codec, info), png_get_bit_depth(codec, info) / 8};
    out->samples = ty_empty(ty_cpu(), TY_UINT8, size, 4);
    if (ty_failure())
        return;
    uint8_t *first = ty_view_data(&out->samples->view);
    for (int pass = 0; pass < passes; pass++)
        for (int64_t y = 0; y < height; y++)
            png_read_row(codec, first + y * ty_product(size + 1, 3), NULL);
    png_read_end(codec, info);

    png_uint_32 length = 0;
    png_bytep exif = NULL;
    if (png_get_eXIf_1(codec, info, &length, &exif))
        out->orientation = ty_exif_orientation(exif, length);
}

static void try_decoding(png_structp codec, png_infop info, input *file, ty_raster *out)
{
    if (setjmp(png_jmpbuf(codec)))
        return;
    png_set_read_fn(codec, file, supply);
    read_image(codec, info, file->name, out);
}

ty_status ty_decode_png(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out)
{
    input file = {request->name, bytes, length};
    png_structp codec = png_create_read_struct(PNG_LIBPNG_VER_STRING, &file, leave, ignore_warning);
    png_infop info = codec ? png_create_info_struct(codec) : NULL;
    if (info)
        try_decoding(codec, info, &file, out);
    else
        ty_note_failure(TY_ERR_LIBRARY, "%s: libpng could not start", request->name);
    png_destroy_read_struct(&codec, &info, NULL);
    return ty_failure();
}

ty_tensor *ty_encode_png(const ty_tensor *pixels)
{
    static const png_uint_32 formats[] = {PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB, PNG_FORMAT_RGBA};
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .height = (png_uint_32)pixels->size[0],
                       .width = (png_uint_32)pixels->size[1],
                       .format = formats[pixels->size[2] - 1]};
    png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(image);
    ty_tensor *room = ty_empty(ty_cpu(), TY_UINT8, &(int64_t){(int64_t)length}, 1);
    if (ty_failure())
        return room;
    if (!png_image_write_to_memory(&image, ty_view_data(&room->view), &length, 0, ty_view_data(&pixels->view),
                                   0, NULL))
        return ty_refuse(TY_ERR_LIBRARY, "libpng cannot encode the image: %s", image.message);
    return ty_tensor_in_bytes(room, 0, TY_UINT8, &(int64_t){(int64_t)length}, 1);
}

#else

#define MISSING "this Tycho was built without libpng; install libpng-dev and build it again"

ty_status ty_decode_png(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out)
{
    (void)bytes, (void)length, (void)out;
    return ty_fail(TY_ERR_LIBRARY, "%s: " MISSING, request->name);
}

ty_tensor *ty_encode_png(const ty_tensor *pixels)
{
    (void)pixels;
    return ty_refuse(TY_ERR_LIBRARY, MISSING);
}

#endif
