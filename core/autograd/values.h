/* Turns C expressions into ty_values, so that calls read TY_OP("add", x, 1.5). */
#ifndef TY_AUTOGRAD_VALUES_H
#define TY_AUTOGRAD_VALUES_H

#include "tensor/tensor.h"

static inline ty_value ty_same_value(ty_value value)
{
    return value;
}

static inline ty_value ty_device_value(ty_device *device)
{
    return (ty_value){.kind = device ? TY_DEVICE : TY_NONE, .device = device};
}

static inline ty_value ty_generator_value(ty_generator *generator)
{
    return (ty_value){.kind = generator ? TY_GENERATOR : TY_NONE, .generator = generator};
}

static inline ty_value ty_shape_value(const ty_tensor *x)
{
    return ty_integers_value(x->size, x->rank);
}

#define TY_DEFAULT ((ty_value){.kind = TY_NONE})
/* A literal list of integers. */
#define TY_INTS(...) \
    ty_integers_value((const int64_t[]){__VA_ARGS__}, TY_COUNT(((const int64_t[]){__VA_ARGS__})))

/* A NULL tensor is TY_NONE. Dtypes, `true` and `false` are integers to C; operators accept them as such. */
// clang-format off
#define TY_VALUE(x) _Generic((x), \
    ty_value: ty_same_value, \
    ty_tensor *: ty_tensor_value, const ty_tensor *: ty_tensor_value, void *: ty_tensor_value, \
    ty_device *: ty_device_value, ty_generator *: ty_generator_value, \
    char *: ty_text_value, const char *: ty_text_value, \
    bool: ty_boolean_value, float: ty_real_value, double: ty_real_value, \
    default: ty_integer_value)(x)
// clang-format on

#define TY_VALUES_1(x) TY_VALUE(x)
#define TY_VALUES_2(x, ...) TY_VALUE(x), TY_VALUES_1(__VA_ARGS__)
#define TY_VALUES_3(x, ...) TY_VALUE(x), TY_VALUES_2(__VA_ARGS__)
#define TY_VALUES_4(x, ...) TY_VALUE(x), TY_VALUES_3(__VA_ARGS__)
#define TY_VALUES_5(x, ...) TY_VALUE(x), TY_VALUES_4(__VA_ARGS__)
#define TY_VALUES_6(x, ...) TY_VALUE(x), TY_VALUES_5(__VA_ARGS__)
#define TY_VALUES_7(x, ...) TY_VALUE(x), TY_VALUES_6(__VA_ARGS__)
#define TY_VALUES_8(x, ...) TY_VALUE(x), TY_VALUES_7(__VA_ARGS__)
#define TY_VALUES_9(x, ...) TY_VALUE(x), TY_VALUES_8(__VA_ARGS__)
#define TY_VALUES_10(x, ...) TY_VALUE(x), TY_VALUES_9(__VA_ARGS__)
#define TY_VALUES_11(x, ...) TY_VALUE(x), TY_VALUES_10(__VA_ARGS__)
#define TY_VALUES_12(x, ...) TY_VALUE(x), TY_VALUES_11(__VA_ARGS__)
#define TY_VALUES_13(x, ...) TY_VALUE(x), TY_VALUES_12(__VA_ARGS__)
#define TY_VALUES_14(x, ...) TY_VALUE(x), TY_VALUES_13(__VA_ARGS__)
#define TY_FIFTEENTH(a, b, c, d, e, f, g, h, i, j, k, l, m, n, chosen, ...) chosen
#define TY_VALUE_COUNT(...) TY_FIFTEENTH(__VA_ARGS__, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)
#define TY_VALUES_OF(count) TY_VALUES_##count
#define TY_VALUES_FOR(count) TY_VALUES_OF(count)
/* An array of up to 14 values. */
#define TY_VALUES(...) ((const ty_value[]){TY_VALUES_FOR(TY_VALUE_COUNT(__VA_ARGS__))(__VA_ARGS__)})

#endif
