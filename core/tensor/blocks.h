/* Reading and making one block of a quantised tensor. The GPU's kernels compile this file too, after
 * block_formats.h. */
#ifndef TY_TENSOR_BLOCKS_H
#define TY_TENSOR_BLOCKS_H

#ifdef DEVICE
#define TY_BLOCK_FUNCTION DEVICE
#define ty_half_to_float float16_to_float
#define ty_float_to_half float_to_float16
typedef float16 ty_stored_half; /* never stored byte by byte: on an H100 that lost the low byte */
#else
#include "tensor/dtype.h"

#include <math.h>
#define TY_BLOCK_FUNCTION static inline __attribute__((always_inline))
typedef struct __attribute__((packed, may_alias)) {
    uint16_t bits;
} ty_stored_half;
#endif

/* `number` counts the formats from 0: it is the dtype less TY_Q8_0. */
TY_BLOCK_FUNCTION ty_block_format ty_numbered_format(int number)
{
#define TY_FORMAT_ROW(dtype, name, ...) {__VA_ARGS__},
    const ty_block_format formats[] = {TY_BLOCK_FORMATS(TY_FORMAT_ROW)};
#undef TY_FORMAT_ROW
    return formats[number];
}

/* ---- Reading ---- */

/* The byte of the block that has element i's bits, and their place in it. */
TY_BLOCK_FUNCTION int ty_plane_byte(ty_bit_plane plane, int i)
{
    return plane.at + i * plane.bits / (8 * plane.run) * plane.run + i % plane.run;
}

TY_BLOCK_FUNCTION int ty_plane_shift(ty_bit_plane plane, int i)
{
    return i / plane.run * plane.bits % 8;
}

TY_BLOCK_FUNCTION int ty_plane_bits(ty_bit_plane plane, const uint8_t *block, int i)
{
    return block[ty_plane_byte(plane, i)] >> ty_plane_shift(plane, i) & ((1 << plane.bits) - 1);
}

TY_BLOCK_FUNCTION int ty_block_code(ty_block_format f, const uint8_t *block, int i)
{
    int low = ty_plane_bits(f.low, block, i);
    return f.low.bits == 8 ? (low ^ 128) - 128 : low | ty_plane_bits(f.high, block, i) << f.low.bits;
}

TY_BLOCK_FUNCTION float ty_block_half(const uint8_t *at)
{
    return ty_half_to_float(((const ty_stored_half *)at)->bits);
}

/* Twelve bytes hold eight factors of scales, then with `kind` 1 eight of offsets. */
TY_BLOCK_FUNCTION int ty_six_bit_factor(const uint8_t *factors, int group, int kind)
{
    int first = factors[4 * kind + group % 4];
    return group < 4 ? first & 63 : (factors[4 + group] >> 4 * kind & 15) | first >> 6 << 4;
}

TY_BLOCK_FUNCTION float ty_group_scale(ty_block_format f, const uint8_t *block, int group)
{
    int factor = f.factors_at < 0  ? 1
                 : f.offset_at < 0 ? (block[f.factors_at + group] ^ 128) - 128
                                   : ty_six_bit_factor(block + f.factors_at, group, 0);
    return ty_block_half(block + f.scale_at) * (float)factor;
}

TY_BLOCK_FUNCTION float ty_group_offset(ty_block_format f, const uint8_t *block, int group)
{
    if (f.offset_at < 0)
        return -0.0F; /* which changes no number that it is added to */
    float offset = ty_block_half(block + f.offset_at);
    return f.factors_at < 0 ? offset : -offset * (float)ty_six_bit_factor(block + f.factors_at, group, 1);
}

/* ---- Making ---- */

typedef struct {
    float scale, offset;
} ty_group_fit;

/* The least and the greatest of code - zero. */
TY_BLOCK_FUNCTION float ty_lowest_step(ty_block_format f)
{
    return f.low.bits == 8 ? -127.0F : (float)-f.zero;
}

TY_BLOCK_FUNCTION float ty_highest_step(ty_block_format f)
{
    return f.low.bits == 8 ? 127.0F : (float)((1 << (f.low.bits + f.high.bits)) - 1 - f.zero);
}

TY_BLOCK_FUNCTION float ty_inverse_or_zero(float x)
{
    return x == 0 ? 0 : 1 / x;
}

/* The whole number from `lowest` to `highest` that is nearest to x. */
TY_BLOCK_FUNCTION float ty_nearest_step(float x, float lowest, float highest)
{
    x = x > lowest ? x : lowest;
    return (float)(int)((x < highest ? x : highest) - lowest + 0.5F) + lowest;
}

/* Lays the steps over the group's whole range, as if there were `extra` more of them. */
TY_BLOCK_FUNCTION ty_group_fit ty_fit_range(ty_block_format f, const float *x, float extra)
{
    float least = x[0], most = x[0];
    for (int i = 1; i < f.group; i++) {
        least = x[i] < least ? x[i] : least;
        most = x[i] > most ? x[i] : most;
    }
    ty_group_fit fit = {0, 0};
    if (f.offset_at >= 0) {
        fit.offset = f.factors_at >= 0 && least > 0 ? 0 : least;
        fit.scale = (most - fit.offset) / (ty_highest_step(f) + extra);
    } else if (f.zero) { /* the negative side has a step more, and so takes the extreme */
        fit.scale = (most > -least ? most : least) / (ty_lowest_step(f) - extra);
    } else {
        fit.scale = (most > -least ? most : -least) / (ty_highest_step(f) + extra);
    }
    return fit;
}

/* Rounds with `fit`, then replaces it by the least-squares line through those steps. Gives its error. */
TY_BLOCK_FUNCTION float ty_refit(ty_block_format f, const float *x, const float *weight, ty_group_fit *fit)
{
    float inverse = ty_inverse_or_zero(fit->scale), offset = fit->offset;
    float w = 0, wq = 0, wqq = 0, wx = 0, wqx = 0, wxx = 0;
#ifdef TY_INDEPENDENT
#pragma omp simd reduction(+ : w, wq, wqq, wx, wqx, wxx)
#endif
    for (int i = 0; i < f.group; i++) {
        float q = ty_nearest_step((x[i] - offset) * inverse, ty_lowest_step(f), ty_highest_step(f));
        w += weight[i], wq += weight[i] * q, wqq += weight[i] * q * q;
        wx += weight[i] * x[i], wqx += weight[i] * q * x[i], wxx += weight[i] * x[i] * x[i];
    }
    float determinant = w * wqq - wq * wq;
    if (f.offset_at >= 0 && determinant <= 1e-4F * w * w)
        return INFINITY;
    offset = f.offset_at >= 0 ? (wqq * wx - wq * wqx) / determinant : 0;
    fit->offset = offset < 0 ? offset : 0;
    fit->scale = (wqx - fit->offset * wq) * ty_inverse_or_zero(wqq);
    return wxx - fit->scale * wqx - fit->offset * wx;
}

/* Tries slightly finer and coarser steps. Errors in large elements count for more, as they do in a model. */
TY_BLOCK_FUNCTION ty_group_fit ty_search_fit(ty_block_format f, const float *x)
{
    float weight[32], squares = 0, least = INFINITY;
    for (int i = 0; i < f.group; i++)
        squares += x[i] * x[i];
    float typical = sqrtf(squares / (float)f.group), inverse = ty_inverse_or_zero(typical);
    for (int i = 0; i < f.group; i++)
        weight[i] = 1 + fabsf(x[i]) * inverse;
    ty_group_fit plain = ty_fit_range(f, x, 0), best = plain;
    float steps = f.zero ? (float)f.zero : ty_highest_step(f);
    for (int tenths = -10; tenths <= 10; tenths++) {
        ty_group_fit fit = {plain.scale * steps / (steps + 0.1F * (float)tenths), plain.offset};
        float error = ty_refit(f, x, weight, &fit);
        if (error < least)
            least = error, best = fit;
    }
    return best;
}

TY_BLOCK_FUNCTION void ty_put_half(uint8_t *at, float value)
{
    ((ty_stored_half *)at)->bits = ty_float_to_half(value);
}

/* Stores the groups' scales, or with `kind` 1 their offsets, as one float16 and a factor for each. */
TY_BLOCK_FUNCTION void ty_put_factors(ty_block_format f, uint8_t *block, const ty_group_fit *fit, int kind)
{
    float value[TY_MOST_GROUPS], extreme = 0;
    for (int g = 0; g < f.length / f.group; g++) {
        value[g] = kind ? -fit[g].offset : fit[g].scale;
        extreme = fabsf(value[g]) > fabsf(extreme) ? value[g] : extreme;
    }
    bool is_signed = f.offset_at < 0;
    uint8_t *shared = block + (kind ? f.offset_at : f.scale_at), *factors = block + f.factors_at;
    float unit = extreme / (is_signed ? -128.0F : 63.0F);
    /* A float16 this small is coarse, and one that is too low would clip the largest factors. */
    ty_put_half(shared,
                fabsf(unit) < 0x1p-14F && unit != 0 ? unit + (unit < 0 ? -0x1p-25F : 0x1p-25F) : unit);
    float inverse = ty_inverse_or_zero(ty_block_half(shared));
    for (int g = 0; g < f.length / f.group; g++) {
        int factor = (int)ty_nearest_step(value[g] * inverse, is_signed ? -128 : 0, is_signed ? 127 : 63);
        if (is_signed) {
            factors[g] = (uint8_t)factor;
        } else {
            factors[4 * kind + g % 4] |= (uint8_t)(g < 4 ? factor : factor >> 4 << 6);
            factors[4 + g] |= (uint8_t)(g < 4 ? 0 : (factor & 15) << 4 * kind);
        }
    }
}

TY_BLOCK_FUNCTION void ty_put_bits(ty_bit_plane plane, uint8_t *block, int i, int bits)
{
    block[ty_plane_byte(plane, i)] |= (uint8_t)((bits & ((1 << plane.bits) - 1)) << ty_plane_shift(plane, i));
}

/* A block with a NaN or an infinity becomes all NaN. */
TY_BLOCK_FUNCTION void ty_quantize_block(ty_block_format f, const float *x, uint8_t *block)
{
    ty_group_fit fit[TY_MOST_GROUPS];
    for (int i = 0; i < f.bytes; i++)
        block[i] = 0;
    if (f.factors_at < 0) {
        fit[0] = ty_fit_range(f, x, 0);
        ty_put_half(block + f.scale_at, fit[0].scale);
        if (f.offset_at >= 0)
            ty_put_half(block + f.offset_at, fit[0].offset);
    } else {
        for (int g = 0, first = 0; first < f.length; g++, first += f.group)
            fit[g] = ty_search_fit(f, x + first);
        for (int kind = 0; kind <= (f.offset_at >= 0); kind++)
            ty_put_factors(f, block, fit, kind);
        for (int g = 0; g < f.length / f.group; g++)
            fit[g].scale = ty_group_scale(f, block, g), fit[g].offset = ty_group_offset(f, block, g);
    }
    for (int i = 0; i < f.length; i++) {
        float steps = (x[i] - fit[i / f.group].offset) * ty_inverse_or_zero(fit[i / f.group].scale);
        int code = (int)ty_nearest_step(steps, ty_lowest_step(f), ty_highest_step(f)) + f.zero;
        ty_put_bits(f.low, block, i, code);
        if (f.high.bits)
            ty_put_bits(f.high, block, i, code >> f.low.bits);
        if (!(fabsf(x[i]) < INFINITY))
            ty_put_half(block + f.scale_at, NAN);
    }
}

#endif
