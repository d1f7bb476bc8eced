/* Element types: sizes, names, promotion, and single elements on the host. */
#ifndef TY_TENSOR_DTYPE_H
#define TY_TENSOR_DTYPE_H

#include "base/status.h"

static inline size_t ty_dtype_size(ty_dtype dtype)
{
    static const uint8_t sizes[TY_DTYPE_COUNT] = {0, 1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

static inline bool ty_is_float(ty_dtype dtype)
{
    return dtype >= TY_FLOAT16;
}

static inline bool ty_is_half(ty_dtype dtype)
{
    return dtype == TY_FLOAT16 || dtype == TY_BFLOAT16;
}

static inline bool ty_is_integer(ty_dtype dtype)
{
    return dtype >= TY_UINT8 && dtype <= TY_INT64;
}

/* The type that arithmetic on `dtype` is done in: float32, float64 or int64. */
static inline ty_dtype ty_math_dtype(ty_dtype dtype)
{
    return dtype == TY_FLOAT64 ? TY_FLOAT64 : ty_is_float(dtype) ? TY_FLOAT32 : TY_INT64;
}

const char *ty_dtype_name(ty_dtype dtype);
ty_status ty_find_dtype(const char *name, ty_dtype *out);
/* The smallest type that holds both, as PyTorch chooses it. TY_NO_DTYPE gives way to anything. */
ty_dtype ty_promote(ty_dtype a, ty_dtype b);

float ty_half_to_float(uint16_t bits);
uint16_t ty_float_to_half(float value);
float ty_bfloat_to_float(uint16_t bits);
uint16_t ty_float_to_bfloat(float value);

/* Truncates, saturates, and takes NaN to 0: the one rule for floats becoming integers on every device. */
static inline int64_t ty_real_to_integer(double value)
{
    if (value >= 0x1p63)
        return INT64_MAX;
    return value > -0x1p63 ? (int64_t)value : value < 0 ? INT64_MIN : 0;
}

/* One element in host memory, as a TY_BOOLEAN, TY_INTEGER or TY_REAL. */
ty_value ty_load_element(const void *element, ty_dtype dtype);
void ty_store_element(void *element, ty_dtype dtype, ty_value number);

/* The number as it would read back from an element of `dtype`. */
ty_value ty_round_to(ty_value number, ty_dtype dtype);

static inline double ty_as_real(ty_value number)
{
    return number.kind == TY_REAL ? number.real : (double)number.integer;
}

#endif
