/* Weighted sums of a few rows. Rows too narrow for a vector are transposed, several batches side by side. */
#include "cpu/blend.h"

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

#define SIDE_BY_SIDE 16
#define LONGEST_TRANSPOSED (1 << 16)

/* Widths count floats, of which a double takes two. */
typedef struct {
    const float *x;
    const void *weight;
    const int64_t *source;
    float *y, *scratch;
    int64_t batch, inputs, outputs, width, taps, output_step, tap_step;
    bool is_double;
} job;

/* `vectors` and `is_double` are constants. The last vector has `lanes` in use. */
TY_INLINE void blend_band(const job *work, const float *x, float *y, int64_t width, int64_t entry,
                          int vectors, int64_t lanes, bool is_double)
{
    const float *weight = work->weight;
    const double *wide_weight = work->weight;
    ty_floats sum[4] = {{0}};
    for (int64_t t = 0; t < work->taps; t++, entry += work->tap_step) {
        if (is_double ? wide_weight[entry] == 0 : weight[entry] == 0)
            continue;
        const float *row = x + work->source[entry] * width;
        TY_EACH (v, vectors) {
            ty_floats term = ty_load_up_to(row + v * TY_LANES, lanes);
            sum[v] = is_double ? (ty_floats)(wide_weight[entry] * (ty_doubles)term + (ty_doubles)sum[v])
                               : ty_fma(ty_splat(weight[entry]), term, sum[v]);
        }
    }
    TY_EACH (v, vectors)
        ty_store_up_to(y + v * TY_LANES, sum[v], lanes);
}

TY_INLINE void blend_typed(job work, const float *x, float *y, int64_t width, int64_t first, int64_t end,
                           bool is_double)
{
    for (int64_t i = first; i < end; i++) {
        int64_t j = 0, entry = i * work.output_step;
        for (; j + 4 * TY_LANES <= width; j += 4 * TY_LANES)
            blend_band(&work, x + j, y + i * width + j, width, entry, 4, TY_LANES, is_double);
        for (; j + 2 * TY_LANES <= width; j += 2 * TY_LANES)
            blend_band(&work, x + j, y + i * width + j, width, entry, 2, TY_LANES, is_double);
        for (; j < width; j += TY_LANES)
            blend_band(&work, x + j, y + i * width + j, width, entry, 1, width - j, is_double);
    }
}

static void blend_rows(const job *work, const float *x, float *y, int64_t width, int64_t first, int64_t end)
{
    if (work->is_double)
        blend_typed(*work, x, y, width, first, end, true);
    else
        blend_typed(*work, x, y, width, first, end, false);
}

static void blend_directly(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    for (int64_t b = first / work->outputs, start = b * work->outputs; start < end;
         b++, start += work->outputs)
        blend_rows(work, work->x + b * work->inputs * work->width, work->y + start * work->width, work->width,
                   TY_MAX(first - start, 0), TY_MIN(end - start, work->outputs));
}

static void blend_transposed(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    int64_t x_length = work->inputs * work->width, y_length = work->outputs * work->width;
    int x_count = (int)x_length >> work->is_double, y_count = (int)y_length >> work->is_double;
    size_t size = sizeof(float) << work->is_double;
    float *x = work->scratch + worker * (x_length + y_length) * SIDE_BY_SIDE,
          *y = x + x_length * SIDE_BY_SIDE;
    for (int64_t b = first * SIDE_BY_SIDE; b < end * SIDE_BY_SIDE; b += SIDE_BY_SIDE) {
        int count = (int)TY_MIN(SIDE_BY_SIDE, work->batch - b);
        ty_tile.move(&(ty_grid){(char *)x, count, 1},
                     &(ty_grid){(char *)(work->x + b * x_length), 1, x_count}, x_count, count, size);
        blend_rows(work, x, y, work->width * count, 0, work->outputs);
        ty_tile.move(&(ty_grid){(char *)(work->y + b * y_length), y_count, 1},
                     &(ty_grid){(char *)y, 1, count}, count, y_count, size);
    }
}

ty_status TY_SIMD(ty_blend)(const ty_task *task, ty_execution *execution)
{
    const ty_operand *x = &task->operand[TY_BLEND_X], *source = &task->operand[TY_BLEND_SOURCE];
    bool is_double = x->dtype == TY_FLOAT64;
    job work = {ty_operand_data(x),
                ty_operand_data(&task->operand[TY_BLEND_WEIGHT]),
                ty_operand_data(source),
                ty_operand_data(&task->operand[TY_BLEND_Y]),
                .batch = x->size[0],
                .inputs = x->size[1],
                .outputs = source->size[0],
                .width = x->size[2] << is_double,
                .taps = source->size[1],
                .output_step = source->stride[0],
                .tap_step = source->stride[1],
                .is_double = is_double};
    int64_t length = (work.inputs + work.outputs) * work.width;
    if (work.width >= 8 || work.batch < 8 || length > LONGEST_TRANSPOSED) {
        ty_parallel_for(work.batch * work.outputs, (double)work.taps * (1 + 0.05 * (double)work.width),
                        blend_directly, &work);
        return TY_OK;
    }
    int64_t blocks = ty_divide_up(work.batch, SIDE_BY_SIDE);
    double cost = (double)length * (4 + (double)work.taps);
    void *scratch;
    TY_TRY(ty_scratch(
        execution, (size_t)(ty_workers_for(blocks, cost) * length * SIDE_BY_SIDE) * sizeof(float), &scratch));
    work.scratch = scratch;
    ty_parallel_for(blocks, cost, blend_transposed, &work);
    return TY_OK;
}
