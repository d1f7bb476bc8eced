/* The lanes of a vector are rows of a, and the weight is broadcast to them a word at a time. So a is
 * transposed, once, and the weight, which is the larger, is only unpacked where it lies. */
#include "cpu/narrow_gemm.h"

#include "base/prefetch.h"
#include "cpu/parallel.h"
#include "cpu/simd/block_tiles.h"
#include "cpu/simd/dots.h"
#include "cpu/simd/halves.h"
#include "cpu/simd/matrix_tiles.h"
#include "cpu/simd/quantized.h"
#include "cpu/tile_kernels.h"

enum { VECTORS = 2, PANEL_ROWS = VECTORS * TY_LANES, DEPTH = TY_NARROW_DEPTH };

/* A panel has a line of VECTORS vectors for each word of its rows. Each group of rounded words is followed by
 * these lines. */
enum {
    START_LINE, /* what the group's dot products start from, which takes the middle code off the weight's */
    SCALE_LINE,
    SUM_LINE, /* of the rounded values, for the weight's offset */
    EXTRA_LINES
};

/* Each DEPTH of integers that are multiplied as bytes is followed by these. */
enum { ZERO_LINE, CENTRED_SUM_LINE, ZERO_POINT_LINES };

/* What a word of a panel holds. */
typedef enum { ROUNDED_BYTES, SIGNED_BYTES, INT16_PAIR, BFLOAT16_PAIR } word_kind;

/* Tiles cannot stop to scale each group's sums, so they take a quantised weight as bfloat16. Converting it
 * pays from the second panel on. */
static bool uses_tiles(const ty_narrow_gemm *p)
{
    return TY_HAS_TILES && (p->m > PANEL_ROWS || !ty_is_quantized(p->w.dtype));
}

static word_kind word_kind_for(const ty_narrow_gemm *p)
{
    ty_dtype w = p->w.dtype;
    if (ty_is_quantized(w))
        return uses_tiles(p) ? BFLOAT16_PAIR : ROUNDED_BYTES;
    return w == TY_BFLOAT16 ? BFLOAT16_PAIR : ty_cpu_has(TY_INTEGER_DOTS) ? SIGNED_BYTES : INT16_PAIR;
}

/* Padded to whole tiles, to whole vectors of bytes, or else for ty_transpose_8x8. */
static int64_t words_for(word_kind kind, int64_t depth)
{
    return kind == ROUNDED_BYTES  ? depth
           : kind == SIGNED_BYTES ? ty_round_up(ty_divide_up(depth, 4), TY_TILE_SIDE)
                                  : ty_round_up(ty_divide_up(depth, 2), TY_HAS_TILES ? TY_TILE_SIDE : 8);
}

/* The lines for the first `depth` elements. */
static int64_t lines_for(const ty_narrow_gemm *p, int64_t depth)
{
    word_kind kind = word_kind_for(p);
    if (kind == ROUNDED_BYTES)
        return depth / 4 + depth / ty_numbered_format((int)p->w.dtype - TY_Q8_0).group * EXTRA_LINES;
    return words_for(kind, depth) +
           (kind == SIGNED_BYTES ? ty_divide_up(depth, DEPTH) * ZERO_POINT_LINES : 0);
}

int64_t TY_SIMD(ty_narrow_panel_rows)(void)
{
    return PANEL_ROWS;
}

int64_t TY_SIMD(ty_narrow_panel_bytes)(const ty_narrow_gemm *p)
{
    return lines_for(p, p->k) * VECTORS * TY_VECTOR_BYTES;
}

/* sums += factor * the `count` elements of x from element `at` on. */
static void add_multiple(float *sums, float factor, const void *x, int64_t at, ty_dtype dtype, int64_t count)
{
    _Alignas(64) float wide[TY_TILE];
    for (; count > 0; count -= TY_TILE, at += TY_TILE, sums += TY_TILE) {
        size_t part = (size_t)TY_MIN(count, TY_TILE);
        ty_tile.load[dtype][ty_type_slot(TY_FLOAT32)](wide, (const char *)x + ty_bytes_for(dtype, at), part);
        TY_INDEPENDENT
        for (size_t j = 0; j < part; j++)
            sums[j] += factor * wide[j];
    }
}

void TY_SIMD(ty_write_sums)(const ty_narrow_gemm *matmul, int64_t row, int64_t column, int64_t count,
                            float *sums)
{
    const ty_narrow_result *out = &matmul->out;
    int64_t at = row * matmul->n + column;
    if (out->alpha != 1)
        for (int64_t j = 0; j < count; j++)
            sums[j] *= out->alpha;
    if (out->bias)
        add_multiple(sums, 1, out->bias, column, out->dtype, count);
    if (out->addend && out->beta != 0)
        add_multiple(sums, out->beta, out->addend, at, out->dtype, count);
    void *to = (char *)out->data + ty_bytes_for(out->dtype, at);
    if (ty_is_half(out->dtype))
        ty_tile.store[out->dtype][ty_type_slot(TY_FLOAT32)](to, sums, (size_t)count);
    else
        memcpy(to, sums, (size_t)count * sizeof *sums);
}

#ifdef TY_FULL_VECTORS

enum { STRIP = TY_VECTOR_REGISTERS == 32 ? 8 : 4 }; /* the weight's rows whose sums fit the registers */

typedef ty_ints line[VECTORS];

static int strip_rows(const ty_narrow_gemm *p)
{
    return uses_tiles(p) ? 2 * TY_TILE_SIDE : STRIP;
}

static line *panel_at(const ty_narrow_gemm *p, int64_t panel, int64_t depth_at)
{
    return (line *)p->packed_a + panel * lines_for(p, p->k) + lines_for(p, depth_at);
}

/* With this taken off each code, a group's sums fit 16 bits, and a format without offsets is exact. */
TY_INLINE int middle_code(ty_block_format f, ty_dot_kind kind)
{
    return f.low.bits == 8 ? ty_code_shift(f, kind) : 1 << (f.low.bits + f.high.bits - 1);
}

TY_INLINE bool has_offsets(ty_block_format f)
{
    return f.offset_at >= 0 || f.zero != middle_code(f, TY_SMALL_DOTS);
}

/* ---- Reading rows ---- */

/* A zero point, as it is among integers that have been made unsigned. */
static int unsigned_zero(const ty_narrow_rows *x, int64_t row)
{
    return x->zeros[row * x->zero_stride] ^ (x->dtype == TY_INT8 ? 128 : 0);
}

/* `count` is a multiple of PANEL_ROWS. */
static void round_to_bfloat16(uint16_t *to, const float *x, int64_t count)
{
    for (int64_t i = 0; i < count; i += PANEL_ROWS)
        ty_store_bfloat16(to + i, (ty_floats[]){ty_load(x + i), ty_load(x + i + TY_LANES)}, PANEL_ROWS);
}

/* Part of a row as words, padded with zeros. Integers in pairs lose their zero point. As bytes they are made
 * unsigned, and then have `flip` taken off. Floats that are to be rounded to bytes stay as they are. */
static void read_words(const ty_narrow_rows *x, word_kind kind, int64_t row, int64_t depth_at, int64_t depth,
                       uint8_t flip, void *to)
{
    const uint8_t *from = x->data + row * x->row_bytes + ty_bytes_for(x->dtype, depth_at);
    int64_t filled = depth * (kind == ROUNDED_BYTES ? 4 : kind == SIGNED_BYTES ? 1 : 2);
    flip ^= x->dtype == TY_INT8 ? 128 : 0;
    if (kind == SIGNED_BYTES) {
        TY_INDEPENDENT
        for (int64_t i = 0; i < depth; i++)
            ((uint8_t *)to)[i] = from[i] ^ flip;
    } else if (kind == INT16_PAIR) {
        int zero = unsigned_zero(x, row);
        TY_INDEPENDENT
        for (int64_t i = 0; i < depth; i++)
            ((int16_t *)to)[i] = (int16_t)((from[i] ^ flip) - zero);
    } else if (ty_is_quantized(x->dtype)) {
        _Alignas(64) float values[DEPTH];
        TY_SIMD(ty_dequantize_run)(x->dtype, from, depth, values);
        round_to_bfloat16(to, values, depth);
    } else if (kind == BFLOAT16_PAIR && x->dtype == TY_FLOAT32) {
        round_to_bfloat16(to, (const float *)from, depth);
    } else {
        memcpy(to, from, (size_t)filled);
    }
    if (filled % 64)
        memset((char *)to + filled, 0, (size_t)(4 * words_for(kind, depth) - filled));
}

/* What some of the weight's rows have of one DEPTH, into the second-level cache. */
static void prefetch_rows(const ty_narrow_gemm *p, int64_t first, int64_t count, int64_t depth_at)
{
    if (p->w.column_stride)
        return;
    int64_t bytes = ty_bytes_for(p->w.dtype, TY_MIN(DEPTH, p->k - depth_at));
    const uint8_t *part = p->w.data + ty_bytes_for(p->w.dtype, depth_at);
    count = TY_MIN(count, p->n - first);
    if (bytes == p->w.row_bytes && count > 0) /* adjacent rows, which may share lines */
        bytes *= count, count = 1;
    for (int64_t row = first; row < first + count; row++)
        ty_prefetch(part + row * p->w.row_bytes, bytes, TY_SECOND_LEVEL);
}

/* ---- Packing a ---- */

static int vectors_for(int64_t rows)
{
    return rows > TY_LANES ? VECTORS : 1;
}

/* Where x's columns are contiguous: elements `at` and `at + 1` of some rows, as words, with zeros from `end`
 * on. */
TY_INLINE void join_columns(const ty_narrow_rows *x, int64_t row, int64_t count, int64_t at, int64_t end,
                            void *to)
{
    const uint16_t *low = at < end ? (const uint16_t *)x->data + at * x->column_stride + row : NULL,
                   *high = at + 1 < end ? low + x->column_stride : NULL;
    for (int64_t j = 0; j < count; j += TY_LANES) {
        ty_words pairs = {0};
        if (low)
            pairs = (ty_words)ty_load_as_floats(low, j, count - j, TY_BFLOAT16) >> 16;
        if (high)
            pairs |= (ty_words)ty_load_as_floats(high, j, count - j, TY_BFLOAT16);
        ty_store((float *)to + j, (ty_floats)pairs);
    }
}

static void transpose_panel(const ty_narrow_gemm *p, int64_t panel, int64_t depth_at, int64_t depth, line *to)
{
    enum { STRIDE = DEPTH + 16 };
    _Alignas(64) float words[8][STRIDE];
    word_kind kind = word_kind_for(p);
    int64_t rows = p->m - panel * PANEL_ROWS, count = words_for(kind, depth);
    for (int first = 0; first < vectors_for(rows) * TY_LANES; first += 8) {
        for (int i = 0; i < 8; i++)
            if (first + i < rows)
                read_words(&p->a, kind, panel * PANEL_ROWS + first + i, depth_at, depth,
                           kind == SIGNED_BYTES ? 128 : 0, words[i]);
            else
                memset(words[i], 0, (size_t)count * sizeof(float));
        for (int64_t word = 0; word < count; word += 8)
            ty_transpose_8x8((float *)to[word] + first, PANEL_ROWS, words[0] + word, STRIDE);
    }
}

/* Rounds vector v of a group's lines of floats. */
TY_INLINE void round_group(const line *x, int v, int group, ty_dot_kind kind, int middle, line *to)
{
    ty_floats largest[4] = {{0}}, nan_or_zero[4] = {{0}};
    for (int i = 0; i < group; i += 4)
        EACH (j, 4) {
            largest[j] = ty_larger(ty_magnitude((ty_floats)x[i + j][v]), largest[j]);
            nan_or_zero[j] = ty_fma((ty_floats)x[i + j][v], ty_splat(0), nan_or_zero[j]);
        }
    ty_floats scale = ty_larger(ty_larger(largest[0], largest[1]), ty_larger(largest[2], largest[3])) / 127;
    ty_floats inverse = ty_select(scale > FLT_MIN, 1 / scale, ty_splat(0));
    ty_ints dots = {0}, middles = (ty_ints)((ty_words){0} + (uint32_t)middle * EACH_BYTE);
    for (int i = 0; i < group; i += 4, to++) {
        ty_words codes = {0};
        EACH (j, 4)
            codes |= ((ty_words)ty_fma((ty_floats)x[i + j][v], inverse, ty_splat(TY_ROUNDER)) & 255)
                     << 8 * (unsigned)j;
        (*to)[v] = (ty_ints)codes;
        dots = ty_add_byte_dots(kind, dots, middles, (ty_ints)codes);
    }
    scale += (nan_or_zero[0] + nan_or_zero[1]) + (nan_or_zero[2] + nan_or_zero[3]);
    to[START_LINE][v] = ty_negated_dots(kind, dots);
    to[SCALE_LINE][v] = (ty_ints)scale;
    to[SUM_LINE][v] = (ty_ints)(ty_dots_as_floats(kind, dots) * (scale * ty_inverse_or_zero((float)middle)));
}

static void add_zero_point_lines(const ty_narrow_gemm *p, int64_t panel, int64_t depth, line *lines)
{
    int64_t words = words_for(SIGNED_BYTES, depth), rows = p->m - panel * PANEL_ROWS;
    for (int v = 0; v < vectors_for(rows); v++) {
        ty_ints sum = {0}, zeros = {0};
        for (int64_t word = 0; word < words; word++)
            sum = ty_add_byte_dots(TY_FUSED_DOTS, sum, (ty_ints)((ty_words){0} + EACH_BYTE), lines[word][v]);
        for (int lane = 0, row = v * TY_LANES; lane < TY_LANES && row < rows; lane++, row++)
            zeros[lane] = unsigned_zero(&p->a, panel * PANEL_ROWS + row) - 128;
        lines[words + ZERO_LINE][v] = zeros;
        lines[words + CENTRED_SUM_LINE][v] = sum - zeros * (int32_t)depth;
    }
}

void TY_SIMD(ty_pack_narrow)(const ty_narrow_gemm *p, int64_t panel, int64_t depth_at)
{
    int64_t depth = TY_MIN(DEPTH, p->k - depth_at);
    word_kind words = word_kind_for(p);
    line floats[DEPTH], *to = panel_at(p, panel, depth_at);
    int64_t row = panel * PANEL_ROWS;
    if (p->a.column_stride)
        for (int64_t word = 0, count = words_for(words, depth); word < count; word++)
            join_columns(&p->a, row, TY_MIN(PANEL_ROWS, p->m - row), depth_at + 2 * word, p->k, to[word]);
    else
        transpose_panel(p, panel, depth_at, depth, words == ROUNDED_BYTES ? floats : to);
    if (words == SIGNED_BYTES)
        add_zero_point_lines(p, panel, depth, to);
    if (words != ROUNDED_BYTES)
        return;
    ty_block_format f = ty_numbered_format((int)p->w.dtype - TY_Q8_0);
    ty_dot_kind kind = ty_dot_kind_for(f);
    for (int64_t at = 0; at < depth; at += f.group, to += f.group / 4 + EXTRA_LINES)
        for (int v = 0; v < vectors_for(p->m - panel * PANEL_ROWS); v++)
            round_group(floats + at, v, f.group, kind, middle_code(f, kind), to);
}

/* ---- Unpacking the weight ---- */

typedef union {
    struct {
        _Alignas(64) uint8_t codes[DEPTH];
        float scale[DEPTH / 16], offset[DEPTH / 16];
        int32_t zero, sum; /* of integers */
    };
    int16_t pairs[DEPTH + 32]; /* the spare line spreads a strip's rows over the cache's sets */
} weight_row;

TY_INLINE void unpack_blocks(ty_block_format f, const uint8_t *blocks, int depth, weight_row *to)
{
    const int groups = TILE / f.group;
    ty_dot_kind kind = f.low.bits == 8 ? ty_dot_kind_for(f) : TY_SMALL_DOTS; /* small codes suit any kind */
    spare_tile spare;
    for (int at = 0; at < depth; at += TILE, blocks += tile_bytes(f)) {
        const uint8_t *tile = whole_tile(f, blocks, depth - at, &spare);
        float factors[TY_MOST_GROUPS];
        EACH (v, FACTOR_VECTORS)
            ty_store(factors + (ptrdiff_t)v * TY_LANES, factors_of(f, tile, v));
        memcpy(to->scale + at / f.group, factors, (size_t)groups * sizeof *factors);
        for (int g = 0; has_offsets(f) && g < groups; g++)
            to->offset[at / f.group + g] = offset_multiple(f) * factors[TY_MOST_GROUPS - groups + g] +
                                           (float)middle_code(f, kind) * factors[g];
        EACH (v, CODE_VECTORS)
            ((ty_ints *)(to->codes + at))[v] =
                ty_shifted_codes(f, kind, codes_of(f, tile, v * TY_VECTOR_BYTES, 16));
    }
}

static int32_t sum_of_codes(const weight_row *w, int depth)
{
    ty_ints sum = {0};
    for (int v = 0; v * TY_VECTOR_BYTES < depth; v++)
        sum = ty_add_byte_dots(TY_FUSED_DOTS, sum, ((const ty_ints *)w->codes)[v],
                               (ty_ints)((ty_words){0} + EACH_BYTE));
    return (int32_t)ty_lane_sum(ty_dots_as_floats(TY_FUSED_DOTS, sum));
}

/* A strip that passes the weight's end repeats its last row. */
static void unpack_strip(const ty_narrow_gemm *p, int64_t column, int64_t depth_at, int depth, weight_row *to)
{
    const uint8_t *part = p->w.data + ty_bytes_for(p->w.dtype, depth_at);
    word_kind kind = word_kind_for(p);
    uint8_t flip = kind == SIGNED_BYTES ? 128 - TY_FUSED_SHIFT : 0;
    for (int64_t end = column + strip_rows(p); column < end; column++, to++) {
        int64_t row = TY_MIN(column, p->n - 1);
        if (kind == ROUNDED_BYTES) {
#define CALL(format) unpack_blocks(format, part + row * p->w.row_bytes, depth, to)
            WITH_FORMAT(p->w.dtype)
#undef CALL
        } else {
            read_words(&p->w, kind, row, depth_at, depth, flip, to);
        }
        if (kind == SIGNED_BYTES) {
            to->zero = unsigned_zero(&p->w, row) - flip;
            to->sum = sum_of_codes(to, depth);
        }
    }
}

/* The same for bfloat16, whose rows may be too short to repay a call each. */
static void copy_rows(const ty_narrow_gemm *p, int64_t column, int64_t count, int64_t depth_at, int depth,
                      weight_row *to)
{
    int64_t stride = p->w.row_bytes / 2, padded = 2 * words_for(BFLOAT16_PAIR, depth);
    const uint16_t *from = (const uint16_t *)p->w.data + column * stride + depth_at;
    count = TY_MIN(count, p->n - column); /* the sums of the others are not read */
    for (int64_t at = 0; at < padded; at += TY_LANES)
        for (int64_t j = 0; j < count; j++) {
            ty_halves bits = at < depth ? ty_load_halves(from + j * stride + at, depth - at) : (ty_halves){0};
            memcpy(to[j].pairs + at, &bits, sizeof bits);
        }
}

/* A whole piece of a weight whose columns are contiguous: they are joined in pairs, and those transposed. */
static void unpack_transposed(const ty_narrow_gemm *p, ty_narrow_piece piece, int64_t depth_at, int depth,
                              weight_row *to)
{
    _Alignas(64) float pairs[8][TY_MOST_PIECE_COLUMNS] = {{0}};
    int64_t stride = p->w.column_stride;
    const uint16_t *part = (const uint16_t *)p->w.data + depth_at * stride + piece.column;
    for (int64_t first = 0, end = 2 * words_for(BFLOAT16_PAIR, depth); first < end; first += 16) {
        for (int64_t i = 0, at = first; i < 8; i++, at += 2) {
            for (int64_t ahead = at + 16; stride > 32 && ahead < TY_MIN(at + 18, depth); ahead++)
                ty_prefetch(part + ahead * stride, 2 * piece.columns, TY_SECOND_LEVEL);
            join_columns(&p->w, piece.column, piece.columns, depth_at + at, p->k, pairs[i]);
        }
        for (int64_t j = 0; j < piece.columns; j += 8)
            ty_transpose_8x8((float *)(to[j].pairs + first), sizeof *to / sizeof(float), pairs[0] + j,
                             TY_MOST_PIECE_COLUMNS);
    }
}

/* ---- The innermost loops, which add a panel times a strip to the strip's lines of sums ---- */

/* Where it `starts` the sums, they hold nothing yet. */
typedef void strip_kernel(line *sums, const line *a, const weight_row *w, int depth, bool starts);

TY_INLINE ty_ints broadcast_word(const void *at)
{
    int32_t word;
    memcpy(&word, at, sizeof word);
    return (ty_ints){0} + word;
}

TY_INLINE void add_groups(line *sums, const line *a, const weight_row *w, int depth, bool starts, int vectors,
                          ty_dot_kind kind, int group, bool offsets)
{
    const int words = group / 4;
    EACH (j, STRIP)
        EACH (v, vectors)
            if (starts)
                sums[j][v] = (ty_ints){0};
    for (ptrdiff_t g = 0; g < depth / group; g++, a += words + EXTRA_LINES) {
        line dots[STRIP];
        EACH (j, STRIP)
            EACH (v, vectors)
                dots[j][v] = a[words + START_LINE][v];
        EACH (word, words)
            EACH (j, STRIP) {
                ty_ints codes = broadcast_word(w[j].codes + g * group + 4 * word);
                EACH (v, vectors) {
                    dots[j][v] = ty_add_byte_dots(kind, dots[j][v], codes, a[word][v]);
                    TY_KEEP_IN_ORDER(dots[j][v]);
                }
            }
        line scale, sum;
        EACH (v, vectors)
            scale[v] = a[words + SCALE_LINE][v], sum[v] = a[words + SUM_LINE][v];
        EACH (j, STRIP) {
            ty_floats own = ty_splat(w[j].scale[g]), offset = ty_splat(offsets ? w[j].offset[g] : 0);
            EACH (v, vectors) {
                ty_floats total = ty_fma(ty_dots_as_floats(kind, dots[j][v]), own * (ty_floats)scale[v],
                                         (ty_floats)sums[j][v]);
                sums[j][v] = (ty_ints)(offsets ? ty_fma(offset, (ty_floats)sum[v], total) : total);
            }
        }
    }
}

TY_INLINE ty_ints add_word_dots(word_kind kind, ty_ints sum, ty_ints w, ty_ints a)
{
    return kind == BFLOAT16_PAIR  ? (ty_ints)ty_add_bfloat16_dots((ty_floats)sum, w, a)
           : kind == SIGNED_BYTES ? ty_add_byte_dots(TY_FUSED_DOTS, sum, w, a)
                                  : ty_add_int16_dots(sum, w, a);
}

/* What the zero points take off the dot products of bytes. `a` is past the words. */
TY_INLINE ty_ints zero_terms(const line *a, int v, const weight_row *w)
{
    return a[ZERO_LINE][v] * w->sum + a[CENTRED_SUM_LINE][v] * w->zero;
}

TY_INLINE void add_tiles(line *sums, const line *a, const weight_row *w, int depth, bool starts, int vectors,
                         word_kind kind)
{
    int64_t words = words_for(kind, depth);
    if (starts)
        memset(sums, 0, 2L * TY_TILE_SIDE * sizeof *sums);
    ty_multiply_tiles(*sums, *a, (const char *)w, sizeof *w, words, kind == SIGNED_BYTES);
    for (int j = 0; kind == SIGNED_BYTES && j < 2 * TY_TILE_SIDE; j++)
        EACH (v, vectors)
            sums[j][v] = (ty_ints)((ty_words)sums[j][v] - (ty_words)zero_terms(a + words, v, w + j));
}

TY_INLINE void add_words(line *sums, const line *a, const weight_row *w, int depth, bool starts, int vectors,
                         word_kind kind)
{
    line dots[STRIP];
    EACH (j, STRIP)
        EACH (v, vectors)
            dots[j][v] = (ty_ints){0};
    ptrdiff_t words = kind == SIGNED_BYTES ? words_for(kind, depth) : (depth + 1) / 2;
    for (ptrdiff_t at = 0; at < words; at += 4, a += 4)
        EACH (word, 4)
            EACH (j, STRIP) {
                ty_ints own = broadcast_word(w[j].pairs + 2 * (at + word));
                EACH (v, vectors) {
                    dots[j][v] = add_word_dots(kind, dots[j][v], own, a[word][v]);
                    TY_KEEP_IN_ORDER(dots[j][v]);
                }
            }
    EACH (j, STRIP)
        EACH (v, vectors) {
            if (kind == SIGNED_BYTES)
                dots[j][v] -= zero_terms(a, v, w + j);
            sums[j][v] = starts                  ? dots[j][v]
                         : kind == BFLOAT16_PAIR ? (ty_ints)((ty_floats)sums[j][v] + (ty_floats)dots[j][v])
                                                 : (ty_ints)((ty_words)sums[j][v] + (ty_words)dots[j][v]);
        }
}

/* Defines a list of two kernels: for a panel with one vector, and with both. */
#define KERNELS(name, function, ...) \
    static void name##_1(line *sums, const line *a, const weight_row *w, int depth, bool starts) \
    { \
        function(sums, a, w, depth, starts, 1, __VA_ARGS__); \
    } \
    static void name##_2(line *sums, const line *a, const weight_row *w, int depth, bool starts) \
    { \
        function(sums, a, w, depth, starts, VECTORS, __VA_ARGS__); \
    } \
    static strip_kernel *const name[] = {name##_1, name##_2}

KERNELS(fused_groups, add_groups, TY_FUSED_DOTS, 32, false);
KERNELS(fused_offset_groups, add_groups, TY_FUSED_DOTS, 32, true);
KERNELS(fused_short_groups, add_groups, TY_FUSED_DOTS, 16, false);
KERNELS(small_groups, add_groups, TY_SMALL_DOTS, 32, false);
KERNELS(small_offset_groups, add_groups, TY_SMALL_DOTS, 32, true);
KERNELS(small_short_groups, add_groups, TY_SMALL_DOTS, 16, false);
KERNELS(signed_groups, add_groups, TY_SIGNED_DOTS, 32, false);
KERNELS(signed_bytes, add_words, SIGNED_BYTES);
KERNELS(int16_pairs, add_words, INT16_PAIR);
KERNELS(bfloat16_pairs, add_words, BFLOAT16_PAIR);
KERNELS(byte_tiles, add_tiles, SIGNED_BYTES);
KERNELS(bfloat16_tiles, add_tiles, BFLOAT16_PAIR);

static strip_kernel *const *kernels_for(const ty_narrow_gemm *p)
{
    word_kind kind = word_kind_for(p);
    if (uses_tiles(p))
        return kind == SIGNED_BYTES ? byte_tiles : bfloat16_tiles;
    if (kind != ROUNDED_BYTES)
        return kind == BFLOAT16_PAIR ? bfloat16_pairs : kind == SIGNED_BYTES ? signed_bytes : int16_pairs;
    bool fused = ty_cpu_has(TY_INTEGER_DOTS);
    ty_block_format f = ty_numbered_format((int)p->w.dtype - TY_Q8_0);
    if (f.group == 16)
        return fused ? fused_short_groups : small_short_groups;
    if (has_offsets(f))
        return fused ? fused_offset_groups : small_offset_groups;
    return fused ? fused_groups : f.low.bits == 8 ? signed_groups : small_groups;
}

/* ---- A piece ---- */

static void write_panel(const ty_narrow_gemm *p, const line *sums, ty_narrow_piece part)
{
    _Alignas(64) float rows[8][TY_MOST_PIECE_COLUMNS];
    for (int64_t first = 0; first < part.rows; first += 8) {
        for (int64_t j = 0; j < part.columns; j += 8)
            ty_transpose_8x8(rows[0] + j, TY_MOST_PIECE_COLUMNS, (const float *)sums[j] + first, PANEL_ROWS);
        for (int64_t i = 0; i < TY_MIN(8, part.rows - first); i++)
            TY_SIMD(ty_write_sums)(p, part.row + first + i, part.column, part.columns, rows[i]);
    }
}

TY_INLINE void write_lines(const ty_narrow_gemm *p, const line *sums, ty_narrow_piece part, int vectors,
                           bool adds)
{
    const ty_narrow_result out = p->out;
    ty_floats bias[VECTORS] = {{0}}, value[VECTORS] = {{0}};
    EACH (v, vectors)
        if (out.bias)
            bias[v] =
                ty_load_as_floats(out.bias, part.row + v * TY_LANES, part.rows - v * TY_LANES, TY_BFLOAT16);
    for (int64_t j = 0, stride = p->m, at = part.column * stride + part.row; j < part.columns;
         j++, at += stride) {
        EACH (v, vectors) {
            value[v] = ty_fma(ty_splat(out.alpha), (ty_floats)sums[j][v], bias[v]);
            if (adds)
                value[v] += out.beta * ty_load_as_floats(out.addend, at + v * TY_LANES,
                                                         part.rows - v * TY_LANES, TY_BFLOAT16);
        }
        ty_store_bfloat16((uint16_t *)out.data + at, value, part.rows);
    }
}

/* Each line of sums is part of a row of such a result. */
static void write_transposed(const ty_narrow_gemm *p, const line *sums, ty_narrow_piece part)
{
    bool adds = p->out.addend && p->out.beta != 0;
    if (vectors_for(part.rows) == 1)
        write_lines(p, sums, part, 1, adds);
    else
        write_lines(p, sums, part, VECTORS, adds);
}

void TY_SIMD(ty_multiply_narrow)(const ty_narrow_gemm *p, ty_narrow_piece piece)
{
    weight_row w[TY_MOST_PIECE_COLUMNS];
    line all_sums[TY_MOST_PIECE_ROWS / PANEL_ROWS * TY_MOST_PIECE_COLUMNS];
    strip_kernel *const *kernels = kernels_for(p);
    int64_t width = ty_round_up(piece.columns, TY_COLUMN_UNIT), strip = strip_rows(p);
    if (uses_tiles(p))
        ty_begin_tiles();
    prefetch_rows(p, piece.column, piece.columns, 0);
    for (int64_t at = 0; at < p->k; at += DEPTH) {
        int depth = (int)TY_MIN(DEPTH, p->k - at);
        bool is_last = at + depth == p->k;
        bool is_short = p->w.dtype == TY_BFLOAT16 && p->k <= 64; /* a strip would not repay its calls */
        if (p->w.column_stride) {
            unpack_transposed(p, piece, at, depth, w);
        } else if (is_short) {
            copy_rows(p, piece.column, piece.columns, at, depth, w);
            prefetch_rows(p, piece.column + piece.columns, piece.columns, 0);
        }
        bool by_strips = !p->w.column_stride && !is_short;
        for (int64_t first = 0; first < piece.rows; first += PANEL_ROWS) {
            ty_narrow_piece part = {piece.row + first, TY_MIN(PANEL_ROWS, piece.rows - first), piece.column,
                                    piece.columns};
            const line *a = panel_at(p, part.row / PANEL_ROWS, at);
            line *sums = all_sums + (p->k > DEPTH ? first / PANEL_ROWS * width : 0);
            for (int64_t j = 0; j < piece.columns; j += strip) {
                if (first == 0 && by_strips && p->w.dtype == TY_BFLOAT16)
                    copy_rows(p, piece.column + j, strip, at, depth, w + j);
                else if (first == 0 && by_strips)
                    unpack_strip(p, piece.column + j, at, depth, w + j);
                /* After the last depth, the next piece is likely to follow. */
                if (by_strips && first + PANEL_ROWS >= piece.rows)
                    prefetch_rows(p, piece.column + j + (is_last ? piece.columns : 0), strip,
                                  is_last ? 0 : at + DEPTH);
                for (int64_t i = 0; is_last && p->out.is_transposed && i < strip; i++)
                    __builtin_prefetch((uint16_t *)p->out.data + (piece.column + j + i) * p->m + part.row, 1);
                kernels[vectors_for(part.rows) - 1](sums + j, a, w + j, depth, at == 0);
            }
            if (is_last)
                (p->out.is_transposed ? write_transposed : write_panel)(p, sums, part);
        }
    }
    if (uses_tiles(p))
        ty_end_tiles();
}

#else

void TY_SIMD(ty_pack_narrow)(const ty_narrow_gemm *p, int64_t panel, int64_t depth_at)
{
    (void)p, (void)panel, (void)depth_at;
}

void TY_SIMD(ty_multiply_narrow)(const ty_narrow_gemm *p, ty_narrow_piece piece)
{
    (void)p, (void)piece;
}

#endif
