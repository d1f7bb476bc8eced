/* Intel's AMX, which multiplies tiles of 16 rows of 16 words. All here needs TY_MATRIX_TILES. */
#ifndef TY_CPU_SIMD_MATRIX_TILES_H
#define TY_CPU_SIMD_MATRIX_TILES_H

#include "cpu/simd/vector.h"

#include <stddef.h>

enum { TY_TILE_SIDE = 16 };

#ifdef TY_BUILD_AVX512

#define TY_HAS_TILES ty_cpu_has(TY_MATRIX_TILES)

#define MOVE_TILE(text, at, stride) __asm__ volatile(text : : "r"(at), "r"((ptrdiff_t)(stride)) : "memory")
#define LOAD_TILE(how, tile, at, stride) MOVE_TILE(how " (%0,%1,1), %%tmm" #tile, at, stride)
#define STORE_TILE(tile, at, stride) MOVE_TILE("tilestored %%tmm" #tile ", (%0,%1,1)", at, stride)
#define MULTIPLY_TILES(of_bytes, sum, left, right) \
    if (of_bytes) \
        __asm__ volatile("tdpbusd %%tmm" #right ", %%tmm" #left ", %%tmm" #sum ::); \
    else \
        __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sum ::)

TY_INLINE void ty_begin_tiles(void)
{
    static const _Alignas(64) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

TY_INLINE void ty_end_tiles(void)
{
    __asm__ volatile("tilerelease" ::);
}

/* sums[j][i] += the dot products of word t of row j of w and a[t][i], over all t, for i and j below 32. A
 * word holds two bfloat16, or else four bytes, of which w's are unsigned. `words` is a multiple of 16. */
TY_INLINE void ty_multiply_tiles(ty_ints *sums, const ty_ints *a, const char *w, ptrdiff_t w_stride,
                                 int64_t words, bool of_bytes)
{
    const ptrdiff_t stride = 2 * sizeof *a, half = 2L * TY_TILE_SIDE;
    LOAD_TILE("tileloadd", 0, sums, stride);
    LOAD_TILE("tileloadd", 1, sums + 1, stride);
    LOAD_TILE("tileloadd", 2, sums + half, stride);
    LOAD_TILE("tileloadd", 3, sums + half + 1, stride);
    for (; words > 0; words -= TY_TILE_SIDE, a += half, w += sizeof *a) {
        LOAD_TILE("tileloaddt1", 4, w, w_stride); /* w passes by, so that a stays in the first-level cache */
        LOAD_TILE("tileloadd", 6, a, stride);
        MULTIPLY_TILES(of_bytes, 0, 4, 6);
        LOAD_TILE("tileloadd", 7, a + 1, stride);
        MULTIPLY_TILES(of_bytes, 1, 4, 7);
        LOAD_TILE("tileloaddt1", 5, w + TY_TILE_SIDE * w_stride, w_stride);
        MULTIPLY_TILES(of_bytes, 2, 5, 6);
        MULTIPLY_TILES(of_bytes, 3, 5, 7);
    }
    STORE_TILE(0, sums, stride);
    STORE_TILE(1, sums + 1, stride);
    STORE_TILE(2, sums + half, stride);
    STORE_TILE(3, sums + half + 1, stride);
}

#else

#define TY_HAS_TILES false
#define ty_begin_tiles() ((void)0)
#define ty_end_tiles() ((void)0)
#define ty_multiply_tiles(sums, a, w, w_stride, words, of_bytes) \
    ((void)(sums), (void)(a), (void)(w), (void)(words))

#endif
#endif
