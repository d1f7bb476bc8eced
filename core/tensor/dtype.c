#include "tensor/dtype.h"

#include "base/text.h"

#include <math.h>
#include <string.h>

ty_status ty_find_dtype(const char *name, ty_dtype *out)
{
    *out = TY_NO_DTYPE;
    TY_EACH_DTYPE (dtype)
        if (strcmp(name, ty_dtype_name(dtype)) == 0)
            *out = dtype;
    if (*out)
        return TY_OK;
    return ty_fail(
        TY_ERR_DTYPE,
        "unknown dtype \"%.40s\"; the dtypes are float32, float64, float16, bfloat16, int64, int32, "
        "int16, int8, uint8, bool, complex64 and complex128",
        name);
}

/* Whether `wide` has each value of `narrow`, which is of the same category. */
static bool holds(const ty_dtype_traits *wide, const ty_dtype_traits *narrow)
{
    return wide->digits >= narrow->digits && wide->largest >= narrow->largest &&
           wide->is_signed >= narrow->is_signed;
}

ty_dtype ty_promote(ty_dtype a, ty_dtype b)
{
    const ty_dtype_traits *left = ty_traits_of(a), *right = ty_traits_of(b);
    if (ty_is_complex(a) || ty_is_complex(b))
        return ty_complex_dtype(ty_promote(ty_part_dtype(a), ty_part_dtype(b)));
    if (a == b || left->category != right->category)
        return left->category > right->category ? a : b;
    if (holds(left, right) || holds(right, left))
        return holds(left, right) ? a : b;
    ty_dtype best = TY_NO_DTYPE;
    TY_EACH_DTYPE (dtype) {
        const ty_dtype_traits *wide = ty_traits_of(dtype);
        if (wide->category == left->category && holds(wide, left) && holds(wide, right) &&
            (!best || ty_dtype_size(dtype) < ty_dtype_size(best)))
            best = dtype;
    }
    return best;
}

typedef union {
    float value;
    uint32_t bits;
} float_bits;

float ty_half_to_float(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000U) << 16;
    uint32_t magnitude = (uint32_t)(bits & 0x7fffU) << 13;
    if (magnitude >= 0x7c00U << 13)
        return (float_bits){.bits = sign | 0x7f800000U | magnitude}.value;
    float_bits scaled = {(float_bits){.bits = magnitude}.value * 0x1p112F}; /* moves the exponent's bias */
    scaled.bits |= sign;
    return scaled.value;
}

uint16_t ty_float_to_half(float value)
{
    uint32_t sign = (float_bits){value}.bits >> 16 & 0x8000U;
    float magnitude = fabsf(value);
    if (!(magnitude < 65520.0F))
        return (uint16_t)(sign | (isnan(value) ? 0x7e00U : 0x7c00U));
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F));
    uint32_t bits = (float_bits){magnitude}.bits - (112U << 23);
    return (uint16_t)(sign | (bits + 0xfffU + (bits >> 13 & 1U)) >> 13);
}

float ty_bfloat_to_float(uint16_t bits)
{
    return (float_bits){.bits = (uint32_t)bits << 16}.value;
}

uint16_t ty_float_to_bfloat(float value)
{
    uint32_t bits = (float_bits){value}.bits;
    return isnan(value) ? 0x7fc0U : (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

ty_value ty_load_element(const void *element, ty_dtype dtype)
{
    switch (dtype) {
    case TY_BOOL: return ty_boolean_value(*(const uint8_t *)element != 0);
    case TY_UINT8: return ty_integer_value(*(const uint8_t *)element);
    case TY_INT8: return ty_integer_value(*(const int8_t *)element);
    case TY_INT16: return ty_integer_value(*(const int16_t *)element);
    case TY_INT32: return ty_integer_value(*(const int32_t *)element);
    case TY_INT64: return ty_integer_value(*(const int64_t *)element);
    case TY_FLOAT16: return ty_real_value(ty_half_to_float(*(const uint16_t *)element));
    case TY_BFLOAT16: return ty_real_value(ty_bfloat_to_float(*(const uint16_t *)element));
    case TY_FLOAT32: return ty_real_value(*(const float *)element);
    default: return ty_real_value(*(const double *)element);
    }
}

void ty_store_element(void *element, ty_dtype dtype, ty_value number)
{
    double real = ty_as_real(number);
    int64_t integer = number.kind == TY_REAL ? ty_real_to_integer(real) : number.integer;
    switch (dtype) {
    case TY_BOOL: *(uint8_t *)element = real != 0; break;
    case TY_UINT8:
    case TY_INT8: *(uint8_t *)element = (uint8_t)integer; break;
    case TY_INT16: *(uint16_t *)element = (uint16_t)integer; break;
    case TY_INT32: *(uint32_t *)element = (uint32_t)integer; break;
    case TY_INT64: *(int64_t *)element = integer; break;
    case TY_FLOAT16: *(uint16_t *)element = ty_float_to_half((float)real); break;
    case TY_BFLOAT16: *(uint16_t *)element = ty_float_to_bfloat((float)real); break;
    case TY_FLOAT32: *(float *)element = (float)real; break;
    default: *(double *)element = real;
    }
}

ty_value ty_round_to(ty_value number, ty_dtype dtype)
{
    union {
        uint8_t byte;
        uint16_t half;
        uint32_t word;
        int64_t integer;
        float single;
        double real;
    } element = {.integer = 0};
    ty_store_element(&element, dtype, number);
    return ty_load_element(&element, dtype);
}
