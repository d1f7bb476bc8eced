// decoding.cu's way through a cache in half precision: a warp takes 16 keys at a time, straight from global
// memory into the tensor cores. A line of lanes stands for a head, and each of its parts for four of the
// keys.
constexpr int KEY_PIECES = (COLUMNS + 31) / 32, VALUE_PIECES = (COLUMNS + 63) / 64;

// The result's lower rows stay empty.
DEVICE void add_product(float &even, float &odd, unsigned first, unsigned second, const unsigned (&right)[2])
{
    float unused[2] = {};
    warp_mma<Element>(even, odd, unused[0], unused[1], {first, 0, second, 0}, right);
}

// Of every SHARERS pieces of a row, that of `sharer`.
template <int SHARERS, int N> DEVICE void load_row(Piece (&pieces)[N], const Element *row, int sharer)
{
    EACH_OF (i, N) {
        int column = (i * SHARERS + sharer) * EACH;
        pieces[i] =
            COLUMNS % (SHARERS * EACH) == 0 || column < COLUMNS ? load_vector<EACH>(row + column) : Piece{};
    }
}

struct KeyTile {
    const Arguments &all;
    Query query;
    Span seen;
    int fresh = -1;
    Piece k[2][KEY_PIECES], v[4][VALUE_PIECES];
    float bias[4];

    // The key of the lane's score, and of its value, number `i`.
    static DEVICE int key_at(int first, int i)
    {
        return first + i / 2 * 8 + 2 * lane_part() + i % 2;
    }

    DEVICE int nearest(int key) const
    {
        return max(min(max(key, seen.from), seen.to - 1), 0);
    }

    DEVICE const Element *row(const ty_heads &cache, const ty_heads &newest, int key) const
    {
        return APPENDS && key == fresh ? row_of<Element>(newest, query.batch, query.key_head, 0)
                                       : row_of<Element>(cache, query.batch, query.key_head, nearest(key));
    }

    DEVICE void load_keys(int first, bool only_fresh = false)
    {
        EACH_OF (i, 2)
            if (!only_fresh || first + 8 * i + lane_line() == fresh)
                load_row<4>(k[i], row(all.call.k, all.new_k, first + 8 * i + lane_line()), lane_part());
    }

    DEVICE void load_values(int first, bool only_fresh = false)
    {
        EACH_OF (i, 4)
            if (!only_fresh || key_at(first, i) == fresh)
                load_row<8>(v[i], row(all.call.v, all.new_v, key_at(first, i)), lane_line());
    }

    DEVICE void load_biases(int first)
    {
        EACH_OF (i, 4)
            bias[i] = query.bias(all.call, nearest(key_at(first, i)));
    }

    DEVICE void find_scores(float (&score)[4], const Piece (&q)[KEY_PIECES], int first)
    {
        float dot[2][4] = {};
        EACH_OF (p, KEY_PIECES)
            EACH_OF (half, 2)
                EACH_OF (i, 2)
                    add_product(dot[half][2 * i], dot[half][2 * i + 1], q[p].part[2 * half],
                                q[p].part[2 * half + 1],
                                {k[i][p].part[2 * half], k[i][p].part[2 * half + 1]});
        EACH_OF (i, 4) {
            bool is_hidden = !seen.has(key_at(first, i)) || bias[i] == -INFINITY;
            score[i] = is_hidden ? -INFINITY : bias[i] + (dot[0][i] + dot[1][i]) * all.call.scale;
            kept[i / 2] = (i % 2 ? kept[i / 2] : 0) | (is_hidden ? 0 : 0xffffU << i % 2 * 16);
        }
    }

    // Of each 64 columns, the lane's sums are the 16 of its part.
    DEVICE void blend(Part<16 * VALUE_PIECES> &part, float (&score)[4]) const
    {
        float base = part.raise(
            warp_reduce<Max, 4>(maximum(maximum(score[0], score[1]), maximum(score[2], score[3]))));
        EACH_OF (i, 4)
            score[i] = exp_of(score[i] - base);
        vector<Element, 4> weights = pack<Element>(score);
        EACH_OF (i, 4)
            part.total += weights.as<float>(i);
        EACH_OF (p, VALUE_PIECES)
            EACH_OF (c, EACH) {
                unsigned pairs[2];
                EACH_OF (i, 2)
                    pairs[i] = __byte_perm(v[2 * i][p].part[c / 2], v[2 * i + 1][p].part[c / 2],
                                           c % 2 ? 0x7632 : 0x5410) &
                               kept[i];
                add_product(part.sum[16 * p + c], part.sum[16 * p + 8 + c], weights.part[0], weights.part[1],
                            pairs);
            }
    }

    unsigned kept[2]; // masks for pairs of values, since a hidden place of the cache may hold anything
};

// Leaves a record for each head, of the warp's keys.
DEVICE void record_keys(const Arguments &all, Query query, float *records)
{
    const ty_attention_arguments &a = all.call;
    int first = blockIdx.z * GROUPS + threadIdx.x / 32 * 16;
    KeyTile tile = {all, query, {0, a.keys}};
    if (READ_ONLY)
        start_next_kernel();
    tile.load_keys(first), tile.load_values(first);
    if (READ_ONLY)
        wait_for_earlier_kernels();

    Newcomer fresh;
    int column = threadIdx.x * EACH % COLUMNS;
    if (APPENDS)
        fresh.load(all, query, column);
    Piece q[KEY_PIECES];
    load_row<4>(q, row_of<Element>(a.q, query.batch, query.head + lane_line() % HEADS, query.position),
                lane_part());
    tile.load_biases(first);
    tile.seen = keys_in_range(a, query.batch, query.head, query.position);
    tile.fresh = fresh.position;
    if (MASK && !ONE_ROUND)
        tile.seen = narrow_by_mask(a, query, tile.seen);
    if (!ONE_ROUND && tile.seen.from >= turn_length()) {
        first += tile.seen.from - tile.seen.from % turn_length();
        tile.load_keys(first), tile.load_biases(first), tile.load_values(first);
    } else if (APPENDS) {
        tile.load_keys(first, true), tile.load_values(first, true);
    }

    Part<16 * VALUE_PIECES> part;
    for (bool more = ONE_ROUND || first < tile.seen.to; more;) {
        float score[4];
        tile.find_scores(score, q, first);
        first += turn_length();
        more = !ONE_ROUND && first < tile.seen.to;
        if (more)
            tile.load_keys(first), tile.load_biases(first);
        tile.blend(part, score);
        if (more)
            tile.load_values(first);
    }
    if (APPENDS)
        fresh.append(all, query, column);

    float total = warp_reduce<Sum, 4>(part.total), *record = records + lane_line() * RECORD;
    if (lane_line() >= HEADS)
        return;
    EACH_OF (i, 16 * VALUE_PIECES) {
        int column = i / 16 * 64 + 16 * lane_part() + i % 16;
        if (COLUMNS % 64 == 0 || column < COLUMNS)
            record[column] = part.sum[i];
    }
    record[COLUMNS] = part.top, record[COLUMNS + 1] = total;
}
