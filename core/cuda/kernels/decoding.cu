// Attention for one query of one head a block, as when a token is decoded against a cache.
//
// LANES neighbouring threads share a key, and request AT_ONCE keys and values together. The cache is split
// among SPLITS blocks, or any number if that is 0; those of a cluster make one request each. A READ_ONLY
// cache starts to load while earlier kernels still run.
//
// sample: attend_to_cache THREADS=128 DTYPE=TY_BFLOAT16 MASK=TY_BOOL COLUMNS=64 LANES=8 APPENDS=1 READ_ONLY=1 AT_ONCE=2 SPLITS=8 CLUSTERED=1
// sample: attend_to_cache THREADS=256 DTYPE=TY_FLOAT32 MASK=0 COLUMNS=20 LANES=8 APPENDS=0 READ_ONLY=0 AT_ONCE=8 SPLITS=0 CLUSTERED=0
#include "decoding.h"

#include "cluster.cuh"

#define WAITS_ITSELF READ_ONLY
#define BLOCKS_PER_MULTIPROCESSOR 2

typedef element_of<DTYPE> Element;

constexpr int EACH = 16 / sizeof(Element), GROUPS = THREADS / LANES, WARPS = THREADS / 32;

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
    int start = blockIdx.z * a.keys_per_block, key_head = head / a.group;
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
    if (READ_ONLY)
        start_next_kernel();
    load_cache();
    if (READ_ONLY)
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
        if (CLUSTERED || start >= end)
            break;
        load_cache();
    }
    if (APPENDS && threadIdx.x * EACH < COLUMNS && blockIdx.z == 0 && query == 0 && head % a.group == 0)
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
template <class Records> DEVICE Part<1> join(int count, Records record)
{
    Part<1> part = {-INFINITY};
    if (threadIdx.x >= COLUMNS)
        return part;
    constexpr int BATCH = 8;
    for (int first = 0; first < count; first += BATCH) {
        float top[BATCH], total[BATCH], sum[BATCH], highest = -INFINITY;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float *from = record(minimum(first + i, count - 1));
            sum[i] = from[threadIdx.x], top[i] = from[COLUMNS], total[i] = from[COLUMNS + 1];
            highest = maximum(highest, top[i]);
        }
        float base = part.raise(highest);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float factor = first + i < count ? exp_of(top[i] - base) : 0;
            part.total += factor * total[i];
            part.sum[0] += first + i < count ? factor * sum[i] : 0;
        }
    }
    return part;
}

DEVICE void record_block(const Part<1> &part, float *record)
{
    if (threadIdx.x < COLUMNS)
        record[threadIdx.x] = part.sum[0];
    if (threadIdx.x == 0) {
        record[COLUMNS] = part.top;
        record[COLUMNS + 1] = part.total;
    }
}

DEVICE void attend_to_cache(const ty_decoding_arguments &a)
{
    constexpr int RECORD = COLUMNS + 2;
    __shared__ float of_warp[WARPS][RECORD];
    int query = blockIdx.x % a.queries, head = blockIdx.x / a.queries % a.heads;
    int batch = blockIdx.x / a.queries / a.heads;
    Element *out = row_of<Element>(a.out, batch, head, query) + threadIdx.x;
    record_warp(scan_keys(a, batch, head, query), of_warp[threadIdx.x / 32]);
    __syncthreads();
    Part<1> part = join(WARPS, [&](int warp) { return of_warp[warp]; });

    bool finishes = true;
#if IN_CLUSTER
    __shared__ float of_block[RECORD];
    record_block(part, of_block);
    meet_cluster();
    finishes = blockIdx.z == 0;
    if (finishes)
        part = join(SPLITS, [&](int block) { return in_block(block, of_block); });
#else
    if (SPLITS != 1) {
        float *records = a.partial + blockIdx.x * gridDim.z * RECORD;
        record_block(part, records + blockIdx.z * RECORD);
        finishes = is_last_block(a.counters + blockIdx.x, gridDim.z);
        if (finishes)
            part = join(gridDim.z, [&](int block) { return records + block * RECORD; });
    }
#endif
    if (finishes && threadIdx.x < COLUMNS)
        *out = convert<Element>(part.total == 0 ? 0 : fast_div(part.sum[0], part.total));
#if IN_CLUSTER
    leave_cluster();
#endif
}
