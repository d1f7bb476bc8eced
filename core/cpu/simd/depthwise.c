/* Convolutions with one channel in each group, where the lanes of a vector are neighbouring channels. */
#include "cpu/conv_regions.h"
#include "cpu/parallel.h"
#include "cpu/simd/conv_lookahead.h"
#include "cpu/tile_kernels.h"

/* ---- By regions ---- */

enum { ROWS = TY_BLOCK_ROWS, SUMMED_UNIT = 48, CACHED_FLOATS = 4096 };

/* In each channel, c[c_rows[i]] = start + the sum over the terms t of a[a_rows[i] + t.a] * b[t.b_row *
 * b_step], where `start` is c itself if `adds`, and else the bias or 0. Rows are pixels and terms taps, or
 * for the weight's gradient the other way round. */
typedef struct {
    const float *a, *b, *bias;
    float *c;
    const int64_t *a_rows, *c_rows;
    const ty_segment *terms;
    int64_t b_step, channels;
    int rows, term_count;
    ty_conv_lookahead *ahead;
    bool adds;
} lane_block;

/* Rows past the block's last repeat it. */
TY_INLINE void sum_lanes(const lane_block *p, int64_t channel, int rows, int vectors, int lanes)
{
    ty_floats sum[ROWS][2];
    const float *a[ROWS], *b = p->b + channel;
    TY_EACH (i, rows) {
        a[i] = p->a + p->a_rows[TY_MIN(i, p->rows - 1)] + channel;
        TY_EACH (v, vectors)
            sum[i][v] = p->bias ? ty_load_up_to(p->bias + channel + v * TY_LANES, lanes) : ty_splat(0);
    }
    for (const ty_segment *t = p->terms, *end = t + p->term_count; t < end; t++)
        TY_EACH (v, vectors) {
            ty_floats factor = ty_load_up_to(b + t->b_row * p->b_step + v * TY_LANES, lanes);
            TY_EACH (i, rows)
                sum[i][v] = ty_fma(ty_load_up_to(a[i] + t->a + v * TY_LANES, lanes), factor, sum[i][v]);
        }
    const int count = p->rows;
    const bool adds = p->adds;
    TY_EACH (i, rows) {
        if (i >= count)
            break;
        float *c = p->c + p->c_rows[i] + channel;
        TY_EACH (v, vectors)
            ty_store_up_to(c + v * TY_LANES,
                           adds ? sum[i][v] + ty_load_up_to(c + v * TY_LANES, lanes) : sum[i][v], lanes);
    }
}

TY_INLINE void sum_channels(const lane_block *p, int rows)
{
    int64_t channel = 0;
    for (; channel + 2L * TY_LANES <= p->channels; channel += 2L * TY_LANES) {
        ty_fetch_step(p->ahead);
        sum_lanes(p, channel, rows, 2, TY_LANES);
    }
    if (channel < p->channels)
        ty_fetch_step(p->ahead);
    if (channel + TY_LANES <= p->channels) {
        sum_lanes(p, channel, rows, 1, TY_LANES);
        channel += TY_LANES;
    }
    if (channel < p->channels)
        sum_lanes(p, channel, rows, 1, (int)(p->channels - channel) & (TY_LANES - 1));
}

static void sum_block(lane_block p)
{
    if (p.rows > ROWS / 2)
        sum_channels(&p, ROWS);
    else
        sum_channels(&p, ROWS / 2);
}

typedef struct {
    const ty_regions *regions;
    float *by_tap; /* [taps, stride]: the weight or, for each worker, its share of the gradient */
    int64_t stride, parts;
    ty_conv_lookahead ahead; /* in each worker's copy */
} regional_job;

/* Of the lookahead in one part, where `blocks` are summed for each `pixels`. */
static int64_t count_steps(const regional_job *work, int64_t pixels, int64_t blocks)
{
    const ty_image *result = &work->regions->result;
    return result->batch * result->pixels / work->parts * blocks / pixels *
           ty_divide_up(result->channels, 2L * TY_LANES);
}

static int pixels_summed_together(const regional_job *work)
{
    return (int)TY_MAX(SUMMED_UNIT / 2, TY_MIN(SUMMED_UNIT, CACHED_FLOATS / work->stride));
}

static void convolve_pixels(void *context, const ty_pixels *lists, int count)
{
    regional_job *work = context;
    const ty_regions *all = work->regions;
    for (const ty_pixels *list = lists; list < lists + count; list++)
        for (int i = 0; i < list->count; i += ROWS)
            sum_block((lane_block){all->source_data, work->by_tap, all->conv->bias, all->result_data,
                                   list->source + i, list->result + i, list->region->segments, work->stride,
                                   all->source.channels, TY_MIN(ROWS, list->count - i),
                                   list->region->segment_count, &work->ahead});
}

static void convolve_parts(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    regional_job own = *(const regional_job *)context;
    for (int64_t part = first; part < end; part++) {
        own.ahead = ty_look_past_part(own.regions->conv, part, own.parts, count_steps(&own, ROWS, 1));
        ty_visit_part(own.regions, part, own.parts, ROWS, convolve_pixels, &own);
    }
}

static void add_to_taps(regional_job *work, const ty_region *area, const ty_segment *pixels, int count)
{
    const ty_regions *all = work->regions;
    for (int tap = 0; tap < area->segment_count; tap += ROWS) {
        int64_t a_rows[ROWS], c_rows[ROWS];
        int rows = TY_MIN(ROWS, area->segment_count - tap);
        for (int i = 0; i < rows; i++) {
            a_rows[i] = area->segments[tap + i].a;
            c_rows[i] = area->segments[tap + i].b_row * work->stride;
        }
        sum_block((lane_block){all->source_data, all->result_data, NULL, work->by_tap, a_rows, c_rows, pixels,
                               1, all->source.channels, rows, count, &work->ahead, .adds = true});
    }
}

static void sum_pixels(void *context, const ty_pixels *lists, int count)
{
    regional_job *work = context;
    ty_segment pixels[TY_PIXELS_AT_ONCE];
    int most = pixels_summed_together(work);
    for (const ty_pixels *list = lists; list < lists + count; list++) {
        for (int i = 0; i < list->count; i++)
            pixels[i] = (ty_segment){list->source[i], list->result[i]};
        for (int i = 0; i < list->count; i += most)
            add_to_taps(work, list->region, pixels + i, TY_MIN(most, list->count - i));
    }
}

static void sum_share(void *context, int worker, int workers)
{
    regional_job own = *(const regional_job *)context;
    int64_t floats = own.regions->conv->weight.pixels * own.stride;
    own.by_tap = memset(own.by_tap + worker * floats, 0, (size_t)floats * sizeof(float));
    int64_t steps =
        count_steps(&own, pixels_summed_together(&own), ty_divide_up(own.regions->conv->weight.pixels, ROWS));
    for (int64_t part = own.parts / workers * worker; part < own.parts / workers * (worker + 1); part++) {
        own.ahead = ty_look_past_part(own.regions->conv, part, own.parts, steps);
        ty_visit_part(own.regions, part, own.parts, SUMMED_UNIT, sum_pixels, &own);
    }
}

ty_status TY_SIMD(ty_convolve_channels)(const ty_regions *regions, ty_execution *execution)
{
    const ty_convolution *conv = regions->conv;
    bool of_weight = conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    int64_t pixels = regions->result.batch * regions->result.pixels, taps = conv->weight.pixels;
    double nanoseconds = 2 * ty_conv_nanoseconds(conv);
    int workers = ty_workers_for(pixels, nanoseconds / (double)pixels);
    regional_job work = {regions, .stride = ty_round_up(conv->x.channels, TY_STRIP),
                         ty_round_up(ty_divide_up(pixels, TY_PIXELS_AT_ONCE * 3 / 4), workers)};
    TY_TRY(ty_scratch(execution, (size_t)((of_weight ? workers : 1) * taps * work.stride) * sizeof(float),
                      (void **)&work.by_tap));
    if (of_weight) {
        ty_parallel_shares(workers, sum_share, &work);
        ty_join_transposed_sums(conv, work.by_tap, work.stride, workers);
        return TY_OK;
    }
    bool flips = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    ty_grid to = {(char *)(work.by_tap + (flips ? taps - 1 : 0) * work.stride),
                  flips ? -work.stride : work.stride, 1};
    ty_tile.move(&to, &(ty_grid){conv->weight_data, 1, taps}, (int)taps, (int)conv->x.channels,
                 sizeof(float));
    ty_parallel_for(work.parts, nanoseconds / (double)work.parts, convolve_parts, &work);
    return TY_OK;
}

/* ---- A tap at a time, for windows that would make too many regions ---- */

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
