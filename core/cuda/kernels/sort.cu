// Sorting: runs by a bitonic network in shared memory, longer rows by merging them, and the first few by
// selection. An item's position breaks ties, so no two are equal and the result is stable.
// sample: sort_runs THREADS=1024 DTYPE=TY_FLOAT32
// sample: sort_runs THREADS=128 DTYPE=TY_INT64
// sample: select_from_runs THREADS=128 DTYPE=TY_FLOAT32
// sample: merge_runs THREADS=256 DTYPE=TY_FLOAT64
#include "ordering.h"

typedef element_of<DTYPE> Element;

#if DTYPE == TY_FLOAT32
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

// An unsigned number that orders as x does.
DEVICE Key key_of(Element x)
{
    constexpr Key SIGN = (Key)1 << (8 * sizeof(Key) - 1);
#if DTYPE == TY_INT64
    return x ^ SIGN;
#else
    Key bits = DTYPE == TY_FLOAT32 ? (Key)__float_as_uint(x) : (Key)__double_as_longlong(x);
    return x != x ? ~(Key)0 : x < 0 ? ~bits : bits | SIGN;
#endif
}

// Follows every real item.
DEVICE Item no_item()
{
    return {~(Key)0, ~(Key)0};
}

DEVICE Item item_at(const ty_sort_arguments &a, int64_t row, int64_t at)
{
    if (row >= a.rows || at >= a.count)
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
    } else if (at < a.kept) {
        ((Element *)a.values)[row * a.kept + at] = ((const Element *)a.x)[row * a.length + item.position];
        a.positions[row * a.kept + at] = item.position + a.origin;
    }
}

// ---- Sorting runs ----

// A block holds 2 * THREADS items: one run, or several short ones.
DEVICE void sort_runs(const ty_sort_arguments &a)
{
    __shared__ Item items[2 * THREADS];
    int run = a.run, shift = __ffs(run) - 1;
    int64_t runs = (a.count + run - 1) >> shift, first = (int64_t)blockIdx.x * 2 * THREADS >> shift;
    for (int i = threadIdx.x; i < 2 * THREADS; i += THREADS) {
        int64_t which = first + (i >> shift);
        items[i] = item_at(a, which / runs, which % runs * run + (i & (run - 1)));
    }
    __syncthreads();
    for (int size = 2; size <= run; size *= 2)
        for (int distance = size / 2; distance > 0; distance /= 2) {
            int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
            int high = distance == size / 2 ? low ^ (size - 1) : low + distance;
            Item x = items[low], y = items[high];
            if (precedes(y, x)) {
                items[low] = y;
                items[high] = x;
            }
            // A warp owns 64 neighbouring items, so short steps that follow short steps need no barrier.
            if (distance > 32 || (distance == 1 && size >= 64))
                __syncthreads();
            else
                __syncwarp();
        }
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * THREADS; i += THREADS) {
        int64_t which = first + (i >> shift), at = which % runs * a.take + (i & (run - 1));
        int64_t count = a.take == run ? a.count : runs * a.take;
        if (which / runs < a.rows && (i & (run - 1)) < a.take && at < count)
            deliver(a, items[i], which / runs, at, count);
    }
}

// ---- Selecting up to 32 ----

DEVICE Item item_of_lane(Item item, int lane)
{
    return {__shfl_sync(ALL_LANES, item.position, lane), __shfl_sync(ALL_LANES, item.key, lane)};
}

// A warp takes a run, and its lanes hold the first items so far, in order. Few later ones get in.
DEVICE void select_from_runs(const ty_sort_arguments &a)
{
    constexpr int AHEAD = 4; // loads in flight
    int lane = threadIdx.x % 32;
    int64_t runs = (a.count + a.run - 1) / a.run, which = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32;
    int64_t row = which / runs, first = which % runs * a.run, end = min(first + a.run, a.count);
    if (row >= a.rows)
        return;
    Item held = no_item(), last = held;
    for (int64_t start = first; start < end; start += 32 * AHEAD) {
        Item next[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            next[i] = item_at(a, row, start + 32 * i + lane);
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            for (unsigned lanes = ALL_LANES; (lanes &= __ballot_sync(ALL_LANES, precedes(next[i], last)));
                 lanes &= lanes - 1) {
                Item entrant = item_of_lane(next[i], __ffs(lanes) - 1), before = item_of_lane(held, lane - 1);
                if (precedes(entrant, held))
                    held = lane > 0 && precedes(entrant, before) ? before : entrant;
                last = item_of_lane(held, a.take - 1);
            }
    }
    if (lane < a.take)
        deliver(a, held, row, which % runs * a.take + lane, runs * a.take);
}

// ---- Merging pairs of runs ----

// How many of the first `count` merged items come from the left run. A warp tries 32 answers at a time.
DEVICE int64_t share_of_left(const Item *left, int64_t lefts, int64_t rights, int64_t count)
{
    const Item *right = left + lefts;
    int64_t low = max(count - rights, (int64_t)0), high = min(count, lefts);
    while (low < high) {
        int64_t step = (high - low + 31) / 32, tried = low + threadIdx.x % 32 * step;
        int too_low =
            __popc(__ballot_sync(ALL_LANES, tried < high && precedes(left[tried], right[count - 1 - tried])));
        high = min(high, low + too_low * step);
        low = too_low ? low + (too_low - 1) * step + 1 : low;
    }
    return low;
}

// A block gathers the items of one tile of the result. Each counts those of the other run that precede it.
DEVICE void merge_runs(const ty_sort_arguments &a)
{
    __shared__ Item items[TY_MERGED_TILE];
    __shared__ int64_t bound[2];
    int64_t tiles = (a.count + TY_MERGED_TILE - 1) / TY_MERGED_TILE, row = blockIdx.x / tiles;
    int64_t start = blockIdx.x % tiles * TY_MERGED_TILE, pair = start & -(2 * a.run), before = start - pair;
    int64_t lefts = min(a.run, a.count - pair), rights = min(a.run, a.count - pair - lefts);
    int count = min(a.count - start, (int64_t)TY_MERGED_TILE), warp = threadIdx.x / 32;
    const Item *left = (const Item *)a.from + row * a.count + pair;
    if (warp < 2) {
        int64_t share = share_of_left(left, lefts, rights, before + warp * count);
        if (threadIdx.x % 32 == 0)
            bound[warp] = share;
    }
    __syncthreads();
    int middle = bound[1] - bound[0];
    for (int i = threadIdx.x; i < count; i += THREADS)
        items[i] = left[i < middle ? bound[0] + i : lefts + before - bound[0] + i - middle];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS) {
        Item item = items[i];
        int low = i < middle ? middle : 0, high = i < middle ? count : middle;
        while (low < high) {
            int tried = (low + high) / 2;
            if (precedes(items[tried], item))
                low = tried + 1;
            else
                high = tried;
        }
        deliver(a, item, row, start + i + low - middle, a.count);
    }
}
