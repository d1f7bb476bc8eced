/* Convolution by matrix products: the windows of a run of pixels are the rows of a matrix. */
#include "cpu/conv.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

#include <string.h>

#define MATRIX_BYTES (256 << 10)

typedef struct {
    const ty_convolution *conv;
    int64_t size;       /* of an element */
    int64_t width, run; /* of the matrix, and its most rows */
    int64_t outputs;    /* channels in a group */
    int64_t weight_bytes;
    char *matrices, *sums; /* for each worker; sums of the weight's gradient for all but the first */
} job;

static void add_elements(void *to, const void *from, int64_t count, ty_dtype dtype)
{
    for (int64_t i = 0; i < count; i++)
        if (dtype == TY_FLOAT32)
            ((float *)to)[i] += ((const float *)from)[i];
        else
            ((double *)to)[i] += ((const double *)from)[i];
}

/* The pixel of x under element `tap` of the window at `at`, or -1 in the padding. */
static int64_t pixel_under(const ty_convolution *conv, const int64_t *at, const int64_t *tap)
{
    int64_t pixel = 0;
    for (int d = 0; d < 3; d++) {
        int64_t i = at[d] * conv->as.stride[d] - conv->as.pad_before[d] + tap[d] * conv->as.dilation[d];
        if (i < 0 || i >= conv->x.size[d])
            return -1;
        pixel = pixel * conv->x.size[d] + i;
    }
    return pixel;
}

/* Copies windows to the matrix or, for the input's gradient, adds its rows back to them. */
static void visit_windows(const job *work, char *matrix, int64_t first, int64_t rows, int64_t group)
{
    const ty_convolution *conv = work->conv;
    size_t bytes = (size_t)(conv->weight.channels * work->size);
    for (int64_t row = first; row < first + rows; row++) {
        int64_t at[3], tap[3] = {0}, image = row / conv->y.pixels * conv->x.pixels;
        ty_place_of(row, conv->y.size, at);
        for (int64_t t = 0; t < conv->weight.pixels;
             t++, matrix += bytes, ty_next_place(tap, conv->weight.size)) {
            int64_t pixel = pixel_under(conv, at, tap);
            if (pixel < 0) {
                memset(matrix, 0, bytes);
                continue;
            }
            char *x = (char *)conv->x_data + (size_t)((image + pixel) * conv->as.groups + group) * bytes;
            if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
                add_elements(x, matrix, conv->weight.channels, conv->dtype);
            else
                memcpy(matrix, x, bytes);
        }
    }
}

static void multiply_run(const job *work, char *matrix, char *weight, int64_t first, int64_t rows,
                         int64_t group)
{
    const ty_convolution *conv = work->conv;
    int64_t width = work->width, outputs = work->outputs, stride = conv->y.channels;
    char *y = (char *)conv->y_data + (first * stride + group * outputs) * work->size;
    weight += group * outputs * width * work->size;
    if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
        ty_gemm_run(&(ty_gemm){conv->dtype,
                               rows,
                               width,
                               outputs,
                               {y, stride, 1},
                               {weight, width, 1},
                               .c = matrix,
                               .c_stride = width,
                               .alpha = 1});
    visit_windows(work, matrix, first, rows, group);
    if (conv->kernel == TY_KERNEL_CONV)
        ty_gemm_run(
            &(ty_gemm){conv->dtype,
                       rows,
                       outputs,
                       width,
                       {matrix, width, 1},
                       {weight, 1, width},
                       .c = y,
                       .c_stride = stride,
                       .alpha = 1,
                       .bias = conv->bias ? (const char *)conv->bias + group * outputs * work->size : NULL});
    if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD)
        ty_gemm_run(&(ty_gemm){conv->dtype,
                               outputs,
                               width,
                               rows,
                               {y, 1, stride},
                               {matrix, width, 1},
                               .c = weight,
                               .c_stride = width,
                               .alpha = 1,
                               .beta = 1});
}

static void convolve_share(void *context, int worker, int workers)
{
    const job *work = context;
    const ty_convolution *conv = work->conv;
    /* The windows of one image overlap, so one thread adds them all. */
    int64_t unit = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD ? conv->y.pixels : 1;
    int64_t units = conv->y.batch * conv->y.pixels / unit;
    int64_t first = ty_share_start(units, worker, workers), end = ty_share_start(units, worker + 1, workers);
    char *weight = conv->weight_data;
    if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD) {
        int64_t image_bytes = conv->x.pixels * conv->x.channels * work->size;
        memset((char *)conv->x_data + first * image_bytes, 0, (size_t)((end - first) * image_bytes));
    } else if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD) {
        weight = worker ? work->sums + (worker - 1) * work->weight_bytes : weight;
        memset(weight, 0, (size_t)work->weight_bytes);
    }
    char *matrix = work->matrices + worker * work->run * work->width * work->size;
    for (int64_t row = first * unit; row < end * unit; row += work->run)
        for (int64_t group = 0; group < conv->as.groups; group++)
            multiply_run(work, matrix, weight, row, TY_MIN(work->run, end * unit - row), group);
}

ty_status ty_convolve_unfolded(const ty_convolution *conv, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(conv->dtype));
    int64_t rows = conv->y.batch * conv->y.pixels;
    int workers = ty_workers_for(rows, ty_conv_nanoseconds(conv) / (double)rows);
    job work = {conv, (int64_t)ty_dtype_size(conv->dtype), conv->weight.pixels * conv->weight.channels};
    work.run = TY_MIN(rows, TY_MAX(96, MATRIX_BYTES / (work.width * work.size)));
    work.outputs = conv->y.channels / conv->as.groups;
    work.weight_bytes = conv->y.channels * work.width * work.size;
    int64_t matrix_bytes = workers * work.run * work.width * work.size;
    int64_t sum_bytes = conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? (workers - 1) * work.weight_bytes : 0;
    void *scratch = NULL;
    TY_TRY(ty_scratch(execution, (size_t)(matrix_bytes + sum_bytes), &scratch));
    work.matrices = scratch;
    work.sums = work.matrices + matrix_bytes;
    ty_parallel_shares(workers, convolve_share, &work);
    for (int other = 1; sum_bytes && other < workers; other++)
        add_elements(conv->weight_data, work.sums + (other - 1) * work.weight_bytes,
                     work.weight_bytes / work.size, conv->dtype);
    return TY_OK;
}
