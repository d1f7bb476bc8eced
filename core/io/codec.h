/* Between image.c and the decoders of each format. */
#ifndef TY_IO_CODEC_H
#define TY_IO_CODEC_H

#include "io/image.h"

/* Samples as the file stores them. */
typedef struct {
    ty_tensor *samples; /* contiguous uint8 [height, width, channels, bytes a sample], high byte first */
    int orientation;    /* EXIF's, from 1 to 8 */
    bool is_partial; /* the decoder called choose_part itself, and `part` is where that lies in `samples` */
    ty_box part;
} ty_raster;

ty_status ty_decode_jpeg(const ty_image_request *request, const uint8_t *bytes, size_t length,
                         ty_raster *out);
ty_status ty_decode_png(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out);
ty_status ty_decode_webp(const ty_image_request *request, const uint8_t *bytes, size_t length,
                         ty_raster *out);

ty_status ty_check_image_size(const char *name, int64_t height, int64_t width);
/* The orientation in a block of EXIF data, or 1 if it has none. */
int ty_exif_orientation(const uint8_t *exif, size_t length);

#endif
