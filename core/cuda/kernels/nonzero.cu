// The positions of a mask's true elements. Each warp takes a run of them, first to count and then to list.
// sample: count_true THREADS=256 RANK=1 NARROW=1
// sample: list_true THREADS=256 RANK=3 NARROW=0
#include "ordering.h"

#if NARROW
typedef uint32_t Place; // whose divisions are many times cheaper
#else
typedef uint64_t Place;
#endif

DEVICE int own_warp()
{
    return blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
}

// The whole warp calls visit(place, is_true) for 32 elements at a time.
template <class Visit> DEVICE void each_element(const ty_nonzero_arguments &a, Visit visit)
{
    constexpr int AHEAD = 16; // loads in flight
    int64_t first = own_warp() * a.run, end = min(first + a.run, a.length);
    for (int64_t start = first; start < end; start += 32 * AHEAD) {
        uint8_t next[AHEAD];
        EACH_OF (i, AHEAD)
            next[i] = start + 32 * i + threadIdx.x % 32 < end ? a.mask[start + 32 * i + threadIdx.x % 32] : 0;
        EACH_OF (i, AHEAD)
            visit((Place)start + 32 * i + threadIdx.x % 32, next[i] != 0);
    }
}

DEVICE void count_true(const ty_nonzero_arguments &a)
{
    unsigned count = 0;
    each_element(a, [&](Place, bool is_true) { count += is_true; });
    count = warp_reduce<Sum>(count);
    if (threadIdx.x % 32 == 0)
        a.counts[own_warp()] = count;
}

DEVICE void list_true(const ty_nonzero_arguments &a)
{
    int64_t row = 0;
#pragma unroll 16
    for (int earlier = threadIdx.x % 32; earlier < own_warp(); earlier += 32)
        row += a.counts[earlier];
    row = warp_reduce<Sum>(row);
    each_element(a, [&](Place place, bool is_true) {
        unsigned lanes = __ballot_sync(ALL_LANES, is_true);
        int64_t own = row + __popc(lanes & ((1U << threadIdx.x % 32) - 1));
        row += __popc(lanes);
        if (!is_true || own >= a.rows)
            return;
#pragma unroll
        for (int d = RANK - 1; d >= 0; place /= (Place)a.size[d--])
            a.positions[own * RANK + d] = (int64_t)(d ? place % (Place)a.size[d] : place) + a.origin;
    });
}
