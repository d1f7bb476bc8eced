// Sorting: short rows by a bitonic network in shared memory, long ones by each byte that differs, and the
// first few by selection. An item's position breaks ties, so no two are equal and the result is stable.
// sample: sort_rows THREADS=1024 DTYPE=TY_FLOAT32
// sample: sort_rows THREADS=128 DTYPE=TY_INT64
// sample: select_from_runs THREADS=128 DTYPE=TY_FLOAT32
// sample: sort_by_digits THREADS=512 DTYPE=TY_FLOAT32
// sample: sort_by_digits THREADS=512 DTYPE=TY_FLOAT64
// sample: sort_by_digits THREADS=512 DTYPE=TY_INT32
#include "ordering.h"

#include "team.cuh"

#define BLOCKS_PER_MULTIPROCESSOR (1024 / THREADS)

typedef element_of<DTYPE == TY_INT32 ? TY_INT64 : DTYPE> Element; // int32 means int64s that it could hold

#if DTYPE == TY_FLOAT32 || DTYPE == TY_INT32
typedef unsigned Key;
struct alignas(8) Item {
    unsigned position, key;
};
#else
typedef uint64_t Key;
struct alignas(16) Item {
    uint64_t position, key;
};
#endif

DEVICE bool precedes(Item a, Item b)
{
    return a.key < b.key || (a.key == b.key && a.position < b.position);
}

constexpr Key SIGN = (Key)1 << (8 * sizeof(Key) - 1), LAST = ~(Key)0;

// An unsigned number that orders as x does.
DEVICE Key key_of(Element x)
{
#if DTYPE == TY_INT64 || DTYPE == TY_INT32
    return (Key)x ^ SIGN;
#else
    Key bits = DTYPE == TY_FLOAT32 ? (Key)__float_as_uint(x) : (Key)__double_as_longlong(x);
    return x != x ? LAST : x < 0 ? ~bits : bits | SIGN;
#endif
}

// The reverse. Keys tell neither zeros nor NaNs apart, so those are read again.
DEVICE Element element_of_key(Key key, const Element *source)
{
#if DTYPE == TY_INT64 || DTYPE == TY_INT32
    return (element_of<DTYPE>)(key ^ SIGN);
#else
    Key bits = key & SIGN ? key ^ SIGN : ~key;
    return key == SIGN || key == LAST ? *source
           : DTYPE == TY_FLOAT32      ? __uint_as_float(bits)
                                      : __longlong_as_double(bits);
#endif
}

// Follows every real item.
DEVICE Item no_item()
{
    return {LAST, LAST};
}

DEVICE Item item_at(const ty_sort_arguments &a, int64_t row, int64_t at, int64_t end)
{
    if (at >= end)
        return no_item();
    if (a.from)
        return ((const Item *)a.from)[row * a.count + at];
    Key key = key_of(((const Element *)a.x)[row * a.length + at]);
    return {(Key)at, a.descending ? ~key : key};
}

DEVICE void deliver(const ty_sort_arguments &a, Item item, int64_t row, int64_t at, int64_t count)
{
    if (a.to) {
        ((Item *)a.to)[row * count + at] = item;
    } else if (at >= a.skipped && at < a.kept) {
        int64_t place = row * (a.kept - a.skipped) + at - a.skipped;
        ((Element *)a.values)[place] = element_of_key(a.descending ? ~item.key : item.key,
                                                      (const Element *)a.x + row * a.length + item.position);
        a.positions[place] = item.position + a.origin;
    }
}

// The part of a row that a block takes.
struct Run {
    int64_t row, number, first, end;

    DEVICE Run(const ty_sort_arguments &a)
        : row(blockIdx.x / (unsigned)a.runs), number(blockIdx.x % (unsigned)a.runs), first(number * a.run),
          end(min(first + a.run, a.count))
    {
    }

    // Calls visit(item, i) for a thread's share of the items, where i counts the loads in flight.
    template <class Visit> DEVICE void each_item(const ty_sort_arguments &a, Visit visit) const
    {
        constexpr int AHEAD = 32 / sizeof(Key);
        for (int64_t start = first + threadIdx.x; start < end; start += AHEAD * THREADS) {
            Item next[AHEAD];
            EACH_OF (i, AHEAD)
                next[i] = item_at(a, row, start + i * THREADS, end);
            EACH_OF (i, AHEAD)
                if (next[i].position != LAST)
                    visit(next[i], i);
        }
    }
};

// ---- Short rows ----

// Sorts each run among the first `count` items. Both are powers of two, up to 2 * THREADS.
DEVICE void sort_in_block(Item *items, int run, int count)
{
    __syncthreads();
    for (int size = 2; size <= run; size *= 2)
        for (int distance = size / 2; distance > 0; distance /= 2) {
            int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
            int high = distance == size / 2 ? low ^ (size - 1) : low + distance;
            if (low < count) {
                Item x = items[low], y = items[high];
                if (precedes(y, x))
                    items[low] = y, items[high] = x;
            }
            // A warp owns 64 neighbouring items, so short steps that follow short steps need no barrier.
            if (distance > 32 || (distance == 1 && size >= 64))
                __syncthreads();
            else
                __syncwarp();
        }
    __syncthreads();
}

// A block holds 2 * THREADS items: one row or several, each padded to a run.
DEVICE void sort_rows(const ty_sort_arguments &a)
{
    __shared__ Item items[2 * THREADS];
    int run = a.run, shift = __ffs(run) - 1;
    int64_t first = (int64_t)blockIdx.x * 2 * THREADS >> shift;
    for (int i = threadIdx.x; i < 2 * THREADS; i += THREADS)
        items[i] =
            item_at(a, first + (i >> shift), i & (run - 1), first + (i >> shift) < a.rows ? a.count : 0);
    sort_in_block(items, run, 2 * THREADS);
    for (int i = threadIdx.x; i < 2 * THREADS; i += THREADS)
        if (first + (i >> shift) < a.rows)
            deliver(a, items[i], first + (i >> shift), i & (run - 1), 0);
}

// ---- Selecting up to THREADS ----

// Among any of a run's items, the one in place `kept` is a bound on those that are wanted. The best of each
// thread's give a bound that few others pass. If too many do, those that fit give a better one.
DEVICE void select_from_runs(const ty_sort_arguments &a)
{
    __shared__ Item items[2 * THREADS];
    __shared__ unsigned passed;
    Run run(a);
    Item best[2] = {no_item(), no_item()};
    run.each_item(a,
                  [&](Item item, int i) { best[i % 2] = precedes(item, best[i % 2]) ? item : best[i % 2]; });
    items[threadIdx.x] = best[0], items[THREADS + threadIdx.x] = best[1];
    sort_in_block(items, 2 * THREADS, 2 * THREADS);
    do {
        Item bound = items[a.kept - 1];
        __syncthreads();
        items[threadIdx.x] = items[THREADS + threadIdx.x] = no_item();
        if (threadIdx.x == 0)
            passed = 0;
        __syncthreads();
        run.each_item(a, [&](Item item, int) {
            unsigned place = precedes(bound, item) ? 2 * THREADS : atomicAdd(&passed, 1U);
            if (place < 2 * THREADS)
                items[place] = item;
        });
        __syncthreads();
        int count = 1;
        while (count < minimum(passed, 2U * THREADS))
            count *= 2;
        sort_in_block(items, count, count);
    } while (passed > 2 * THREADS);
    if (threadIdx.x < a.kept)
        deliver(a, items[threadIdx.x], run.row, run.number * a.kept + threadIdx.x, a.runs * a.kept);
}

// ---- Long rows ----

constexpr int DIGITS = 256, WARPS = THREADS / 32;

DEVICE int digit_of(const ty_sort_arguments &a, Item item)
{
    return item.key >> a.shift & (DIGITS - 1);
}

DEVICE void count_digits(const ty_sort_arguments &a)
{
    __shared__ unsigned counts[DIGITS];
    if (threadIdx.x < DIGITS)
        counts[threadIdx.x] = 0;
    __syncthreads();
    Run(a).each_item(a, [&](Item item, int) { atomicAdd(&counts[digit_of(a, item)], 1U); });
    __syncthreads();
    if (threadIdx.x < DIGITS)
        a.counts[(int64_t)blockIdx.x * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// Each of the first DIGITS threads gives a number, and gets the sum of those before it.
DEVICE unsigned sum_before(unsigned own)
{
    __shared__ unsigned of_warp[WARPS];
    unsigned sum = own, lane = threadIdx.x % 32;
    for (int distance = 1; distance < 32; distance *= 2) {
        unsigned before = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane >= distance ? before : 0;
    }
    if (lane == 31)
        of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    EACH_OF (warp, DIGITS / 32 - 1)
        sum += warp < threadIdx.x / 32 ? of_warp[warp] : 0;
    return sum - own;
}

// Where in the row the run's first item with this thread's digit goes.
DEVICE unsigned first_place(const ty_sort_arguments &a, const Run &run)
{
    __shared__ unsigned all[THREADS], earlier[THREADS];
    const unsigned *counts = a.counts + run.row * a.runs * DIGITS + threadIdx.x % DIGITS;
    unsigned total = 0, before = 0;
#pragma unroll 16
    for (int other = threadIdx.x / DIGITS; other < (int)a.runs; other += THREADS / DIGITS) {
        unsigned count = counts[other * DIGITS];
        total += count, before += other < (int)run.number ? count : 0;
    }
    all[threadIdx.x] = total, earlier[threadIdx.x] = before;
    __syncthreads();
    for (int other = threadIdx.x + DIGITS; other < THREADS; other += DIGITS)
        total += all[other], before += earlier[other];
    return sum_before(total) + before;
}

// How many of the warp's items so far have this digit. `seen` is the warp's own.
DEVICE int rank_in_warp(int digit, uint16_t *seen)
{
    unsigned alike = ALL_LANES;
    EACH_OF (bit, 8) {
        unsigned set = __ballot_sync(ALL_LANES, digit >> bit & 1);
        alike &= digit >> bit & 1 ? set : ~set;
    }
    int earlier = __popc(alike & ((1U << threadIdx.x % 32) - 1)), rank = seen[digit] + earlier;
    __syncwarp();
    if (earlier == 0)
        seen[digit] = rank + __popc(alike);
    __syncwarp();
    return rank;
}

// Each tile is first ordered in shared memory, so that items with one digit leave together.
DEVICE void place_by_digit(const ty_sort_arguments &a)
{
    constexpr int TILE = TY_SORTED_TILE_BYTES / sizeof(Item), EACH = TILE / THREADS;
    __shared__ Item items[TILE];
    __shared__ uint16_t seen[WARPS][DIGITS];
    __shared__ unsigned moved_by[DIGITS];
    Run run(a);
    int warp = threadIdx.x / 32;
    unsigned place = first_place(a, run);
    for (int64_t start = run.first; start < run.end; start += TILE) {
        Item own[EACH];
        int rank[EACH];
        EACH_OF (i, EACH)
            own[i] = item_at(a, run.row, start + (warp * EACH + i) * 32 + threadIdx.x % 32, run.end);
        for (int digit = threadIdx.x % 32; digit < DIGITS; digit += 32)
            seen[warp][digit] = 0;
        __syncwarp();
        EACH_OF (i, EACH)
            rank[i] = rank_in_warp(digit_of(a, own[i]), seen[warp]);
        __syncthreads();
        unsigned count = 0;
        for (int other = 0; other < WARPS && threadIdx.x < DIGITS; other++)
            count += seen[other][threadIdx.x];
        unsigned next = sum_before(count);
        if (threadIdx.x < DIGITS) {
            moved_by[threadIdx.x] = place - next;
            place += count;
            EACH_OF (other, WARPS) {
                unsigned of_warp = seen[other][threadIdx.x];
                seen[other][threadIdx.x] = next;
                next += of_warp;
            }
        }
        __syncthreads();
        EACH_OF (i, EACH)
            items[seen[warp][digit_of(a, own[i])] + rank[i]] = own[i];
        __syncthreads();
        EACH_OF (i, EACH) {
            unsigned at = i * THREADS + threadIdx.x;
            if (start + at < run.end)
                deliver(a, items[at], run.row, at + moved_by[digit_of(a, items[at])], a.count);
        }
    }
}

// The bits in which the keys of the row differ. Small integers have few.
DEVICE Key varying_bits(const ty_sort_arguments &a, Team &team)
{
    __shared__ Key of_warp[WARPS];
    auto of_block = [&](Key own) {
        for (int distance = 1; distance < 32; distance *= 2)
            own |= __shfl_xor_sync(ALL_LANES, own, distance);
        of_warp[threadIdx.x / 32] = own;
        __syncthreads();
        EACH_OF (warp, WARPS)
            own |= of_warp[warp];
        return own;
    };
    Run run(a);
    Key first = item_at(a, run.row, 0, 1).key, own = 0;
    run.each_item(a, [&](Item item, int) { own |= item.key ^ first; });
    own = of_block(own);
    if (threadIdx.x == 0)
        a.varying[blockIdx.x] = own;
    team.arrive(), team.wait();
    for (int other = threadIdx.x; other < a.runs; other += THREADS)
        own |= a.varying[run.row * a.runs + other];
    return of_block(own);
}

// The blocks of a row are a team. The items go back and forth between `to` and `spare`.
DEVICE void sort_by_digits(const ty_sort_arguments &given)
{
    __shared__ ty_sort_arguments a; // of the pass in hand, for which registers are too few
    __shared__ Key varying;
    Team team = {given.counters + 2 * Run(given).row, (unsigned)given.runs};
    Key bits = varying_bits(given, team) >> given.shift;
    if (threadIdx.x == 0)
        a = given, a.to = nullptr, varying = (bits ? bits : 1) << given.shift;
    for (;;) {
        if (threadIdx.x == 0) {
            while ((varying >> a.shift) % DIGITS == 0)
                a.shift += 8;
            varying &= ~((Key)(DIGITS - 1) << a.shift);
            a.from = a.to;
            a.to = !varying ? nullptr : a.from == given.to ? given.spare : given.to;
        }
        count_digits(a);
        team.arrive(), team.wait();
        place_by_digit(a);
        if (!a.to)
            break;
        team.arrive(), team.wait();
    }
    if (given.runs > 1)
        team.leave();
}
