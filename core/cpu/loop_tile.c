#include "cpu/loop_tile.h"

#include <math.h>
#include <string.h>

#define SHORTEST_RUN 8

static ty_dtype widest_type(const ty_tile_step *step)
{
    return step->type == TY_INT64 ? TY_INT64 : TY_FLOAT64;
}

static ty_strips constant(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    char *home = cursor->workspace + step->home;
    ty_tile.load[widest_type(step)][ty_type_slot(step->type)](home, &step->instruction->integer, 1);
    return ty_padded(cursor, step, home);
}

static ty_strips widen(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    ty_grid source = ty_value_grid(cursor, step->a);
    char *home = cursor->workspace + step->home;
    int columns = cursor->columns;
    size_t size = ty_dtype_size(step->type);
    if (step->has_gaps)
        return (ty_strips){source.data, SIZE_MAX, -columns * (int64_t)size};
    if (!source.column_stride)
        ty_tile.spread(home, source.data, cursor->rows, columns, size);
    else if (columns >= ty_strip_of(step->type) && !(columns & (columns - 1)))
        return (ty_strips){source.data, (size_t)columns - 1};
    else
        ty_tile.move(&(ty_grid){home, columns, 1}, &source, cursor->rows, columns, size);
    return ty_padded(cursor, step, home);
}

/* One of the two has a type slot, and conversions among those that both have are loads. */
static void convert_array(void *to, int to_dtype, const void *from, int from_dtype, size_t count)
{
    int slot = ty_type_slot(to_dtype);
    ty_converter *load = slot < 0 ? NULL : ty_tile.load[from_dtype][slot];
    (load ? load : ty_tile.store[to_dtype][ty_type_slot(from_dtype)])(to, from, count);
}

static ty_strips convert(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    char *result = ty_result_place(cursor, step);
    convert_array(result, step->type, cursor->values[step->a].data, cursor->plan->steps[step->a].type,
                  ty_count_in(cursor, step->shape));
    return ty_padded(cursor, step, result);
}

static ty_strips narrow(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    _Alignas(64) char narrowed[TY_TILE * 8];
    char *result = ty_result_place(cursor, step);
    size_t count = ty_count_in(cursor, step->shape), size = ty_dtype_size(step->type);
    for (size_t i = 0; i < count; i += TY_TILE) {
        const char *source = (const char *)cursor->values[step->a].data + i * size;
        convert_array(narrowed, step->instruction->index, source, step->type, TY_MIN(count - i, TY_TILE));
        convert_array(result + i * size, step->type, narrowed, step->instruction->index,
                      TY_MIN(count - i, TY_TILE));
    }
    return ty_padded(cursor, step, result);
}

static ty_strips check(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    ty_grid ok = ty_value_grid(cursor, step->a), value = ty_value_grid(cursor, step->b),
            limit = ty_value_grid(cursor, step->c);
    int64_t *home = (int64_t *)(cursor->workspace + step->home);
    if (cursor->plan->steps[step->a].shape == step->shape) {
        int64_t least = INT64_MAX;
        size_t count = ty_count_in(cursor, step->shape);
        ty_tile.reduce_each_row[TY_REDUCE_MIN - TY_REDUCE_SUM][ty_type_slot(TY_INT64)](&least, ok.data, 0, 1,
                                                                                       (int)count);
        if (least > 0)
            return ty_padded(cursor, step, memmove(home, ok.data, count * sizeof *home));
    }
    int rows = ty_rows_in(cursor, step->shape), columns = ty_columns_in(cursor, step->shape);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) {
            home[i * columns + j] = ty_integer_at(&ok, i, j);
            if (!home[i * columns + j] && !cursor->failed.fault)
                cursor->failed = (ty_failed_check){step->instruction->index, ty_integer_at(&value, i, j),
                                                   ty_integer_at(&limit, i, j)};
        }
    return ty_padded(cursor, step, (char *)home);
}

static ty_strips place(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_strips *given = &cursor->values[step->a], *sizes = &cursor->values[step->b];
    int64_t *home = (int64_t *)(cursor->workspace + step->home);
    size_t count = ty_count_in(cursor, step->shape);
    ty_fault fault = step->instruction->index;
    bool are_inside =
        ty_tile.place(home, given, sizes, &cursor->values[step->c], fault == TY_FAULT_POSITION, count);
    for (size_t i = 0; !are_inside && i < count && !cursor->failed.fault; i++) {
        int64_t size = ((const int64_t *)sizes->data)[i & sizes->mask];
        if (home[i] < 0 || home[i] >= size)
            cursor->failed = (ty_failed_check){fault, ((const int64_t *)given->data)[i & given->mask], size};
    }
    return ty_padded(cursor, step, (char *)home);
}

static ty_strips find_runs(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const int64_t *offset = cursor->values[step->a].data;
    ty_run_of_columns *first = (ty_run_of_columns *)(cursor->workspace + step->home), *run = first;
    for (int start = 0, end = 1; start < cursor->columns; start = end++) {
        while (end < cursor->columns && (uint64_t)offset[end] - (uint64_t)offset[end - 1] == 1)
            end++;
        if (end - start >= SHORTEST_RUN)
            *run++ = (ty_run_of_columns){start, end};
    }
    *run = (ty_run_of_columns){cursor->columns, cursor->columns};
    return (ty_strips){first, SIZE_MAX};
}

/* ---- Reductions ---- */

static int reduction_of(const ty_tile_step *step)
{
    return step->instruction->opcode - TY_REDUCE_SUM;
}

static ty_dtype total_type(const ty_tile_step *step)
{
    return step->instruction->opcode >= TY_REDUCE_MAX ? step->type : widest_type(step);
}

static void clear_totals(const ty_tile_step *step, void *totals, size_t count)
{
    static const float floats[] = {0, 1, -INFINITY, INFINITY};
    static const double doubles[] = {0, 1, -INFINITY, INFINITY};
    int which = reduction_of(step), type = total_type(step);
    int64_t largest =
        type == TY_INT64 || ty_is_float(type) ? INT64_MAX : (int64_t)ty_traits_of(type)->largest;
    /* A narrow integer is the first bytes of one of these. */
    const int64_t integers[] = {0, 1, ty_traits_of(type)->is_signed ? -largest - 1 : 0, largest};
    const void *identity[] = {&floats[which], &doubles[which], &integers[which]};
    ty_tile.spread(totals, identity[TY_MIN(ty_type_slot(type), 2)], 1, (int)count, ty_dtype_size(type));
}

static void begin_reduction(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    clear_totals(step, cursor->workspace + step->totals, ty_count_in(cursor, step->shape));
}

static ty_reducer *joiner_of(const ty_tile_step *step)
{
    return ty_tile.reduce_each_column[reduction_of(step)][ty_type_slot(total_type(step))];
}

/* Narrow rows are taken a strip of them at a time, as one row that fills whole vectors. */
static void reduce_columns(const ty_tile_step *step, int type, void *totals, const ty_grid *x, int rows,
                           int columns)
{
    ty_reducer *fold = ty_tile.reduce_each_column[reduction_of(step)][ty_type_slot(type)];
    int strips = columns < TY_STRIP ? rows / TY_STRIP : 0, done = strips * TY_STRIP;
    if (strips) {
        _Alignas(64) char wide[TY_STRIP * TY_STRIP * 8];
        clear_totals(step, wide, (size_t)columns * TY_STRIP);
        fold(wide, x->data, x->row_stride * TY_STRIP, strips, columns * TY_STRIP);
        for (int half = TY_STRIP / 2; half > 0; half /= 2)
            joiner_of(step)(wide, wide + (size_t)(half * columns) * ty_dtype_size(total_type(step)), 0, 1,
                            half * columns);
        joiner_of(step)(totals, wide, 0, 1, columns);
    }
    fold(totals, x->data + (size_t)(done * columns) * ty_dtype_size(type), x->row_stride, rows - done,
         columns);
}

/* To one total, or to one for each position. Rows that adjoin are taken as one. */
static void reduce_runs(const ty_tile_step *step, int type, char *totals, const ty_grid *x, int rows,
                        int columns)
{
    if (x->row_stride == columns)
        columns *= rows, rows = 1;
    ty_reducer *fold = (step->shape ? ty_tile.reduce_each_column
                                    : ty_tile.reduce_each_row)[reduction_of(step)][ty_type_slot(type)];
    size_t totals_a_row = step->shape ? (size_t)columns * ty_dtype_size(total_type(step)) : 0;
    for (int i = 0; i < rows; i++, totals += totals_a_row)
        fold(totals, x->data + i * x->row_stride * (int64_t)ty_dtype_size(type), 0, 1, columns);
}

static void finish_reduction(ty_tile_cursor *cursor, const ty_tile_step *step, const void *totals)
{
    char *home = cursor->workspace + step->home;
    size_t count = ty_count_in(cursor, step->shape);
    if (total_type(step) == step->type && totals == cursor->workspace + step->totals)
        home = cursor->workspace + step->totals;
    else if (total_type(step) == step->type)
        memcpy(home, totals, count * ty_dtype_size(step->type));
    else
        convert_array(home, step->type, totals, total_type(step), count);
    cursor->values[step - cursor->plan->steps] = ty_padded(cursor, step, home);
}

static void reduce(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    void *totals = cursor->workspace + step->totals;
    ty_grid x = ty_value_grid(cursor, step->a);
    int type = cursor->plan->steps[step->a].type;
    if (!cursor->plan->key.swept)
        begin_reduction(cursor, step);
    if (step->multiplies)
        ty_tile.dot_each_row(totals, (const float *)x.data, cursor->values[step->b].data,
                             ty_rows_in(cursor, step->shape),
                             cursor->columns * (step->shape ? 1 : cursor->rows));
    else if (step->shape == TY_COLUMNS)
        reduce_columns(step, type, totals, &x, cursor->rows, cursor->columns);
    else if (step->shape == TY_ROWS)
        ty_tile.reduce_each_row[reduction_of(step)][ty_type_slot(type)](totals, x.data, x.row_stride,
                                                                        cursor->rows, cursor->columns);
    else
        reduce_runs(step, type, totals, &x, cursor->rows, cursor->columns);
    if (!cursor->plan->key.swept)
        finish_reduction(cursor, step, totals);
}

void ty_begin_reductions(ty_tile_cursor *cursor, int pass)
{
    const ty_tile_plan *plan = cursor->plan;
    for (int s = plan->pass_start[pass]; s < plan->pass_start[pass + 1]; s++)
        if (plan->steps[s].kind == TY_STEP_REDUCE)
            begin_reduction(cursor, &plan->steps[s]);
}

void ty_finish_reductions(ty_tile_cursor *cursor, int pass, const char *first, int workers)
{
    const ty_tile_plan *plan = cursor->plan;
    for (int s = plan->pass_start[pass]; s < plan->pass_start[pass + 1]; s++) {
        const ty_tile_step *step = &plan->steps[s];
        if (step->kind != TY_STEP_REDUCE)
            continue;
        if (workers == 1) {
            finish_reduction(cursor, step, cursor->workspace + step->totals);
            continue;
        }
        _Alignas(64) char totals[TY_LARGEST_TILE * 8];
        size_t count = ty_count_in(cursor, step->shape);
        memcpy(totals, first + step->totals, count * ty_dtype_size(total_type(step)));
        for (size_t worker = 1; worker < (size_t)workers; worker++)
            joiner_of(step)(totals, first + worker * plan->workspace_bytes + step->totals, 0, 1, (int)count);
        finish_reduction(cursor, step, totals);
    }
}

static void run_rare_step(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    switch (step->kind) {
    case TY_STEP_CONSTANT: *value = constant(cursor, step); break;
    case TY_STEP_LOAD_AT: ty_gather_tile(cursor, step, value); break;
    case TY_STEP_RUNS: *value = find_runs(cursor, step); break;
    case TY_STEP_WIDEN: *value = widen(cursor, step); break;
    case TY_STEP_CHECK: *value = check(cursor, step); break;
    case TY_STEP_PLACE: *value = place(cursor, step); break;
    case TY_STEP_REDUCE: reduce(cursor, step); break;
    case TY_STEP_PUT: ty_put_tile(cursor, step); break;
    case TY_STEP_NARROW: *value = narrow(cursor, step); break;
    default: *value = convert(cursor, step); break;
    }
}

static void run_chain(ty_tile_cursor *cursor, const ty_tile_step *links, ty_strips *results, size_t count)
{
    for (int k = 0; k < links->links; k++)
        if (!links[k].is_inner)
            ty_place_link(cursor, &links[k], &results[k]);
    bool is_ragged = cursor->plan->key.rows == TY_RAGGED_ROWS;
    links->chain(cursor->values, is_ragged ? count : (count + TY_STRIP - 1) & -(size_t)TY_STRIP,
                 &cursor->row_length);
    for (int k = 0; is_ragged && k < links->links; k++)
        if (!links[k].is_inner && !links[k].has_gaps)
            ty_padded(cursor, &links[k], (char *)results[k].data);
}

void ty_run_pass(ty_tile_cursor *cursor, int pass, int moved)
{
    const ty_tile_plan *plan = cursor->plan;
    ty_strips *values = cursor->values;
    const size_t counts[] = {TY_STRIP, (size_t)cursor->columns, (size_t)cursor->rows,
                             (size_t)cursor->rows * (size_t)cursor->columns};
    for (int s = plan->pass_start[pass], end = plan->pass_start[pass + 1]; s < end && !cursor->failed.fault;
         s++) {
        const ty_tile_step *step = &plan->steps[s];
        if (pass && !(step->rerun & moved))
            continue;
        if (step->links) {
            run_chain(cursor, step, &values[s], counts[step->shape]);
            s += step->links - 1;
        } else if (step->kind == TY_STEP_ARITHMETIC) {
            void *result = ty_result_place(cursor, step);
            step->kernel(result, &values[step->a], &values[step->b], &values[step->c], counts[step->shape]);
            values[s] = (ty_strips){result, step->shape ? SIZE_MAX : 0};
        } else if (step->kind == TY_STEP_LOAD) {
            ty_load_tile(cursor, step, &values[s]);
        } else if (step->kind == TY_STEP_STORE) {
            if (s + 1 < end && step[1].kind == TY_STEP_STORE && ty_store_pair(cursor, step))
                s++;
            else
                ty_store_tile(cursor, step);
        } else {
            run_rare_step(cursor, step, &values[s]);
        }
    }
}
