/* Moves tiles between operands, of any strides, and dense arrays. */
#include "cpu/loop_tile.h"

#include <string.h>

/* The part of an operand that a step covers. */
typedef struct {
    int64_t first, row_stride, column_stride;
    int rows, columns;
} region;

static inline region region_of(const ty_tile_cursor *cursor, const ty_operand *operand, int shape)
{
    const ty_tiling *tiling = cursor->tiling;
    region part = {operand->offset, shape & TY_ROWS ? operand->stride[tiling->row_dim] : 0,
                   operand->stride[tiling->rank - 1], ty_rows_in(cursor, shape),
                   ty_columns_in(cursor, shape)};
    for (int d = 0; d < tiling->rank; d++)
        part.first += cursor->at[d] * operand->stride[d];
    return part;
}

static inline char *address_of(const ty_operand *operand, int64_t element)
{
    return (char *)operand->storage->data + element * (int64_t)ty_dtype_size(operand->dtype);
}

static inline bool is_dense(const region *part)
{
    return (part->columns == 1 || part->column_stride == 1) &&
           (part->rows == 1 || part->row_stride == part->columns);
}

static inline bool is_usable_in_place(const region *part, const ty_tile_step *step)
{
    return is_dense(part) && !(part->rows * part->columns & (ty_strip_of(step->type) - 1));
}

/* The last strip may run on into whatever follows, since nothing comes of those. */
static inline bool is_readable_in_place(const ty_operand *input, const region *part, const ty_tile_step *step)
{
    int64_t end = part->first + (int64_t)part->rows * part->columns + ty_strip_of(step->type);
    return is_usable_in_place(part, step) ||
           (is_dense(part) && part->columns > 1 &&
            (size_t)end * ty_dtype_size(step->type) <= input->storage->bytes);
}

static inline void copy_element(char *to, const char *from, size_t size)
{
    switch (size) { /* a constant size makes memcpy one instruction */
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    case 2: memcpy(to, from, 2); break;
    default: *to = *from; break;
    }
}

void *ty_output_tile(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_operand *output = &cursor->tiling->outputs[step->output];
    region part = region_of(cursor, output, step->shape);
    return is_usable_in_place(&part, step) ? address_of(output, part.first) : NULL;
}

static inline ty_strips rows_in_place(const ty_operand *operand, const region *part)
{
    int64_t gap = part->rows > 1 ? part->row_stride - part->columns : 0;
    return (ty_strips){address_of(operand, part->first), SIZE_MAX,
                       gap * (int64_t)ty_dtype_size(operand->dtype)};
}

void ty_place_link(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    *value = (ty_strips){cursor->workspace + step->home, SIZE_MAX};
    if (step->output < 0)
        return;
    const ty_operand *output = &cursor->tiling->outputs[step->output];
    region part = region_of(cursor, output, step->shape);
    if (step->has_gaps ? part.column_stride == 1 : is_usable_in_place(&part, step))
        *value = rows_in_place(output, &part);
}

/* Copies a region's elements as they are, moved by `offsets` if given. A position is its own element. */
static void collect(const ty_grid *to, const ty_operand *input, const region *part, const ty_offsets *offsets)
{
    if (input->kind == TY_MEMORY) {
        size_t size = ty_dtype_size(input->dtype);
        ty_grid from = {address_of(input, part->first), part->row_stride, part->column_stride};
        if (offsets)
            ty_tile.pick(to, &from, offsets, part->rows, part->columns, size);
        else if (part->rows * part->columns == 1)
            copy_element(to->data, from.data, size);
        else
            ty_tile.move(to, &from, part->rows, part->columns, size);
        return;
    }
    int64_t *row = (int64_t *)to->data;
    if (part->columns == 1 && !offsets) {
        ty_tile.count_from(row, part->first, part->row_stride, part->rows);
        return;
    }
    for (int i = 0; i < part->rows; i++, row += to->row_stride) {
        ty_tile.count_from(row, part->first + i * part->row_stride, part->column_stride, part->columns);
        for (int j = 0; offsets && j < part->columns; j++)
            row[j] += ty_integer_at(&offsets->grid, i, j) + (offsets->starts ? offsets->starts[i] : 0);
    }
}

static ty_strips read_region(ty_tile_cursor *cursor, const ty_tile_step *step, const region *part)
{
    const ty_operand *input = &cursor->tiling->inputs[step->instruction->index];
    char *result = input->kind == TY_NUMBER ? cursor->workspace + step->home : ty_result_place(cursor, step);
    if (input->kind == TY_NUMBER) {
        ty_tile.load[input->dtype][ty_type_slot(step->type)](result, &input->integer, 1);
        ty_tile.spread(result, result, 1, (int)ty_count_in(cursor, step->shape), ty_dtype_size(step->type));
    } else {
        collect(&(ty_grid){result, part->columns, 1}, input, part, NULL);
    }
    return ty_padded(cursor, step, result);
}

static ty_strips load_pairs(ty_tile_cursor *cursor, const ty_tile_step *step, const ty_operand *input,
                            const region *part)
{
    int64_t end = part->first + 2 * ((int64_t)part->rows * part->columns + TY_STRIP);
    ty_grid from = {address_of(input, part->first), part->row_stride, part->column_stride};
    if (!step->must_copy && (part->rows == 1 || part->row_stride == 2L * part->columns) &&
        (size_t)end * sizeof(float) <= input->storage->bytes)
        return (ty_strips){from.data, SIZE_MAX};
    char *home = cursor->workspace + step->home;
    ty_tile.move(&(ty_grid){home, 2L * part->columns, 2}, &from, part->rows, part->columns, sizeof(float));
    return ty_padded(cursor, step, home);
}

void ty_load_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    const ty_operand *input = &cursor->tiling->inputs[step->instruction->index];
    region part = region_of(cursor, input, step->shape);
    if (step->type == TY_PAIRS)
        *value = load_pairs(cursor, step, input, &part);
    else if (input->kind == TY_MEMORY && !step->must_copy &&
             (step->has_gaps ? part.column_stride == 1 : is_readable_in_place(input, &part, step)))
        *value = rows_in_place(input, &part);
    else
        *value = read_region(cursor, step, &part);
}

static ty_offsets offsets_of(const ty_tile_cursor *cursor, const ty_tile_step *step, int offsets,
                             const region *part)
{
    bool has_runs = cursor->plan->steps[step->c].kind == TY_STEP_RUNS && !part->column_stride;
    return (ty_offsets){ty_value_grid(cursor, offsets), has_runs ? cursor->values[step->c].data : NULL};
}

void ty_gather_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    const ty_operand *input = &cursor->tiling->inputs[step->instruction->index];
    region part = region_of(cursor, input, step->shape);
    ty_offsets offsets = offsets_of(cursor, step, step->a, &part);
    if (input->kind == TY_NUMBER) {
        *value = read_region(cursor, step, &part);
        return;
    }
    ty_place_link(cursor, step, value);
    ty_grid to = ty_value_grid(cursor, (int)(step - cursor->plan->steps));
    const int64_t *starts = cursor->values[step->b].data;
    if (step->b != step->a && cursor->plan->steps[step->b].shape)
        offsets.starts = starts;
    else if (step->b != step->a)
        part.first += *starts;
    collect(&to, input, &part, &offsets);
    if (!step->has_gaps)
        *value = ty_padded(cursor, step, (char *)value->data);
}

void ty_store_tile(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_operand *output = &cursor->tiling->outputs[step->instruction->index];
    region part = region_of(cursor, output, step->shape);
    ty_grid target = {address_of(output, part.first), part.row_stride, part.column_stride};
    ty_grid value = ty_value_grid(cursor, step->a);
    if (!step->shape)
        copy_element(target.data, value.data, ty_dtype_size(output->dtype));
    else if (value.data != target.data || cursor->plan->steps[step->a].shape != step->shape)
        ty_tile.move(&target, &value, part.rows, part.columns, ty_dtype_size(output->dtype));
}

bool ty_store_pair(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_operand *first = &cursor->tiling->outputs[step[0].instruction->index],
                     *second = &cursor->tiling->outputs[step[1].instruction->index];
    const ty_tile_step *steps = cursor->plan->steps;
    int shape = cursor->plan->key.shape;
    if (first->storage != second->storage || first->dtype != second->dtype ||
        steps[step[0].a].shape != shape || steps[step[1].a].shape != shape || step[0].shape != shape ||
        step[1].shape != shape || cursor->values[step[0].a].gap || cursor->values[step[1].a].gap)
        return false;
    region part = region_of(cursor, first, shape), other = region_of(cursor, second, shape);
    if (other.first != part.first + 1 || part.column_stride != 2 || other.column_stride != 2 ||
        (part.rows > 1 && (part.row_stride != 2L * part.columns || other.row_stride != part.row_stride)))
        return false;
    int64_t size = (int64_t)ty_dtype_size(first->dtype);
    const char *early = cursor->values[step[0].a].data, *late = cursor->values[step[1].a].data;
    ty_grid both = {(char *)early, 1, (int64_t)((uintptr_t)late - (uintptr_t)early) / size};
    ty_tile.move(&(ty_grid){address_of(first, part.first), 2, 1}, &both, part.rows * part.columns, 2,
                 (size_t)size);
    return true;
}

void ty_copy_tile(const ty_tile_cursor *cursor)
{
    const ty_operand *input = cursor->tiling->inputs, *output = cursor->tiling->outputs;
    int shape = cursor->plan->key.shape;
    region from = region_of(cursor, input, shape), to = region_of(cursor, output, shape);
    ty_grid source = {address_of(input, from.first), from.row_stride, from.column_stride};
    ty_grid target = {address_of(output, to.first), to.row_stride, to.column_stride};
    if (memcmp(&source, &target, sizeof source) != 0)
        ty_tile.move(&target, &source, to.rows, to.columns, ty_dtype_size(output->dtype));
}

/* Adds `count` values, which are one repeated if `stride` is 0, to neighbouring elements of another type. */
static void add_run(char *target, ty_dtype dtype, const char *values, int64_t stride, int type, int count)
{
    _Alignas(64) char old[(TY_TILE + TY_STRIP) * 8], added[(TY_TILE + TY_STRIP) * 8];
    int slot = ty_type_slot(type);
    ty_arithmetic *add = ty_tile.arithmetic[TY_ADD][slot];
    ty_strips sum = {old, SIZE_MAX};
    size_t size = ty_dtype_size(type);
    memset(old + (size_t)count * size, 0, TY_STRIP * size);
    memset(added + (size_t)count * size, 0, TY_STRIP * size);
    ty_tile.load[dtype][slot](old, target, (size_t)count);
    ty_tile.move(&(ty_grid){added, 0, 1}, &(ty_grid){(char *)values, 0, stride}, 1, count, size);
    add(old, &sum, &(ty_strips){added, SIZE_MAX}, &sum, (size_t)count);
    ty_tile.store[dtype][slot](target, old, (size_t)count);
}

void ty_put_tile(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_operand *output = &cursor->tiling->outputs[step->instruction->index];
    int opcode = step->instruction->opcode;
    int type = opcode == TY_PUT_ADD ? cursor->plan->steps[step->a].type : (int)output->dtype;
    int64_t size = (int64_t)ty_dtype_size(type);
    region part = region_of(cursor, output, step->shape);
    ty_grid values = ty_value_grid(cursor, step->a);
    ty_offsets offsets = offsets_of(cursor, step, step->b, &part);
    if (opcode != TY_PUT_ADD || (type == (int)output->dtype && type == (int)ty_math_dtype(output->dtype))) {
        ty_putter *put = opcode == TY_PUT ? ty_tile.put[__builtin_ctzll((uint64_t)size)]
                                          : ty_tile.combine[opcode - TY_PUT_ADD][ty_type_slot(type)];
        put(&(ty_grid){address_of(output, part.first), part.row_stride, part.column_stride}, &values,
            &offsets, part.rows, part.columns);
        return;
    }
    int run = !offsets.grid.column_stride && part.column_stride == 1 ? part.columns : 1;
    for (int i = 0; i < part.rows; i++)
        for (int j = 0; j < part.columns; j += run) {
            char *value = values.data + (i * values.row_stride + j * values.column_stride) * size;
            char *target = address_of(output, part.first + i * part.row_stride + j * part.column_stride +
                                                  ty_integer_at(&offsets.grid, i, j));
            add_run(target, output->dtype, value, values.column_stride, type, run);
        }
}
