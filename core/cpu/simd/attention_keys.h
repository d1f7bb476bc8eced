/* Which keys a query sees, and how the attention kernels read them. */
#ifndef TY_CPU_SIMD_ATTENTION_KEYS_H
#define TY_CPU_SIMD_ATTENTION_KEYS_H

#include "backend/task.h"
#include "cpu/gemm.h"
#include "cpu/tile_kernels.h"

#include <math.h>

/* No key outside [from, to) is seen. If `plain`, the mask neither hides nor shifts any inside. */
typedef struct {
    int32_t from, to;
    bool plain;
} ty_key_span;

typedef struct {
    const ty_task *task;
    ty_key_span *of_mask; /* one for each distinct row of the mask, if there is one */
    int64_t stride[3];    /* among those */
    int64_t typical;      /* roughly how many keys a query sees, and at least 1 */
} ty_visibility;

ty_status TY_SIMD(ty_find_visibility)(const ty_task *task, ty_execution *execution, ty_visibility *out);

/* An operand [batch, heads, positions, width] from one position of one head on. */
static inline ty_matrix ty_rows_from(const ty_operand *x, int64_t batch, int64_t head, int64_t position)
{
    int64_t offset = batch * x->stride[0] + head * x->stride[1] + position * x->stride[2];
    return (ty_matrix){ty_element_after(ty_operand_data(x), offset, x->dtype),
                       x->size[2] > 1 ? x->stride[2] : x->size[3], 1};
}

static inline ty_key_span ty_keys_seen(const ty_visibility *all, int64_t batch, int64_t head, int64_t query)
{
    const ty_operand *x = all->task->operand;
    const ty_attention_parameters *how = &all->task->as.attention;
    int64_t keys = x[TY_ATTENTION_K].size[2], from = 0, to = how->causal ? query + how->diagonal + 1 : keys;
    if (x[TY_ATTENTION_FIRST].kind) {
        const int64_t *first = ty_rows_from(&x[TY_ATTENTION_FIRST], batch, head, query).data;
        from = TY_MIN(TY_MAX(*first, how->origin) - how->origin, keys);
    }
    if (x[TY_ATTENTION_LAST].kind) {
        const int64_t *last = ty_rows_from(&x[TY_ATTENTION_LAST], batch, head, query).data;
        to = TY_MIN(to, TY_MIN(TY_MAX(*last, -1), keys) - how->origin + 1);
    }
    ty_key_span span = {0, (int32_t)keys, true};
    if (all->of_mask)
        span = all->of_mask[batch * all->stride[0] + head * all->stride[1] + query * all->stride[2]];
    return (ty_key_span){(int32_t)TY_MAX(from, span.from), (int32_t)TY_MAX(TY_MIN(to, span.to), 0),
                         span.plain};
}

/* What the mask adds to a score. */
static inline float ty_bias_at(const ty_operand *mask, const void *data, int64_t at)
{
    static const float of_bool[] = {-INFINITY, 0};
    return mask->dtype == TY_BOOL ? of_bool[((const bool *)data)[at]] : ((const float *)data)[at];
}

/* The first `count` rows of `rows`, which are of x, as float32: themselves, or a dense copy in `room`. */
static inline ty_matrix ty_as_floats(const ty_operand *x, ty_matrix rows, int64_t count, float *room)
{
    if (x->dtype == TY_FLOAT32)
        return rows;
    int64_t width = x->size[3], together = rows.row_stride == width ? count : 1;
    for (int64_t i = 0; i < count; i += together)
        ty_tile.load[x->dtype][ty_type_slot(TY_FLOAT32)](
            room + i * width, ty_element_after(rows.data, i * rows.row_stride, x->dtype),
            (size_t)(together * width));
    return (ty_matrix){room, width, 1};
}

static inline void ty_write_log_sum(float *terms, float top, float total)
{
    terms[0] = total == 0 ? 0 : top;
    terms[1] = total == 0 ? 0 : logf(total);
}

#endif
