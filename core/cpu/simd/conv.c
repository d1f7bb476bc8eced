/* Convolution and its gradients as matmuls that read the image where it lies, region by region. */
#include "cpu/conv_regions.h"
#include "cpu/parallel.h"
#include "cpu/simd/conv_lookahead.h"

typedef struct {
    const ty_regions *regions;
    float *packed; /* the weight or, for each worker, its transposed share of the gradient */
    int64_t parts, group_panels, panel_floats;
    ty_conv_lookahead ahead; /* in each worker's copy */
} job;

void TY_SIMD(ty_pack_filters)(const ty_convolution *conv, int64_t group, int64_t column, float *to)
{
    const ty_image *weight = &conv->weight;
    int64_t filter = weight->pixels * weight->channels, filters = weight->batch / conv->as.groups;
    const float *data = (const float *)conv->weight_data + group * filters * filter;
    if (conv->kernel == TY_KERNEL_CONV) {
        ty_matrix slice = {data + column * filter, 1, filter};
        TY_SIMD(ty_pack_panels)(to, 0, &slice, filter, TY_MIN(TY_BLOCK_COLUMNS, filters - column));
        return;
    }
    for (int64_t tap = weight->pixels - 1; tap >= 0; tap--, to += filters * TY_BLOCK_COLUMNS) {
        ty_matrix slice = {data + tap * weight->channels + column, filter, 1};
        TY_SIMD(ty_pack_panels)(to, 0, &slice, filters, TY_MIN(TY_BLOCK_COLUMNS, weight->channels - column));
    }
}

/* For the input's gradient, items are taps of a group, so that the weight is read in long runs. */
static void pack_taps(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    const ty_convolution *conv = work->regions->conv;
    int64_t taps = conv->weight.pixels, filters = work->regions->depth, channels = conv->weight.channels;
    for (int64_t item = first; item < end; item++) {
        int64_t group = item / taps, tap = item % taps;
        ty_matrix slice = {(const float *)conv->weight_data + (group * filters * taps + tap) * channels,
                           taps * channels, 1};
        TY_SIMD(ty_pack_panels)
        (work->packed + group * work->group_panels * work->panel_floats +
             (taps - 1 - tap) * filters * TY_BLOCK_COLUMNS,
         work->panel_floats, &slice, filters, channels);
    }
}

static void pack_weights(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    for (int64_t panel = first; panel < end; panel++)
        TY_SIMD(ty_pack_filters)
    (work->regions->conv, panel / work->group_panels, panel % work->group_panels * TY_BLOCK_COLUMNS,
     work->packed + panel * work->panel_floats);
}

/* One panel of the weights at a time, so that it stays in the cache. */
static void multiply_pixels(void *context, const ty_pixels *lists, int count)
{
    job *work = context;
    const ty_regions *all = work->regions;
    const float *bias = all->conv->bias;
    ty_gemm_block matmul = {.b = work->packed, .a_step = 1, .b_step = TY_BLOCK_COLUMNS, .alpha = 1};
    for (int64_t j = 0; j < all->result.channels; j += matmul.columns, matmul.b += work->panel_floats) {
        matmul.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, all->width - j % all->width);
        matmul.a = all->source_data + j / all->width * all->depth;
        matmul.c = all->result_data + j;
        matmul.bias = bias ? bias + j : NULL;
        for (const ty_pixels *list = lists; list < lists + count; list++) {
            matmul.segments = list->region->segments;
            matmul.segment_count = list->region->segment_count;
            for (int i = 0; i < list->count; i += matmul.rows) {
                matmul.a_rows = list->source + i;
                matmul.c_rows = list->result + i;
                matmul.rows = ty_block_rows(list->count - i);
                ty_fetch_step(&work->ahead);
                TY_SIMD(ty_multiply_block)(&matmul);
            }
        }
    }
}

static void convolve_parts(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    job own = *(const job *)context;
    const ty_regions *all = own.regions;
    int64_t blocks = all->result.batch * all->result.pixels / own.parts / TY_BLOCK_ROWS;
    for (int64_t part = first; part < end; part++) {
        own.ahead =
            ty_look_past_part(all->conv, part, own.parts, blocks * own.group_panels * all->conv->as.groups);
        ty_visit_part(all, part, own.parts, TY_BLOCK_ROWS, multiply_pixels, &own);
    }
}

static int count_workers(const ty_regions *all, int unit)
{
    int64_t units = ty_divide_up(all->result.batch * all->result.pixels, unit);
    return ty_workers_for(units, ty_conv_nanoseconds(all->conv) / (double)units);
}

static int64_t count_parts(const ty_regions *all, int workers)
{
    return ty_round_up(ty_divide_up(all->result.batch * all->result.pixels, TY_PIXELS_AT_ONCE * 3 / 4),
                       workers);
}

ty_status TY_SIMD(ty_convolve_directly)(const ty_regions *regions, ty_execution *execution)
{
    const ty_convolution *conv = regions->conv;
    job work = {regions, NULL, count_parts(regions, count_workers(regions, TY_BLOCK_ROWS)),
                ty_divide_up(regions->width, TY_BLOCK_COLUMNS),
                conv->weight.pixels * regions->depth * TY_BLOCK_COLUMNS};
    int64_t panels = work.group_panels * conv->as.groups;
    TY_TRY(
        ty_scratch(execution, (size_t)(panels * work.panel_floats) * sizeof(float), (void **)&work.packed));
    bool by_taps = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD && conv->weight.pixels > 1;
    int64_t items = by_taps ? conv->as.groups * conv->weight.pixels : panels;
    ty_parallel_for(items, 0.5 * (double)(panels * work.panel_floats) / (double)items,
                    by_taps ? pack_taps : pack_weights, &work);
    ty_parallel_for(work.parts, ty_conv_nanoseconds(conv) / (double)work.parts, convolve_parts, &work);
    return TY_OK;
}

/* ---- The weight's gradient. The roles change: a window's elements are rows, and pixels are summed. ---- */

enum { SUMMED_UNIT = 96, MOST_SUMMED = 288 };

/* Multiplies every element of the region's window by the block's b. */
static void add_to_window(ty_gemm_block block, const ty_region *area, int64_t stride,
                          ty_conv_lookahead *ahead)
{
    int64_t a_rows[TY_BLOCK_ROWS], c_rows[TY_BLOCK_ROWS], left = 0, at = 0;
    for (int i = 0; i < area->segment_count; i++)
        left += area->segments[i].depth;
    block.a_rows = a_rows;
    block.c_rows = c_rows;
    for (const ty_segment *s = area->segments; left > 0; left -= block.rows) {
        block.rows = ty_block_rows(left);
        for (int i = 0; i < block.rows; i++) {
            a_rows[i] = s->a + at;
            c_rows[i] = (s->b_row + at) * stride;
            if (++at == s->depth)
                s++, at = 0;
        }
        block.ahead = ty_unfinished(ahead->images);
        TY_SIMD(ty_multiply_block)(&block);
    }
}

static void sum_list(job *work, ty_pixels list)
{
    const ty_regions *all = work->regions;
    _Alignas(64) float panel[MOST_SUMMED * TY_BLOCK_COLUMNS];
    ty_segment lines[MOST_SUMMED];
    int middle = list.count / 2, count = 0;
    int64_t step =
        middle ? TY_MIN(list.source[middle] - list.source[middle - 1], list.source[1] - list.source[0]) : 0;
    for (int i = 0; i < list.count; i++)
        if (i && list.source[i] == list.source[i - 1] + step)
            lines[count - 1].depth++;
        else
            lines[count++] = (ty_segment){list.source[i], i, 1};
    for (int64_t j = 0; j < all->width; j += TY_BLOCK_COLUMNS) {
        int columns = (int)TY_MIN(TY_BLOCK_COLUMNS, all->width - j);
        for (int64_t i = 0; i < list.count; i++)
            TY_EACH (v, TY_BLOCK_VECTORS)
                if (v * TY_LANES < columns)
                    ty_store(panel + i * TY_BLOCK_COLUMNS + v * TY_LANES,
                             ty_load_up_to(all->result_data + list.result[i] + j + v * TY_LANES,
                                           columns - v * TY_LANES));
        ty_gemm_block block = {all->source_data,
                               panel,
                               step,
                               TY_BLOCK_COLUMNS,
                               .segments = lines,
                               count,
                               work->packed + j,
                               work->packed + j,
                               .alpha = 1,
                               .beta = 1,
                               .columns = (int)ty_round_up(columns, TY_LANES)};
        add_to_window(block, list.region, ty_round_up(all->width, TY_LANES), &work->ahead);
    }
}

static void sum_pixels(void *context, const ty_pixels *lists, int count)
{
    for (const ty_pixels *list = lists; list < lists + count; list++) {
        int most = list->count > MOST_SUMMED ? (list->count + 1) / 2 : MOST_SUMMED;
        for (int i = 0; i < list->count; i += most)
            sum_list(context, (ty_pixels){list->region, list->source + i, list->result + i,
                                          TY_MIN(most, list->count - i)});
    }
}

static void sum_share(void *context, int worker, int workers)
{
    job own = *(const job *)context;
    own.packed = memset(own.packed + worker * own.panel_floats, 0, (size_t)own.panel_floats * sizeof(float));
    for (int64_t part = own.parts / workers * worker; part < own.parts / workers * (worker + 1); part++) {
        own.ahead = ty_look_past_part(own.regions->conv, part, own.parts, 1);
        ty_visit_part(own.regions, part, own.parts, SUMMED_UNIT, sum_pixels, &own);
    }
}

ty_status TY_SIMD(ty_sum_weight_gradient)(const ty_regions *regions, ty_execution *execution)
{
    int workers = count_workers(regions, SUMMED_UNIT);
    int64_t stride = ty_round_up(regions->width, TY_LANES);
    job work = {regions, NULL, count_parts(regions, workers),
                .panel_floats = regions->conv->weight.pixels * regions->depth * stride};
    TY_TRY(
        ty_scratch(execution, (size_t)(workers * work.panel_floats) * sizeof(float), (void **)&work.packed));
    ty_parallel_shares(workers, sum_share, &work);
    ty_join_transposed_sums(regions->conv, work.packed, stride, workers);
    return TY_OK;
}
