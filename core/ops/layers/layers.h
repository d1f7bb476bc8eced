/* What the families of norms, losses and activations share. */
#ifndef TY_OPS_LAYERS_LAYERS_H
#define TY_OPS_LAYERS_LAYERS_H

#include "dispatch/common.h"

/* An optional tensor as a formula's input, with the number that stands for its absence. */
static inline ty_value ty_tensor_or(const ty_tensor *x, double absent)
{
    return x ? ty_tensor_value(x) : ty_real_value(absent);
}

/* A vector as a view that broadcasts along `dim` of a tensor of `rank` dimensions. Accepts NULL. */
static inline ty_tensor *ty_vector_along(ty_tensor *vector, int dim, int rank)
{
    if (!vector)
        return NULL;
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < rank; d++)
        size[d] = d == dim ? ty_numel(vector) : 1;
    return ty_reshape(vector, size, rank);
}

/* Checks a weight or a statistic that goes with x, unless it is NULL. Half precision and float32 may mix. */
static inline ty_status ty_require_companion(const ty_tensor *x, const ty_tensor *companion, const char *what,
                                             const int64_t *size, int rank)
{
    if (!companion)
        return TY_OK;
    bool fits = companion->rank == rank;
    for (int d = 0; fits && d < rank; d++)
        fits = companion->size[d] == size[d];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "input %s needs a %s of shape %s, got %s", ty_describe(x).text, what,
                       ty_format_shape(size, rank).text, ty_describe(companion).text);
    if (ty_math_dtype(companion->dtype) != ty_math_dtype(x->dtype))
        return ty_require_same_dtype(x, "input", companion, what);
    return TY_OK;
}

/* Checks that x is floats of shape [batch, channels, ...], and an optional weight and bias for each channel.
 */
static inline ty_status ty_require_channels(const ty_tensor *x, const ty_tensor *weight,
                                            const ty_tensor *bias)
{
    TY_TRY(ty_require_float(x, "input"));
    if (x->rank < 2)
        return ty_fail(TY_ERR_SHAPE,
                       "input must be [batch, channels, ...], got %s; add a batch with unsqueeze",
                       ty_describe(x).text);
    TY_TRY(ty_require_companion(x, weight, "weight", &x->size[1], 1));
    return ty_require_companion(x, bias, "bias", &x->size[1], 1);
}

static inline ty_status ty_require_fraction(double value, const char *what)
{
    return value >= 0 && value <= 1 ? TY_OK
                                    : ty_fail(TY_ERR_ARGUMENT, "%s must be from 0 to 1, got %g", what, value);
}

/* The order of the words in a `reduction` argument. */
enum { TY_LOSS_MEAN, TY_LOSS_SUM, TY_LOSS_EACH, TY_LOSS_BATCH_MEAN };

#endif
