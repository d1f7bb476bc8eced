/* Convolution by matmuls: the windows of a run of pixels are the rows of a matrix. */
#include "cpu/conv.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

#include <string.h>

#define MATRIX_BYTES (128 << 10)

typedef struct {
    const ty_convolution *conv;
    int64_t size;       /* of an element */
    int64_t width, run; /* of the matrix, and its most rows */
    int64_t outputs;    /* channels in a group */
    int64_t weight_bytes;
    char *matrices, *sums; /* for each worker; sums of the weight's gradient for all but the first */
} job;

/* `x` is NULL in the padding. */
static inline void exchange(const ty_convolution *conv, char *matrix, char *x, int64_t count, int64_t size)
{
    if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD && x)
        ty_add_elements(x, matrix, count, conv->dtype);
    else if (x)
        memcpy(matrix, x, (size_t)(count * size));
    else
        memset(matrix, 0, (size_t)(count * size));
}

/* Visits one line of `count` neighbouring windows, the first of which is at `column`. */
static void visit_line(const job *work, char *matrix, char *line, int64_t column, int64_t count)
{
    const ty_convolution *conv = work->conv;
    int64_t taps = conv->weight.size[2], channels = conv->weight.channels, size = work->size;
    int64_t dilation = conv->as.dilation[2], pixel_bytes = conv->x.channels * size;
    bool joined = dilation == 1 && conv->as.groups == 1;
    for (int64_t i = column; i < column + count; i++, matrix += work->width * size) {
        int64_t start = i * conv->as.stride[2] - conv->as.pad_before[2];
        if (!line || (joined && start >= 0 && start + taps <= conv->x.size[2])) {
            exchange(conv, matrix, line ? line + start * pixel_bytes : NULL, taps * channels, size);
            continue;
        }
        for (int64_t tap = 0, at = start; tap < taps; tap++, at += dilation)
            exchange(conv, matrix + tap * channels * size,
                     at >= 0 && at < conv->x.size[2] ? line + at * pixel_bytes : NULL, channels, size);
    }
}

/* Copies windows to the matrix or, for the input's gradient, adds its rows back to them. */
static void visit_windows(const job *work, char *matrix, int64_t first, int64_t rows, int64_t group)
{
    const ty_convolution *conv = work->conv;
    int64_t line_bytes = conv->x.size[2] * conv->x.channels * work->size;
    for (int64_t row = first, count = 0; row < first + rows; row += count) {
        int64_t at[3], tap[2], image = row / conv->y.pixels * conv->x.pixels * conv->x.channels;
        ty_place_of(row, conv->y.size, at);
        count = TY_MIN(first + rows - row, conv->y.size[2] - at[2]);
        char *x = (char *)conv->x_data + (image + group * conv->weight.channels) * work->size;
        char *to = matrix + (row - first) * work->width * work->size;
        for (tap[0] = 0; tap[0] < conv->weight.size[0]; tap[0]++)
            for (tap[1] = 0; tap[1] < conv->weight.size[1]; tap[1]++) {
                int64_t line = ty_line_under(conv, at, tap);
                visit_line(work, to, line < 0 ? NULL : x + line * line_bytes, at[2], count);
                to += conv->weight.size[2] * conv->weight.channels * work->size;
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
        weight = ty_partial_sum(conv, work->sums, worker);
        memset(weight, 0, (size_t)work->weight_bytes);
    }
    char *matrix = work->matrices + worker * work->run * work->width * work->size;
    for (int64_t row = first * unit; row < end * unit; row += work->run)
        for (int64_t group = 0; group < conv->as.groups; group++)
            multiply_run(work, matrix, weight, row, TY_MIN(work->run, end * unit - row), group);
}

ty_status ty_convolve_im2col(const ty_convolution *conv, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(conv->dtype));
    int64_t rows = conv->y.batch * conv->y.pixels;
    int workers = ty_workers_for(rows, ty_conv_nanoseconds(conv) / (double)rows);
    job work = {conv, (int64_t)ty_dtype_size(conv->dtype), conv->weight.pixels * conv->weight.channels};
    work.run = TY_MIN(rows, TY_MAX(192, MATRIX_BYTES / (work.width * work.size)));
    work.outputs = conv->y.channels / conv->as.groups;
    work.weight_bytes = conv->y.channels * work.width * work.size;
    TY_TRY(ty_scratch(execution, (size_t)(workers * work.run * work.width * work.size),
                      (void **)&work.matrices));
    TY_TRY(ty_reserve_partial_sums(conv, workers, execution, &work.sums));
    ty_parallel_shares(workers, convolve_share, &work);
    ty_add_partial_sums(conv, work.sums, workers);
    return TY_OK;
}
