// Attention of any lengths, and its gradient, without storing the weights.
//
// A block keeps 16 positions for each of its warps, and streams tiles of STEP others past them: keys and
// values past queries, or for the gradients of keys and values, queries past keys. Tiles that no position of
// the block sees are never read. Nothing is added up between blocks, so the bits never vary. The queries'
// gradient must run first. SIDES has bit 0 for the keys' gradient and bit 1 for the values', as wide heads
// leave no room for both; for the queries' gradient it asks for the mask's too. DROPS is 1 for dropout, and 2
// if that draws for each weight.
//
// sample: flash_attention THREADS=128 DTYPE=TY_BFLOAT16 WIDTH=64 VALUE_WIDTH=64 MASK=0 DROPS=0 TF32=0 STEP=64 BLOCKS=5 STAGES=2 BOXED=1 NARROW=16 SIDES=0 OLDEST=80
// sample: flash_attention THREADS=128 DTYPE=TY_FLOAT32 WIDTH=40 VALUE_WIDTH=24 MASK=TY_FLOAT32 DROPS=1 TF32=0 STEP=64 BLOCKS=2 STAGES=2 BOXED=0 NARROW=0 SIDES=0 OLDEST=80
// sample: flash_query_grad THREADS=128 DTYPE=TY_FLOAT16 WIDTH=64 VALUE_WIDTH=64 MASK=TY_BOOL DROPS=1 TF32=0 STEP=64 BLOCKS=3 STAGES=2 BOXED=1 NARROW=0 SIDES=0 OLDEST=80
// sample: flash_key_grad THREADS=128 DTYPE=TY_BFLOAT16 WIDTH=64 VALUE_WIDTH=64 MASK=0 DROPS=0 TF32=0 STEP=64 BLOCKS=3 STAGES=2 BOXED=1 NARROW=0 SIDES=3 OLDEST=80
// sample: flash_key_grad THREADS=256 DTYPE=TY_BFLOAT16 WIDTH=64 VALUE_WIDTH=64 MASK=0 DROPS=0 TF32=0 STEP=128 BLOCKS=1 STAGES=4 BOXED=1 NARROW=16 SIDES=3 OLDEST=90
// sample: flash_key_grad THREADS=128 DTYPE=TY_BFLOAT16 WIDTH=256 VALUE_WIDTH=256 MASK=TY_BFLOAT16 DROPS=0 TF32=0 STEP=64 BLOCKS=1 STAGES=2 BOXED=1 NARROW=0 SIDES=2 OLDEST=80
#include "attention.cuh"

#include "shared_tiles.cuh"

#define BLOCKS_PER_MULTIPROCESSOR BLOCKS

using Element = element_of<DTYPE>;
using Arguments = ty_flash_arguments;

constexpr int ROWS = WARPS * STRIP, WIDEST = WIDTH > VALUE_WIDTH ? WIDTH : VALUE_WIDTH;
// Whether scores are scaled before the top one is taken from them, and the log-sum has two terms.
constexpr bool TWO_TERMS = DTYPE == TY_FLOAT32 || MASK == DTYPE;

using Kept = Tile<Element, ROWS, WIDEST>;
using Streamed = Tile<Element, STEP, WIDEST>;
template <int COLUMNS> using Totals = Sums<padded<Element>(COLUMNS)>;

#include "attention_ring.cuh"

// The kept tiles lie in front of the ring.
DEVICE Kept kept(int i)
{
    return {aligned_shared() + i * Kept::BYTES};
}

// Heads go along x, a handful at a time, so that their keys stay in the cache and the longest work starts
// first.
struct Place {
    int number, batch, head;
    int group = WARPS > 4 ? __shfl_sync(ALL_LANES, threadIdx.x / 128, 0) : 0; // known to be uniform

    DEVICE Place(int heads, int shares = 1)
        : number((blockIdx.z * gridDim.x + blockIdx.x) / shares), batch(number / heads), head(number % heads)
    {
    }

    DEVICE void keep(int i, const ty_heads &x, int first, int end, int width) const
    {
        kept(i).fetch(row_of<Element>(x, batch, head, first), x.stride[2], end - first, width, 0);
    }

    // The rows of a kept tile that the warp's group multiplies.
    DEVICE Kept own_rows(int i) const
    {
        return {kept(i).piece(group * GROUP_ROWS, 0)};
    }

    template <int COLUMNS>
    DEVICE void write(Kept through, const ty_heads &x, int first, int end, Totals<COLUMNS> &sums, float upper,
                      float lower) const
    {
        through.write<COLUMNS>(row_of<Element>(x, batch, head, first), x.stride[2], end - first, sums, upper,
                               lower);
    }
};

// ---- Weights ----

// What turns a score, as `biased` leaves it, into a power of 2.
DEVICE float exponent_unit(const Arguments &a)
{
    return TWO_TERMS ? LOG2_E : a.call.scale * LOG2_E;
}

template <int N> DEVICE void scale_early(const Arguments &a, Sums<N> &scores)
{
    if (TWO_TERMS)
        EACH_OF (i, scores.COUNT)
            scores[i] = __fmul_rn(scores[i], a.call.scale);
}

DEVICE const Element *biases_from(const Arguments &a, int row, int key)
{
    return (const Element *)a.biases.data + (int64_t)row * a.biases.length + key;
}

DEVICE float biased(float score, float bias)
{
    return bias == -INFINITY ? bias : MASK == DTYPE ? score + bias : score;
}

// `top` and `rest` are as in `Statistics`.
DEVICE float weight_of(const Arguments &a, float score, float top, float rest)
{
    return fast_exp2(TWO_TERMS ? (score - top) * LOG2_E - rest : score * exponent_unit(a) - top);
}

constexpr uint64_t GOLDEN_STEP = 0x9e3779b97f4a7c15ULL; // from one position of `random_bits` to the next

// A query's draw, or the state from which its weights draw.
DEVICE uint64_t draw_of(const Arguments &a, int64_t row)
{
    return DROPS == 2 ? a.seed[0] + (a.seed[1] + row * a.call.keys) * GOLDEN_STEP
                      : (unsigned)random_bits(a.seed[0] << 24 ^ a.seed[1], row);
}

DEVICE bool is_kept(const Arguments &a, uint64_t draw, unsigned key)
{
    if (DROPS == 2)
        return ((unsigned)random_bits(draw, key) & 0xffffff) >= a.dropped;
    unsigned z = (unsigned)draw + key * 0x9e3779b9U;
    z = (z ^ z >> 16) * 0x7feb352dU;
    return (z ^ z >> 15) * 0x846ca68bU >= a.dropped;
}

// The gradient of a score, but for the scale.
DEVICE float score_gradient(const Arguments &a, float weight, bool kept, float d_weight, float mean)
{
    return weight * (!DROPS ? d_weight - mean : kept ? d_weight * a.kept_factor - mean : -mean);
}

// ---- Blocks that keep queries ----

struct Queries : Place {
    int first;
    Span own[2], of_group, of_block; // the keys that the lane's rows see, those of four warps, and all
    int bias_row[2] = {};
    uint64_t draw[2] = {};

    DEVICE Queries(const Arguments &a) : Place(a.call.heads), first((gridDim.y - 1 - blockIdx.y) * ROWS)
    {
    }

    DEVICE int query(int side) const
    {
        return first + row_on(side);
    }

    DEVICE int64_t row(const Arguments &a, int side) const
    {
        return (int64_t)number * a.call.queries + query(side);
    }

    DEVICE void find_keys(const Arguments &a)
    {
        EACH_OF (side, 2) {
            if (DROPS)
                draw[side] = draw_of(a, row(a, side));
            if (query(side) >= a.call.queries)
                continue;
            own[side] = keys_in_range(a.call, batch, head, query(side));
            if (MASK) {
                ty_mask_span marked = *row_of<ty_mask_span>(a.mask_spans, batch, head, query(side));
                own[side] = own[side].within({marked.from, marked.to});
                bias_row[side] = marked.bias_row;
            }
        }
        const Span *of_warp;
        of_block = over_block(own[0].joined(own[1]), &of_warp);
        EACH_OF (warp, 4)
            of_group = of_group.joined(of_warp[group * 4 + warp]);
        // So that the compiler knows them to be uniform.
        of_group = {__shfl_sync(ALL_LANES, of_group.from, 0), __shfl_sync(ALL_LANES, of_group.to, 0)};
        of_block = {__shfl_sync(ALL_LANES, of_block.from, 0), __shfl_sync(ALL_LANES, of_block.to, 0)};
    }

    DEVICE int first_key() const
    {
        return MASK ? of_block.from & -16 : of_block.from; // biases come in sixteens
    }

    // The turns that bring the keys in `span`.
    DEVICE Span turns_of(Span span) const
    {
        return span.to ? Span{(span.from - first_key()) / STEP, (span.to - first_key() + STEP - 1) / STEP}
                       : span;
    }

    DEVICE auto ring(const Arguments &a, int kept_tiles) const
    {
        int key_head = head / a.call.group;
        return ring_of<0>(a, kept(kept_tiles).start, turns_of(of_block).to, [=](int turn) {
            return Delivery{batch, key_head, first_key() + turn * STEP, of_block};
        });
    }

    DEVICE bool ends_narrow() const
    {
        return first_key() + (turns_of(of_group).to - 1) * STEP + NARROW >= of_group.to;
    }

    template <class Ring, class Work> DEVICE void stream(const Ring &ring, Work work) const
    {
        take_turns(ring, turns_of(of_group), ends_narrow(), work);
    }

    template <int N> DEVICE void hide(const Arguments &a, Sums<N> &scores, int key) const
    {
        scale_early(a, scores);
        if (MASK && __ballot_sync(ALL_LANES, bias_row[0] || bias_row[1]))
            EACH_OF (i, scores.COUNT) {
                auto four =
                    load_vector<4>(biases_from(a, bias_row[side_of(i)], key) + 4 * lane_part() + i / 8 * 16);
                scores[i] = biased(scores[i], four.template as<float>(i % 2 * 2 + i / 4 % 2));
            }
        if (__ballot_sync(ALL_LANES, !own[0].covers(key, N) || !own[1].covers(key, N))) {
            int shift = key + column_of(0);
            EACH_OF (i, scores.COUNT) {
                Span shifted = {own[side_of(i)].from - shift, own[side_of(i)].to - shift};
                scores[i] = shifted.has(column_of(i) - column_of(0)) ? scores[i] : -INFINITY;
            }
        }
    }
};

// Float32 sums start afresh every so many keys, so that small terms are not lost beside a large one.
struct EarlierRuns {
    static constexpr int TURNS = 512 / STEP, COUNT = Totals<VALUE_WIDTH>::COUNT;
    volatile float *sums; // then the totals; seldom used, so not in registers
    float top[2];
    int turns = 0;

    // Moves this run's sums into the earlier ones, or at the end those into it.
    DEVICE void join(Totals<VALUE_WIDTH> &out, float (&total)[2], const float (&new_top)[2], bool is_end)
    {
        bool has_earlier = turns > TURNS - is_end;
        EACH_OF (side, 2) {
            float shrink =
                !has_earlier || top[side] == -INFINITY ? 0 : fast_exp2((top[side] - new_top[side]) * LOG2_E);
            auto move = [&](float &own, int i) {
                float sum = has_earlier ? sums[i] * shrink + own : own;
                own = is_end ? sum : 0;
                if (!is_end)
                    sums[i] = sum;
            };
            EACH_OF (i, COUNT)
                if (side_of(i) == side)
                    move(out[i], i);
            move(total[side], COUNT + side);
            top[side] = new_top[side];
        }
    }
};

DEVICE void flash_attention(const Arguments &a)
{
    Queries block(a);
    if (block.batch >= a.call.batch)
        return;
    block.keep(0, a.call.q, block.first, a.call.queries, WIDTH);
    block.find_keys(a);
    Totals<VALUE_WIDTH> out = {};
    float top[2] = {-INFINITY, -INFINITY}, total[2] = {}; // the totals are of the lane's own columns
    volatile float room[EarlierRuns::COUNT + 2];
    EarlierRuns earlier = {room};
    auto ring = block.ring(a, 1);
    block.stream(ring, [&](int turn, auto scores) {
        Streamed k = ring.tile(turn, 0), v = ring.tile(turn, 1);
        int key = block.first_key() + turn * STEP;
        start_dots<WIDTH>(scores, block.own_rows(0), k);
        ring.give_back(turn - 1);
        finish<Element>(scores);
        block.hide(a, scores, key);
        float higher[2] = {top[0], top[1]}, base[2], shrink[2], sum[2] = {};
        EACH_OF (i, scores.COUNT)
            higher[side_of(i)] = maximum(higher[side_of(i)], scores[i]);
        EACH_OF (side, 2) {
            higher[side] = warp_reduce<Max, 4>(higher[side]);
            base[side] = higher[side] == -INFINITY ? 0 : higher[side];
            shrink[side] = fast_exp2((top[side] - base[side]) * exponent_unit(a));
            base[side] *= TWO_TERMS ? 1 : exponent_unit(a);
            top[side] = higher[side];
        }
        EACH_OF (i, scores.COUNT) {
            scores[i] = weight_of(a, scores[i], base[side_of(i)], 0);
            sum[side_of(i)] += scores[i];
            if (DROPS && !is_kept(a, block.draw[side_of(i)], key + column_of(i)))
                scores[i] = 0;
        }
        EACH_OF (side, 2)
            total[side] = total[side] * shrink[side] + sum[side];
        EACH_OF (i, out.COUNT)
            out[i] *= shrink[side_of(i)];
        auto weights = weights_of<Element>(scores);
        start_blend(out, weights, v);
        finish<Element>(out);
        if (DTYPE == TY_FLOAT32 && ++earlier.turns % earlier.TURNS == 0)
            earlier.join(out, total, top, false);
    });
    if (DTYPE == TY_FLOAT32)
        earlier.join(out, total, top, true);

    float factor[2];
    EACH_OF (side, 2) {
        float all = warp_reduce<Sum, 4>(total[side]), rest = all == 0 ? 0 : logf(all);
        float highest = all == 0 ? 0 : top[side];
        factor[side] = all == 0 ? 0 : fast_div(DROPS ? a.kept_factor : 1, all);
        if (!a.log_sum || lane_part() > 0 || block.query(side) >= a.call.queries)
            continue;
        if (TWO_TERMS)
            store<2, float, float>(a.log_sum + 2 * block.row(a, side), {highest, rest});
        else
            a.log_sum[block.row(a, side)] = highest * a.call.scale + rest;
    }
    block.write<VALUE_WIDTH>(kept(0), a.call.out, block.first, a.call.queries, out, factor[0], factor[1]);
}

// What the gradient needs of a query. Without two terms, `top` is the whole log-sum. Logarithms have base 2.
struct Statistics {
    float top = 0, rest = 0, mean = 0; // the mean is of the weights' gradient

    DEVICE Statistics(const Arguments &a, const Queries &block, int side)
    {
        constexpr int EACH = Kept::EACH;
        if (block.query(side) < a.call.queries) {
            const float *terms = a.log_sum + (1 + TWO_TERMS) * block.row(a, side);
            top = TWO_TERMS ? terms[0] : terms[0] * LOG2_E;
            rest = TWO_TERMS ? terms[1] * LOG2_E : 0;
            EACH_OF (i, (VALUE_WIDTH / EACH + 3) / 4) {
                float out[EACH] = {}, d_out[EACH] = {};
                int column = (4 * i + lane_part()) * EACH;
                if (column < VALUE_WIDTH) {
                    load(out,
                         row_of<Element>(a.call.out, block.batch, block.head, block.query(side)) + column);
                    load(d_out,
                         row_of<Element>(a.d_out, block.batch, block.head, block.query(side)) + column);
                }
                EACH_OF (c, EACH)
                    mean += out[c] * d_out[c];
            }
        }
        mean = warp_reduce<Sum, 4>(mean);
    }
};

constexpr int PAST_THE_END = -1; // both ends of the keys of a query that does not exist

DEVICE void leave_notes(const Arguments &a, const Queries &block, const Statistics (&of)[2])
{
    int64_t length = a.padded_queries;
    EACH_OF (side, 2) {
        int *note = a.notes + block.number * length * TY_NOTES + block.query(side);
        if (lane_part() > 0)
            continue;
        note[TY_NOTE_TOP * length] = __float_as_uint(of[side].top);
        note[TY_NOTE_MEAN * length] = __float_as_uint(of[side].mean);
        bool exists = block.query(side) < a.call.queries;
        note[TY_NOTE_FROM * length] = exists ? block.own[side].from : PAST_THE_END;
        note[TY_NOTE_TO * length] = exists ? block.own[side].to : PAST_THE_END;
        note[TY_NOTE_BIAS_ROW * length] = block.bias_row[side];
        note[TY_NOTE_REST * length] = __float_as_uint(of[side].rest);
        note[TY_NOTE_DRAW * length] = block.draw[side];
        note[TY_NOTE_DRAW_HIGH * length] = block.draw[side] >> 32;
    }
    Span of_strip = block.own[0].joined(block.own[1]).over_warp();
    if (threadIdx.x % 32 == 0)
        ((Span *)a.strip_spans)[(block.number * length + block.query(0)) / STRIP] = of_strip;
}

template <int N>
DEVICE void write_mask_gradient(const Arguments &a, const Queries &block, const Weights<Element, N> &d,
                                int key)
{
    EACH_OF (side, 2) {
        Element *row = row_of<Element>(a.d_mask, block.batch, block.head, block.query(side)) + key;
        int left = block.query(side) < a.call.queries ? a.call.keys - key : 0;
        EACH_OF (i, N / 2)
            if (side_of(i) == side && column_of(i) < left)
                row[column_of(i)] = d.all[i];
    }
}

// Where the warp's group took no turn.
DEVICE void clear_mask_gradient(const Arguments &a, const Queries &block)
{
    Span turns = block.turns_of(block.of_group), taken;
    if (turns.to)
        taken = {block.first_key() + turns.from * STEP,
                 block.first_key() + (turns.to - 1) * STEP + (block.ends_narrow() ? NARROW : STEP)};
    EACH_OF (side, 2) {
        Element *row = row_of<Element>(a.d_mask, block.batch, block.head, block.query(side));
        for (int key = lane_part(); key < a.call.keys && block.query(side) < a.call.queries; key += 4)
            if (!taken.has(key))
                row[key] = {};
            else
                key = taken.to - 4 + lane_part();
    }
}

DEVICE void flash_query_grad(const Arguments &a)
{
    Queries block(a);
    if (block.batch >= a.call.batch)
        return;
    block.keep(0, a.call.q, block.first, a.call.queries, WIDTH);
    block.keep(1, a.d_out, block.first, a.call.queries, VALUE_WIDTH);
    const Statistics of[] = {{a, block, 0}, {a, block, 1}};
    block.find_keys(a);
    leave_notes(a, block, of);
    Totals<WIDTH> d_q = {};
    auto ring = block.ring(a, 2);
    block.stream(ring, [&](int turn, auto scores) {
        Streamed k = ring.tile(turn, 0), v = ring.tile(turn, 1);
        int key = block.first_key() + turn * STEP;
        auto d = scores;
        start_dots<WIDTH>(scores, block.own_rows(0), k);
        start_dots<VALUE_WIDTH>(d, block.own_rows(1), v);
        ring.give_back(turn - 1);
        finish<Element, 1>(scores);
        block.hide(a, scores, key);
        EACH_OF (i, scores.COUNT)
            scores[i] = weight_of(a, scores[i], of[side_of(i)].top, of[side_of(i)].rest);
        finish<Element>(d);
        EACH_OF (i, scores.COUNT)
            d[i] =
                score_gradient(a, scores[i], DROPS && is_kept(a, block.draw[side_of(i)], key + column_of(i)),
                               d[i], of[side_of(i)].mean);
        auto weights = weights_of<Element>(d);
        start_blend(d_q, weights, k);
        if (SIDES)
            write_mask_gradient(a, block, weights, key);
        finish<Element>(d_q);
    });
    if (SIDES)
        clear_mask_gradient(a, block);
    block.write<WIDTH>(kept(0), a.d_q, block.first, a.call.queries, d_q, a.call.scale, a.call.scale);
}

// ---- Blocks that keep keys. Scores have a row for each key, and a column for each query. ----

struct Keys : Place {
    static constexpr int NOTES = DROPS       ? TY_NOTES
                                 : TWO_TERMS ? TY_NOTE_DRAW
                                 : MASK      ? TY_NOTE_REST
                                             : TY_NOTE_BIAS_ROW;
    Stages<NOTES> shared = {kept(2).start};
    int share, first;

    DEVICE Keys(const Arguments &a)
        : Place(a.call.heads / a.call.group, a.shares),
          share((blockIdx.z * gridDim.x + blockIdx.x) % a.shares), first(blockIdx.y * ROWS)
    {
    }

    // The queries, of any head in the group, that see one of the keys.
    DEVICE Span find_queries(const Arguments &a) const
    {
        if (!MASK && !a.call.first.data && !a.call.last.data)
            return Span{first - a.call.diagonal, a.call.queries}.within({0, a.call.queries});
        int strips = a.padded_queries / STRIP;
        const Span *of_strip = (const Span *)a.strip_spans + (int64_t)number * a.call.group * strips;
        Span found;
        for (int i = threadIdx.x; i < a.call.group * strips; i += THREADS)
            if (of_strip[i].meets(first, ROWS))
                found = found.joined({i % strips * STRIP, (i % strips + 1) * STRIP});
        found = over_block(found);
        return {__shfl_sync(ALL_LANES, found.from, 0), __shfl_sync(ALL_LANES, found.to, 0)};
    }

    // Of the query of the lane's score number `i`.
    template <class T> DEVICE T note(int turn, int which, int i) const
    {
        return load_vector<2>(shared.template notes<T>(turn, which) + column_of(i - i % 2))[i % 2];
    }

    DEVICE uint64_t draw(int turn, int i) const
    {
        return (uint64_t)note<unsigned>(turn, TY_NOTE_DRAW_HIGH, i) << 32 |
               note<unsigned>(turn, TY_NOTE_DRAW, i);
    }

    struct Sight {
        bool all, plain; // of the queries, and the keys of four warps
    };

    // Positions past either end do no harm: such queries have no gradient, and such keys are not written.
    DEVICE Sight look(const Arguments &a, int turn) const
    {
        Sight own = {true, true};
        int key = first + group * GROUP_ROWS;
        unsigned end = min(key + GROUP_ROWS, a.call.keys);
        EACH_OF (i, (STEP + 31) / 32) {
            int query = (32 * i + threadIdx.x % 32) % STEP;
            Span seen = {shared.notes(turn, TY_NOTE_FROM)[query], shared.notes(turn, TY_NOTE_TO)[query]};
            own.all &= (seen.from <= key) & ((unsigned)seen.to >= end); // true of PAST_THE_END
            own.plain &= !MASK || shared.notes(turn, TY_NOTE_BIAS_ROW)[query] == 0;
        }
        return {!__ballot_sync(ALL_LANES, !own.all), !MASK || !__ballot_sync(ALL_LANES, !own.plain)};
    }

    DEVICE bool is_seen(int turn, int i) const
    {
        return Span{note<int>(turn, TY_NOTE_FROM, i), note<int>(turn, TY_NOTE_TO, i)}.has(first +
                                                                                          row_on(side_of(i)));
    }

    template <int N> DEVICE void hide(const Arguments &a, Sums<N> &scores, Sight sight, int turn) const
    {
        scale_early(a, scores);
        int place = first + threadIdx.x / 32 * STRIP + 2 * lane_line();
        if (!sight.plain)
            EACH_OF (i, scores.COUNT) {
                auto pair = load_vector<2>(biases_from(a, note<int>(turn, TY_NOTE_BIAS_ROW, i), place));
                scores[i] = biased(scores[i], pair.template as<float>(side_of(i)));
            }
        if (!sight.all)
            EACH_OF (i, scores.COUNT)
                scores[i] = is_seen(turn, i) ? scores[i] : -INFINITY;
    }

    template <class Ring, int N>
    DEVICE void add_gradients(const Arguments &a, Totals<WIDTH> &d_k, Totals<VALUE_WIDTH> &d_v,
                              const Ring &ring, int turn, Sums<N> &scores) const
    {
        Streamed q = ring.tile(turn, 0), d_out = ring.tile(turn, 1);
        Sums<N> d, used;
        start_dots<WIDTH>(scores, own_rows(0), q);
        if (SIDES & 1)
            start_dots<VALUE_WIDTH>(d, own_rows(1), d_out);
        Sight sight = look(a, turn);
        ring.give_back(turn - 1);
        finish<Element, SIDES & 1>(scores);
        hide(a, scores, sight, turn);
        EACH_OF (i, scores.COUNT) {
            float weight = weight_of(a, scores[i], note<float>(turn, TY_NOTE_TOP, i),
                                     TWO_TERMS ? note<float>(turn, TY_NOTE_REST, i) : 0);
            bool kept = !DROPS || is_kept(a, draw(turn, i), first + row_on(side_of(i)));
            used[i] = kept ? weight : 0;
            scores[i] = kept ? weight : -weight; // the sign remembers the draw
        }
        auto weights = weights_of<Element>(used);
        if (SIDES & 2)
            start_blend(d_v, weights, d_out);
        if (SIDES & 1) {
            finish<Element, SIDES / 2>(d);
            if (!sight.all) // values that nobody sees may be NaN
                EACH_OF (i, scores.COUNT)
                    d[i] = scores[i] == 0 ? 0 : d[i];
            EACH_OF (i, scores.COUNT)
                d[i] = score_gradient(a, DROPS ? fabsf(scores[i]) : scores[i], scores[i] > 0, d[i],
                                      note<float>(turn, TY_NOTE_MEAN, i));
            auto d_scores = weights_of<Element>(d);
            start_blend(d_k, d_scores, q);
            finish<Element>(d_k);
        }
        if (SIDES & 2)
            finish<Element>(d_v);
    }

    // True in the last block to finish these keys, which then has the sums of all.
    DEVICE bool join_shares(const Arguments &a, Totals<WIDTH> &d_k, Totals<VALUE_WIDTH> &d_v) const
    {
        constexpr int OF_KEYS = SIDES & 1 ? Totals<WIDTH>::COUNT : 0;
        constexpr int COUNT = OF_KEYS + (SIDES & 2 ? Totals<VALUE_WIDTH>::COUNT : 0);
        auto sum = [&](int i) -> float & { return i < OF_KEYS ? d_k[i] : d_v[i - OF_KEYS]; };
        int tile = number * gridDim.y + blockIdx.y;
        float *partial = a.partial + tile * a.shares * COUNT * THREADS + threadIdx.x;
        EACH_OF (i, COUNT) {
            partial[(share * COUNT + i) * THREADS] = sum(i);
            sum(i) = 0;
        }
        if (!is_last_block(a.counters + tile, a.shares))
            return false;
#pragma unroll 1
        for (int other = 0; other < a.shares; other++)
            EACH_OF (i, COUNT)
                sum(i) += partial[(other * COUNT + i) * THREADS];
        return true;
    }
};

DEVICE void flash_key_grad(const Arguments &a)
{
    Keys block(a);
    if (block.batch >= a.call.batch)
        return;
    block.keep(0, a.call.k, block.first, a.call.keys, WIDTH);
    if (SIDES & 1)
        block.keep(1, a.call.v, block.first, a.call.keys, VALUE_WIDTH);
    Span queries = block.find_queries(a);
    Totals<WIDTH> d_k = {};
    Totals<VALUE_WIDTH> d_v = {};
    // Each tile of queries comes once for each of the block's heads.
    int members = a.call.group / a.shares, first_tile = queries.from / STEP;
    int turns = max((queries.to + STEP - 1) / STEP - first_tile, 0) * members;
    auto ring = ring_of<block.NOTES>(a, kept(2).start, turns, [&](unsigned turn) {
        int head = block.head * a.call.group + block.share * members + turn % members;
        int query = (first_tile + turn / members) * STEP;
        int64_t row = ((int64_t)block.batch * a.call.heads + head) * TY_NOTES;
        return Delivery{
            block.batch, head, query, {0, a.call.queries}, a.notes + row * a.padded_queries + query};
    });
    int own_keys = block.first + block.group * GROUP_ROWS;
    int own_from =
        own_keys < a.call.keys ? ((own_keys - a.call.diagonal) / STEP - first_tile) * members : turns;
    bool ends_narrow = (queries.to - 1) % STEP < NARROW;
    take_turns(ring, {own_from, turns}, ends_narrow * members,
               [&](int turn, auto scores) { block.add_gradients(a, d_k, d_v, ring, turn, scores); });
    if (a.shares > 1 && !block.join_shares(a, d_k, d_v))
        return;
    float kept_factor = DROPS ? a.kept_factor : 1;
    if (SIDES & 1)
        block.write<WIDTH>(kept(0), a.d_k, block.first, a.call.keys, d_k, a.call.scale, a.call.scale);
    if (SIDES & 2)
        block.write<VALUE_WIDTH>(kept(1), a.d_v, block.first, a.call.keys, d_v, kept_factor, kept_factor);
}
