/* JPEG, PNG and WebP images as tensors of shape [channels, height, width], with the channels innermost in
 * memory.
 */
#ifndef TY_IO_IMAGE_H
#define TY_IO_IMAGE_H

#include "tensor/tensor.h"

#define TY_MAX_IMAGE_PIXELS ((int64_t)1 << 28)
#define TY_MAX_IMAGE_FILE ((int64_t)1 << 30)

typedef struct {
    int64_t top, left, height, width;
} ty_box;

typedef struct {
    const char *name; /* starts each message */
    int channels;     /* 1 grey, 2 grey and alpha, 3 RGB, 4 RGBA; 0 for those of the file */
    ty_dtype dtype;   /* uint8, or float32 for 0..1 */
    /* If given, picks the part to return of the upright image. Most of the rest of a JPEG is not decoded. */
    ty_box (*choose_part)(const void *context, int64_t height, int64_t width);
    const void *context;
} ty_image_request;

/* Tells the format from the content, and applies the EXIF orientation. */
ty_tensor *ty_decode_image(const ty_image_request *request, const uint8_t *bytes, size_t length);
/* The same for the file that request->name names. */
ty_tensor *ty_load_image(const ty_image_request *request);

/* Each gives the file, as a byte tensor, for contiguous uint8 `pixels` of shape [height, width, channels]. */
ty_tensor *ty_encode_jpeg(const ty_tensor *pixels, int quality);
ty_tensor *ty_encode_png(const ty_tensor *pixels);
/* Of 3 or 4 channels. A quality of 100 is lossless. */
ty_tensor *ty_encode_webp(const ty_tensor *pixels, int quality);

/* A view of a part of the last two dimensions. */
ty_tensor *ty_crop(ty_tensor *x, ty_box box);

#endif
