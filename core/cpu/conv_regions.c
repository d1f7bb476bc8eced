#include "cpu/conv_regions.h"

#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

enum { MOST_SEGMENTS = 1 << 16, LISTS_AT_ONCE = 96 };

static ty_conv_axis axis_of(const ty_convolution *conv, int d)
{
    int64_t taps = conv->weight.size[d], dilation = conv->as.dilation[d], pad = conv->as.pad_before[d];
    if (conv->kernel != TY_KERNEL_CONV_INPUT_GRAD)
        return (ty_conv_axis){conv->as.stride[d], 1, dilation, pad, taps, conv->x.size[d], conv->y.size[d]};
    /* The gradient counts its taps from the window's other end. */
    return (ty_conv_axis){1,    conv->as.stride[d], dilation,       (taps - 1) * dilation - pad,
                          taps, conv->y.size[d],    conv->x.size[d]};
}

static ty_conv_run run_from(const ty_conv_axis *along, int64_t i)
{
    ty_conv_run found = {i, 1};
    for (int64_t tap = 0; tap < along->taps; tap++) {
        int64_t position = i * along->up + tap * along->dilation - along->shift;
        if (position < 0 || position >= along->source_size * along->down ||
            (along->down > 1 && position % along->down))
            continue;
        if (found.taps == 0)
            found = (ty_conv_run){i, 1, position / along->down, tap};
        else if (found.taps == 1)
            found.tap_step = tap - found.tap;
        found.taps++;
    }
    return found;
}

/* Returns how many there are, or 0 if too many. */
static int find_runs(const ty_conv_axis *along, ty_conv_run *runs)
{
    int count = 0;
    for (int64_t phase = 0; phase < TY_MIN(along->down, along->result_size); phase++)
        for (int64_t i = phase; i < along->result_size; i += along->down) {
            ty_conv_run next = run_from(along, i);
            if (i > phase && next.tap == runs[count - 1].tap && next.taps == runs[count - 1].taps)
                runs[count - 1].count++;
            else if (count == TY_MOST_RUNS)
                return 0;
            else
                runs[count++] = next;
        }
    return count;
}

static void list_segments(const ty_regions *all, ty_region *area)
{
    int64_t taps[3] = {area->runs[0]->taps, area->runs[1]->taps, area->runs[2]->taps}, at[3] = {0};
    ty_segment *last = NULL;
    for (int64_t left = taps[0] * taps[1] * taps[2]; left > 0; left--, ty_next_place(at, taps)) {
        int64_t pixel = 0, tap = 0;
        for (int d = 0; d < 3; d++) {
            const ty_conv_axis *along = &all->axes[d];
            int64_t moved = at[d] * area->runs[d]->tap_step;
            pixel = pixel * along->source_size + moved * along->dilation / along->down;
            tap = tap * along->taps + area->runs[d]->tap + moved;
        }
        ty_segment next = {pixel * all->source.channels, tap * all->depth, all->depth};
        if (last && last->a + last->depth == next.a && last->b_row + last->depth == next.b_row)
            last->depth += next.depth;
        else
            *(last = &area->segments[area->segment_count++]) = next;
    }
}

ty_status ty_find_regions(const ty_convolution *conv, ty_execution *execution, ty_regions *out)
{
    bool back = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    out->conv = conv;
    out->source = back ? conv->y : conv->x;
    out->result = back ? conv->x : conv->y;
    out->source_data = back ? conv->y_data : conv->x_data;
    out->result_data = back ? conv->x_data : conv->y_data;
    out->depth = out->source.channels / conv->as.groups;
    out->width = out->result.channels / conv->as.groups;
    out->count = 0;
    int64_t runs[3], at[3] = {0}, taps = conv->weight.pixels;
    for (int d = 0; d < 3; d++) {
        out->axes[d] = axis_of(conv, d);
        runs[d] = find_runs(&out->axes[d], out->runs[d]);
    }
    int64_t count = runs[0] * runs[1] * runs[2];
    if (count == 0 || taps > MOST_SEGMENTS / count)
        return TY_OK;
    TY_TRY(ty_scratch(execution, (size_t)count * (sizeof(ty_region) + (size_t)taps * sizeof(ty_segment)),
                      (void **)&out->each));
    out->count = count;
    for (int64_t i = 0; i < count; i++, ty_next_place(at, runs)) {
        ty_region *area = &out->each[i];
        *area = (ty_region){.pixels = out->result.batch,
                            .segments = (ty_segment *)(out->each + count) + i * taps};
        for (int d = 0; d < 3; d++) {
            area->runs[d] = &out->runs[d][at[d]];
            area->pixels *= area->runs[d]->count;
        }
        list_segments(out, area);
    }
    return TY_OK;
}

static void list_pixels(const ty_regions *all, const ty_region *area, int64_t first, int64_t count,
                        int64_t *sources, int64_t *results)
{
    int64_t size[3] = {area->runs[0]->count, area->runs[1]->count, area->runs[2]->count}, at[3];
    int64_t source_channels = area->segment_count ? all->source.channels : 0, channels = all->result.channels;
    int64_t image = first / (size[0] * size[1] * size[2]), up = all->axes[2].up, down = all->axes[2].down;
    ty_place_of(first, size, at);
    for (int64_t done = 0; done < count;) {
        int64_t source = image, result = image, length = TY_MIN(count - done, size[2] - at[2]);
        for (int d = 0; d < 3; d++) {
            source = source * all->source.size[d] + area->runs[d]->source + at[d] * all->axes[d].up;
            result = result * all->result.size[d] + area->runs[d]->first + at[d] * all->axes[d].down;
        }
        for (int64_t i = 0; i < length; i++, done++) {
            sources[done] = (source + i * up) * source_channels;
            results[done] = (result + i * down) * channels;
        }
        at[2] = size[2] - 1;
        ty_next_place(at, size);
        image += !at[0] && !at[1];
    }
}

void ty_visit_part(const ty_regions *regions, int64_t part, int64_t parts, int unit, ty_pixels_visitor *visit,
                   void *context)
{
    int64_t source[TY_PIXELS_AT_ONCE], result[TY_PIXELS_AT_ONCE];
    ty_pixels lists[LISTS_AT_ONCE];
    int count = 0, used = 0;
    for (const ty_region *area = regions->each; area < regions->each + regions->count; area++) {
        /* Staggered, so that the last part does not get all the small regions. */
        int64_t units = ty_divide_up(area->pixels, unit), shift = (area - regions->each) % parts;
        int64_t first = (units * part + shift) / parts * unit;
        int64_t end = TY_MIN(area->pixels, (units * (part + 1) + shift) / parts * unit);
        while (first < end) {
            int pixels = (int)TY_MIN(end - first, TY_PIXELS_AT_ONCE - used);
            list_pixels(regions, area, first, pixels, source + used, result + used);
            lists[count++] = (ty_pixels){area, source + used, result + used, pixels};
            first += pixels;
            used += (int)ty_round_up(pixels, unit);
            if (used == TY_PIXELS_AT_ONCE || count == LISTS_AT_ONCE) {
                visit(context, lists, count);
                count = used = 0;
            }
        }
    }
    visit(context, lists, count);
}

typedef struct {
    const ty_convolution *conv;
    float *sums;
    int64_t stride, filter;
    int terms;
} transposed_sums;

static void join_rows(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const transposed_sums *all = context;
    int64_t row = first * TY_STRIP, rows = TY_MIN(end * TY_STRIP, all->filter) - row;
    float *sums = all->sums + row * all->stride;
    for (int other = 1; other < all->terms; other++)
        ty_add_elements(sums, sums + other * all->filter * all->stride, rows * all->stride, TY_FLOAT32);
    ty_tile.move(&(ty_grid){(char *)((float *)all->conv->weight_data + row), all->filter, 1},
                 &(ty_grid){(char *)sums, 1, all->stride}, (int)all->conv->y.channels, (int)rows,
                 sizeof(float));
}

void ty_join_transposed_sums(const ty_convolution *conv, float *sums, int64_t stride, int workers)
{
    int64_t filter = conv->weight.pixels * conv->weight.channels;
    ty_parallel_for(ty_divide_up(filter, TY_STRIP), 0.3 * TY_STRIP * (double)(stride * workers), join_rows,
                    &(transposed_sums){conv, sums, stride, filter, workers});
}
