/* SORT. Values become unsigned keys with the same order, so that one routine serves every dtype. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <math.h>
#include <string.h>

#define SIGN (UINT64_C(1) << 63)
#define FEW 48 /* up to here, insertion beats a radix sort */

typedef struct {
    uint64_t key;
    int64_t position;
} entry;

static inline uint64_t key_of(const void *row, int64_t i, ty_dtype dtype)
{
    if (dtype == TY_INT64)
        return ((const uint64_t *)row)[i] ^ SIGN;
    double value = dtype == TY_FLOAT32 ? ((const float *)row)[i] : ((const double *)row)[i];
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? UINT64_MAX : value < 0 ? -bits : bits | SIGN;
}

/* Inserts into a sorted list of at most `room` entries, after its equals. */
static inline void insert(entry *list, int64_t count, int64_t room, entry added)
{
    if (count >= room && added.key >= list[room - 1].key)
        return;
    int64_t at = TY_MIN(count, room - 1);
    for (; at > 0 && list[at - 1].key > added.key; at--)
        list[at] = list[at - 1];
    list[at] = added;
}

/* Sorts a byte at a time, and returns whichever of the two arrays holds the result. */
static entry *radix_sort(entry *list, entry *spare, int64_t count)
{
    uint64_t differing = 0;
    for (int64_t i = 0; i < count; i++)
        differing |= list[i].key ^ list[0].key;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 255))
            continue;
        int64_t next[257] = {0};
        for (int64_t i = 0; i < count; i++)
            next[(list[i].key >> shift & 255) + 1]++;
        for (int digit = 0; digit < 256; digit++)
            next[digit + 1] += next[digit];
        for (int64_t i = 0; i < count; i++)
            spare[next[list[i].key >> shift & 255]++] = list[i];
        entry *sorted = spare;
        spare = list;
        list = sorted;
    }
    return list;
}

typedef struct {
    const ty_task *task;
    int64_t length, kept, room;
    entry *lists; /* `room` entries for each worker */
} job;

static const entry *sort_row(const job *work, const void *row, entry *list)
{
    ty_dtype dtype = work->task->operand[0].dtype;
    uint64_t flip = work->task->as.sort.descending ? UINT64_MAX : 0;
    bool few = work->kept <= FEW;
    for (int64_t i = 0; i < work->length; i++) {
        entry next = {key_of(row, i, dtype) ^ flip, i};
        if (few)
            insert(list, i, work->kept, next);
        else
            list[i] = next;
    }
    return few ? list : radix_sort(list, list + work->length, work->length);
}

static void sort_rows(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    const ty_operand *operand = work->task->operand;
    int64_t size = (int64_t)ty_dtype_size(operand[0].dtype);
    char *values = ty_operand_data(&operand[1]);
    int64_t *positions = ty_operand_data(&operand[2]);
    for (int64_t r = first; r < end; r++) {
        const char *row = (const char *)ty_operand_data(&operand[0]) + r * work->length * size;
        const entry *sorted = sort_row(work, row, work->lists + worker * work->room);
        for (int64_t i = 0; values && i < work->kept; i++)
            memcpy(values + (r * work->kept + i) * size, row + sorted[i].position * size, (size_t)size);
        for (int64_t i = 0; positions && i < work->kept; i++)
            positions[r * work->kept + i] = sorted[i].position + work->task->as.sort.origin;
    }
}

ty_status ty_cpu_sort(const ty_task *task, ty_execution *execution)
{
    int64_t rows = task->operand[0].size[0];
    job work = {task, task->operand[0].size[1], task->operand[task->operand[1].kind ? 1 : 2].size[1]};
    work.room = work.kept <= FEW ? FEW : 2 * work.length;
    double cost = (double)work.length * (work.kept <= FEW ? 4 : 20);
    void *lists = NULL;
    TY_TRY(ty_scratch(execution, (size_t)(ty_workers_for(rows, cost) * work.room) * sizeof(entry), &lists));
    work.lists = lists;
    ty_parallel_for(rows, cost, sort_rows, &work);
    return TY_OK;
}
