/* Dot products of quantised rows with a few rows of activations, which are rounded to int8.
 *
 * A row that ends within a tile takes its last 256 elements as one, and the activations that were in the tile
 * before count as zero there. */
#include "cpu/simd/quantized.h"

#include "cpu/simd/block_tiles.h"
#include "cpu/simd/dots.h"

#ifdef TY_FULL_VECTORS

/* ---- The order of a tile's codes ---- */

/* Scaling sums costs more than making them. So where it takes few moves, two vectors of codes hold the two
 * halves of the same groups, and share their sums. Vectors of one quad always do. */
TY_INLINE int vectors_together(ty_block_format f)
{
    return f.group == 32 && (f.low.bits == 4 || TY_QUADS == 1) ? 2 : 1;
}

/* From one quad's elements to the next one's. Groups that share bytes go into different vectors. */
TY_INLINE int step_of(ty_block_format f)
{
    return TY_QUADS == 1 ? f.group : vectors_together(f) == 2 ? 2 * f.low.run : 16;
}

TY_INLINE int first_of(ty_block_format f, int vector)
{
    int turns = step_of(f) / 16;
    return vector / turns * turns * TY_VECTOR_BYTES + vector % turns * 16;
}

/* ---- Rounding ---- */

TY_INLINE ty_words swap_in_quads(ty_words x, int lanes_apart)
{
    ty_words places = {0};
    EACH (lane, TY_LANES)
        places[lane] = (uint32_t)((lane ^ lanes_apart) % 4) * 4 * EACH_BYTE + 0x03020100U;
    return ty_pick_bytes(x, places);
}

/* Rounds the vectors from `vector` on that share their sums. */
TY_INLINE void round_vectors(ty_block_format f, const float *x, int vector, float sum_multiple,
                             ty_rounded_tile *to)
{
    const int count = vectors_together(f), first = first_of(f, vector), step = step_of(f);
    ty_floats values[8];
    ty_ints largest = {0}, dots = {0}; /* as integers, NaN is the largest of all */
    EACH (i, 4 * count) {
        int at[TY_QUADS];
        EACH (q, TY_QUADS)
            at[q] = (first + q * step + 4 * i) * (int)sizeof *x;
        values[i] = (ty_floats)ty_gather_quads((const uint8_t *)x, at, at[0], at[0] + 16);
        largest = ty_larger_ints(largest, (ty_ints)ty_magnitude(values[i]));
    }
    ty_ints other_half = {0};
    EACH (lane, TY_LANES)
        other_half[lane] = lane ^ 4;
    for (int apart = 1; apart <= 2; apart++)
        largest = ty_larger_ints(largest, (ty_ints)swap_in_quads((ty_words)largest, apart));
    if (f.group > 16 * count)
        largest = ty_larger_ints(largest, (ty_ints)ty_pick_lanes((ty_floats)largest, other_half));
    ty_floats scale = (ty_floats)largest * (1.0F / 127),
              inverse = ty_select(scale > FLT_MIN, 1 / scale, ty_splat(0));
    EACH (i, 4 * count)
        values[i] *= inverse;
    EACH (i, count) {
        ty_ints codes = ((ty_ints *)to->codes)[vector + i] = ty_narrow_to_bytes(values + 4L * i);
        dots = ty_add_byte_dots(TY_SMALL_DOTS, dots, (ty_ints)((ty_words){0} + EACH_BYTE), codes);
    }
    ty_floats sum = ty_dots_as_floats(TY_SMALL_DOTS, dots);
    for (int apart = 1; apart <= 2; apart++)
        sum += (ty_floats)swap_in_quads((ty_words)sum, apart);
    if (f.group > 16 * count)
        sum += ty_pick_lanes(sum, other_half);
    sum *= scale * sum_multiple;
    EACH (q, TY_QUADS) {
        int group = (first + q * step) / f.group;
        to->scale[group] = scale[4 * q];
        to->sum[TY_MOST_GROUPS - TILE / f.group + group] = sum[4 * q];
    }
}

TY_INLINE void round_row(ty_block_format f, const float *x, int64_t length, ty_rounded_tile *to)
{
    float padded[TILE], sum_multiple = offset_multiple(f) - (float)ty_code_shift(f, ty_dot_kind_for(f));
    if (length < TILE) {
        memset(padded, 0, sizeof padded);
        x = memcpy(padded, x, (size_t)length * sizeof *x);
        length = TILE;
    }
    for (int64_t at = 0; at < length; at += TILE, to++) {
        int64_t first = TY_MIN(at, length - TILE);
        memset(to->scale, 0, sizeof to->scale);
        memset(to->sum, 0, sizeof to->sum);
        EACH (i, CODE_VECTORS / vectors_together(f))
            round_vectors(f, x + first, i * vectors_together(f), sum_multiple, to);
        for (int group = 0; group < (at - first) / f.group; group++)
            to->scale[group] = to->sum[TY_MOST_GROUPS - TILE / f.group + group] = 0;
    }
}

/* ---- Dot products ---- */

enum { BYTES_AHEAD = 3072 };

/* Leaves out the vectors that hold nothing from element `from` on. */
TY_INLINE ty_floats add_tile(ty_block_format f, ty_dot_kind kind, const uint8_t *tile,
                             const ty_rounded_tile *a, int from, ty_floats sum)
{
    const int count = vectors_together(f), step = step_of(f), groups = TILE / f.group;
    ty_floats scales[FACTOR_VECTORS];
    EACH (v, FACTOR_VECTORS) {
        ty_floats factors = factors_of(f, tile, v);
        scales[v] = factors * ((const ty_floats *)a->scale)[v];
        if ((v + 1) * TY_LANES > TY_MOST_GROUPS - groups &&
            (offset_multiple(f) != 0 || ty_code_shift(f, kind)))
            sum = ty_fma(factors, ((const ty_floats *)a->sum)[v], sum);
    }
    EACH (turn, CODE_VECTORS / count) {
        int vector = turn * count, first = first_of(f, vector);
        if (first + TY_QUADS * step <= from)
            continue;
        ty_ints dots = {0}, group = {0};
        EACH (i, count)
            dots = ty_add_byte_dots(kind, dots,
                                    ty_shifted_codes(f, kind, codes_of(f, tile, first + 16 * i, step)),
                                    ((const ty_ints *)a->codes)[vector + i]);
        EACH (lane, TY_LANES)
            group[lane] = (first + lane / 4 * step) / f.group % TY_LANES;
        sum = ty_fma(ty_dots_as_floats(kind, dots), ty_pick_lanes(scales[first / f.group / TY_LANES], group),
                     sum);
    }
    return sum;
}

/* `count` rows of the weight, of at least a tile each, and one row of activations. */
typedef struct {
    const uint8_t *rows;
    int64_t count, k;
    const ty_rounded_tile *a;
    float *out;
} matvec;

TY_INLINE void prefetch_beyond(ty_block_format f, const uint8_t *tile)
{
    EACH (line, (tile_bytes(f) + 63) / 64)
        __builtin_prefetch(tile + BYTES_AHEAD + 64L * line);
}

/* Walks both halves of the rows at once, since memory serves two streams faster than one. */
TY_INLINE void multiply_rows(ty_block_format f, ty_dot_kind kind, matvec p)
{
    const int rest = (int)(p.k % TILE), rest_bytes = rest / f.length * f.bytes;
    const int64_t half = p.count / 2, apart = half * (p.k / f.length * f.bytes);
    const ty_rounded_tile *last = p.a + p.k / TILE;
    const uint8_t *tile = p.rows;
    for (int64_t at = 0; at < TY_MIN(BYTES_AHEAD, apart); at += 64)
        EACH (r, 2)
            __builtin_prefetch(tile + r * apart + at);
    for (float *out = p.out; out < p.out + p.count - half; out++) {
        ty_floats sums[2] = {{0}};
        for (const ty_rounded_tile *a = p.a; a < last; a++, tile += tile_bytes(f))
            EACH (r, 2) {
                prefetch_beyond(f, tile + r * apart);
                sums[r] = add_tile(f, kind, tile + r * apart, a, 0, sums[r]);
            }
        if (f.length < TILE && rest) {
            tile += rest_bytes;
            EACH (r, 2) {
                prefetch_beyond(f, tile - tile_bytes(f) + r * apart);
                sums[r] = add_tile(f, kind, tile - tile_bytes(f) + r * apart, last, TILE - rest, sums[r]);
            }
        }
        EACH (r, 2)
            out[r * half] = ty_lane_sum(sums[r]);
    }
}

static void multiply_in_format(ty_dtype dtype, matvec p)
{
#define CALL(format) \
    (ty_dot_kind_for(format) == TY_FUSED_DOTS ? multiply_rows(format, TY_FUSED_DOTS, p) \
                                              : multiply_rows(format, ty_plain_dot_kind(format), p))
    WITH_FORMAT(dtype)
#undef CALL
}

#endif

void TY_SIMD(ty_multiply_rounded)(const ty_integer_dots *p)
{
#ifdef TY_FULL_VECTORS
    /* A few rows at a time stay in the cache for all the activations, or are padded to a tile. */
    enum { FEW = 16 };
    spare_tile padded[FEW];
    int64_t row_bytes = ty_bytes_for(p->dtype, p->k), step = p->m == 1 && p->k >= TILE ? p->n : FEW;
    for (int64_t first = 0; first < p->n; first += step) {
        matvec part = {p->blocks + first * row_bytes, TY_MIN(step, p->n - first), TY_MAX(p->k, TILE)};
        if (p->k < TILE) {
            memset(padded, 0, sizeof padded);
            for (int64_t j = 0; j < part.count; j++)
                memcpy((uint8_t *)padded + j * ty_bytes_for(p->dtype, TILE), part.rows + j * row_bytes,
                       (size_t)row_bytes);
            part.rows = (const uint8_t *)padded;
        }
        for (int64_t i = 0; i < p->m; i++) {
            part.a = p->a + i * ty_rounded_tiles(p->k);
            part.out = p->out + i * p->n + first;
            multiply_in_format(p->dtype, part);
        }
    }
#else
    (void)p;
#endif
}

void TY_SIMD(ty_round_row)(ty_dtype dtype, const float *x, int64_t length, ty_rounded_tile *tiles)
{
#ifdef TY_FULL_VECTORS
#define CALL(format) round_row(format, x, length, tiles)
    WITH_FORMAT(dtype)
#undef CALL
#else
    (void)dtype, (void)x, (void)length, (void)tiles;
#endif
}
