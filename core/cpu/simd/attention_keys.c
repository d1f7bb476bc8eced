/* Most masks only mark out a run of keys for each query. Reading them once, for all heads, lets the kernels
 * skip what lies outside that run, and the mask itself. */
#include "cpu/simd/attention_keys.h"

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

enum { LEAP = 64, SAMPLES = 4 };

static ty_key_span span_of_bools(const char *row, int64_t keys)
{
    const char *first = memchr(row, true, (size_t)keys);
    if (!first)
        return (ty_key_span){0, 0, true};
    const char *last = memrchr(row, true, (size_t)keys);
    return (ty_key_span){(int32_t)(first - row), (int32_t)(last - row + 1),
                         !memchr(first, false, (size_t)(last - first))};
}

/* Whether `count` floats have the same bits, which they do if each equals the next. */
static bool are_alike(const float *x, int64_t count)
{
    return memcmp((const char *)x, (const char *)(x + 1), (size_t)(count - 1) * sizeof *x) == 0;
}

static ty_key_span span_of_row(const ty_operand *mask, const void *row)
{
    int64_t from = 0, to = mask->size[3], step = mask->stride[3];
    if (mask->dtype == TY_BOOL && step == 1)
        return span_of_bools(row, to);
    const float *dense = step == 1 ? row : NULL;
    while (from < to && ty_bias_at(mask, row, (to - 1) * step) == -INFINITY)
        to -= dense && to >= LEAP && are_alike(dense + to - LEAP, LEAP) ? LEAP : 1;
    while (from < to && ty_bias_at(mask, row, from * step) == -INFINITY)
        from += dense && from + LEAP <= to && are_alike(dense + from, LEAP) ? LEAP : 1;
    int64_t key = from;
    while (key < to && ty_bias_at(mask, row, key * step) == 0)
        key += dense && key + LEAP <= to && are_alike(dense + key, LEAP) ? LEAP : 1;
    return (ty_key_span){(int32_t)from, (int32_t)to, key == to};
}

static void read_rows(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_visibility *all = context;
    const ty_operand *mask = &all->task->operand[TY_ATTENTION_MASK];
    for (int64_t row = first; row < end; row++) {
        int64_t at[3];
        for (int d = 0; d < 3; d++)
            at[d] = all->stride[d] ? row / all->stride[d] % mask->size[d] : 0;
        all->of_mask[row] = span_of_row(mask, ty_rows_from(mask, at[0], at[1], at[2]).data);
    }
}

ty_status TY_SIMD(ty_find_visibility)(const ty_task *task, ty_execution *execution, ty_visibility *out)
{
    const ty_operand *mask = &task->operand[TY_ATTENTION_MASK];
    *out = (ty_visibility){task};
    if (mask->kind != TY_ABSENT) {
        int64_t rows = 1;
        for (int d = 2; d >= 0; d--) {
            out->stride[d] = mask->stride[d] ? rows : 0;
            rows *= mask->stride[d] ? mask->size[d] : 1;
        }
        TY_TRY(ty_scratch(execution, (size_t)rows * sizeof(ty_key_span), (void **)&out->of_mask));
        ty_parallel_for(rows, 20 + 0.05 * (double)mask->size[3], read_rows, out);
    }
    const int64_t *size = task->operand[TY_ATTENTION_Q].size;
    out->typical = 1;
    for (int i = 1; i <= SAMPLES; i++) {
        ty_key_span seen = ty_keys_seen(out, (size[0] - 1) * i / SAMPLES, 0, (size[2] - 1) * i / SAMPLES);
        out->typical = TY_MAX(out->typical, seen.to - seen.from);
    }
    return TY_OK;
}
