/* Reading and writing at positions that tensors hold. Positions count from ty_origin(), or from the end if
 * negative, and are checked on the device. */
#ifndef TY_OPS_INDEXING_INDIRECT_H
#define TY_OPS_INDEXING_INDIRECT_H

#include "dispatch/common.h"

/* What to write, as in scatter: `index` has the target's rank, and `source` broadcasts to `index`. */
typedef struct {
    int dim;
    ty_tensor *index;
    ty_value source;
    bool accumulate;
} ty_scattering;

/* Writes into x itself, at a cost that follows `index` unless the tape is recording, or else into a copy. */
ty_tensor *ty_scatter(ty_tensor *x, ty_scattering what, bool in_place);
/* The vector `index` laid along `dim` and repeated over x's other dimensions. */
ty_tensor *ty_index_along(const ty_tensor *x, int dim, ty_tensor *index);
/* The row-major positions of x's non-zero elements. Waits for the device. */
ty_tensor *ty_flat_nonzero(ty_tensor *x);

/* Defines NAME_copy and NAME_in_place, which rows can run, from NAME(arg, in_place). */
#define TY_BOTH_FORMS(name) \
    static ty_tensor *name##_copy(const ty_value *arg) \
    { \
        return name(arg, false); \
    } \
    static ty_tensor *name##_in_place(const ty_value *arg) \
    { \
        return name(arg, true); \
    }

/* The rows NAME and NAME_ for those two. */
#define TY_BOTH_ROWS(operator, arguments, text, call) \
    {.name = #operator, \
     .args =(arguments), \
     .flags = TY_AUTOCAST_WIDEST, \
     .run = operator##_copy, \
     .doc = (text), \
     .example = "ty.zeros(3):" #operator call }, \
    { \
        .name = #operator"_", .args = (arguments), .run = operator##_in_place, \
        .doc = "The in-place form of " #operator".", .example = "ty.zeros(3):" #operator"_" call \
    }

#endif
