/* Divides numbers below 2^31 with a multiplication and a shift. */
#ifndef TY_CUDA_KERNELS_DIVISOR_H
#define TY_CUDA_KERNELS_DIVISOR_H

typedef struct {
    uint32_t value, multiplier, shift;
} ty_divisor;

/* `value` is from 1 to 2^31 - 1. */
static inline ty_divisor ty_make_divisor(int64_t value)
{
    uint32_t shift = 0;
    while ((int64_t)1 << shift < value)
        shift++;
    uint64_t excess = ((uint64_t)1 << shift) - (uint64_t)value;
    ty_divisor divisor = {(uint32_t)value, (uint32_t)((excess << 32) / (uint64_t)value + 1), shift};
    return divisor;
}

#endif
