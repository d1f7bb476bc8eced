// Running totals of each ty_scan_kind. LANES threads, one or a warp, take each chunk.
// sample: scan_chunks THREADS=128 DTYPE=TY_FLOAT32 KIND=0 LANES=32
// sample: scan_chunks THREADS=128 DTYPE=TY_INT64 KIND=1 LANES=1
// sample: scan_chunks THREADS=128 DTYPE=TY_FLOAT32 KIND=4 LANES=32
#include "ordering.h"

typedef element_of<DTYPE> Element;
#if DTYPE != TY_INT64
typedef double Total;
#elif KIND < 2
typedef uint64_t Total; // which wraps
#else
typedef int64_t Total;
#endif

// Only the small term has the elements' precision, so long sums do not drift.
REDUCTION(LogSumExp,
          a == b && fabs(a) == INFINITY ? a
                                        : maximum(a, b) + (sizeof(Element) == 4 ? log1pf(expf(-fabs(a - b)))
                                                                                : log1p(exp(-fabs(a - b)))),
          -INFINITY, 0)

#if KIND == 0
typedef Sum Op;
#elif KIND == 1
typedef Product Op;
#elif KIND == 2
typedef Max Op;
#elif KIND == 3
typedef Min Op;
#else
typedef LogSumExp Op;
#define BLOCKS_PER_MULTIPROCESSOR 4 // left to itself, the compiler aims at 6 and spills
#endif

constexpr int AHEAD = 32 / sizeof(Element); // neighbours that a thread takes at a time

DEVICE Total scan_lanes(Total x, int lane)
{
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        Total before = __shfl_up_sync(ALL_LANES, x, distance);
        x = lane >= distance ? Op::combine(before, x) : x;
    }
    return x;
}

// Of the `count` totals before `end`, each mapped by `term`.
template <class By, class Term> DEVICE Total combine_last(const Total *end, int count, Term term)
{
    Total total = By::template identity<Total>();
#pragma unroll 8
    for (int earlier = threadIdx.x % LANES; earlier < count; earlier += LANES)
        total = By::combine(total, term(end[earlier - count]));
    return warp_reduce<By, LANES>(total);
}

// A warp has few enough chunks before its own to combine their totals itself, which saves scanning those.
DEVICE Total total_before(const ty_scan_arguments &a, int64_t worker, int chunk)
{
    const Total *totals = (const Total *)a.totals + worker;
    if (LANES == 1)
        return totals[-a.inner];
    auto same = [](Total x) { return x; };
#if KIND == 4 // as a sum, whose terms need not wait for each other
    Total top = combine_last<Max>(totals, chunk, same);
    Total sum = combine_last<Sum>(
        totals, chunk, [=](Total x) -> Total { return sizeof(Element) == 4 ? expf(x - top) : exp(x - top); });
    return fabs(top) == INFINITY ? top : top + log(sum);
#else
    return combine_last<Op>(totals, chunk, same);
#endif
}

DEVICE void scan_chunks(const ty_scan_arguments &a)
{
    int64_t worker = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / LANES;
    int64_t chunk = worker / a.inner % a.chunks, line = worker / a.inner / a.chunks;
    if (line >= a.outer)
        return;
    int lane = threadIdx.x % LANES;
    int64_t first = line * a.length * a.inner + worker % a.inner, end = min((chunk + 1) * a.chunk, a.length);
    Total total = a.y && chunk > 0 ? total_before(a, worker, chunk) : Op::identity<Total>();
    for (int64_t start = chunk * a.chunk; start < end; start += AHEAD * LANES) {
        int64_t own = start + lane * AHEAD;
        const Element *from = (const Element *)a.x + first + own * a.inner;
        Element *to = (Element *)a.y + first + own * a.inner;
        bool is_vector =
            LANES > 1 && own + AHEAD <= end && ((uint64_t)from | (a.y ? (uint64_t)to : 0)) % 16 == 0;
        Total x[AHEAD];
        if (is_vector)
            load(x, from);
        else
            EACH_OF (k, AHEAD)
                x[k] = own + k < end ? (Total)from[k * a.inner] : Op::identity<Total>();
        EACH_OF (k, AHEAD - 1)
            x[k + 1] = Op::combine(x[k], x[k + 1]);
        if (!a.y) { // each lane keeps a total of its own until the end
            total = Op::combine(total, x[AHEAD - 1]);
            continue;
        }
        Total through = Op::combine(total, scan_lanes(x[AHEAD - 1], lane));
        Total before = LANES > 1 ? __shfl_up_sync(ALL_LANES, through, 1) : total;
        EACH_OF (k, AHEAD)
            x[k] = Op::combine(lane ? before : total, x[k]);
        total = LANES > 1 ? __shfl_sync(ALL_LANES, through, LANES - 1) : through;
        if (is_vector)
            store(to, x);
        else
            EACH_OF (k, AHEAD)
                if (own + k < end)
                    to[k * a.inner] = (Element)x[k];
    }
    if (a.y)
        return;
    total = warp_reduce<Op, LANES>(total);
    if (lane == 0)
        ((Total *)a.totals)[worker] = total;
}
