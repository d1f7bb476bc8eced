/* Reading and writing at positions that tensors hold. Positions count from ty_origin(), or from the end if
 * negative, and are checked on the device. */
#ifndef TY_OPS_INDEXING_INDIRECT_H
#define TY_OPS_INDEXING_INDIRECT_H

#include "dispatch/common.h"

typedef enum { TY_OVERWRITE, TY_ACCUMULATE, TY_MULTIPLY, TY_KEEP_LARGER, TY_KEEP_SMALLER } ty_combining;

/* What to write, as in scatter: `index` has the target's rank, and `source` broadcasts to `index`. */
typedef struct {
    int dim;
    ty_tensor *index;
    ty_value source;
    ty_combining how;
} ty_scattering;

/* Writes into x itself, at a cost that follows `index`, or else into a copy.
 * It overwrites or accumulates. */
ty_tensor *ty_scatter(ty_tensor *x, ty_scattering what, bool in_place);
/* A copy of x that has been written in any of the ways, outside the tape. */
ty_tensor *ty_scattered_copy(ty_tensor *x, ty_scattering what);
/* The part of a scatter's source that `index` covers. */
ty_value ty_covered_source(const ty_tensor *x, const ty_tensor *index, ty_value source);
/* Checks the arguments x, dim, index and source of an operator that writes whole slices. */
ty_status ty_check_slices(const ty_value *arg);
/* Scales down, in place, the rows of `weight` at `ids` that are too long. `limit` is max_norm and norm_type.
 */
void ty_limit_row_norms(ty_tensor *weight, ty_tensor *ids, const ty_value *limit);
/* The vector `index` laid along `dim` and repeated over x's other dimensions. */
ty_tensor *ty_index_along(const ty_tensor *x, int dim, ty_tensor *index);
/* How often each bin occurs in a dense vector of them, or the sums of their weights in float64. Bins count
 * from 0, and those out of range are left out. */
ty_tensor *ty_tally(ty_tensor *bin, int64_t bins, ty_tensor *weights);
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
