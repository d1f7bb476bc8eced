// Attention for one query a block, as when a token is decoded against a cache. The block takes HEADS heads
// that share their keys.
//
// LANES neighbouring threads share a key, and request AT_ONCE keys and values together. Keys are dealt in
// turn to SPLITS blocks, or any number if that is 0, so that each has its share of whatever part of the cache
// is in use. ONE_ROUND of requests covers a short cache. The start of a READ_ONLY cache loads while earlier
// kernels still run. With BY_TILES, each warp takes 16 keys on the tensor cores, which makes LANES 2.
//
// sample: attend_to_cache THREADS=128 DTYPE=TY_BFLOAT16 MASK=TY_BOOL COLUMNS=64 LANES=8 HEADS=1 APPENDS=1 READ_ONLY=1 AT_ONCE=2 SPLITS=8 CLUSTERED=1 ONE_ROUND=1 BY_TILES=0
// sample: attend_to_cache THREADS=256 DTYPE=TY_BFLOAT16 MASK=0 COLUMNS=128 LANES=2 HEADS=4 APPENDS=1 READ_ONLY=1 AT_ONCE=1 SPLITS=8 CLUSTERED=1 ONE_ROUND=0 BY_TILES=1
// sample: attend_to_cache THREADS=256 DTYPE=TY_FLOAT32 MASK=TY_FLOAT32 COLUMNS=20 LANES=8 HEADS=1 APPENDS=0 READ_ONLY=0 AT_ONCE=4 SPLITS=0 CLUSTERED=0 ONE_ROUND=0 BY_TILES=0
#include "attention.cuh"

#include "cluster.cuh"
#include "tensor_cores.cuh"

#define WAITS_ITSELF READ_ONLY
#define BLOCKS_PER_MULTIPROCESSOR (BY_TILES ? 1 + (COLUMNS <= 64) : 1 + (HEADS == 1))

using Element = element_of<DTYPE>;
using Arguments = ty_decoding_arguments;

constexpr int EACH = 16 / sizeof(Element), GROUPS = THREADS / LANES;
constexpr int RECORD = COLUMNS + 2; // a head's sums, top and total

DEVICE float exp_of(float x)
{
    return is_half<Element> ? fast_exp(x) : expf(x);
}

// Softmax in parts: `total` and `sum` are of exp(score - top), alone and times the values.
template <int N> struct Part {
    float top = -INFINITY, total = 0, sum[N] = {};

    // Makes `top` at least `other`, and returns what to subtract from scores.
    DEVICE float raise(float other)
    {
        float higher = maximum(top, other), base = higher == -INFINITY ? 0 : higher,
              factor = exp_of(top - base);
        top = higher;
        total *= factor;
        EACH_OF (i, N)
            sum[i] *= factor;
        return base;
    }
};

struct Query {
    int position, head, key_head, batch;

    DEVICE Query(const ty_attention_arguments &a)
        : position(blockIdx.x % a.queries), head(blockIdx.x / a.queries * HEADS % a.heads),
          key_head(head / a.group), batch(blockIdx.x / a.queries * HEADS / a.heads)
    {
    }

    DEVICE float bias(const ty_attention_arguments &a, int key) const
    {
        return bias_at<MASK>(a.mask, batch, head, position, key);
    }
};

using Piece = vector<Element, EACH>; // a thread's columns of one position

// The position that is new, and the thread's piece of it. Until all blocks have ended, it is read from here.
struct Newcomer {
    int position = -1;
    Piece k, v;

    DEVICE void load(const Arguments &a, Query query, int column)
    {
        int64_t given = *a.position, counted = given < 0 ? given + a.call.keys : given - a.call.origin;
        k = load_vector<EACH>(row_of<Element>(a.new_k, query.batch, query.key_head, 0) + column);
        v = load_vector<EACH>(row_of<Element>(a.new_v, query.batch, query.key_head, 0) + column);
        position = counted >= 0 && counted < a.call.keys ? (int)counted : -1;
    }

    DEVICE void append(const Arguments &a, Query query, int column) const
    {
        if (threadIdx.x * EACH >= COLUMNS || blockIdx.z || query.position || query.head % a.call.group)
            return;
        if (position < 0)
            return flag_fault(a.faults, a.fault, *a.position, a.call.keys);
        *(Piece *)(row_of<Element>(a.call.k, query.batch, query.key_head, position) + column) = k;
        *(Piece *)(row_of<Element>(a.call.v, query.batch, query.key_head, position) + column) = v;
    }
};

// Keys dealt to all blocks at one turn.
DEVICE int turn_length()
{
    return GROUPS * (SPLITS ? SPLITS : gridDim.z);
}

// Narrows `seen` to the block's keys that the mask shows.
DEVICE Span narrow_by_mask(const ty_attention_arguments &a, Query query, Span seen)
{
    Span shown;
#pragma unroll 16
    for (int key = threadIdx.x / GROUPS * turn_length() + blockIdx.z * GROUPS + threadIdx.x % GROUPS;
         key < a.keys; key += LANES * turn_length())
        shown = query.bias(a, key) == -INFINITY ? shown : shown.joined({key, key + 1});
    return seen.within(over_block(shown));
}

#if BY_TILES
#include "decoding_tiles.cuh"
#else
DEVICE bool has_columns()
{
    return threadIdx.x % LANES * EACH < COLUMNS;
}

// A thread's keys, values and biases for one round of AT_ONCE turns.
struct Round {
    int start;
    Piece k[AT_ONCE], v[AT_ONCE];
    float bias[AT_ONCE];

    DEVICE int key_at(int i) const
    {
        return start + i * turn_length() + (int)(blockIdx.z * GROUPS + threadIdx.x / LANES);
    }

    DEVICE int nearest(int i, Span seen) const
    {
        return max(min(max(key_at(i), seen.from), seen.to - 1), 0);
    }

    DEVICE void load_cache(const ty_attention_arguments &a, Query query, Span seen, int column)
    {
        EACH_OF (i, AT_ONCE) {
            k[i] = load_vector<EACH>(row_of<Element>(a.k, query.batch, query.key_head, nearest(i, seen)) +
                                     column);
            v[i] = load_vector<EACH>(row_of<Element>(a.v, query.batch, query.key_head, nearest(i, seen)) +
                                     column);
        }
    }

    DEVICE void load_biases(const ty_attention_arguments &a, Query query, Span seen)
    {
        EACH_OF (i, AT_ONCE)
            bias[i] = query.bias(a, nearest(i, seen));
    }

    DEVICE void add_to(Part<EACH> (&part)[HEADS], const float (&q)[HEADS][EACH], float scale, Span seen,
                       const Newcomer &fresh)
    {
        float score[HEADS][AT_ONCE];
        EACH_OF (i, AT_ONCE) {
            bool is_hidden = !seen.has(key_at(i)) || bias[i] == -INFINITY;
            if (APPENDS && key_at(i) == fresh.position)
                k[i] = fresh.k, v[i] = fresh.v;
            v[i] = is_hidden ? Piece{} : v[i]; // a hidden place of the cache may hold anything
            EACH_OF (h, HEADS) {
                float dot = 0;
                EACH_OF (c, EACH)
                    dot += q[h][c] * k[i].template as<float>(c);
                dot = warp_reduce<Sum, LANES>(has_columns() ? dot : 0);
                score[h][i] = is_hidden ? -INFINITY : bias[i] + dot * scale;
            }
        }
        EACH_OF (h, HEADS) {
            float top = -INFINITY;
            EACH_OF (i, AT_ONCE)
                top = maximum(top, score[h][i]);
            float base = part[h].raise(top);
            EACH_OF (i, AT_ONCE) {
                float weight = exp_of(score[h][i] - base);
                part[h].total += weight;
                EACH_OF (c, EACH)
                    part[h].sum[c] += weight * v[i].template as<float>(c);
            }
        }
    }
};

// The parts for the keys of this thread's group, and its columns of the values.
DEVICE void scan_keys(const Arguments &arguments, Query query, Part<EACH> (&part)[HEADS])
{
    const ty_attention_arguments &a = arguments.call;
    int column = has_columns() ? threadIdx.x % LANES * EACH : 0, length = AT_ONCE * turn_length();
    Span seen = {0, a.keys};
    Round now, next;
    auto load_round = [&](Round &round, int start) {
        round.start = start;
        if (start < seen.to)
            round.load_cache(a, query, seen, column), round.load_biases(a, query, seen);
    };
    if (READ_ONLY)
        start_next_kernel();
    now.start = 0;
    now.load_cache(a, query, seen, column);
    if (READ_ONLY)
        wait_for_earlier_kernels();

    float q[HEADS][EACH];
    EACH_OF (h, HEADS)
        load(q[h], row_of<Element>(a.q, query.batch, query.head + h, query.position) + column);
    now.load_biases(a, query, seen);
    Newcomer fresh;
    if (APPENDS)
        fresh.load(arguments, query, column);
    seen = keys_in_range(a, query.batch, query.head, query.position);
    if (ONE_ROUND) {
        now.add_to(part, q, a.scale, seen, fresh);
    } else {
        if (MASK)
            seen = narrow_by_mask(a, query, seen);
        if (seen.from >= length)
            load_round(now, seen.from - seen.from % turn_length());
        for (; now.start < seen.to; now = next) {
            load_round(next, now.start + length);
            now.add_to(part, q, a.scale, seen, fresh);
        }
    }
    if (APPENDS)
        fresh.append(arguments, query, column);
}

// Joins the parts of a warp's groups, and writes them as a record.
DEVICE void record_warp(Part<EACH> part, float *record)
{
    part.raise(warp_reduce<Max>(part.top));
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) {
        part.total += __shfl_xor_sync(ALL_LANES, part.total, distance);
        EACH_OF (c, EACH)
            part.sum[c] += __shfl_xor_sync(ALL_LANES, part.sum[c], distance);
    }
    int lane = threadIdx.x % 32;
    if (lane * EACH < COLUMNS)
        EACH_OF (c, EACH)
            record[lane * EACH + c] = part.sum[c];
    if (lane == 0) {
        record[COLUMNS] = part.top;
        record[COLUMNS + 1] = part.total;
    }
}

// Leaves a record for each head, of the warp's keys.
DEVICE void record_keys(const Arguments &a, Query query, float *records)
{
    Part<EACH> parts[HEADS];
    scan_keys(a, query, parts);
    EACH_OF (h, HEADS)
        record_warp(parts[h], records + h * RECORD);
}
#endif

// Joins `count` lists of a record for each head, and calls `use` with each head's and column's result.
// SHARERS blocks can divide those among them.
template <int SHARERS = 1, class Lists, class Use> DEVICE void join(int count, Lists list, Use use)
{
    constexpr int BATCH = SHARERS > 1 ? SHARERS : 8, SHARE = (HEADS * COLUMNS + SHARERS - 1) / SHARERS;
    EACH_OF (turn, (SHARE + THREADS - 1) / THREADS) {
        int own = turn * THREADS + threadIdx.x, number = own + (SHARERS > 1 ? blockIdx.z * SHARE : 0);
        int head = number / COLUMNS, column = number % COLUMNS;
        if (own >= SHARE || head >= HEADS)
            break;
        Part<1> part;
        for (int first = 0; first < count; first += BATCH) {
            float top[BATCH], total[BATCH], sum[BATCH], highest = -INFINITY;
            EACH_OF (i, BATCH) {
                const float *from = list(minimum(first + i, count - 1)) + head * RECORD;
                sum[i] = from[column], top[i] = from[COLUMNS], total[i] = from[COLUMNS + 1];
                highest = maximum(highest, top[i]);
            }
            float base = part.raise(highest);
            EACH_OF (i, BATCH) {
                float factor = first + i < count ? exp_of(top[i] - base) : 0;
                part.total += factor * total[i];
                part.sum[0] += first + i < count ? factor * sum[i] : 0;
            }
        }
        use(head, column, part);
    }
}

DEVICE void attend_to_cache(const Arguments &a)
{
    __shared__ float of_warp[WARPS][HEADS * RECORD];
    Query query(a.call);
    record_keys(a, query, of_warp[threadIdx.x / 32]);
    __syncthreads();

    auto write_result = [&](int head, int column, const Part<1> &part) {
        row_of<Element>(a.call.out, query.batch, query.head + head, query.position)[column] =
            convert<Element>(part.total == 0 ? 0 : fast_div(part.sum[0], part.total));
    };
    auto record_block = [&](float *list) {
        join(
            WARPS, [&](int warp) { return of_warp[warp]; },
            [&](int head, int column, const Part<1> &part) {
                float *record = list + head * RECORD;
                record[column] = part.sum[0];
                if (column == 0)
                    record[COLUMNS] = part.top, record[COLUMNS + 1] = part.total;
            });
    };
#if IN_CLUSTER
    __shared__ float of_block[HEADS * RECORD];
    record_block(of_block);
    meet_cluster();
    join<SPLITS>(
        SPLITS, [&](int block) { return in_block(block, of_block); }, write_result);
    leave_cluster();
#else
    if (SPLITS == 1)
        return join(
            WARPS, [&](int warp) { return of_warp[warp]; }, write_result);
    float *lists = a.partial + blockIdx.x * gridDim.z * HEADS * RECORD;
    record_block(lists + blockIdx.z * HEADS * RECORD);
    if (is_last_block(a.counters + blockIdx.x, gridDim.z))
        join(
            gridDim.z, [&](int block) { return lists + block * HEADS * RECORD; }, write_result);
#endif
}
