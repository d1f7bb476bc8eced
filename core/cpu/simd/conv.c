/* Convolution and its input's gradient as matmuls that read the image where it lies.
 *
 * Pixels of the result are sorted into regions, within which the same taps of the window fall inside the
 * source. A region's matmul leaves the other taps out, so nothing is spent on padding or on the gaps that a
 * stride leaves in the gradient. */
#include "cpu/conv.h"

#include "cpu/parallel.h"
#include "cpu/simd/microkernel.h"

enum { MOST_RUNS = 64, MOST_SEGMENTS = 1 << 16, BLOCKS_AT_ONCE = 96 };

/* Along one dimension, result i reads source (i * up + tap * dilation - shift) / down, if that is whole. */
typedef struct {
    int64_t up, down, dilation, shift, taps, source_size, result_size;
} axis;

/* Results `first`, `first + down` and so on, which read the same taps. The first of them reads `source`
 * through `tap`. */
typedef struct {
    int64_t first, count, source, tap, taps, tap_step;
} run;

typedef struct {
    const run *runs[3];
    int64_t pixels; /* in the whole batch */
    ty_segment *segments;
    int segment_count;
} region;

typedef struct {
    const ty_convolution *conv;
    ty_image source, result;
    const float *source_data;
    float *result_data, *packed;
    axis axes[3];
    run runs[3][MOST_RUNS];
    region *regions;
    int64_t region_count, parts;
    int64_t depth, width; /* channels in one group of the source and of the result */
    int64_t group_panels, panel_floats;
} job;

/* ---- Regions ---- */

static axis axis_of(const ty_convolution *conv, int d)
{
    int64_t taps = conv->weight.size[d], dilation = conv->as.dilation[d], pad = conv->as.pad_before[d];
    if (conv->kernel == TY_KERNEL_CONV)
        return (axis){conv->as.stride[d], 1, dilation, pad, taps, conv->x.size[d], conv->y.size[d]};
    /* The gradient counts its taps from the window's other end. */
    return (axis){1,    conv->as.stride[d], dilation,       (taps - 1) * dilation - pad,
                  taps, conv->y.size[d],    conv->x.size[d]};
}

static run run_from(const axis *along, int64_t i)
{
    run found = {i, 1};
    for (int64_t tap = 0; tap < along->taps; tap++) {
        int64_t position = i * along->up + tap * along->dilation - along->shift;
        if (position < 0 || position >= along->source_size * along->down ||
            (along->down > 1 && position % along->down))
            continue;
        if (found.taps == 0)
            found = (run){i, 1, position / along->down, tap};
        else if (found.taps == 1)
            found.tap_step = tap - found.tap;
        found.taps++;
    }
    return found;
}

/* Returns how many there are, or 0 if too many. */
static int find_runs(const axis *along, run *runs)
{
    int count = 0;
    for (int64_t phase = 0; phase < TY_MIN(along->down, along->result_size); phase++)
        for (int64_t i = phase; i < along->result_size; i += along->down) {
            run next = run_from(along, i);
            if (i > phase && next.tap == runs[count - 1].tap && next.taps == runs[count - 1].taps)
                runs[count - 1].count++;
            else if (count == MOST_RUNS)
                return 0;
            else
                runs[count++] = next;
        }
    return count;
}

static void list_segments(const job *work, region *area)
{
    int64_t taps[3] = {area->runs[0]->taps, area->runs[1]->taps, area->runs[2]->taps}, at[3] = {0};
    ty_segment *last = NULL;
    for (int64_t left = taps[0] * taps[1] * taps[2]; left > 0; left--, ty_next_place(at, taps)) {
        int64_t pixel = 0, tap = 0;
        for (int d = 0; d < 3; d++) {
            const axis *along = &work->axes[d];
            int64_t moved = at[d] * area->runs[d]->tap_step;
            pixel = pixel * along->source_size + moved * along->dilation / along->down;
            tap = tap * along->taps + area->runs[d]->tap + moved;
        }
        ty_segment next = {pixel * work->source.channels, tap * work->depth, work->depth};
        if (last && last->a + last->depth == next.a && last->b_row + last->depth == next.b_row)
            last->depth += next.depth;
        else
            *(last = &area->segments[area->segment_count++]) = next;
    }
}

/* Leaves no regions if there would be too many. */
static ty_status find_regions(job *work, ty_execution *execution)
{
    int64_t runs[3], at[3] = {0}, taps = work->conv->weight.pixels;
    for (int d = 0; d < 3; d++) {
        work->axes[d] = axis_of(work->conv, d);
        runs[d] = find_runs(&work->axes[d], work->runs[d]);
    }
    int64_t count = runs[0] * runs[1] * runs[2];
    if (count == 0 || taps > MOST_SEGMENTS / count)
        return TY_OK;
    TY_TRY(ty_scratch(execution, (size_t)count * (sizeof(region) + (size_t)taps * sizeof(ty_segment)),
                      (void **)&work->regions));
    work->region_count = count;
    for (int64_t i = 0; i < count; i++, ty_next_place(at, runs)) {
        region *area = &work->regions[i];
        *area = (region){.pixels = work->result.batch,
                         .segments = (ty_segment *)(work->regions + count) + i * taps};
        for (int d = 0; d < 3; d++) {
            area->runs[d] = &work->runs[d][at[d]];
            area->pixels *= area->runs[d]->count;
        }
        list_segments(work, area);
    }
    return TY_OK;
}

/* ---- Matmuls ---- */

static void pack_panel(const job *work, int64_t panel)
{
    const ty_image *weight = &work->conv->weight;
    int64_t filter = weight->pixels * weight->channels, filters = weight->batch / work->conv->as.groups;
    const float *data =
        (const float *)work->conv->weight_data + panel / work->group_panels * filters * filter;
    float *to = work->packed + panel * work->panel_floats;
    int64_t column = panel % work->group_panels * TY_BLOCK_COLUMNS;
    int64_t columns = TY_MIN(TY_BLOCK_COLUMNS, work->width - column);
    if (work->conv->kernel == TY_KERNEL_CONV) {
        TY_SIMD(ty_pack_panels)(to, 0, &(ty_matrix){data + column * filter, 1, filter}, filter, columns);
        return;
    }
    for (int64_t tap = weight->pixels - 1; tap >= 0; tap--, to += filters * TY_BLOCK_COLUMNS) {
        ty_matrix slice = {data + tap * weight->channels + column, filter, 1};
        TY_SIMD(ty_pack_panels)(to, 0, &slice, filters, columns);
    }
}

static void pack_weights(void *work, int64_t first, int64_t end, int worker)
{
    (void)worker;
    for (int64_t panel = first; panel < end; panel++)
        pack_panel(work, panel);
}

/* Pixels of one region, as offsets in the source and in the result. */
typedef struct {
    const region *area;
    int64_t rows, source[TY_BLOCK_ROWS], result[TY_BLOCK_ROWS];
} block;

/* One panel of the weights at a time, so that it stays in the cache. */
static void multiply_blocks(const job *work, const block *blocks, int count)
{
    const float *bias = work->conv->bias;
    ty_gemm_block matmul = {.b = work->packed, .a_step = 1, .b_step = TY_BLOCK_COLUMNS, .alpha = 1};
    for (int64_t j = 0; j < work->result.channels; j += matmul.columns, matmul.b += work->panel_floats) {
        matmul.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, work->width - j % work->width);
        matmul.a = work->source_data + j / work->width * work->depth;
        matmul.c = work->result_data + j;
        matmul.bias = bias ? bias + j : NULL;
        for (const block *pixels = blocks; pixels < blocks + count; pixels++) {
            matmul.a_rows = pixels->source;
            matmul.c_rows = pixels->result;
            matmul.rows = (int)pixels->rows;
            matmul.segments = pixels->area->segments;
            matmul.segment_count = pixels->area->segment_count;
            TY_SIMD(ty_multiply_block)(&matmul);
        }
    }
}

/* Adds the region's pixels [first, end) to the `count` waiting blocks, and returns how many then wait. */
static int queue_pixels(const job *work, const region *area, int64_t first, int64_t end, block *blocks,
                        int count)
{
    int64_t size[3] = {area->runs[0]->count, area->runs[1]->count, area->runs[2]->count};
    int64_t source_step = work->axes[2].up * work->source.channels;
    int64_t result_step = work->axes[2].down * work->result.channels;
    block *open = NULL;
    while (first < end) {
        int64_t at[3], source = first / (size[0] * size[1] * size[2]), result = source;
        ty_place_of(first, size, at);
        for (int d = 0; d < 3; d++) {
            source = source * work->source.size[d] + area->runs[d]->source + at[d] * work->axes[d].up;
            result = result * work->result.size[d] + area->runs[d]->first + at[d] * work->axes[d].down;
        }
        int64_t length = TY_MIN(end - first, size[2] - at[2]);
        for (int64_t i = 0; i < length; i++) {
            if (!open || open->rows == TY_BLOCK_ROWS) {
                if (count == BLOCKS_AT_ONCE)
                    multiply_blocks(work, blocks, count);
                count %= BLOCKS_AT_ONCE;
                open = &blocks[count++];
                open->area = area;
                open->rows = 0;
            }
            open->source[open->rows] =
                area->segment_count ? source * work->source.channels + i * source_step : 0;
            open->result[open->rows++] = result * work->result.channels + i * result_step;
        }
        first += length;
    }
    return count;
}

/* A part is the same fraction of every region, and so covers neighbouring pixels. */
static void convolve_parts(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    block blocks[BLOCKS_AT_ONCE];
    for (int64_t part = first; part < end; part++) {
        int count = 0;
        for (const region *area = work->regions; area < work->regions + work->region_count; area++) {
            int64_t all = ty_divide_up(area->pixels, TY_BLOCK_ROWS);
            count = queue_pixels(work, area, all * part / work->parts * TY_BLOCK_ROWS,
                                 TY_MIN(area->pixels, all * (part + 1) / work->parts * TY_BLOCK_ROWS), blocks,
                                 count);
        }
        multiply_blocks(work, blocks, count);
    }
}

ty_status TY_SIMD(ty_convolve_directly)(const ty_convolution *conv, ty_execution *execution, bool *taken)
{
    job work = {conv, conv->x, conv->y, conv->x_data, conv->y_data};
    if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
        work = (job){conv, conv->y, conv->x, conv->y_data, conv->x_data};
    work.depth = work.source.channels / conv->as.groups;
    work.width = work.result.channels / conv->as.groups;
    TY_TRY(find_regions(&work, execution));
    *taken = work.region_count > 0;
    if (!*taken)
        return TY_OK;
    work.group_panels = ty_divide_up(work.width, TY_BLOCK_COLUMNS);
    int64_t panels = work.group_panels * conv->as.groups;
    work.panel_floats = conv->weight.pixels * work.depth * TY_BLOCK_COLUMNS;
    TY_TRY(
        ty_scratch(execution, (size_t)(panels * work.panel_floats) * sizeof(float), (void **)&work.packed));
    ty_parallel_for(panels, 0.5 * (double)work.panel_floats, pack_weights, &work);

    double nanoseconds = ty_conv_nanoseconds(conv);
    int64_t blocks = ty_divide_up(work.result.batch * work.result.pixels, TY_BLOCK_ROWS);
    work.parts = ty_round_up(ty_divide_up(blocks, BLOCKS_AT_ONCE * 3 / 4),
                             ty_workers_for(blocks, nanoseconds / (double)blocks));
    ty_parallel_for(work.parts, nanoseconds / (double)work.parts, convolve_parts, &work);
    return TY_OK;
}
