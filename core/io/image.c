#include "io/image.h"

#include "dispatch/common.h"
#include "io/codec.h"
#include "io/file.h"

#include <inttypes.h>
#include <string.h>

ty_status ty_check_image_size(const char *name, int64_t height, int64_t width)
{
    if (height * width <= TY_MAX_IMAGE_PIXELS)
        return TY_OK;
    return ty_fail(TY_ERR_FILE,
                   "%s: too large: it has %" PRId64 " x %" PRId64 " pixels, and the limit is %" PRId64, name,
                   width, height, TY_MAX_IMAGE_PIXELS);
}

/* 0 beyond the end. */
static size_t exif_number(const uint8_t *exif, size_t length, size_t offset, size_t width)
{
    size_t value = 0;
    for (size_t i = 0; i < width && offset + width <= length; i++)
        value = value << 8 | exif[offset + (exif[0] == 'M' ? i : width - 1 - i)];
    return value;
}

int ty_exif_orientation(const uint8_t *exif, size_t length)
{
    enum { ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12, LONG_TYPE = 4 };
    size_t directory = exif_number(exif, length, 4, 4), entries = exif_number(exif, length, directory, 2);
    for (size_t i = 0; i < entries; i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        /* The standard asks for two bytes, but some programs write four. */
        size_t width = exif_number(exif, length, entry + 2, 2) == LONG_TYPE ? 4 : 2;
        size_t value = exif_number(exif, length, entry + 8, width);
        if (exif_number(exif, length, entry, 2) == ORIENTATION_TAG && value >= 1 && value <= 8)
            return (int)value;
    }
    return 1;
}

/* Red, green, blue and alpha from 0 to 1. */
static void read_pixel(const uint8_t *sample, int64_t channels, int64_t depth, float *rgba)
{
    float value[4] = {0};
    for (int64_t c = 0; c < channels; c++, sample += depth)
        value[c] = depth == 1 ? (float)sample[0] / 255 : (float)(sample[0] << 8 | sample[1]) / 65535;
    for (int c = 0; c < 3; c++)
        rgba[c] = value[channels < 3 ? 0 : c];
    rgba[3] = channels % 2 ? 1 : value[channels - 1];
}

static void write_pixel(const float *rgba, int64_t channels, ty_dtype dtype, void *pixels, int64_t first)
{
    bool is_grey = rgba[0] == rgba[1] && rgba[1] == rgba[2];
    float luma = is_grey ? rgba[0] : 0.299F * rgba[0] + 0.587F * rgba[1] + 0.114F * rgba[2];
    for (int64_t c = 0; c < channels; c++) {
        float value = channels > 2 ? rgba[c] : c == 0 ? luma : rgba[3];
        if (dtype == TY_UINT8)
            ((uint8_t *)pixels)[first + c] = (uint8_t)(value * 255 + 0.5F);
        else
            ((float *)pixels)[first + c] = value;
    }
}

/* [height, width, channels], with the channels and dtype asked for. */
static ty_tensor *convert(ty_tensor *samples, const ty_image_request *request)
{
    int64_t stored = samples->size[2], depth = samples->size[3];
    const int64_t size[] = {samples->size[0], samples->size[1],
                            request->channels ? request->channels : stored};
    if (size[2] == stored && depth == 1 && request->dtype == TY_UINT8)
        return ty_reshape(samples, size, 3);
    ty_tensor *pixels = ty_empty(ty_cpu(), request->dtype, size, 3);
    if (ty_failure())
        return pixels;
    const uint8_t *from = ty_view_data(&samples->view);
    void *to = ty_view_data(&pixels->view);
    for (int64_t i = 0; i < size[0] * size[1]; i++) {
        float rgba[4];
        read_pixel(from + i * stored * depth, stored, depth, rgba);
        write_pixel(rgba, size[2], request->dtype, to, i * size[2]);
    }
    return pixels;
}

static ty_tensor *upright(ty_tensor *pixels, int orientation)
{
    static const bool upside_down[9] = {[3] = true, [4] = true, [7] = true, [8] = true};
    static const bool mirrored[9] = {[2] = true, [3] = true, [6] = true, [7] = true};
    if (orientation >= 5)
        pixels = TY_OP("transpose", pixels, 0, 1);
    if (upside_down[orientation])
        pixels = TY_OP("flip", pixels, TY_INTS(0));
    if (mirrored[orientation])
        pixels = TY_OP("flip", pixels, TY_INTS(1));
    return ty_contiguous(pixels);
}

ty_tensor *ty_crop(ty_tensor *x, ty_box box)
{
    return TY_OP("narrow", TY_OP("narrow", x, -2, box.top, box.height), -1, box.left, box.width);
}

static ty_status decode(const ty_image_request *request, const uint8_t *bytes, size_t length,
                        ty_raster *raster)
{
    if (length == 0)
        return ty_fail(TY_ERR_FILE, "%s: the file is empty", request->name);
    if (!memcmp(bytes, "\xff\xd8\xff", TY_MIN(length, 3)))
        return ty_decode_jpeg(request, bytes, length, raster);
    if (!memcmp(bytes, "\x89PNG", TY_MIN(length, 4)))
        return ty_decode_png(request, bytes, length, raster);
    if (!memcmp(bytes, "RIFF", TY_MIN(length, 4)) && (length < 12 || !memcmp(bytes + 8, "WEBP", 4)))
        return ty_decode_webp(request, bytes, length, raster);
    char start[17] = "";
    for (size_t i = 0; i < TY_MIN(length, sizeof start - 1); i++)
        start[i] = (char)(bytes[i] >= ' ' && bytes[i] <= '~' ? bytes[i] : '.');
    return ty_fail(TY_ERR_FILE, "%s: not a JPEG, PNG or WebP image: it starts with \"%s\"", request->name,
                   start);
}

static ty_tensor *decode_upright(const ty_image_request *request, const uint8_t *bytes, size_t length)
{
    ty_raster raster = {.orientation = 1};
    if (decode(request, bytes, length, &raster))
        return ty_placeholder();
    ty_tensor *pixels = upright(convert(raster.samples, request), raster.orientation);
    ty_tensor *image = TY_OP("permute", pixels, TY_INTS(2, 0, 1));
    if (ty_failure() || !request->choose_part)
        return image;
    if (!raster.is_partial)
        raster.part = request->choose_part(request->context, image->size[1], image->size[2]);
    return ty_crop(image, raster.part);
}

ty_tensor *ty_decode_image(const ty_image_request *request, const uint8_t *bytes, size_t length)
{
    if (ty_this_thread()->recorder)
        return ty_refuse(TY_ERR_COMPILE, "%s: cannot decode an image inside ty.compile", request->name);
    if (ty_failure())
        return ty_placeholder();
    ty_tensor *image = decode_upright(request, bytes, length);
    if (ty_failure() == TY_ERR_MEMORY) { /* a small file can claim a large image, so say which did */
        ty_clear_failure();
        return ty_refuse(TY_ERR_MEMORY, "%s: %s", request->name, ty_error_message());
    }
    return image;
}

ty_tensor *ty_load_image(const ty_image_request *request)
{
    ty_tensor *file = ty_read_file(request->name, TY_MAX_IMAGE_FILE);
    return ty_decode_image(request, ty_view_data(&file->view), (size_t)ty_numel(file));
}
