/* Convolutions with one channel in each group, where the lanes of a vector are neighbouring channels. */
#include "cpu/conv.h"
#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

typedef struct {
    const ty_convolution *conv;
    float *by_tap; /* [taps, channels]: the weight or, for each worker, its share of the gradient */
} job;

TY_INLINE void add_products(float *to, const float *a, const float *b, int64_t count)
{
    TY_INDEPENDENT
    for (int64_t c = 0; c < count; c++)
        to[c] += a[c] * b[c];
}

/* One tap of the windows of one line of the result. `x` is the line under that tap. */
static void visit_line(const ty_convolution *conv, float *x, float *y, float *weight, int64_t tap)
{
    int64_t channels = conv->x.channels, at = tap * conv->as.dilation[2] - conv->as.pad_before[2];
    for (int64_t i = 0; i < conv->y.size[2]; i++, at += conv->as.stride[2], y += channels) {
        if (at < 0 || at >= conv->x.size[2])
            continue;
        if (conv->kernel == TY_KERNEL_CONV)
            add_products(y, x + at * channels, weight, channels);
        else if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
            add_products(x + at * channels, y, weight, channels);
        else
            add_products(weight, x + at * channels, y, channels);
    }
}

static void visit_image(const ty_convolution *conv, float *x, float *y, float *by_tap)
{
    int64_t channels = conv->x.channels, lines[3] = {conv->y.size[0], conv->y.size[1], 1}, at[3] = {0};
    for (int64_t left = lines[0] * lines[1]; left > 0;
         left--, ty_next_place(at, lines), y += conv->y.size[2] * channels) {
        for (int64_t i = 0; conv->kernel == TY_KERNEL_CONV && i < conv->y.size[2]; i++)
            if (conv->bias)
                memcpy(y + i * channels, conv->bias, (size_t)channels * sizeof *y);
            else
                memset(y + i * channels, 0, (size_t)channels * sizeof *y);
        int64_t tap[3] = {0};
        for (int64_t t = 0; t < conv->weight.pixels; t++, ty_next_place(tap, conv->weight.size)) {
            int64_t line = ty_line_under(conv, at, tap);
            if (line >= 0)
                visit_line(conv, x + line * conv->x.size[2] * channels, y, by_tap + t * channels, tap[2]);
        }
    }
}

static void convolve_share(void *context, int worker, int workers)
{
    const job *work = context;
    const ty_convolution *conv = work->conv;
    int64_t x_count = conv->x.pixels * conv->x.channels, y_count = conv->y.pixels * conv->y.channels;
    int64_t end = ty_share_start(conv->x.batch, worker + 1, workers);
    float *by_tap = work->by_tap;
    if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD)
        by_tap = memset(by_tap + worker * ty_weight_count(conv), 0,
                        (size_t)ty_weight_count(conv) * sizeof *by_tap);
    for (int64_t image = ty_share_start(conv->x.batch, worker, workers); image < end; image++) {
        float *x = (float *)conv->x_data + image * x_count;
        if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
            memset(x, 0, (size_t)x_count * sizeof *x);
        visit_image(conv, x, (float *)conv->y_data + image * y_count, by_tap);
    }
}

static void transpose(float *to, const float *from, int64_t rows, int64_t columns)
{
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            to[j * rows + i] = from[i * columns + j];
}

ty_status TY_SIMD(ty_convolve_depthwise)(const ty_convolution *conv, ty_execution *execution)
{
    int workers = ty_workers_for(conv->x.batch, 8 * ty_conv_nanoseconds(conv) / (double)conv->x.batch);
    int64_t count = ty_weight_count(conv), channels = conv->x.channels, taps = conv->weight.pixels;
    bool of_weight = conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    job work = {conv};
    TY_TRY(ty_scratch(execution, (size_t)((of_weight ? workers : 1) * count) * sizeof(float),
                      (void **)&work.by_tap));
    if (!of_weight)
        transpose(work.by_tap, conv->weight_data, channels, taps);
    ty_parallel_shares(workers, convolve_share, &work);
    if (!of_weight)
        return TY_OK;
    for (int other = 1; other < workers; other++)
        ty_add_elements(work.by_tap, work.by_tap + other * count, count, TY_FLOAT32);
    transpose(conv->weight_data, work.by_tap, taps, channels);
    return TY_OK;
}
