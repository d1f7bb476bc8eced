// Sorting: runs by a bitonic network in shared memory, longer rows by merging them. An item's position breaks
// ties, so no two are equal and the result is stable.
// sample: sort_runs THREADS=1024 DTYPE=TY_FLOAT32
// sample: sort_runs THREADS=128 DTYPE=TY_INT64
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

DEVICE Item item_at(const ty_sort_arguments &a, int64_t row, int64_t at)
{
    if (row >= a.rows || at >= a.count)
        return {~(Key)0, ~(Key)0};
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

// Each item finds its place by counting those of the neighbouring run that precede it.
DEVICE void merge_runs(const ty_sort_arguments &a)
{
    int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x, row = index / a.count, at = index % a.count;
    if (row >= a.rows)
        return;
    const Item *items = (const Item *)a.from + row * a.count;
    Item item = items[at];
    int64_t own = at & -a.run, other = own ^ a.run, low = other, high = min(other + a.run, a.count);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (precedes(items[middle], item))
            low = middle + 1;
        else
            high = middle;
    }
    deliver(a, item, row, min(own, other) + (at - own) + (low - other), a.count);
}
