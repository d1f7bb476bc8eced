#include "cpu/dense_loops.h"

#include "cpu/simd/vector.h"

void TY_SIMD(ty_multiply_complex)(float *y, const float *a, const float *b, int64_t count)
{
    ty_floats signs;
    TY_EACH (i, TY_LANES)
        signs[i] = i % 2 ? 1 : -1;
    for (int64_t at = 0; at < 2 * count; at += TY_LANES) {
        int64_t left = 2 * count - at;
        ty_floats x = ty_load_up_to(a + at, left), z = ty_load_up_to(b + at, left);
#ifdef TY_INTRINSIC
        ty_floats real = TY_INTRINSIC(moveldup_ps)(x), imaginary = TY_INTRINSIC(movehdup_ps)(x),
                  swapped = TY_INTRINSIC(permute_ps)(z, 0xb1);
#else
        ty_floats real = {x[0], x[0], x[2], x[2]}, imaginary = {x[1], x[1], x[3], x[3]},
                  swapped = {z[1], z[0], z[3], z[2]};
#endif
        ty_floats straight = real * z, crossed = imaginary * swapped;
        ty_store_up_to(y + at, straight + crossed * signs, left);
    }
}

void TY_SIMD(ty_change_signs)(uint16_t *y, const uint16_t *x, uint16_t kept, uint16_t flipped, int64_t count)
{
    TY_INDEPENDENT
    for (int64_t i = 0; i < count; i++)
        y[i] = (x[i] & kept) ^ flipped;
}
