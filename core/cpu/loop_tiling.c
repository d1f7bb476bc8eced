#include "cpu/loop_tiling.h"

#include "cpu/parallel.h"

#include <math.h>

#define SMALL_TILE (TY_TILE / 8)
#define LONG_ROW 24           /* from here on, an overlapping last strip wastes little */
#define TRANSPOSING_SIDE 64   /* the columns of a tile */
#define LARGEST_SCALE 3       /* that of TY_LARGEST_TILE */
#define TILE_BYTES (16 << 10) /* that the arrays of an enlarged tile may take */

/* The dimension that is innermost in an operand where the loop's own is not, or -1. */
static int transposed_dim(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    for (int i = 0; i < task->input_count + task->output_count; i++) {
        const ty_operand *operand = &task->operand[i];
        if (operand->kind != TY_MEMORY || operand->stride[loop->rank - 1] <= 1)
            continue;
        for (int d = 0; d < loop->rank - 1; d++)
            if (operand->stride[d] == 1 && loop->size[d] >= 8)
                return d;
    }
    return -1;
}

/* Puts that meet keep their order if the rows of a tile go to different slices. */
static bool separates_puts(const ty_tiling *tiling, const ty_program *program, int dim)
{
    for (int j = 0; j < program->output_count; j++)
        if (program->indirect_outputs >> j & 1 && !tiling->outputs[j].stride[dim])
            return false;
    return true;
}

/* Steps cost as much to start as to run on a small tile, so its rows may come from a longer dimension. */
static int longer_row_dim(const ty_tiling *tiling, const ty_program *program)
{
    int best = tiling->row_dim;
    int64_t columns = tiling->size[tiling->rank - 1];
    if (tiling->only_copies && columns <= 4 && tiling->size[best] >= TY_STRIP) /* vectors interleave those */
        return best;
    int64_t small = columns >= LONG_ROW && !ty_is_reduced(tiling, tiling->rank - 1)
                        ? TY_TILE / 2
                        : SMALL_TILE; /* long rows need no copy */
    for (int d = tiling->rank - 2; d >= 0 && tiling->size[best] * columns <= small; d--)
        if (tiling->size[d] >= 4 * tiling->size[best] && separates_puts(tiling, program, d))
            best = d;
    return best;
}

static bool has_dense_rows(const ty_task *task)
{
    for (int i = 0; i < task->input_count; i++)
        if (task->operand[i].kind == TY_MEMORY && task->operand[i].stride[task->as.loop.rank - 1] > 1)
            return false;
    return true;
}

static void cut_into_tiles(const ty_task *task, ty_tiling *tiling, int scale)
{
    const ty_program *program = task->as.loop.program;
    int last = tiling->rank - 1, capacity = TY_TILE << scale, widest = capacity;
    bool keeps_rows = false;
    tiling->row_dim = last - 1;
    if (tiling->reduced && !ty_is_reduced(tiling, last)) {
        while (!ty_is_reduced(tiling, tiling->row_dim))
            tiling->row_dim--;
        /* Tiles are as wide as keeps a short reduction within one. */
        int64_t depth = tiling->size[tiling->row_dim];
        bool is_whole = depth > 0 && depth < TY_SHORT_ROW && (program->stages > 1 || !has_dense_rows(task));
        while (depth > capacity / widest && (is_whole || widest > TY_TILE))
            widest /= 2;
    } else if (!tiling->reduced && last > 0 && !program->indirect_outputs) {
        int across = transposed_dim(task);
        if (across >= 0) {
            tiling->row_dim = across;
            widest = TY_MAX(TRANSPOSING_SIDE, (int)(capacity / tiling->size[across]) & -TY_STRIP);
            keeps_rows = true;
        }
    }
    if (last > 0 && widest > SMALL_TILE && tiling->size[last] > widest &&
        (tiling->size[last] - 1) % widest < TY_STRIP - 1)
        widest -= TY_STRIP; /* leaves a strip for the last tile */
    tiling->tile_columns = (int)TY_MAX(1, TY_MIN(tiling->size[last], widest));
    tiling->tile_rows = 1;
    if (tiling->row_dim < 0)
        return;
    if (!keeps_rows)
        tiling->row_dim = longer_row_dim(tiling, program);
    int rows = TY_MIN(capacity / tiling->tile_columns, TY_TILE), whole = rows;
    while (whole > 0 && whole * tiling->tile_columns % TY_STRIP) /* whole strips are used where they lie */
        whole--;
    int64_t available = TY_MAX(1, tiling->size[tiling->row_dim]);
    tiling->tile_rows = available <= rows ? (int)available : whole ? whole : rows;
}

static int variation_of(const ty_tiling *tiling, const ty_operand *operand, bool *within_group)
{
    int varies = 0;
    for (int d = 0; d < tiling->rank; d++)
        if (operand->stride[d] && (tiling->size[d] != 1 || !tiling->reduced)) {
            varies |= ty_axis_of(tiling, d);
            *within_group |= ty_is_reduced(tiling, d);
        }
    return varies;
}

static const ty_operand *operand_at(const ty_tiling *tiling, const ty_program *program, int i)
{
    return i < program->input_count ? &tiling->inputs[i] : &tiling->outputs[i - program->input_count];
}

static bool is_small(const ty_tiling *tiling, const ty_operand *position)
{
    double reach = fabs((double)position->offset);
    for (int d = 0; d < tiling->rank; d++)
        reach += fabs((double)position->stride[d] * (double)tiling->size[d]);
    return reach < 0x1p24;
}

/* As a part of complex numbers is. */
static bool is_every_other(const ty_tiling *tiling, const ty_operand *x)
{
    return x->stride[tiling->rank - 1] == 2 && tiling->tile_columns >= TY_STRIP &&
           (tiling->tile_rows == 1 || x->stride[tiling->row_dim] == 2L * tiling->tile_columns);
}

static void describe_dtypes(const ty_tiling *tiling, ty_plan_key *key)
{
    const ty_program *program = key->program;
    bool has_masks = false;
    for (int i = 0; i < program->input_count + program->output_count; i++) {
        const ty_operand *x = operand_at(tiling, program, i);
        ty_dtype dtype = x->kind == TY_MEMORY ? x->dtype : x->kind == TY_POSITION ? TY_INT64 : TY_NO_DTYPE;
        key->dtype[i] = (uint8_t)(x->kind == TY_POSITION && is_small(tiling, x) ? TY_SMALL_POSITION : dtype);
        has_masks |= dtype == TY_BOOL;
        if (i < program->input_count && ty_type_slot(dtype) > ty_type_slot(TY_INT64))
            key->lanes = (uint8_t)(ty_type_slot(dtype) > ty_type_slot(key->lanes) ? dtype : key->lanes);
    }
    key->lanes = key->lanes || !has_masks ? key->lanes : TY_UINT8;
    if (key->lanes && !ty_product(tiling->size, tiling->rank)) /* the extremes of nothing are int64's */
        key->lanes = TY_NO_DTYPE;
    for (int i = 0; i < program->input_count; i++) {
        const ty_operand *x = &tiling->inputs[i];
        if (key->dtype[i] == TY_FLOAT32 && !(program->indirect_inputs >> i & 1) && is_every_other(tiling, x))
            key->dtype[i] = TY_PAIRS;
        if (x->kind == TY_NUMBER && x->dtype == TY_INT64)
            key->dtype[i] = x->integer == 1                         ? TY_ONE
                            : ty_lanes_hold(key->lanes, x->integer) ? TY_SMALL_NUMBER
                                                                    : 0;
    }
}

static ty_row_kind row_kind_of(const ty_tiling *tiling)
{
    int64_t length = tiling->size[tiling->rank - 1];
    if (tiling->rank == 1 || length < TY_STRIP)
        return TY_SHORT_ROWS;
    if ((tiling->tile_columns | length) % TY_STRIP == 0)
        return TY_WHOLE_ROWS;
    int64_t in_last_tile = (length - 1) % tiling->tile_columns + 1;
    return tiling->tile_columns >= LONG_ROW && in_last_tile >= TY_STRIP ? TY_RAGGED_ROWS : TY_SHORT_ROWS;
}

void ty_describe_tiling(const ty_tiling *tiling, const ty_program *program, ty_plan_key *key)
{
    *key =
        (ty_plan_key){.program = program, .shape = tiling->tile_rows > 1 ? TY_ROWS | TY_COLUMNS : TY_COLUMNS};
    describe_dtypes(tiling, key);
    key->rows = (uint8_t)row_kind_of(tiling);
    key->is_wide = tiling->tile_columns > TY_TILE;
    for (int d = 0; d < tiling->rank; d++) {
        key->axes |= (uint8_t)ty_axis_of(tiling, d);
        if (ty_is_reduced(tiling, d)) {
            key->reduced |= (uint8_t)ty_axis_of(tiling, d);
            key->swept |= tiling->size[d] == 0 || tiling->size[d] > ty_step_along(tiling, d);
        }
    }
    for (int i = 0; i < program->input_count; i++) {
        bool within_group = false;
        if (program->read_inputs >> i & 1 && tiling->inputs[i].kind != TY_NUMBER)
            key->operand[i] = (uint8_t)variation_of(tiling, &tiling->inputs[i], &within_group);
    }
    for (int j = 0; j < program->output_count; j++) {
        const void *data = ty_operand_data(&tiling->outputs[j]);
        bool within_group = !tiling->reduced;
        if (tiling->reduced)
            variation_of(tiling, &tiling->outputs[j], &within_group);
        key->operand[program->input_count + j] = within_group ? 0 : TY_NOTE;
        for (int i = 0; i < program->input_count; i++)
            if (ty_operand_data(&tiling->inputs[i]) == data && key->operand[i] < TY_NOTE)
                key->operand[i] += (uint8_t)((j + 1) * TY_NOTE);
    }
}

static const ty_tile_plan *plan_tiles(const ty_task *task, ty_tiling *tiling, int scale)
{
    cut_into_tiles(task, tiling, scale);
    ty_plan_key key;
    ty_describe_tiling(tiling, task->as.loop.program, &key);
    key.scale = (uint8_t)(tiling->only_copies ? 0 : scale);
    return ty_plan_for(&key);
}

/* For each position of a tile, of the operands that cannot be used where they lie. */
static int bytes_copied(const ty_task *task, const ty_tiling *tiling, const ty_tile_plan *plan)
{
    int bytes = 0;
    for (int i = 0; i < task->input_count + task->output_count; i++) {
        const ty_operand *x = &task->operand[i];
        if (plan->key.dtype[i] == TY_PAIRS)
            continue;
        int64_t across = x->stride[tiling->rank - 1],
                down = tiling->tile_rows > 1 ? x->stride[tiling->row_dim] : 0;
        if (x->kind == TY_POSITION
                ? across && down
                : across > 1 || (across && down && down != tiling->tile_columns && plan->copied >> i & 1))
            bytes += x->kind == TY_POSITION ? 8 : (int)ty_dtype_size(x->dtype);
    }
    return bytes;
}

/* Each step takes some time to start, so a loop that keeps little in its workspace gets larger tiles. So does
 * one whose groups then fit a tile, since sweeps would repeat its work. */
const ty_tile_plan *ty_choose_tiles(const ty_task *task, ty_tiling *tiling)
{
    const ty_loop_parameters *loop = &task->as.loop;
    const ty_tile_plan *plan = plan_tiles(task, tiling, tiling->only_copies ? LARGEST_SCALE : 0);
    int64_t positions = ty_product(loop->size, loop->rank), group = 1;
    if (!plan || tiling->only_copies || positions <= TY_TILE || loop->program->indirect_outputs)
        return plan;
    for (int d = 0; d < loop->rank; d++)
        group *= ty_is_reduced(tiling, d) ? loop->size[d] : 1;
    unsigned last = 1U << (loop->rank - 1);
    bool fills_tile = loop->reduced == last || (loop->reduced == (last | last >> 1) && !plan->widens_rows);
    bool joins_sweeps = plan->key.swept && plan->passes > 3 && fills_tile && group <= TY_LARGEST_TILE;
    int scale = 0, copied = bytes_copied(task, tiling, plan);
    for (int64_t next = 2L * TY_TILE; scale < LARGEST_SCALE; scale++, next *= 2) {
        bool can_be_shared = plan->nanoseconds * (double)next < 1500 || positions >= 32 * next;
        bool pays =
            (plan->tile_bytes + copied) * next <= TILE_BYTES && can_be_shared && positions >= 2 * next;
        if (joins_sweeps ? next / 2 >= group : !pays)
            break;
    }
    for (; scale > 0; scale--) { /* more rows may need more of the workspace */
        ty_tiling larger = *tiling;
        const ty_tile_plan *other = plan_tiles(task, &larger, scale);
        if (other && !joins_sweeps &&
            (other->widens_rows > plan->widens_rows || bytes_copied(task, &larger, other) > copied))
            break;
        if (!other || joins_sweeps || (other->tile_bytes + copied) * (TY_TILE << scale) <= TILE_BYTES) {
            *tiling = larger;
            return other;
        }
    }
    return plan;
}
