// Attention over a few tiles of positions, and its whole gradient, each as one kernel.
//
// A block takes a head, and each of its warps one tile of the rows to write. The gradients of q, k and v come
// from three blocks that each work out the weights again, so nothing is shared and the bits never vary.
//
// sample: short_attention THREADS=64 DTYPE=TY_BFLOAT16 COLUMNS=32 OLDEST=80
// sample: short_attention_grad THREADS=64 DTYPE=TY_BFLOAT16 COLUMNS=32 OLDEST=80
// sample: short_attention THREADS=128 DTYPE=TY_FLOAT16 COLUMNS=24 OLDEST=80
// sample: short_attention_grad THREADS=64 DTYPE=TY_FLOAT16 COLUMNS=64 OLDEST=80
#include "attention.cuh"

#include "tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR 1

using Element = element_of<DTYPE>;
using Arguments = ty_flash_arguments;

constexpr int SPAN = THREADS / 32, WIDE = (COLUMNS + TILE - 1) / TILE; // in tiles

// Up to TILE positions of the block's head.
struct Strip {
    Element *corner;
    int step, count;

    DEVICE Strip(const Arguments &a, const ty_heads &x, int tile, int length)
        : step((int)x.stride[2]), count(length - tile * TILE)
    {
        corner =
            row_of<Element>(x, blockIdx.x / a.call.heads, blockIdx.x % a.call.heads, 0) + tile * TILE * step;
    }

    // sums += weights times these positions' rows.
    DEVICE void add_weighted(Sums (&sums)[WIDE], const Sums &weights) const
    {
        Factor<Element> rounded = as_factor<Element>(weights);
        EACH_OF (w, WIDE)
            multiply_add(sums[w], rounded,
                         as_factor(load_columns<8>(corner + w * TILE, step, COLUMNS - w * TILE, count)));
    }

    DEVICE void write(Sums (&sums)[WIDE], const float (&factor)[4]) const
    {
        EACH_OF (i, 4 * WIDE) {
            int r = i % 4, row = 4 * lane_line() + r, column = i / 4 * TILE + 8 * lane_part();
            EACH_OF (c, 8)
                sums[i / 4].row[r][c] *= factor[r];
            if (row < count && column < COLUMNS)
                store(corner + (row * step + column), sums[i / 4].row[r]);
        }
    }
};

// A strip, in registers.
struct Rows {
    Factor<Element> part[WIDE];

    DEVICE Rows(const Strip &x)
    {
        EACH_OF (w, WIDE)
            part[w] = load_rows<8>(x.corner + w * TILE, x.step, x.count, COLUMNS - w * TILE);
    }

    DEVICE Sums times(const Rows &other) const
    {
        Sums sums = {};
        EACH_OF (w, WIDE)
            multiply_add(sums, part[w], other.part[w]);
        return sums;
    }

    // Of the lane's row r and the same row of the other.
    DEVICE float dot(const Rows &other, int r) const
    {
        float sum = 0;
        EACH_OF (i, 8 * WIDE)
            sum += part[i / 8].row[r].template as<float>(i % 8) *
                   other.part[i / 8].row[r].template as<float>(i % 8);
        return warp_reduce<Sum, 4>(sum);
    }
};

DEVICE int row_in(int tile, int r)
{
    return tile * TILE + 4 * lane_line() + r;
}

DEVICE int column_in(int tile, int c)
{
    return tile * TILE + 8 * lane_part() + c;
}

DEVICE bool sees(const Arguments &a, int query, int key)
{
    return key <= minimum(a.call.keys - 1, query + a.call.diagonal);
}

DEVICE void short_attention(const Arguments &a)
{
    int own = threadIdx.x / 32;
    Rows q(Strip(a, a.call.q, own, a.call.queries));
    Sums scores[SPAN], out[WIDE] = {};
    EACH_OF (t, SPAN)
        scores[t] = q.times(Strip(a, a.call.k, t, a.call.keys));
    float factor[4], log_sum = 0; // of row `part`
    EACH_OF (r, 4) {
        int query = row_in(own, r);
        float top = -INFINITY, total = 0;
        EACH_OF (i, 8 * SPAN) {
            float &score = scores[i / 8].row[r][i % 8];
            score = sees(a, query, column_in(i / 8, i % 8)) ? score * (a.call.scale * LOG2_E) : -INFINITY;
            top = maximum(top, score);
        }
        top = warp_reduce<Max, 4>(top);
        top = top == -INFINITY ? 0 : top;
        EACH_OF (i, 8 * SPAN) {
            float &score = scores[i / 8].row[r][i % 8];
            score = fast_exp2(score - top);
            total += score;
        }
        total = warp_reduce<Sum, 4>(total);
        total = total == 0 ? 1 : total;
        factor[r] = fast_div(1, total);
        log_sum = lane_part() == r ? top * (1 / LOG2_E) + __logf(total) : log_sum;
    }
    EACH_OF (t, SPAN)
        Strip(a, a.call.v, t, a.call.keys).add_weighted(out, scores[t]);
    Strip(a, a.call.out, own, a.call.queries).write(out, factor);
    if (a.log_sum && row_in(own, lane_part()) < a.call.queries)
        a.log_sum[(int64_t)blockIdx.x * a.call.queries + row_in(own, lane_part())] = log_sum;
}

// ---- Gradients ----

// In base 2. Infinite past the last query, which then weighs nothing.
DEVICE float log_sum_of(const Arguments &a, int query)
{
    return query < a.call.queries ? a.log_sum[(int64_t)blockIdx.x * a.call.queries + query] * LOG2_E
                                  : INFINITY;
}

DEVICE float weight_of(const Arguments &a, float score, float log_sum, int query, int key)
{
    return sees(a, query, key) ? fast_exp2(score * (a.call.scale * LOG2_E) - log_sum) : 0;
}

#define EACH_TILE(t) _Pragma("unroll 1") for (int t = 0; t < SPAN; t++)

DEVICE void query_gradient(const Arguments &a, int own)
{
    Rows q(Strip(a, a.call.q, own, a.call.queries)), d_out(Strip(a, a.d_out, own, a.call.queries));
    Rows out(Strip(a, a.call.out, own, a.call.queries));
    float log_sum[4], mean[4];
    EACH_OF (r, 4)
        log_sum[r] = log_sum_of(a, row_in(own, r)), mean[r] = d_out.dot(out, r);
    Sums d_q[WIDE] = {};
    EACH_TILE (t) {
        Strip k(a, a.call.k, t, a.call.keys);
        Sums scores = q.times(k), d = d_out.times(Strip(a, a.call.v, t, a.call.keys));
        EACH_OF (i, 32) {
            int r = i / 8, c = i % 8;
            float weight = weight_of(a, scores.row[r][c], log_sum[r], row_in(own, r), column_in(t, c));
            d.row[r][c] = weight * (d.row[r][c] - mean[r]);
        }
        k.add_weighted(d_q, d);
    }
    Strip(a, a.d_q, own, a.call.queries).write(d_q, {a.call.scale, a.call.scale, a.call.scale, a.call.scale});
}

// With a row for each key.
DEVICE Sums weights_by_key(const Arguments &a, const Rows &k, int own, int t)
{
    Sums weights = k.times(Strip(a, a.call.q, t, a.call.queries));
    EACH_OF (c, 8) {
        float log_sum = log_sum_of(a, column_in(t, c));
        EACH_OF (r, 4)
            weights.row[r][c] = weight_of(a, weights.row[r][c], log_sum, column_in(t, c), row_in(own, r));
    }
    return weights;
}

DEVICE void key_gradient(const Arguments &a, int own)
{
    Rows k(Strip(a, a.call.k, own, a.call.keys)), v(Strip(a, a.call.v, own, a.call.keys));
    Sums d_k[WIDE] = {};
    EACH_TILE (t) {
        Rows d_out(Strip(a, a.d_out, t, a.call.queries)), out(Strip(a, a.call.out, t, a.call.queries));
        Sums d = v.times(d_out);
        EACH_OF (r, 4) {
            float of_row = d_out.dot(out, r);
            EACH_OF (half, 2) {
                float mean = __shfl_sync(ALL_LANES, of_row, 4 * (2 * lane_part() + half));
                EACH_OF (key, 4)
                    d.row[key][4 * half + r] -= mean;
            }
        }
        Sums weights = weights_by_key(a, k, own, t);
        EACH_OF (i, 32)
            d.row[i / 8][i % 8] *= weights.row[i / 8][i % 8];
        Strip(a, a.call.q, t, a.call.queries).add_weighted(d_k, d);
    }
    Strip(a, a.d_k, own, a.call.keys).write(d_k, {a.call.scale, a.call.scale, a.call.scale, a.call.scale});
}

DEVICE void value_gradient(const Arguments &a, int own)
{
    Rows k(Strip(a, a.call.k, own, a.call.keys));
    Sums d_v[WIDE] = {};
    EACH_TILE (t)
        Strip(a, a.d_out, t, a.call.queries).add_weighted(d_v, weights_by_key(a, k, own, t));
    Strip(a, a.d_v, own, a.call.keys).write(d_v, {1, 1, 1, 1});
}

DEVICE void short_attention_grad(const Arguments &a)
{
    if (blockIdx.y == 0)
        key_gradient(a, threadIdx.x / 32);
    else if (blockIdx.y == 1)
        query_gradient(a, threadIdx.x / 32);
    else
        value_gradient(a, threadIdx.x / 32);
}
