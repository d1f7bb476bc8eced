/* SORT. Values become unsigned keys with the same order, so that one routine serves every dtype. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/ranks.h"
#include "cpu/tile_kernels.h"

#include <string.h>

#define SIGN (UINT64_C(1) << 63)
#define FEW 20          /* up to here, insertion beats buckets */
#define MOST_RANKED 256 /* with the widest vectors */
#define MOST_BITS 11

typedef struct {
    uint64_t key;
    int64_t position;
} entry;

/* Every NaN comes just after infinity. The sign is too random for a branch. */
static inline uint64_t signed_key(uint64_t magnitude, uint64_t is_negative, uint64_t infinity)
{
    return SIGN + (magnitude > infinity ? infinity + 1 : (magnitude ^ -is_negative) + is_negative);
}

static inline uint64_t key_of(const void *row, int64_t i, ty_dtype dtype)
{
    if (dtype == TY_INT64)
        return ((const uint64_t *)row)[i] ^ SIGN;
    if (dtype == TY_FLOAT32) { /* with its short exponent, the leading bits tell more */
        uint32_t bits;
        memcpy(&bits, (const float *)row + i, sizeof bits);
        return signed_key(bits & INT32_MAX, bits >> 31, 0x7f800000);
    }
    uint64_t bits;
    memcpy(&bits, (const double *)row + i, sizeof bits);
    return signed_key(bits & ~SIGN, bits >> 63, 0x7ff0000000000000);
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

/* Ranks the entries by the leading bits of their range, and then by their places. Insertion settles the rest.
 */
static void sort_by_ranks(entry *list, entry *spare, int count, uint64_t least, uint64_t most)
{
    int32_t keys[MOST_RANKED + TY_RANKED_TOGETHER], ranks[MOST_RANKED];
    int shift = TY_MAX(0, 64 - __builtin_clzll(most - least) - 23);
    for (int i = 0; i < count; i++)
        keys[i] = (int32_t)((list[i].key - least) >> shift) * MOST_RANKED + i;
    memset(keys + count, 0, TY_RANKED_TOGETHER * sizeof *keys);
    TY_SIMD_BEST(ty_rank_keys)(ranks, keys, count);
    for (int i = 0; i < count; i++)
        spare[ranks[i]] = list[i];
    for (int i = 0; i < count; i++)
        insert(list, i, count, spare[i]);
}

/* Deals the entries into about as many buckets by the leading bits of their range, and sorts the large
 * buckets in the same way. Insertion then moves nothing far. Only the places from `from` up to `to` are set.
 */
static void bucket_sort(entry *list, entry *spare, int64_t count, int64_t from,
                        int64_t to) // NOLINT(misc-no-recursion): 11 levels at most
{
    uint64_t least = UINT64_MAX, most = 0;
    for (int64_t i = 0; i < count; i++)
        least = TY_MIN(least, list[i].key), most = TY_MAX(most, list[i].key);
    if (least >= most)
        return;
    int bits = TY_MIN(MOST_BITS, 64 - __builtin_clzll((uint64_t)count));
    int shift = TY_MAX(0, 64 - __builtin_clzll(most - least) - bits);
    if (shift && count <= MOST_RANKED >> TY_MIN(TY_ISA_AVX512 - ty_cpu_isa(), 2)) {
        sort_by_ranks(list, spare, (int)count, least, most);
        return;
    }
    int64_t buckets = (int64_t)((most - least) >> shift) + 1, next[(1 << MOST_BITS) + 1], fullest = 0;
    memset(next, 0, (size_t)(buckets + 1) * sizeof *next);
    for (int64_t i = 0; i < count; i++)
        next[((list[i].key - least) >> shift) + 1]++;
    for (int64_t b = 0; b < buckets; b++)
        fullest = TY_MAX(fullest, next[b + 1]), next[b + 1] += next[b];
    for (int64_t i = 0; i < count; i++)
        spare[next[(list[i].key - least) >> shift]++] = list[i];
    int64_t low = 0, high = buckets - 1; /* the buckets of those places */
    while (next[low] <= from)
        low++;
    while (high > low && next[high - 1] >= to)
        high--;
    int64_t start = low ? next[low - 1] : 0;
    if (low == high && shift && next[low] - start > FEW) {
        bucket_sort(spare + start, list + start, next[low] - start, from - start, to - start);
        memcpy(list + from, spare + from, (size_t)(to - from) * sizeof *list);
        return;
    }
    for (int64_t b = low, first = start; shift && fullest > FEW && b <= high; first = next[b++])
        if (next[b] - first > FEW)
            bucket_sort(spare + first, list + first, next[b] - first, 0, next[b] - first);
    for (int64_t i = start; i < next[high]; i++)
        insert(list + start, i - start, count, spare[i]);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* The first position from i on whose element may precede the one at `rival`. */
#define NEXT_CANDIDATE(name, T, follows) \
    static int64_t name##_##T(const void *row, int64_t i, int64_t length, int64_t rival) \
    { \
        const T *x = row, bound = x[rival]; \
        for (; i + 16 <= length; i += 16) { \
            int lost = 0; \
            for (int j = 0; j < 16; j++) \
                lost += x[i + j] follows bound; \
            if (lost < 16) \
                break; \
        } \
        while (i < length && x[i] follows bound) \
            i++; \
        return i; \
    }
#define BOTH_WAYS(T) NEXT_CANDIDATE(next_smaller, T, >=) NEXT_CANDIDATE(next_larger, T, <=)
BOTH_WAYS(float)
BOTH_WAYS(double)
BOTH_WAYS(int64_t)
// NOLINTEND(bugprone-macro-parentheses)

static int64_t (*const next_candidates[2][3])(const void *, int64_t, int64_t, int64_t) = {
    {next_smaller_float, next_smaller_double, next_smaller_int64_t},
    {next_larger_float, next_larger_double, next_larger_int64_t}};

/* ---- Long rows of integers ---- */

#define FEWEST_FOR_DIGITS 256
#define MOST_IN_CACHE (1 << 17)

/* Puts in order words whose leading bits are equal by their whole keys. */
static void settle_ties(uint64_t *words, int64_t count, const int64_t *row, uint64_t flip, entry *list)
{
    for (int64_t i = 0; i < count; i++) {
        entry next = {(uint64_t)row[(uint32_t)words[i]] ^ flip, (uint32_t)words[i]};
        if (count <= FEW)
            insert(list, i, count, next);
        else
            list[i] = next;
    }
    if (count > FEW)
        bucket_sort(list, list + count, count, 0, count);
    for (int64_t i = 0; i < count; i++)
        words[i] = (words[i] & ~(uint64_t)UINT32_MAX) | (uint64_t)list[i].position;
}

/* Deals the words to `to` by the bits from `low` on, given how many have each value. Leaves there the ends.
 */
static void deal(uint64_t *to, const uint64_t *from, int64_t count, int low, int width, uint32_t *next)
{
    uint32_t mask = (1U << width) - 1;
    for (uint32_t b = 0, start = 0; b <= mask; b++)
        start += next[b], next[b] = start - next[b];
    for (int64_t i = 0; i < count; i++)
        to[next[from[i] >> low & mask]++] = from[i];
}

/* Sorts by two digits of `width` bits at the foot of the upper half, which takes no branch that is hard to
 * foresee. */
static void sort_by_two_digits(uint64_t *words, uint64_t *spare, int64_t count, int width)
{
    uint32_t next[2][1 << MOST_BITS], mask = (1U << width) - 1;
    memset(next[0], 0, (mask + 1) * sizeof **next);
    memset(next[1], 0, (mask + 1) * sizeof **next);
    for (int64_t i = 0; i < count; i++)
        next[0][words[i] >> 32 & mask]++, next[1][words[i] >> (32 + width) & mask]++;
    deal(spare, words, count, 32, width, next[0]);
    deal(words, spare, count, 32 + width, width, next[1]);
}

/* A word holds an element's position, under enough leading bits of its key that few evenly spread keys share
 * them. A long row is first cut by the highest of those into parts that fit the cache. `list` has room for
 * twice `count` entries. */
static void order_by_digits(int64_t *order, const int64_t *row, int64_t count, uint64_t flip, int64_t origin,
                            entry *list)
{
    uint64_t least = UINT64_MAX, most = 0;
    int64_t extremes[] = {INT64_MAX, INT64_MIN};
    for (int64_t i = 0; i < count; i += TY_LARGEST_TILE)
        for (int k = 0; k < 2; k++)
            ty_tile.reduce_each_row[TY_REDUCE_MIN - k - TY_REDUCE_SUM][ty_type_slot(TY_INT64)](
                &extremes[k], row + i, 0, 1, (int)TY_MIN(count - i, TY_LARGEST_TILE));
    for (int k = 0; k < 2; k++)
        least = TY_MIN(least, (uint64_t)extremes[k] ^ flip),
        most = TY_MAX(most, (uint64_t)extremes[k] ^ flip);
    int spread = 64 - __builtin_clzll((most - least) | 1);
    int length = 64 - __builtin_clzll((uint64_t)count),
        top = count > MOST_IN_CACHE ? TY_MIN(length - 13, 10) : 0;
    int bits = TY_MIN(spread, TY_MIN(length + 5, top + 2 * MOST_BITS)), shift = spread - bits;
    top = TY_MIN(top, bits);
    uint64_t *words = (uint64_t *)order, *spare = (uint64_t *)list, *packed = top ? spare : words;
    for (int64_t i = 0; i < count; i++)
        packed[i] = (((uint64_t)row[i] ^ flip) - least) >> shift << 32 | (uint64_t)i;
    uint32_t ends[1 << 10] = {top ? 0 : (uint32_t)count};
    for (int64_t i = 0; top && i < count; i++)
        ends[packed[i] >> (32 + bits - top)]++;
    if (top)
        deal(words, packed, count, 32 + bits - top, top, ends);
    for (uint32_t part = 0, start = 0; part < 1U << top && bits > top; start = ends[part++])
        sort_by_two_digits(words + start, spare, ends[part] - start, (bits - top + 1) / 2);
    for (int64_t i = 0, settled = shift ? 0 : count; i < count; i++) {
        if (i + 1 < count && (words[i] ^ words[i + 1]) >> 32 == 0 && i >= settled) {
            for (settled = i + 2; settled < count && (words[i] ^ words[settled]) >> 32 == 0;)
                settled++;
            settle_ties(words + i, settled - i, row, flip, list);
        }
        order[i] = (uint32_t)words[i] + origin;
    }
}

/* ---- Rows ---- */

typedef struct {
    const ty_task *task;
    int64_t length, kept, room;
    bool inserts; /* each element in its place at once */
    entry *lists; /* twice `room` entries for each worker */
} job;

/* Once `kept` entries are in order, the last of them keeps most later elements out. */
static void sort_row(const job *work, const void *row, entry *list)
{
    ty_dtype dtype = work->task->operand[0].dtype;
    bool descending = work->task->as.sort.descending, few = work->inserts;
    uint64_t flip = descending ? UINT64_MAX : 0;
    int64_t count = 0, i = 0, skipped = work->task->as.sort.skipped;
    for (; i < work->room; i++) {
        entry next = {key_of(row, i, dtype) ^ flip, i};
        if (few)
            insert(list, count++, work->kept, next);
        else
            list[count++] = next;
    }
    for (;; i++) {
        if (!few && count == work->room) {
            bucket_sort(list, list + work->room, count, count == work->length ? skipped : 0, work->kept);
            count = work->kept;
        }
        entry last = list[work->kept - 1];
        i = next_candidates[descending][dtype == TY_INT64 ? 2 : dtype == TY_FLOAT64](row, i, work->length,
                                                                                     last.position);
        if (i == work->length)
            break;
        entry next = {key_of(row, i, dtype) ^ flip, i};
        if (few)
            insert(list, count, work->kept, next);
        else if (next.key < last.key)
            list[count++] = next;
    }
    if (count > work->kept)
        bucket_sort(list, list + work->room, count, skipped, work->kept);
}

static void sort_rows(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    const ty_operand *operand = work->task->operand;
    int64_t size = (int64_t)ty_dtype_size(operand[0].dtype);
    int64_t kept = work->kept - work->task->as.sort.skipped;
    char *values = ty_operand_data(&operand[1]);
    int64_t *positions = ty_operand_data(&operand[2]);
    for (int64_t r = first; r < end; r++) {
        const char *row = (const char *)ty_operand_data(&operand[0]) + r * work->length * size;
        entry *sorted = work->lists + 2 * work->room * worker;
        if (positions && operand[0].dtype == TY_INT64 && kept == work->length && kept >= FEWEST_FOR_DIGITS &&
            kept <= INT32_MAX) {
            int64_t *order = positions + r * kept, origin = work->task->as.sort.origin;
            order_by_digits(order, (const int64_t *)row, kept, work->task->as.sort.descending ? ~SIGN : SIGN,
                            origin, sorted);
            for (int64_t i = 0; values && i < kept; i++)
                ((int64_t *)values)[r * kept + i] = ((const int64_t *)row)[order[i] - origin];
            continue;
        }
        sort_row(work, row, sorted);
        sorted += work->task->as.sort.skipped;
        for (int64_t i = 0; values && i < kept; i++)
            if (size == 4)
                memcpy(values + (r * kept + i) * 4, row + sorted[i].position * 4, 4);
            else
                memcpy(values + (r * kept + i) * 8, row + sorted[i].position * 8, 8);
        for (int64_t i = 0; positions && i < kept; i++)
            positions[r * kept + i] = sorted[i].position + work->task->as.sort.origin;
    }
}

ty_status ty_cpu_sort(const ty_task *task, ty_execution *execution)
{
    int64_t rows = task->operand[0].size[0];
    job work = {task, task->operand[0].size[1], task->operand[task->operand[1].kind ? 1 : 2].size[1]};
    work.kept += task->as.sort.skipped;
    bool suits_ranks = work.length >= 8 && 4 * work.kept >= work.length;
    work.inserts = work.kept <= FEW && !suits_ranks;
    work.room = work.inserts ? work.kept : 4 * work.kept < work.length ? 2 * work.kept : work.length;
    double cost = 0.3 * (double)work.length + 20 * (double)work.room;
    void *lists = NULL;
    TY_TRY(
        ty_scratch(execution, (size_t)(ty_workers_for(rows, cost) * 2 * work.room) * sizeof(entry), &lists));
    work.lists = lists;
    ty_parallel_for(rows, cost, sort_rows, &work);
    return TY_OK;
}
