// Attention for one query of one head a block, as when a token is decoded against a cache.
//
// LANES neighbouring threads share a key. Keys and values are requested together, several at a time, so that
// a short cache costs one trip to memory. A long one is split among blocks, and the last to finish joins
// them.
//
// sample: attend_to_cache THREADS=512 DTYPE=TY_BFLOAT16 MASK=TY_BOOL COLUMNS=64 LANES=8
// sample: attend_to_cache THREADS=512 DTYPE=TY_FLOAT32 MASK=0 COLUMNS=20 LANES=8
#include "decoding.h"

typedef element_of<DTYPE> Element;

constexpr int EACH = 16 / sizeof(Element), AT_ONCE = 4, GROUPS = THREADS / LANES, WARPS = THREADS / 32;

// Softmax in parts: `total` and `sum` are of exp(score - top), alone and times the values.
template <int N> struct Part {
    float top, total, sum[N];

    // Makes `top` at least `other`, and returns what to subtract from scores.
    DEVICE float raise(float other)
    {
        float higher = maximum(top, other), base = higher == -INFINITY ? 0 : higher,
              factor = expf(top - base);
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

// The part for the keys of this thread's group, and its columns of the values.
DEVICE Part<EACH> scan_keys(const ty_decoding_arguments &a, int batch, int head, int query)
{
    int first = blockIdx.y * a.keys_per_block;
    int end = minimum(minimum(first + a.keys_per_block, a.keys), query + a.diagonal + 1);
    bool has_columns = threadIdx.x % LANES * EACH < COLUMNS;
    int column = has_columns ? threadIdx.x % LANES * EACH : 0;
    float q[EACH];
    load(q, row_of<Element>(a.q, batch, head, query) + column);

    Part<EACH> part = {-INFINITY};
    for (int start = first; start < end; start += AT_ONCE * GROUPS) {
        vector<Element, EACH> k[AT_ONCE], v[AT_ONCE];
        float score[AT_ONCE], top = -INFINITY;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int wanted = start + i * GROUPS + threadIdx.x / LANES, key = minimum(wanted, end - 1);
            k[i] = load_vector<EACH>(row_of<Element>(a.k, batch, head / a.group, key) + column);
            v[i] = load_vector<EACH>(row_of<Element>(a.v, batch, head / a.group, key) + column);
            float bias = bias_at(a, batch, head, query, key);
            score[i] = wanted < end ? bias : -INFINITY;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float dot = 0;
#pragma unroll
            for (int c = 0; c < EACH; c++)
                dot += q[c] * k[i].template as<float>(c);
            dot = warp_reduce<Sum, LANES>(has_columns ? dot : 0);
            score[i] = score[i] == -INFINITY ? -INFINITY : score[i] + dot * a.scale;
            top = maximum(top, score[i]);
        }
        float base = part.raise(top);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float weight = expf(score[i] - base);
            part.total += weight;
#pragma unroll
            for (int c = 0; c < EACH; c++)
                part.sum[c] += score[i] == -INFINITY ? 0 : weight * v[i].template as<float>(c);
        }
    }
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
        float factor = expf(record[COLUMNS] - base);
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

    if (gridDim.y > 1) {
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
