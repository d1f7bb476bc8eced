/* Unpacking quantised weights in registers. Each kernel is written once, and compiled for each format with
 * its description as constants. A row is taken in tiles of 256 elements: one long block, or eight short ones.
 */
#ifndef TY_CPU_SIMD_BLOCK_TILES_H
#define TY_CPU_SIMD_BLOCK_TILES_H

#include "cpu/simd/quads.h"
#include "tensor/blocks.h"

/* A tile's codes fill CODE_VECTORS, one to a byte, and its TY_MOST_GROUPS factors fill FACTOR_VECTORS. */
enum {
    TILE = TY_LONGEST_BLOCK,
    CODE_VECTORS = TILE / TY_VECTOR_BYTES,
    FACTOR_VECTORS = TY_MOST_GROUPS / TY_LANES
};

#define EACH_BYTE 0x01010101U

/* The cases of a switch on the dtype, which call CALL(format). */
#define FORMAT_CASE(dtype, name, ...) \
    case dtype: \
        CALL(((ty_block_format){__VA_ARGS__})); \
        break;
#define WITH_FORMAT(dtype) \
    switch (dtype) { \
        TY_BLOCK_FORMATS(FORMAT_CASE) \
    default: break; \
    }

#ifdef TY_FULL_VECTORS

TY_INLINE int tile_bytes(ty_block_format f)
{
    return TILE / f.length * f.bytes;
}

/* Room for a tile of any format. */
typedef struct {
    uint8_t bytes[TILE + TILE / 8];
} spare_tile;

/* The tile itself if it has all its elements, and otherwise a copy that is filled up with zeros. */
TY_INLINE const uint8_t *whole_tile(ty_block_format f, const uint8_t *tile, int64_t elements,
                                    spare_tile *spare)
{
    if (elements >= TILE)
        return tile;
    *spare = (spare_tile){{0}};
    return memcpy(spare->bytes, tile, (size_t)(elements / f.length * f.bytes));
}

/* ---- Codes ---- */

/* The byte of a tile at which a plane's bits of element i lie, or with a bit for each, those of its block. */
TY_INLINE int place_in_tile(ty_block_format f, ty_bit_plane plane, int i)
{
    return i / f.length * f.bytes + ty_plane_byte(plane, plane.run == 1 ? 0 : i % f.length);
}

TY_INLINE ty_words gather_plane(ty_block_format f, ty_bit_plane plane, const uint8_t *tile, int first,
                                int step)
{
    int at[TY_QUADS], last = first + (TY_QUADS - 1) * step;
    EACH (q, TY_QUADS)
        at[q] = place_in_tile(f, plane, first + q * step);
    return ty_gather_quads(tile, at, place_in_tile(f, plane, first & ~16),
                           place_in_tile(f, plane, last | 16) + 16);
}

/* A plane's bits, moved to bit `to` of their bytes. */
TY_INLINE ty_words plane_bits(ty_block_format f, ty_bit_plane plane, const uint8_t *tile, int first, int step,
                              int to)
{
    ty_words down = {0}, up = {0};
    EACH (lane, TY_LANES) {
        int shift = ty_plane_shift(plane, first + lane / 4 * step) - to;
        down[lane] = (uint32_t)TY_MAX(shift, 0);
        up[lane] = (uint32_t)TY_MAX(-shift, 0);
    }
    return gather_plane(f, plane, tile, first, step) >> down << up &
           (((1U << plane.bits) - 1) << to) * EACH_BYTE;
}

/* Quad q has the codes of the 16 elements from first + q * step on. */
TY_INLINE ty_ints codes_of(ty_block_format f, const uint8_t *tile, int first, int step)
{
    ty_words codes = plane_bits(f, f.low, tile, first, step, 0), bytes = {0}, bits = {0};
    if (!f.high.bits)
        return (ty_ints)codes;
    if (f.high.run > 1)
        return (ty_ints)(codes | plane_bits(f, f.high, tile, first, step, f.low.bits));
    EACH (lane, TY_LANES) {
        bytes[lane] = (uint32_t)((first + lane / 4 * step + lane % 4 * 4) % f.length / 8) * EACH_BYTE;
        bits[lane] = 0x08040201U << lane % 2 * 4;
    }
    ty_words flags = ty_pick_bytes(gather_plane(f, f.high, tile, first, step), bytes);
    return (ty_ints)ty_add_to_flagged_bytes(codes, (char)(1 << f.low.bits), flags, bits);
}

/* ---- Factors ---- */

/* As ty_six_bit_factor, for the factors from `first` on. */
TY_INLINE ty_floats six_bit_factors(const uint8_t *packed, int first)
{
    ty_words places = {0}, shift = {0}, low = {0}, high = {0};
    EACH (lane, TY_LANES) {
        uint32_t group = (uint32_t)(first + lane) % 8, kind = (uint32_t)(first + lane) / 8,
                 own = 4 * kind + group % 4;
        places[lane] = 0x80800000U | own << 8 | (group < 4 ? own : 4 + group);
        shift[lane] = group < 4 ? 0 : 4 * kind;
        low[lane] = group < 4 ? 63 : 15;
        high[lane] = group < 4 ? 0 : 48;
    }
    ty_words both = ty_pick_bytes(ty_gather_quads(packed, (int[TY_QUADS]){0}, 0, 16), places);
    return __builtin_convertvector((ty_ints)((both >> shift & low) | (both >> 10 & high)), ty_floats);
}

/* Vector v of a tile's factors: its groups' scales. If these are only eight, their offsets follow, each still
 * to be multiplied by offset_multiple; a format that has none repeats the scales. */
TY_INLINE ty_floats factors_of(ty_block_format f, const uint8_t *tile, int v)
{
    int groups = TILE / f.group, first = v * TY_LANES;
    ty_ints at = {0};
    EACH (lane, TY_LANES)
        at[lane] = (first + lane) % groups * f.group / f.length * f.bytes +
                   (first + lane >= groups && f.offset_at >= 0 ? f.offset_at : f.scale_at);
    ty_floats halves = ty_gather_halves(tile, at, tile_bytes(f));
    if (f.factors_at < 0)
        return halves;
    return halves * (f.offset_at >= 0 ? six_bit_factors(tile + f.factors_at, first)
                                      : ty_widen_bytes((const int8_t *)tile + f.factors_at + first));
}

/* An element is its scale * its code + this * the last factor that its group has. */
TY_INLINE float offset_multiple(ty_block_format f)
{
    return f.offset_at < 0 ? (float)-f.zero : f.factors_at < 0 ? 1.0F : -1.0F;
}

#endif
#endif
