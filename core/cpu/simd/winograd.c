/* 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), in which a tile of 2 x 2 results takes 16 products for
 * each pair of channels, and not 36. Along one dimension, the inputs d and the filter g give
 *
 *     v = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)    u = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
 *     m = u v    y = (m0 + m1 + m2, m1 - m2 - m3)
 *
 * Each of the 4 x 4 points is a matmul over channels or, for the weight's gradient, over tiles. Larger tiles
 * would save more, but round ten times worse, and mix inputs from outside a result's window into it. */
#include "cpu/conv.h"
#include "cpu/parallel.h"
#include "cpu/simd/conv_lookahead.h"

enum { POINTS = 16, FEWEST_TILES = 36, MOST_TILES = 96, CACHED_FLOATS = 48 << 10 };
enum { SKEW = 16 }; /* floats between the points' matrices, which would otherwise share sets of the cache */

typedef struct {
    const ty_convolution *conv;
    ty_image source, result; /* as in conv_regions.h */
    float *source_data, *result_data;
    int64_t pad[2], across, down, tiles;
    int64_t depth, width; /* the channels of source and result, in whole panels */
    int64_t batch;        /* tiles that are done together */
    int64_t bands;        /* of the result's panels; for the weight's gradient, shares of the tiles */
    float
        *filters; /* [POINTS, panels, source channels, a panel], or [bands, POINTS, result channels, depth] */
    float *zeros, *rooms;
    int64_t room_floats; /* of each worker */
    atomic_bool is_spoiled;
} job;

/* Pixels outside the images are `zeros` for reading, and NULL for writing. */
typedef struct {
    const float *source[4][4];
    float *result[2][2];
} tile;

/* Channel c of tile t at a point is data[point * plane + t * step + c / panel * panel_stride + c % panel]. */
typedef struct {
    float *data;
    int64_t plane, step, panel_stride;
} points;

static void find_tiles(const job *work, int64_t first, int count, tile *tiles)
{
    const ty_image *source = &work->source, *result = &work->result;
    float *outside = work->conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? work->zeros : NULL;
    int64_t x = first % work->across, y = first / work->across % work->down,
            image = first / work->across / work->down;
    for (tile *t = tiles; t < tiles + count; t++) {
        TY_EACH (i, 4)
            TY_EACH (j, 4) {
                int64_t row = 2 * y + i - work->pad[0], column = 2 * x + j - work->pad[1];
                bool is_inside =
                    (uint64_t)row < (uint64_t)source->size[1] && (uint64_t)column < (uint64_t)source->size[2];
                int64_t pixel = (image * source->size[1] + row) * source->size[2] + column;
                t->source[i][j] = is_inside ? work->source_data + pixel * source->channels : work->zeros;
            }
        TY_EACH (i, 2)
            TY_EACH (j, 2) {
                int64_t row = 2 * y + i, column = 2 * x + j,
                        pixel = (image * result->size[1] + row) * result->size[2] + column;
                bool is_inside = row < result->size[1] && column < result->size[2];
                t->result[i][j] = is_inside ? work->result_data + pixel * result->channels : outside;
            }
        if (++x == work->across)
            x = 0, y++;
        if (y == work->down)
            y = 0, image++;
    }
}

static ty_conv_lookahead look_past_tiles(const job *work, int64_t first, int count, int64_t steps)
{
    double each = 1 / (double)work->tiles;
    return ty_look_past(work->conv, (double)first * each, count * each, steps);
}

TY_INLINE float *place_of(points at, int64_t t, int64_t channel)
{
    return at.data + t * at.step + (int64_t)((uint64_t)channel / TY_BLOCK_COLUMNS) * at.panel_stride +
           (channel & (TY_BLOCK_COLUMNS - 1));
}

/* Runs `body` for each vector of channels from `first` to `end`, with `lanes` a constant in all but the last.
 */
#define EACH_VECTOR(first, end, body) \
    do { \
        int64_t channel = first; \
        for (const int lanes = TY_LANES; channel + lanes <= (end); channel += lanes) \
            body; \
        for (const int lanes = (int)((end)-channel); channel < (end); channel += lanes) \
            body; \
    } while (0)

/* ---- The transforms ---- */

TY_INLINE void spread_inputs(const float *const *upper, const float *const *lower, float sign, float *to,
                             int64_t plane, int64_t channel, int lanes)
{
    ty_floats d[4];
    TY_EACH (j, 4)
        d[j] = ty_fma(ty_splat(sign), ty_load_up_to(lower[j] + channel, lanes),
                      ty_load_up_to(upper[j] + channel, lanes));
    ty_store(to, d[0] - d[2]);
    ty_store(to + plane, d[1] + d[2]);
    ty_store(to + 2 * plane, d[2] - d[1]);
    ty_store(to + 3 * plane, d[1] - d[3]);
}

/* Makes one row of v's points. */
static void transform_inputs(const job *work, const tile *tiles, int count, int row, points v)
{
    static const int uppers[] = {0, 1, 2, 1}, lowers[] = {2, 2, 1, 3};
    const int64_t channels = work->source.channels;
    for (int t = 0; t < count; t++) {
        const float *upper[4], *lower[4];
        TY_EACH (j, 4)
            upper[j] = tiles[t].source[uppers[row]][j], lower[j] = tiles[t].source[lowers[row]][j];
        EACH_VECTOR(
            0, channels,
            spread_inputs(upper, lower, row == 1 ? 1 : -1, place_of(v, t, channel), v.plane, channel, lanes));
    }
}

TY_INLINE void spread_gradients(const float *const *upper, const float *const *lower, float sign, float *to,
                                int64_t plane, int64_t channel, int lanes)
{
    ty_floats d[2];
    TY_EACH (j, 2)
        d[j] = ty_fma(ty_splat(sign), ty_load_up_to(lower[j] + channel, lanes),
                      ty_load_up_to(upper[j] + channel, lanes));
    ty_store(to, d[0]);
    ty_store(to + plane, d[0] + d[1]);
    ty_store(to + 2 * plane, d[0] - d[1]);
    ty_store(to + 3 * plane, d[1]);
}

/* Makes one row of the gradient of m, with the sign of each last point left to gather_filter. */
static void transform_gradients(const job *work, const tile *tiles, int count, int row, points m)
{
    const int64_t channels = work->result.channels;
    for (int t = 0; t < count; t++) {
        const float *upper[2], *lower[2];
        TY_EACH (j, 2)
            upper[j] = tiles[t].result[row == 3][j], lower[j] = row % 3 ? tiles[t].result[1][j] : work->zeros;
        EACH_VECTOR(0, channels,
                    spread_gradients(upper, lower, row == 1 ? 1 : -1, place_of(m, t, channel), m.plane,
                                     channel, lanes));
    }
}

/* `spoiled` becomes NaN where a result is not finite. */
TY_INLINE void gather_results(const float *m, int64_t plane, const float *bias, float *const to[2][2],
                              int64_t channel, int lanes, ty_floats *spoiled)
{
    ty_floats rows[2][4], start = bias ? ty_load_up_to(bias + channel, lanes) : ty_splat(0);
    TY_EACH (j, 4) {
        ty_floats m1 = ty_load(m + (4 + j) * plane), m2 = ty_load(m + (8 + j) * plane);
        rows[0][j] = ty_load(m + j * plane) + (m1 + m2);
        rows[1][j] = (m1 - m2) - ty_load(m + (12 + j) * plane);
    }
    ty_floats total = {0};
    TY_EACH (i, 2) {
        ty_floats y[2] = {rows[i][0] + (rows[i][1] + rows[i][2]), (rows[i][1] - rows[i][2]) - rows[i][3]};
        total += y[0] + y[1];
        TY_EACH (j, 2)
            if (to[i][j])
                ty_store_up_to(to[i][j] + channel, y[j] + start, lanes);
    }
    *spoiled += total * 0;
}

TY_INLINE void spread_filter(ty_floats *u, ptrdiff_t step, ty_floats g0, ty_floats g1, ty_floats g2)
{
    u[0] = g0;
    u[step] = (g0 + g2 + g1) * 0.5F;
    u[2 * step] = (g0 + g2 - g1) * 0.5F;
    u[3 * step] = g2;
}

static void transform_filters(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    int64_t panel_floats = work->source.channels * TY_BLOCK_COLUMNS,
            plane = work->source.channels * work->width + SKEW;
    float *taps = work->rooms + worker * work->room_floats;
    for (int64_t panel = first; panel < end; panel++) {
        TY_SIMD(ty_pack_filters)(work->conv, 0, panel * TY_BLOCK_COLUMNS, taps);
        float *to = work->filters + panel * panel_floats;
        for (int64_t at = 0; at < panel_floats; at += TY_LANES) {
            if (panel * TY_BLOCK_COLUMNS + (at & (TY_BLOCK_COLUMNS - 1)) >= work->result.channels)
                continue;
            ty_floats columns[4][3], u[4];
            TY_EACH (j, 3)
                spread_filter(&columns[0][0] + j, 3, ty_load(taps + j * panel_floats + at),
                              ty_load(taps + (3 + j) * panel_floats + at),
                              ty_load(taps + (6 + j) * panel_floats + at));
            TY_EACH (i, 4) {
                spread_filter(u, 1, columns[i][0], columns[i][1], columns[i][2]);
                TY_EACH (j, 4)
                    ty_store(to + (4 * i + j) * plane + at, u[j]);
            }
        }
    }
}

/* ---- A convolution, or its input's gradient ---- */

static void multiply_point(const job *work, const float *v, const float *u, float *m, int count,
                           int64_t columns, const float *next, ty_conv_lookahead *images)
{
    int64_t a_rows[TY_BLOCK_ROWS], c_rows[TY_BLOCK_ROWS],
        panel_floats = work->source.channels * TY_BLOCK_COLUMNS;
    TY_EACH (i, TY_BLOCK_ROWS)
        a_rows[i] = i * work->depth, c_rows[i] = i * work->width;
    ty_lookahead ahead;
    ty_gemm_block block = {
        .b = u,
        .a_step = 1,
        .b_step = TY_BLOCK_COLUMNS,
        .a_rows = a_rows,
        .c_rows = c_rows,
        .segments = &(ty_segment){.depth = work->source.channels},
        .segment_count = 1,
        .alpha = 1,
        .ahead = POINTS * work->source.channels * work->result.channels > 2L * CACHED_FLOATS ? &ahead : NULL};
    for (int64_t j = 0; j < columns; j += TY_BLOCK_COLUMNS, block.b += panel_floats) {
        const float *wanted = j + TY_BLOCK_COLUMNS < columns ? block.b + panel_floats : next;
        ahead = ty_lookahead_over(wanted, panel_floats, 0, panel_floats);
        block.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, ty_round_up(columns - j, TY_LANES));
        for (int64_t t = 0; t < count; t += block.rows) {
            block.rows = ty_block_rows(count - t);
            ty_fetch_step(images);
            block.a = v + t * work->depth;
            block.c = m + t * work->width + j;
            TY_SIMD(ty_multiply_block)(&block);
        }
    }
}

/* An item is a batch of tiles and a band of the result's channels. */
static void convolve_items(void *context, int64_t first, int64_t end, int worker)
{
    job *work = context;
    tile tiles[MOST_TILES];
    points v = {work->rooms + worker * work->room_floats, work->batch * work->depth + SKEW, work->depth,
                TY_BLOCK_COLUMNS};
    points m = {v.data + 4 * v.plane, work->batch * work->width + SKEW, work->width, TY_BLOCK_COLUMNS};
    int64_t panels = work->width / TY_BLOCK_COLUMNS, plane = work->source.channels * work->width + SKEW;
    const float *bias = work->conv->bias;
    ty_floats spoiled = {0};
    for (int64_t item = first; item < end; item++) {
        int64_t start = item / work->bands * work->batch, band = item % work->bands;
        int64_t from = ty_share_start(panels, band, work->bands) * TY_BLOCK_COLUMNS;
        int64_t to =
            TY_MIN(work->result.channels, ty_share_start(panels, band + 1, work->bands) * TY_BLOCK_COLUMNS);
        int count = (int)TY_MIN(work->batch, work->tiles - start);
        const float *u = work->filters + from * work->source.channels;
        find_tiles(work, start, count, tiles);
        ty_conv_lookahead ahead = look_past_tiles(
            work, start, count, POINTS * count / TY_BLOCK_ROWS * ty_divide_up(to - from, TY_BLOCK_COLUMNS));
        for (int point = 0; point < POINTS; point++) {
            if (point % 4 == 0)
                transform_inputs(work, tiles, count, point / 4, v);
            multiply_point(work, v.data + point % 4 * v.plane, u + point * plane,
                           m.data + point * m.plane + from, count, to - from,
                           u + (point + 1) % POINTS * plane, &ahead);
        }
        for (int t = 0; t < count; t++)
            EACH_VECTOR(from, to,
                        gather_results(m.data + t * m.step + channel, m.plane, bias, tiles[t].result, channel,
                                       lanes, &spoiled));
    }
    if (isnan(ty_lane_sum(spoiled)))
        work->is_spoiled = true;
}

static ty_status convolve(job *work, int workers, ty_execution *execution)
{
    int64_t panels = work->width / TY_BLOCK_COLUMNS,
            filter_floats = work->source.channels * work->width + SKEW;
    int64_t most =
        TY_MAX(FEWEST_TILES, TY_MIN(MOST_TILES, CACHED_FLOATS / (4 * work->depth + POINTS * work->width)));
    int64_t batches = ty_divide_up(work->tiles, most / TY_BLOCK_ROWS * TY_BLOCK_ROWS);
    work->bands = batches < 2L * workers ? TY_MIN(panels, workers) : 1;
    batches = work->bands == workers ? batches : ty_round_up(batches, workers);
    work->batch = ty_round_up(ty_divide_up(work->tiles, batches), TY_BLOCK_ROWS);
    work->room_floats = TY_MAX(work->batch * (4 * work->depth + POINTS * work->width) + 20L * SKEW,
                               9 * work->depth * TY_BLOCK_COLUMNS);
    TY_TRY(
        ty_scratch(execution, (size_t)(workers * work->room_floats) * sizeof(float), (void **)&work->rooms));
    TY_TRY(ty_scratch(execution, (size_t)(POINTS * filter_floats) * sizeof(float), (void **)&work->filters));
    int packers = ty_workers_for(panels, 8.0 * (double)filter_floats / (double)panels);
    ty_parallel_pieces(panels, TY_MIN(packers, workers), 1, transform_filters, work);
    int64_t items = ty_divide_up(work->tiles, work->batch) * work->bands;
    ty_parallel_pieces(items, (int)TY_MIN(items, workers), 1, convolve_items, work);
    return TY_OK;
}

/* ---- The weight's gradient ---- */

static int64_t sums_plane(const job *work)
{
    return work->result.channels * work->depth + SKEW;
}

static void sum_point(const job *work, points v, points m, int count, float *sums, bool adds,
                      ty_conv_lookahead *ahead)
{
    int64_t a_rows[TY_BLOCK_ROWS], c_rows[TY_BLOCK_ROWS], rows = work->result.channels;
    TY_EACH (i, TY_BLOCK_ROWS)
        c_rows[i] = i * work->depth;
    ty_gemm_block block = {.a = m.data,
                           .a_step = TY_BLOCK_COLUMNS,
                           .b_step = TY_BLOCK_COLUMNS,
                           .a_rows = a_rows,
                           .c_rows = c_rows,
                           .segments = &(ty_segment){.depth = count},
                           .segment_count = 1,
                           .alpha = 1,
                           .beta = 1};
    for (int64_t row = 0; row < rows; row += block.rows) {
        block.rows = ty_block_rows(rows - row);
        for (int i = 0; i < block.rows; i++)
            a_rows[i] = place_of(m, 0, row + i) - m.data;
        for (int64_t j = 0; j < work->source.channels; j += TY_BLOCK_COLUMNS) {
            block.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, ty_round_up(work->source.channels - j, TY_LANES));
            block.b = place_of(v, 0, j);
            block.c = sums + row * work->depth + j;
            block.addend = adds ? block.c : NULL;
            ty_fetch_step(ahead);
            TY_SIMD(ty_multiply_block)(&block);
        }
    }
}

static points in_panels(float *data, int64_t channels)
{
    int64_t panel_stride = MOST_TILES * TY_BLOCK_COLUMNS + SKEW;
    return (points){data, channels / TY_BLOCK_COLUMNS * panel_stride + SKEW, TY_BLOCK_COLUMNS, panel_stride};
}

/* An item is a share of the tiles and a row of the points. */
static void sum_items(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    tile tiles[MOST_TILES];
    points v = in_panels(work->rooms + worker * work->room_floats, work->depth),
           m = in_panels(v.data + 4 * v.plane, work->width);
    int64_t row_blocks = 4 * work->result.channels / TY_BLOCK_ROWS * (work->depth / TY_BLOCK_COLUMNS);
    for (int64_t share = first / 4; share * 4 < end; share++) {
        int64_t start = ty_share_start(work->tiles, share, work->bands);
        int64_t all = ty_share_start(work->tiles, share + 1, work->bands) - start,
                batches = ty_divide_up(all, MOST_TILES);
        int64_t first_item = TY_MAX(first, 4 * share), end_item = TY_MIN(end, 4 * share + 4);
        for (int64_t batch = 0; batch < batches; batch++) {
            int64_t from = ty_share_start(all, batch, batches);
            int count = (int)(ty_share_start(all, batch + 1, batches) - from);
            find_tiles(work, start + from, count, tiles);
            ty_conv_lookahead ahead =
                look_past_tiles(work, start + from, count, (end_item - first_item) * row_blocks);
            for (int64_t item = first_item; item < end_item; item++) {
                transform_inputs(work, tiles, count, (int)(item % 4), v);
                transform_gradients(work, tiles, count, (int)(item % 4), m);
                points v_point = v, m_point = m;
                for (int j = 0; j < 4; j++, v_point.data += v.plane, m_point.data += m.plane)
                    sum_point(work, v_point, m_point, count,
                              work->filters + (4 * item + j) * sums_plane(work), batch > 0, &ahead);
            }
        }
    }
}

TY_INLINE void gather_taps(ty_floats *g, ptrdiff_t step, const ty_floats *u)
{
    g[0] = u[0] + (u[1] + u[2]) * 0.5F;
    g[step] = (u[1] - u[2]) * 0.5F;
    g[2 * step] = (u[1] + u[2]) * 0.5F - u[3];
}

TY_INLINE void gather_filter(const job *work, int64_t filter, int64_t channel, int lanes, ty_floats *spoiled)
{
    int64_t plane = sums_plane(work), channels = work->source.channels;
    const float *sums = work->filters + filter * work->depth + channel;
    float *to = (float *)work->conv->weight_data + 9 * filter * channels + channel;
    ty_floats columns[3 * 4], g[3];
    TY_EACH (i, 4) {
        ty_floats u[4] = {{0}};
        for (int64_t share = 0; share < work->bands; share++)
            TY_EACH (j, 4)
                u[j] += ty_load(sums + (share * POINTS + 4 * i + j) * plane);
        gather_taps(columns + i, 4, u);
    }
    TY_EACH (j, 3) {
        gather_taps(g, 1, columns + 4 * j);
        *spoiled += (g[0] + g[1] + g[2]) * 0;
        TY_EACH (i, 3)
            ty_store_up_to(to + (3 * i + j) * channels, g[i], lanes);
    }
}

static void gather_filters(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    job *work = context;
    ty_floats spoiled = {0};
    for (int64_t filter = first; filter < end; filter++)
        EACH_VECTOR(0, work->source.channels, gather_filter(work, filter, channel, lanes, &spoiled));
    if (isnan(ty_lane_sum(spoiled)))
        work->is_spoiled = true;
}

static ty_status sum_weight_gradient(job *work, int workers, ty_execution *execution)
{
    int even_shares = workers / (workers % 4 == 0 ? 4 : workers % 2 == 0 ? 2 : 1);
    work->bands = TY_MIN(even_shares, ty_divide_up(work->tiles, FEWEST_TILES));
    int64_t items = 4 * work->bands;
    workers = (int)TY_MIN(workers, items);
    work->room_floats = 4 * (in_panels(NULL, work->depth).plane + in_panels(NULL, work->width).plane);
    TY_TRY(
        ty_scratch(execution, (size_t)(workers * work->room_floats) * sizeof(float), (void **)&work->rooms));
    TY_TRY(ty_scratch(execution, (size_t)(4 * items * sums_plane(work)) * sizeof(float),
                      (void **)&work->filters));
    ty_parallel_pieces(items, workers, items, sum_items, work);
    ty_parallel_for(work->result.channels, (double)(items * work->depth), gather_filters, work);
    return TY_OK;
}

ty_status TY_SIMD(ty_convolve_winograd)(const ty_convolution *conv, ty_execution *execution, bool *taken)
{
    const int64_t *pad = conv->as.pad_before;
    job work = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD
                   ? (job){conv, conv->y, conv->x, conv->y_data, conv->x_data, {2 - pad[1], 2 - pad[2]}}
                   : (job){conv, conv->x, conv->y, conv->x_data, conv->y_data, {pad[1], pad[2]}};
    work.down = ty_divide_up(work.result.size[1], 2);
    work.across = ty_divide_up(work.result.size[2], 2);
    work.tiles = work.result.batch * work.result.size[0] * work.down * work.across;
    work.depth = ty_round_up(work.source.channels, TY_BLOCK_COLUMNS);
    work.width = ty_round_up(work.result.channels, TY_BLOCK_COLUMNS);
    size_t zero_bytes = (size_t)TY_MAX(work.depth, work.width) * sizeof(float);
    TY_TRY(ty_scratch(execution, zero_bytes, (void **)&work.zeros));
    memset(work.zeros, 0, zero_bytes);
    int workers = ty_workers_for_time(ty_conv_nanoseconds(conv) / 2);
    TY_TRY((conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? sum_weight_gradient : convolve)(&work, workers,
                                                                                         execution));
    *taken = !work.is_spoiled; /* differences turn infinities into NaN */
    return TY_OK;
}
