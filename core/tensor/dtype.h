/* Element types: their traits, promotion, and single elements on the host. */
#ifndef TY_TENSOR_DTYPE_H
#define TY_TENSOR_DTYPE_H

#include "base/status.h"
#include "tensor/block_formats.h"

#include <float.h>

/* In promotion, a later category holds the values of an earlier one. */
typedef enum {
    TY_NO_CATEGORY,
    TY_BOOLEANS,
    TY_WHOLE_NUMBERS,
    TY_REAL_NUMBERS,
    TY_COMPLEX_NUMBERS
} ty_dtype_category;

typedef struct {
    char name[12];
    ty_dtype_category category;
    ty_dtype math;         /* the type that arithmetic on it is done in */
    uint16_t block_bytes;  /* a block is the least that memory can hold of it: */
    uint16_t block_length; /* this many elements, which is 1 unless they share a scale */
    uint8_t digits;        /* of precision, in bits, without the sign */
    bool is_signed;
    double largest; /* finite value */
} ty_dtype_traits;

#define TY_QUANTIZED_TRAITS(dtype, name, length, bytes, ...) \
    [dtype] = {name, TY_NO_CATEGORY, TY_FLOAT32, bytes, length, 0, true, FLT_MAX},

/* All that the core knows of a dtype's nature. The order of ty_dtype, which is promised, means nothing. */
static inline const ty_dtype_traits *ty_traits_of(ty_dtype dtype)
{
    // clang-format off
    static const ty_dtype_traits traits[TY_DTYPE_COUNT] = {
        [TY_NO_DTYPE] = {"none",     TY_NO_CATEGORY,   TY_INT64,   0, 1,  0, false, 0},
        [TY_BOOL]     = {"bool",     TY_BOOLEANS,      TY_INT64,   1, 1,  1, false, 1},
        [TY_UINT8]    = {"uint8",    TY_WHOLE_NUMBERS, TY_INT64,   1, 1,  8, false, UINT8_MAX},
        [TY_INT8]     = {"int8",     TY_WHOLE_NUMBERS, TY_INT64,   1, 1,  7, true,  INT8_MAX},
        [TY_INT16]    = {"int16",    TY_WHOLE_NUMBERS, TY_INT64,   2, 1, 15, true,  INT16_MAX},
        [TY_INT32]    = {"int32",    TY_WHOLE_NUMBERS, TY_INT64,   4, 1, 31, true,  INT32_MAX},
        [TY_INT64]    = {"int64",    TY_WHOLE_NUMBERS, TY_INT64,   8, 1, 63, true,  (double)INT64_MAX},
        [TY_FLOAT16]  = {"float16",  TY_REAL_NUMBERS,  TY_FLOAT32, 2, 1, 11, true,  65504},
        [TY_BFLOAT16] = {"bfloat16", TY_REAL_NUMBERS,  TY_FLOAT32, 2, 1,  8, true,  0x1.fep127},
        [TY_FLOAT32]  = {"float32",  TY_REAL_NUMBERS,  TY_FLOAT32, 4, 1, 24, true,  FLT_MAX},
        [TY_FLOAT64]  = {"float64",  TY_REAL_NUMBERS,  TY_FLOAT64, 8, 1, 53, true,  DBL_MAX},
        [TY_COMPLEX64]  = {"complex64",  TY_COMPLEX_NUMBERS, TY_COMPLEX64,   8, 1, 24, true, FLT_MAX},
        [TY_COMPLEX128] = {"complex128", TY_COMPLEX_NUMBERS, TY_COMPLEX128, 16, 1, 53, true, DBL_MAX},
        TY_BLOCK_FORMATS(TY_QUANTIZED_TRAITS)
    };
    // clang-format on
    return &traits[dtype];
}

static inline bool ty_is_quantized(ty_dtype dtype)
{
    return dtype >= TY_Q8_0 && dtype < TY_DTYPE_COUNT;
}

/* Whether a number from outside names a dtype. This, TY_EACH_DTYPE and ty_find_dtype leave out the quantised.
 */
static inline bool ty_is_dtype(int64_t number)
{
    return number > TY_NO_DTYPE && number < TY_Q8_0;
}

#define TY_EACH_DTYPE(dtype) for (ty_dtype dtype = TY_NO_DTYPE + 1; (dtype) < TY_Q8_0; (dtype)++)

/* The bytes of one element, or of a block if it is quantised: what a view's offset counts. */
static inline size_t ty_dtype_size(ty_dtype dtype)
{
    return ty_traits_of(dtype)->block_bytes;
}

/* `count` is of elements, in whole blocks. */
static inline int64_t ty_bytes_for(ty_dtype dtype, int64_t count)
{
    const ty_dtype_traits *traits = ty_traits_of(dtype);
    return (ty_is_quantized(dtype) ? count / traits->block_length : count) * traits->block_bytes;
}

static inline bool ty_is_float(ty_dtype dtype)
{
    return ty_traits_of(dtype)->category == TY_REAL_NUMBERS;
}

static inline bool ty_is_half(ty_dtype dtype)
{
    return ty_is_float(dtype) && ty_dtype_size(dtype) == 2;
}

static inline bool ty_is_integer(ty_dtype dtype)
{
    return ty_traits_of(dtype)->category == TY_WHOLE_NUMBERS;
}

static inline bool ty_is_complex(ty_dtype dtype)
{
    return ty_traits_of(dtype)->category == TY_COMPLEX_NUMBERS;
}

/* Float or complex: what can have a gradient. */
static inline bool ty_is_inexact(ty_dtype dtype)
{
    return ty_traits_of(dtype)->category >= TY_REAL_NUMBERS;
}

static inline int ty_part_count(ty_dtype dtype)
{
    return ty_is_complex(dtype) ? 2 : 1;
}

/* That of a complex number's two parts. Any other dtype gives itself. */
static inline ty_dtype ty_part_dtype(ty_dtype dtype)
{
    return dtype == TY_COMPLEX64 ? TY_FLOAT32 : dtype == TY_COMPLEX128 ? TY_FLOAT64 : dtype;
}

static inline ty_dtype ty_complex_dtype(ty_dtype dtype)
{
    return ty_part_dtype(dtype) == TY_FLOAT64 ? TY_COMPLEX128 : TY_COMPLEX64;
}

/* float32, float64 or int64. A complex dtype gives itself. */
static inline ty_dtype ty_math_dtype(ty_dtype dtype)
{
    return ty_traits_of(dtype)->math;
}

static inline const char *ty_dtype_name(ty_dtype dtype)
{
    return ty_traits_of(dtype)->name;
}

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

/* One element in host memory, not a complex one, as a TY_BOOLEAN, TY_INTEGER or TY_REAL. */
ty_value ty_load_element(const void *element, ty_dtype dtype);
void ty_store_element(void *element, ty_dtype dtype, ty_value number);

/* The number as it would read back from an element of `dtype`. */
ty_value ty_round_to(ty_value number, ty_dtype dtype);

/* NaN for a complex number, which so equals no real one. */
static inline double ty_as_real(ty_value number)
{
    return number.kind == TY_REAL      ? number.real
           : number.kind == TY_COMPLEX ? __builtin_nan("")
                                       : (double)number.integer;
}

#endif
