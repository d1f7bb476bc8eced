// Attention for one query of one head a block, as when a token is decoded against a cache.
//
// LANES neighbouring threads share a key. Keys and values are requested together, several at a time, so that
// a short cache costs one trip to memory. A long one is split among blocks, and the last to finish joins
// them. A SETTLED cache starts to load while earlier kernels still run.
//
// sample: attend_to_cache THREADS=256 DTYPE=TY_BFLOAT16 MASK=TY_BOOL COLUMNS=64 LANES=8 APPENDS=1 SETTLED=1 SPLIT=0
// sample: attend_to_cache THREADS=256 DTYPE=TY_FLOAT32 MASK=0 COLUMNS=20 LANES=8 APPENDS=0 SETTLED=0 SPLIT=1
#include "decoding.h"

#define WAITS_ITSELF SETTLED
#define BLOCKS_PER_MULTIPROCESSOR 2

typedef element_of<DTYPE> Element;

constexpr int EACH = 16 / sizeof(Element), AT_ONCE = 8, GROUPS = THREADS / LANES, WARPS = THREADS / 32;

DEVICE float exp_of(float x)
{
    return is_half<Element> ? fast_exp(x) : expf(x);
}

// Softmax in parts: `total` and `sum` are of exp(score - top), alone and times the values.
template <int N> struct Part {
    float top, total, sum[N];

    // Makes `top` at least `other`, and returns what to subtract from scores.
    DEVICE float raise(float other)
    {
        float higher = maximum(top, other), base = higher == -INFINITY ? 0 : higher,
              factor = exp_of(top - base);
        top = higher;
        total *= factor;
#pragma unroll
        for (int i = 0; i < N; i++)
            sum[i] *= factor;
        return base;
    }
};

template <class T> DEVICE T *row_of(const ty_decoding_operand &x, int batch, int head, int position)
{
    return (T *)x.data + batch * x.stride[0] + head * x.stride[1] + position * x.stride[2];
}

DEVICE float bias_at(const ty_decoding_arguments &a, int batch, int head, int query, int key)
{
    if constexpr (MASK == 0)
        return 0;
    else if constexpr (MASK == TY_BOOL)
        return row_of<bool>(a.mask, batch, head, query)[key * a.mask.stride[3]] ? 0 : -INFINITY;
    else
        return convert<float>(row_of<Element>(a.mask, batch, head, query)[key * a.mask.stride[3]]);
}

using Piece = vector<Element, EACH>; // a thread's columns of one position

// The position that is new, and the thread's piece of it. Until all blocks have ended, it is read from here.
struct Newcomer {
    int position = -1;
    Piece k, v;

    DEVICE void load(const ty_decoding_arguments &a, int batch, int key_head, int column)
    {
        int64_t given = *a.position, counted = given < 0 ? given + a.keys : given - a.origin;
        k = load_vector<EACH>(row_of<Element>(a.new_k, batch, key_head, 0) + column);
        v = load_vector<EACH>(row_of<Element>(a.new_v, batch, key_head, 0) + column);
        position = counted >= 0 && counted < a.keys ? (int)counted : -1;
    }

    DEVICE void append(const ty_decoding_arguments &a, int batch, int key_head, int column) const
    {
        if (position < 0)
            return flag_fault(a.faults, a.fault, *a.position, a.keys);
        *(Piece *)(row_of<Element>(a.k, batch, key_head, position) + column) = k;
        *(Piece *)(row_of<Element>(a.v, batch, key_head, position) + column) = v;
    }
};

// The part for the keys of this thread's group, and its columns of the values.
DEVICE Part<EACH> scan_keys(const ty_decoding_arguments &a, int batch, int head, int query)
{
    int start = blockIdx.y * a.keys_per_block, key_head = head / a.group;
    int end = minimum(minimum(start + a.keys_per_block, a.keys), query + a.diagonal + 1);
    bool has_columns = threadIdx.x % LANES * EACH < COLUMNS;
    int column = has_columns ? threadIdx.x % LANES * EACH : 0;
    auto key_at = [&](int i) { return start + i * GROUPS + (int)threadIdx.x / LANES; };
    auto nearest = [&](int i) { return maximum(minimum(key_at(i), end - 1), 0); };
    Piece k[AT_ONCE], v[AT_ONCE];
    auto load_cache = [&] {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            k[i] = load_vector<EACH>(row_of<Element>(a.k, batch, key_head, nearest(i)) + column);
            v[i] = load_vector<EACH>(row_of<Element>(a.v, batch, key_head, nearest(i)) + column);
        }
    };
    if (SETTLED)
        start_next_kernel();
    load_cache();
    if (SETTLED)
        wait_for_earlier_kernels();

    float q[EACH];
    load(q, row_of<Element>(a.q, batch, head, query) + column);
    Newcomer fresh;
    if (APPENDS)
        fresh.load(a, batch, key_head, column);
    Part<EACH> part = {-INFINITY};
    for (;;) {
        float score[AT_ONCE], top = -INFINITY;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            score[i] = bias_at(a, batch, head, query, nearest(i));
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (APPENDS && key_at(i) == fresh.position)
                k[i] = fresh.k, v[i] = fresh.v;
            float dot = 0;
#pragma unroll
            for (int c = 0; c < EACH; c++)
                dot += q[c] * k[i].template as<float>(c);
            dot = warp_reduce<Sum, LANES>(has_columns ? dot : 0);
            score[i] = key_at(i) >= end || score[i] == -INFINITY ? -INFINITY : score[i] + dot * a.scale;
            top = maximum(top, score[i]);
        }
        float base = part.raise(top);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float weight = exp_of(score[i] - base);
            part.total += weight;
            if (score[i] != -INFINITY) // a hidden place of the cache may hold anything
#pragma unroll
                for (int c = 0; c < EACH; c++)
                    part.sum[c] += weight * v[i].template as<float>(c);
        }
        start += AT_ONCE * GROUPS;
        if (start >= end)
            break;
        load_cache();
    }
    if (APPENDS && threadIdx.x * EACH < COLUMNS && blockIdx.y == 0 && query == 0 && head % a.group == 0)
        fresh.append(a, batch, key_head, column);
    return part;
}

// Joins the parts of a warp's groups, and writes them as a record: the sums, top, total.
DEVICE void record_warp(Part<EACH> part, float *record)
{
    part.raise(warp_reduce<Max>(part.top));
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) {
        part.total += __shfl_xor_sync(ALL_LANES, part.total, distance);
#pragma unroll
        for (int c = 0; c < EACH; c++)
            part.sum[c] += __shfl_xor_sync(ALL_LANES, part.sum[c], distance);
    }
    int lane = threadIdx.x % 32;
    if (lane * EACH < COLUMNS)
#pragma unroll
        for (int c = 0; c < EACH; c++)
            record[lane * EACH + c] = part.sum[c];
    if (lane == 0) {
        record[COLUMNS] = part.top;
        record[COLUMNS + 1] = part.total;
    }
}

// The thread's column of several records together.
DEVICE Part<1> join(const float *records, int count)
{
    Part<1> part = {-INFINITY};
    if (threadIdx.x >= COLUMNS)
        return part;
    float top = -INFINITY;
#pragma unroll 16
    for (int i = 0; i < count; i++)
        top = maximum(top, records[i * (COLUMNS + 2) + COLUMNS]);
    float base = part.raise(top);
#pragma unroll 16
    for (int i = 0; i < count; i++) {
        const float *record = records + i * (COLUMNS + 2);
        float factor = exp_of(record[COLUMNS] - base);
        part.total += factor * record[COLUMNS + 1];
        part.sum[0] += factor * record[threadIdx.x];
    }
    return part;
}

DEVICE void attend_to_cache(const ty_decoding_arguments &a)
{
    __shared__ float of_warp[WARPS][COLUMNS + 2];
    int query = blockIdx.x % a.queries, head = blockIdx.x / a.queries % a.heads;
    int batch = blockIdx.x / a.queries / a.heads;
    record_warp(scan_keys(a, batch, head, query), of_warp[threadIdx.x / 32]);
    __syncthreads();
    Part<1> part = join(of_warp[0], WARPS);

    if (SPLIT) {
        float *records = a.partial + blockIdx.x * gridDim.y * (COLUMNS + 2),
              *own = records + blockIdx.y * (COLUMNS + 2);
        if (threadIdx.x < COLUMNS)
            own[threadIdx.x] = part.sum[0];
        if (threadIdx.x == 0) {
            own[COLUMNS] = part.top;
            own[COLUMNS + 1] = part.total;
        }
        if (!is_last_block(a.counters + blockIdx.x, gridDim.y))
            return;
        part = join(records, gridDim.y);
    }
    if (threadIdx.x < COLUMNS)
        row_of<Element>(a.out, batch, head, query)[threadIdx.x] =
            convert<Element>(part.total == 0 ? 0 : part.sum[0] / part.total);
}
