/* Moves tiles between operands, of any dtype and strides, and dense arrays of an arithmetic type. */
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

static inline bool is_usable_in_place(const ty_operand *operand, const region *part, const ty_tile_step *step)
{
    return operand->dtype == step->type && is_dense(part) && part->rows * part->columns % TY_STRIP == 0;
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

static inline char *follow(ty_tile_cursor *cursor, const ty_tile_step *step, char *data)
{
    ty_streams *ahead = &cursor->ahead;
    if (!cursor->tiling->outgrows_cache || step->rerun != TY_EVERYTHING ||
        step->shape != cursor->plan->key.shape || step->type != TY_FLOAT32 ||
        ahead->count == TY_COUNT(ahead->start))
        return data;
    const char *later = data + 2 * ty_count_in(cursor, step->shape) * sizeof(float);
    for (int i = 0; i < ahead->count; i++)
        if (ahead->start[i] == later)
            return data;
    ahead->start[ahead->count++] = later;
    return data;
}

void *ty_output_tile(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    const ty_operand *output = &cursor->tiling->outputs[step->output];
    region part = region_of(cursor, output, step->shape);
    return is_usable_in_place(output, &part, step) ? follow(cursor, step, address_of(output, part.first))
                                                   : NULL;
}

static inline void pick(char *to, const char *row, int64_t stride, const int64_t *offset, int count,
                        size_t size)
{
    for (int j = 0; j < count; j++)
        copy_element(to + (size_t)j * size, row + (j * stride + offset[j]) * (int64_t)size, size);
}

/* Copies a region's elements as they are, moved by `offsets` if given. A position is its own element. */
static void collect(char *to, const ty_operand *input, const region *part, const ty_grid *offsets)
{
    size_t size = input->kind == TY_POSITION ? sizeof(int64_t) : ty_dtype_size(input->dtype);
    if (input->kind == TY_MEMORY && !offsets) {
        ty_grid from = {address_of(input, part->first), part->row_stride, part->column_stride};
        ty_tile.move(&(ty_grid){to, part->columns, 1}, &from, part->rows, part->columns, size);
        return;
    }
    for (int i = 0; i < part->rows; i++, to += (size_t)part->columns * size) {
        int64_t first = part->first + i * part->row_stride, stride = part->column_stride;
        if (input->kind == TY_POSITION && !offsets) {
            ty_tile.count_from((int64_t *)to, first, stride, part->columns);
        } else if (input->kind == TY_POSITION) {
            for (int j = 0; j < part->columns; j++)
                ((int64_t *)to)[j] = first + j * stride + ty_integer_at(offsets, i, j);
        } else if (!offsets->column_stride) {
            ty_grid row = {address_of(input, first + ty_integer_at(offsets, i, 0)), 0, stride};
            ty_tile.move(&(ty_grid){to, 0, 1}, &row, 1, part->columns, size);
        } else {
            const char *row = address_of(input, first);
            const int64_t *offset = (const int64_t *)offsets->data + i * offsets->row_stride;
            if (size == sizeof(float))
                pick(to, row, stride, offset, part->columns, sizeof(float));
            else
                pick(to, row, stride, offset, part->columns, size);
        }
    }
}

static ty_strips read_region(ty_tile_cursor *cursor, const ty_tile_step *step, const region *part,
                             const ty_grid *offsets)
{
    _Alignas(64) char raw[TY_TILE * 8];
    const ty_operand *input = &cursor->tiling->inputs[step->instruction->index];
    ty_dtype dtype = input->kind == TY_POSITION ? TY_INT64 : input->dtype;
    ty_converter *convert = ty_tile.load[dtype][ty_type_slot(step->type)];
    char *result = ty_result_place(cursor, step);
    size_t count = ty_count_in(cursor, step->shape);
    if (input->kind == TY_NUMBER) {
        convert(raw, &input->integer, 1);
        ty_tile.spread(result = cursor->workspace + step->home, raw, 1, (int)count,
                       ty_dtype_size(step->type));
    } else if (input->kind == TY_MEMORY && !offsets && is_dense(part)) {
        convert(result, address_of(input, part->first), count);
    } else if (dtype == step->type) {
        collect(result, input, part, offsets);
    } else {
        collect(raw, input, part, offsets);
        convert(result, raw, count);
    }
    return ty_padded(cursor, step, result);
}

void ty_load_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    const ty_operand *input = &cursor->tiling->inputs[step->instruction->index];
    region part = region_of(cursor, input, step->shape);
    if (input->kind == TY_MEMORY && !step->must_copy && is_usable_in_place(input, &part, step))
        *value = (ty_strips){follow(cursor, step, address_of(input, part.first)), SIZE_MAX};
    else
        *value = read_region(cursor, step, &part, NULL);
}

void ty_gather_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value)
{
    region part = region_of(cursor, &cursor->tiling->inputs[step->instruction->index], step->shape);
    ty_grid offsets = ty_value_grid(cursor, step->a);
    *value = read_region(cursor, step, &part, &offsets);
}

/* The value that a write takes, in the output's dtype; `buffer` holds it if it had another. */
static ty_grid as_stored(const ty_tile_cursor *cursor, const ty_tile_step *step, ty_dtype dtype, char *buffer)
{
    const ty_tile_step *source = &cursor->plan->steps[step->a];
    ty_grid value = ty_value_grid(cursor, step->a);
    if (dtype != source->type) {
        ty_tile.store[dtype][ty_type_slot(source->type)](buffer, value.data,
                                                         ty_count_in(cursor, source->shape));
        value.data = buffer;
    }
    return value;
}

void ty_store_tile(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    _Alignas(64) char buffer[TY_TILE * 8];
    const ty_operand *output = &cursor->tiling->outputs[step->instruction->index];
    const ty_tile_step *source = &cursor->plan->steps[step->a];
    region part = region_of(cursor, output, step->shape);
    char *target = address_of(output, part.first);
    const void *data = cursor->values[step->a].data;
    if (data == target && source->shape == step->shape)
        return;
    if (source->shape == step->shape && is_dense(&part)) {
        ty_tile.store[output->dtype][ty_type_slot(source->type)](target, data,
                                                                 ty_count_in(cursor, step->shape));
        return;
    }
    ty_grid value = as_stored(cursor, step, output->dtype, buffer);
    ty_tile.move(&(ty_grid){target, part.row_stride, part.column_stride}, &value, part.rows, part.columns,
                 ty_dtype_size(output->dtype));
}

/* Adds `count` values, which are one repeated if `stride` is 0, to neighbouring elements. */
static void add_run(char *target, ty_dtype dtype, const char *values, int64_t stride, int type, int count)
{
    _Alignas(64) char old[(TY_TILE + TY_STRIP) * 8], added[(TY_TILE + TY_STRIP) * 8];
    int slot = ty_type_slot(type);
    ty_arithmetic *add = ty_tile.arithmetic[TY_ADD][slot];
    ty_strips sum = {target, SIZE_MAX}, term = {values, SIZE_MAX};
    if ((int)dtype == type && stride && count % TY_STRIP == 0) {
        add(target, &sum, &term, &sum, (size_t)count);
        return;
    }
    size_t size = ty_dtype_size(type);
    memset(old + (size_t)count * size, 0, TY_STRIP * size);
    memset(added + (size_t)count * size, 0, TY_STRIP * size);
    ty_tile.load[dtype][slot](old, target, (size_t)count);
    ty_tile.move(&(ty_grid){added, 0, 1}, &(ty_grid){(char *)values, 0, stride}, 1, count, size);
    sum.data = old;
    add(old, &sum, &(ty_strips){added, SIZE_MAX}, &sum, (size_t)count);
    ty_tile.store[dtype][slot](target, old, (size_t)count);
}

static inline void add_element(char *target, ty_dtype dtype, const char *value, int type)
{
    if ((int)dtype != type)
        add_run(target, dtype, value, 1, type, 1);
    else if (type == TY_FLOAT32)
        *(float *)target += *(const float *)value;
    else if (type == TY_FLOAT64)
        *(double *)target += *(const double *)value;
    else
        *(uint64_t *)target += *(const uint64_t *)value;
}

static void put_floats(float *row, int64_t stride, const float *values, const int64_t *offsets, int count,
                       bool adding)
{
    for (int j = 0; j < count; j++) {
        float *target = row + j * stride + offsets[j];
        *target = adding ? *target + values[j] : values[j];
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define COMBINE_ROW(T, combined) \
    for (int j = 0; j < part->columns; j++) { \
        T *target = (T *)row + j * part->column_stride + ty_integer_at(offsets, i, j); \
        T a = *target, b = ((const T *)values->data)[i * values->row_stride + j * values->column_stride]; \
        *target = (T)(combined); \
    }
#define COMBINE_AS(T, Factor) \
    if (opcode == TY_PUT_MUL) \
        COMBINE_ROW(T, (Factor)a *(Factor)b) \
    else if (opcode == TY_PUT_MAX) \
        COMBINE_ROW(T, a != a ? a : a > b ? a : b) \
    else \
        COMBINE_ROW(T, a != a ? a : a < b ? a : b)
// NOLINTEND(bugprone-macro-parentheses)

// NOLINTNEXTLINE(readability-function-cognitive-complexity): nine plain loops
static void combine_rows(int opcode, const ty_operand *output, const region *part, const ty_grid *values,
                         const ty_grid *offsets)
{
    for (int i = 0; i < part->rows; i++) {
        char *row = address_of(output, part->first + i * part->row_stride);
        if (output->dtype == TY_FLOAT32) {
            COMBINE_AS(float, float)
        } else if (output->dtype == TY_FLOAT64) {
            COMBINE_AS(double, double)
        } else {
            COMBINE_AS(int64_t, uint64_t)
        }
    }
}

void ty_put_tile(const ty_tile_cursor *cursor, const ty_tile_step *step)
{
    _Alignas(64) char buffer[TY_TILE * 8];
    const ty_operand *output = &cursor->tiling->outputs[step->instruction->index];
    bool adding = step->instruction->opcode == TY_PUT_ADD;
    int type = adding ? cursor->plan->steps[step->a].type : (int)output->dtype;
    region part = region_of(cursor, output, step->shape);
    ty_grid values = as_stored(cursor, step, type, buffer), offsets = ty_value_grid(cursor, step->b);
    if (step->instruction->opcode > TY_PUT_ADD) {
        combine_rows(step->instruction->opcode, output, &part, &values, &offsets);
        return;
    }
    int64_t size = (int64_t)ty_dtype_size(type);
    bool whole_rows = !offsets.column_stride && part.column_stride == 1 && part.columns >= TY_STRIP;
    bool plain_floats =
        type == TY_FLOAT32 && output->dtype == TY_FLOAT32 && values.column_stride && offsets.column_stride;
    for (int i = 0; plain_floats && i < part.rows; i++)
        put_floats((float *)address_of(output, part.first + i * part.row_stride), part.column_stride,
                   (const float *)values.data + i * values.row_stride,
                   (const int64_t *)offsets.data + i * offsets.row_stride, part.columns, adding);
    for (int i = 0; !plain_floats && i < part.rows; i++) {
        for (int j = 0; j < (whole_rows ? 1 : part.columns); j++) {
            char *value = values.data + (i * values.row_stride + j * values.column_stride) * size;
            char *target = address_of(output, part.first + i * part.row_stride + j * part.column_stride +
                                                  ty_integer_at(&offsets, i, j));
            if (whole_rows && adding)
                add_run(target, output->dtype, value, values.column_stride, type, part.columns);
            else if (whole_rows)
                ty_tile.move(&(ty_grid){target, 0, 1}, &(ty_grid){value, 0, values.column_stride}, 1,
                             part.columns, (size_t)size);
            else if (adding)
                add_element(target, output->dtype, value, type);
            else
                copy_element(target, value, (size_t)size);
        }
    }
}
