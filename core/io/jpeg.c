/* JPEG, by libjpeg-turbo. It reports errors by longjmp, so each entry point keeps its state in one struct
 * that outlives the function that calls setjmp. */
#include "io/codec.h"

#ifdef TY_HAVE_JPEG

#include "backend/transfer.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

enum { MAX_SCANS = 256, ROWS_AT_ONCE = 16 };

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
    const char *name;
} trap;

static void leave(j_common_ptr codec)
{
    trap *errors = (trap *)codec->err;
    char reason[JMSG_LENGTH_MAX];
    errors->manager.format_message(codec, reason);
    if (errors->manager.msg_code == JWRN_JPEG_EOF)
        ty_note_failure(TY_ERR_FILE, "%s: truncated: the JPEG data ends early", errors->name);
    else
        ty_note_failure(TY_ERR_FILE, "%s: damaged or unsupported JPEG: %s", errors->name, reason);
    longjmp(errors->escape, 1);
}

/* After these warnings libjpeg would go on with made-up pixels. */
static void warn(j_common_ptr codec, int level)
{
    int code = codec->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                      code == JWRN_MUST_RESYNC))
        leave(codec);
}

static struct jpeg_error_mgr *set_trap(trap *errors, const char *name)
{
    jpeg_std_error(&errors->manager);
    errors->manager.error_exit = leave;
    errors->manager.emit_message = warn;
    errors->name = name;
    return &errors->manager;
}

/* Each scan of a progressive file costs a pass over the image, however few bytes it has. */
static void limit_scans(j_common_ptr codec)
{
    trap *errors = (trap *)codec->err;
    if (((j_decompress_ptr)codec)->input_scan_number <= MAX_SCANS)
        return;
    ty_note_failure(TY_ERR_FILE, "%s: the JPEG has more than %d scans, the limit", errors->name, MAX_SCANS);
    longjmp(errors->escape, 1);
}

static int orientation_of(j_decompress_ptr codec)
{
    static const char signature[] = "Exif\0";
    for (jpeg_saved_marker_ptr marker = codec->marker_list; marker; marker = marker->next)
        if (marker->data_length > sizeof signature && !memcmp(marker->data, signature, sizeof signature))
            return ty_exif_orientation(marker->data + sizeof signature,
                                       marker->data_length - sizeof signature);
    return 1;
}

/* Skips to the part, and returns the number of rows to read. */
static int64_t seek_part(j_decompress_ptr codec, ty_box *part)
{
    /* Colour is interpolated between neighbours, so a margin keeps the part equal to that of a whole decode.
     */
    const int64_t margin = 8;
    JDIMENSION left = (JDIMENSION)TY_MAX(part->left - margin, 0);
    JDIMENSION width = (JDIMENSION)TY_MIN(part->left + part->width + margin, codec->output_width) - left;
    jpeg_crop_scanline(codec, &left, &width);
    jpeg_skip_scanlines(codec, (JDIMENSION)part->top);
    part->left -= left;
    part->top = 0;
    return part->height;
}

static void read_rows(j_decompress_ptr codec, ty_tensor *samples)
{
    uint8_t *first = ty_view_data(&samples->view);
    for (int64_t row = 0; row < samples->size[0];) {
        JSAMPROW rows[ROWS_AT_ONCE];
        int64_t count = TY_MIN(samples->size[0] - row, ROWS_AT_ONCE);
        for (int64_t i = 0; i < count; i++)
            rows[i] = first + (row + i) * samples->stride[0];
        row += jpeg_read_scanlines(codec, rows, (JDIMENSION)count);
    }
}

/* Files hold CMYK inverted, as Photoshop writes it: 255 is no ink. */
static ty_tensor *cmyk_to_rgb(const ty_tensor *cmyk)
{
    ty_tensor *rgb = ty_empty(ty_cpu(), TY_UINT8, (const int64_t[]){cmyk->size[0], cmyk->size[1], 3, 1}, 4);
    if (ty_failure())
        return rgb;
    const uint8_t *from = ty_view_data(&cmyk->view);
    uint8_t *to = ty_view_data(&rgb->view);
    for (int64_t i = 0; i < cmyk->size[0] * cmyk->size[1]; i++, from += 4)
        for (int c = 0; c < 3; c++)
            *to++ = (uint8_t)((from[c] * from[3] + 127) / 255);
    return rgb;
}

static void read_image(j_decompress_ptr codec, const ty_image_request *request, ty_raster *out)
{
    jpeg_save_markers(codec, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(codec, TRUE);
    if (ty_check_image_size(request->name, codec->image_height, codec->image_width))
        return;
    out->orientation = orientation_of(codec);
    if (codec->num_components == 1 && request->channels == 3)
        codec->out_color_space = JCS_RGB;
    out->is_partial = request->choose_part && out->orientation == 1;
    if (out->is_partial)
        out->part = request->choose_part(request->context, codec->image_height, codec->image_width);
    if (ty_failure())
        return;

    jpeg_start_decompress(codec);
    int64_t rows = out->is_partial ? seek_part(codec, &out->part) : codec->output_height;
    const int64_t size[] = {rows, codec->output_width, codec->output_components, 1};
    if (size[2] > 4 || size[2] == 2)
        ty_note_failure(TY_ERR_FILE, "%s: unsupported JPEG: it has %d components", request->name,
                        (int)size[2]);
    out->samples = ty_empty(ty_cpu(), TY_UINT8, size, 4);
    if (ty_failure())
        return;
    read_rows(codec, out->samples);
    if (codec->out_color_space == JCS_CMYK)
        out->samples = cmyk_to_rgb(out->samples);
}

typedef struct {
    struct jpeg_decompress_struct codec;
    struct jpeg_progress_mgr progress;
    trap errors;
    const uint8_t *bytes;
    size_t length;
} decoding;

static void try_decoding(decoding *state, const ty_image_request *request, ty_raster *out)
{
    if (setjmp(state->errors.escape))
        return;
    jpeg_create_decompress(&state->codec);
    state->codec.progress = &state->progress;
    jpeg_mem_src(&state->codec, state->bytes, state->length);
    read_image(&state->codec, request, out);
}

ty_status ty_decode_jpeg(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out)
{
    decoding state = {.progress.progress_monitor = limit_scans, .bytes = bytes, .length = length};
    state.codec.err = set_trap(&state.errors, request->name);
    try_decoding(&state, request, out);
    jpeg_destroy_decompress(&state.codec);
    return ty_failure();
}

typedef struct {
    struct jpeg_compress_struct codec;
    trap errors;
    unsigned char *bytes;
    unsigned long length;
} encoding;

static void try_encoding(encoding *state, const ty_tensor *pixels, int quality)
{
    if (setjmp(state->errors.escape))
        return;
    j_compress_ptr codec = &state->codec;
    jpeg_create_compress(codec);
    jpeg_mem_dest(codec, &state->bytes, &state->length);
    codec->image_height = (JDIMENSION)pixels->size[0];
    codec->image_width = (JDIMENSION)pixels->size[1];
    codec->input_components = (int)pixels->size[2];
    codec->in_color_space = pixels->size[2] == 1 ? JCS_GRAYSCALE : JCS_RGB;
    jpeg_set_defaults(codec);
    jpeg_set_quality(codec, quality, TRUE);
    jpeg_start_compress(codec, TRUE);
    for (int64_t y = 0; y < pixels->size[0]; y++) {
        JSAMPROW row = (uint8_t *)ty_view_data(&pixels->view) + y * pixels->size[1] * pixels->size[2];
        jpeg_write_scanlines(codec, &row, 1);
    }
    jpeg_finish_compress(codec);
}

ty_tensor *ty_encode_jpeg(const ty_tensor *pixels, int quality)
{
    if (pixels->size[2] != 1 && pixels->size[2] != 3)
        return ty_refuse(TY_ERR_SHAPE, "JPEG holds 1 or 3 channels, not %d; use PNG", (int)pixels->size[2]);
    encoding state = {0};
    state.codec.err = set_trap(&state.errors, "the image");
    try_encoding(&state, pixels, quality);
    jpeg_destroy_compress(&state.codec);
    ty_tensor *file = ty_from_host(ty_cpu(), TY_UINT8, &(int64_t){(int64_t)state.length}, 1, state.bytes);
    free(state.bytes);
    return file;
}

#else

#define MISSING "this Tycho was built without libjpeg-turbo; install libjpeg-dev and build it again"

ty_status ty_decode_jpeg(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out)
{
    (void)bytes, (void)length, (void)out;
    return ty_fail(TY_ERR_LIBRARY, "%s: " MISSING, request->name);
}

ty_tensor *ty_encode_jpeg(const ty_tensor *pixels, int quality)
{
    (void)pixels, (void)quality;
    return ty_refuse(TY_ERR_LIBRARY, MISSING);
}

#endif
