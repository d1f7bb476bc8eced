/* Differentiable views, and writes through them. */
#ifndef TY_AUTOGRAD_VIEWS_H
#define TY_AUTOGRAD_VIEWS_H

#include "autograd/tape.h"

/* A view whose dimension j runs along the source's dimension dim[j], step[j] elements at a time. A step of 0
 * repeats one element, and then dim[j] means nothing. */
typedef struct {
    int rank;
    int64_t size[TY_MAX_RANK], step[TY_MAX_RANK];
    int dim[TY_MAX_RANK];
    int64_t start[TY_MAX_RANK]; /* by the source's dimensions */
} ty_selection;

ty_selection ty_select_all(const ty_tensor *x);
ty_tensor *ty_select(ty_tensor *x, const ty_selection *selection);
/* Negative dimensions count from the end. */
ty_tensor *ty_transpose(ty_tensor *x, int a, int b);

/* A view where the strides allow one, else a copy. One size may be -1. */
ty_tensor *ty_reshape(ty_tensor *x, const int64_t *size, int rank);
#define TY_RESHAPE(x, ...) \
    ty_reshape(x, (const int64_t[]){__VA_ARGS__}, TY_COUNT(((const int64_t[]){__VA_ARGS__})))
/* Removes `dims`, which have size 1. */
ty_tensor *ty_drop_dims(ty_tensor *x, ty_dims dims);
/* Any view within x's storage. One that may reach beyond x sends its gradient straight to x's base. */
ty_tensor *ty_restride(ty_tensor *x, const ty_view *view);

/* Whether `part` lies within `whole`, which is dense, and names none of its elements twice. */
bool ty_is_plain_part(const ty_view *whole, const ty_view *part);
/* The view that is to x, which has the strides of `whole`, what such a `part` is to that. */
ty_tensor *ty_same_part(ty_tensor *x, const ty_view *whole, const ty_view *part);

/* Notes that y, whose history is set, is a view of x. */
void ty_link_view(ty_tensor *y, ty_tensor *x);
/* Brings a view's history up to date after writes to its base. */
void ty_refresh_view(ty_tensor *x);
/* Records that `to` has just been overwritten with a broadcast `from`, or with constants if NULL. */
void ty_record_write(ty_tensor *to, ty_tensor *from);

#endif
