// Most masks only mark out a run of keys for each query. Reading them once, for all heads, lets attention
// skip what lies outside that run, and the mask itself. A block takes a row.
//
// sample: mask_spans THREADS=128 DTYPE=TY_BFLOAT16 MASK=TY_BOOL
#include "attention.cuh"

using Element = element_of<DTYPE>;

template <class Bias> DEVICE void write_biases(const ty_biases &biases, int row, Bias bias)
{
    Element *to = (Element *)biases.data + (int64_t)row * biases.length;
#pragma unroll 4
    for (int i = 2 * threadIdx.x; i < biases.length; i += 2 * THREADS) {
        int key = i / 16 * 16 + i % 16 / 2;
        const float pair[] = {bias(key), bias(key + 8)};
        store(to + i, pair);
    }
}

DEVICE void mask_spans(const ty_mask_spans_arguments &a)
{
    __shared__ int plain_keys[WARPS];
    int query = blockIdx.x % a.queries, head = blockIdx.x / a.queries % a.heads;
    int batch = blockIdx.x / a.queries / a.heads, count = 0;
    auto bias_of = [&](int key) { return key < a.keys ? bias_at<MASK>(a.mask, batch, head, query, key) : 0; };
    Span seen;
#pragma unroll 8
    for (int key = threadIdx.x; key < a.keys; key += THREADS) {
        float bias = bias_of(key);
        seen = bias == -INFINITY ? seen : seen.joined({key, key + 1});
        count += bias == 0;
    }
    count = warp_reduce<Sum>(count);
    if (threadIdx.x % 32 == 0)
        plain_keys[threadIdx.x / 32] = count;
    seen = over_block(seen);
    count = 0;
    EACH_OF (warp, WARPS)
        count += plain_keys[warp];
    int row = count >= seen.to - seen.from ? 0 : blockIdx.x + 1;
    if (threadIdx.x == 0)
        a.spans[blockIdx.x] = {seen.from, seen.to, row};
    if (row)
        write_biases(a.biases, row, bias_of);
    if (blockIdx.x == 0)
        write_biases(a.biases, 0, [](int) { return 0.F; });
}
