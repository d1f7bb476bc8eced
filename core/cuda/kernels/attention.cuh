// Which keys a query sees. MASK is the mask's dtype, or 0.
#include "attention.h"

constexpr int WARPS = THREADS / 32;
constexpr float LOG2_E = 1.4426950408889634F;

template <class T> DEVICE T *row_of(const ty_heads &x, int batch, int head, int position)
{
    return (T *)x.data + batch * x.stride[0] + head * x.stride[1] + position * x.stride[2];
}

// What the mask adds to a score.
template <int CODE> DEVICE float bias_at(const ty_heads &mask, int batch, int head, int query, int key)
{
    if constexpr (CODE == 0)
        return 0;
    else if constexpr (CODE == TY_BOOL)
        return row_of<bool>(mask, batch, head, query)[key * mask.stride[3]] ? 0 : -INFINITY;
    else
        return convert<float>(row_of<element_of<CODE>>(mask, batch, head, query)[key * mask.stride[3]]);
}

// The positions [from, to). All empty spans are the default one.
struct Span {
    int from = 1 << 30, to = 0;

    DEVICE Span joined(Span other) const
    {
        return {min(from, other.from), max(to, other.to)};
    }

    DEVICE Span within(Span other) const
    {
        Span both = {max(from, other.from), min(to, other.to)};
        return both.from < both.to ? both : Span{};
    }

    DEVICE bool has(int position) const
    {
        return position >= from && position < to;
    }

    DEVICE bool covers(int first, int count) const
    {
        return from <= first && to >= first + count;
    }

    DEVICE bool meets(int first, int count) const
    {
        return from < first + count && to > first;
    }

    DEVICE Span over_warp() const
    {
        return {warp_reduce<Min>(from), warp_reduce<Max>(to)};
    }
};

// Leaves the join of each warp's spans in `of_warp`, and returns that of all. A kernel calls it once.
DEVICE Span over_block(Span own, const Span **of_warp = nullptr)
{
    __shared__ int ends[WARPS][2];
    Span *found = (Span *)ends, all = own.over_warp();
    if (threadIdx.x % 32 == 0)
        found[threadIdx.x / 32] = all;
    __syncthreads();
    EACH_OF (warp, WARPS)
        all = all.joined(found[warp]);
    if (of_warp)
        *of_warp = found;
    return all;
}

// By the causal rule and the ranges.
DEVICE Span keys_in_range(const ty_attention_arguments &a, int batch, int head, int query)
{
    auto bound = [&](const ty_heads &x) {
        return (int)minimum<int64_t>(maximum<int64_t>(*row_of<int64_t>(x, batch, head, query), -1),
                                     a.keys + 1) -
               a.origin;
    };
    Span range = {a.first.data ? bound(a.first) : 0, a.last.data ? bound(a.last) + 1 : a.keys};
    return range.within({0, min(a.keys, query + a.diagonal + 1)});
}
