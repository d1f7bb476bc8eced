/* WebP, by libwebp and libwebpdemux, which are opened on first use. */
#include "io/codec.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

enum { DECODER_ABI = 0x0209, DEMUX_ABI = 0x0107, LONGEST_SIDE = 16383, RIFF_HEADER = 8 };

typedef struct {
    const uint8_t *bytes;
    size_t length;
} span;

typedef struct {
    int width, height, has_alpha, has_animation, format;
    uint32_t spare[5];
} features;

typedef struct {
    int number, count;
    span content;
    uint32_t spare[6];
    void *own;
} chunk;

/* Each member is the libraries' function of that name, after "WebP". */
static struct {
    int (*GetFeaturesInternal)(const uint8_t *, size_t, features *, int);
    uint8_t *(*DecodeRGBInto)(const uint8_t *, size_t, uint8_t *, size_t, int);
    uint8_t *(*DecodeRGBAInto)(const uint8_t *, size_t, uint8_t *, size_t, int);
    size_t (*EncodeRGB)(const uint8_t *, int, int, int, float, uint8_t **);
    size_t (*EncodeRGBA)(const uint8_t *, int, int, int, float, uint8_t **);
    size_t (*EncodeLosslessRGB)(const uint8_t *, int, int, int, uint8_t **);
    size_t (*EncodeLosslessRGBA)(const uint8_t *, int, int, int, uint8_t **);
    void (*Free)(void *);
    void *(*DemuxInternal)(const span *, int, int *, int);
    int (*DemuxGetChunk)(const void *, const char *, int, chunk *);
    void (*DemuxDelete)(void *);
    void *(*AnimDecoderNewInternal)(const span *, const void *, int);
    int (*AnimDecoderGetNext)(void *, uint8_t **, int *);
    void (*AnimDecoderDelete)(void *);
} webp;

static bool has_webp;

static bool find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static void load_libraries(void)
{
    void *library = dlopen("libwebpdemux.so.2", RTLD_LAZY); /* which brings libwebp */
#define FIND(name) find(library, "WebP" #name, &webp.name)
    has_webp = library && FIND(GetFeaturesInternal) && FIND(DecodeRGBInto) && FIND(DecodeRGBAInto) &&
               FIND(EncodeRGB) && FIND(EncodeRGBA) && FIND(EncodeLosslessRGB) && FIND(EncodeLosslessRGBA) &&
               FIND(Free) && FIND(DemuxInternal) && FIND(DemuxGetChunk) && FIND(DemuxDelete) &&
               FIND(AnimDecoderNewInternal) && FIND(AnimDecoderGetNext) && FIND(AnimDecoderDelete);
#undef FIND
}

static bool is_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_libraries);
    return has_webp;
}

#define MISSING "WebP needs libwebp and libwebpdemux; install libwebpdemux2"

static int orientation_of(span file)
{
    static const char prefix[6] = "Exif"; /* as in a JPEG, from which some programs copy it */
    int orientation = 1;
    chunk exif;
    void *chunks = webp.DemuxInternal(&file, false, NULL, DEMUX_ABI);
    if (chunks && webp.DemuxGetChunk(chunks, "EXIF", 1, &exif)) {
        span found = exif.content;
        size_t skip =
            found.length > sizeof prefix && !memcmp(found.bytes, prefix, sizeof prefix) ? sizeof prefix : 0;
        orientation = ty_exif_orientation(found.bytes + skip, found.length - skip);
    }
    webp.DemuxDelete(chunks);
    return orientation;
}

static bool decode_first_frame(span file, uint8_t *to, size_t pixels, size_t channels)
{
    uint8_t *canvas = NULL;
    int milliseconds = 0;
    void *decoder = webp.AnimDecoderNewInternal(&file, NULL, DEMUX_ABI);
    bool decoded = decoder && webp.AnimDecoderGetNext(decoder, &canvas, &milliseconds);
    for (size_t i = 0; decoded && i < pixels; i++)
        memcpy(to + i * channels, canvas + i * 4, channels);
    webp.AnimDecoderDelete(decoder);
    return decoded;
}

static bool is_whole(const uint8_t *bytes, size_t length)
{
    uint32_t promised = 0;
    if (length >= RIFF_HEADER)
        memcpy(&promised, bytes + 4, sizeof promised);
    return length >= (size_t)promised + RIFF_HEADER;
}

ty_status ty_decode_webp(const ty_image_request *request, const uint8_t *bytes, size_t length, ty_raster *out)
{
    features found;
    if (!is_open())
        return ty_fail(TY_ERR_LIBRARY, "%s: " MISSING, request->name);
    if (!is_whole(bytes, length))
        return ty_fail(TY_ERR_FILE, "%s: truncated: the WebP data ends early", request->name);
    if (webp.GetFeaturesInternal(bytes, length, &found, DECODER_ABI))
        return ty_fail(TY_ERR_FILE, "%s: damaged WebP: its header cannot be read", request->name);
    TY_TRY(ty_check_image_size(request->name, found.height, found.width));
    int channels = request->channels != 3 && found.has_alpha ? 4 : 3;
    out->samples = ty_empty(ty_cpu(), TY_UINT8, (const int64_t[]){found.height, found.width, channels, 1}, 4);
    TY_TRY(ty_failure());
    uint8_t *to = ty_view_data(&out->samples->view);
    size_t pixels = (size_t)found.height * (size_t)found.width;
    span file = {bytes, length};
    if (found.has_animation ? !decode_first_frame(file, to, pixels, (size_t)channels)
                            : !(channels == 4 ? webp.DecodeRGBAInto : webp.DecodeRGBInto)(
                                  bytes, length, to, pixels * (size_t)channels, found.width * channels))
        return ty_fail(TY_ERR_FILE, "%s: damaged WebP: its pixels cannot be decoded", request->name);
    out->orientation = orientation_of(file);
    return TY_OK;
}

ty_tensor *ty_encode_webp(const ty_tensor *pixels, int quality)
{
    if (!is_open())
        return ty_refuse(TY_ERR_LIBRARY, MISSING);
    if (pixels->size[0] > LONGEST_SIDE || pixels->size[1] > LONGEST_SIDE)
        return ty_refuse(TY_ERR_ARGUMENT, "a WebP image has at most %d pixels a side", LONGEST_SIDE);
    const uint8_t *from = ty_view_data(&pixels->view);
    int height = (int)pixels->size[0], width = (int)pixels->size[1], stride = width * (int)pixels->size[2];
    bool has_alpha = pixels->size[2] == 4;
    uint8_t *bytes = NULL;
    size_t length = quality == 100 ? (has_alpha ? webp.EncodeLosslessRGBA
                                                : webp.EncodeLosslessRGB)(from, width, height, stride, &bytes)
                                   : (has_alpha ? webp.EncodeRGBA : webp.EncodeRGB)(
                                         from, width, height, stride, (float)quality, &bytes);
    if (!length)
        return ty_refuse(TY_ERR_LIBRARY, "libwebp cannot encode the image");
    ty_tensor *file = ty_empty(ty_cpu(), TY_UINT8, &(int64_t){(int64_t)length}, 1);
    if (!ty_failure())
        memcpy(ty_view_data(&file->view), bytes, length);
    webp.Free(bytes);
    return file;
}
