/* A tensor is a strided view of a storage, plus its place in the gradient tape.
 *
 * Internal functions that return a tensor never return NULL. The result belongs to the thread's pool
 * (base/pool.h): ty_retain() it to keep it. After a failure they do nothing and return a harmless
 * placeholder of no dimensions, so a chain of calls needs one look at ty_failure(), at its end. */
#ifndef TY_TENSOR_TENSOR_H
#define TY_TENSOR_TENSOR_H

#include "base/pool.h"
#include "base/text.h"
#include "tensor/dtype.h"
#include "tensor/storage.h"

#define TY_VIEW_FIELDS \
    ty_storage *storage; \
    int64_t offset; /* offsets and strides count elements; strides are never negative */ \
    ty_dtype dtype; \
    int rank; \
    int64_t size[TY_MAX_RANK], stride[TY_MAX_RANK];

typedef struct {
    TY_VIEW_FIELDS
} ty_view;

/* Embeds a view so that both x->size and &x->view work. */
#define TY_VIEW \
    union { \
        ty_view view; \
        struct { \
            TY_VIEW_FIELDS \
        }; \
    }

/* A set of dimensions: bit d stands for dimension d. */
typedef unsigned ty_dims;

typedef enum { TY_PLAIN, TY_PARAMETER, TY_BUFFER } ty_role;

struct ty_tensor {
    TY_VIEW;
    ty_device *device;
    atomic_int references;
    ty_role role;
    bool requires_grad;
    bool is_positions;          /* see ty_positions */
    bool is_copied_view;        /* stands for a view but is a copy, so writing to it would be lost */
    bool hides_base;            /* a view, made under no_grad, of a tensor on the tape */
    struct ty_history *history; /* autograd's; NULL for most tensors */
};

/* Set by autograd, which alone knows how to free a history. */
extern void (*ty_release_history)(struct ty_history *history);

/* ---- Making ---- */

ty_tensor *ty_placeholder(void);
/* Records a failure and evaluates to the placeholder. */
#define ty_refuse(status, ...) (ty_note_failure(status, __VA_ARGS__), ty_placeholder())

/* Uninitialised and row-major. */
ty_tensor *ty_empty(ty_device *device, ty_dtype dtype, const int64_t *size, int rank);
/* Uninitialised and dense, with its dimensions lying in memory in the order of `order`'s strides. */
ty_tensor *ty_empty_ordered(ty_device *device, ty_dtype dtype, const int64_t *size, int rank,
                            const int64_t *order);
ty_tensor *ty_empty_like(const ty_tensor *x, ty_dtype dtype);
/* Uninitialised, with the dtype and the very strides of x, which is dense. */
ty_tensor *ty_empty_twin(const ty_tensor *x);
/* The same if it fits in an inline storage, and else NULL. It never fails, and the caller owns the result. */
ty_tensor *ty_small_twin(const ty_tensor *x);
/* Uninitialised, with dimension 1 innermost. */
ty_tensor *ty_empty_channels_last(ty_device *device, ty_dtype dtype, const int64_t *size, int rank);
/* A tensor over `view`, outside the tape. The caller vouches that the view lies within its storage. */
ty_tensor *ty_from_view(const ty_view *view);
/* Integers that take no memory: the element at (i, j, ...) is first + i * stride[0] + j * stride[1] + ...
 * Only formulas accept them. NULL strides count in row-major order. */
ty_tensor *ty_positions(int64_t first, const int64_t *size, const int64_t *stride, int rank);
/* first, first + 1, ... along `dim` of a tensor of `rank` dimensions, the others of size 1. */
ty_tensor *ty_positions_along(int64_t first, int64_t length, int dim, int rank);

/* Gives the caller's reference to the pool. */
ty_tensor *ty_pooled_tensor(ty_tensor *x);
/* Drains the pool to `mark`, except for x. For long loops of temporaries. */
ty_tensor *ty_pool_keep(int mark, ty_tensor *x);

/* ---- Geometry ---- */

static inline int64_t ty_product(const int64_t *size, int count)
{
    int64_t product = 1;
    for (int d = 0; d < count; d++)
        product *= size[d];
    return product;
}

static inline int64_t ty_numel(const ty_tensor *x)
{
    return ty_product(x->size, x->rank);
}

/* A negative `dim` counts from the end. A dimension that x lacks has size 1. */
static inline int64_t ty_size(const ty_tensor *x, int dim)
{
    int d = dim < 0 ? dim + x->rank : dim;
    return d >= 0 && d < x->rank ? x->size[d] : 1;
}

static inline void *ty_view_data(const ty_view *view)
{
    uintptr_t base = (uintptr_t)view->storage->data; /* may be null while planning */
    return (void *)(base + (uintptr_t)view->offset * ty_dtype_size(view->dtype));
}

static inline ty_dims ty_all_dims(int rank)
{
    return (1U << rank) - 1;
}

/* Fails for a negative size, too many dimensions, or more elements than can be addressed. */
ty_status ty_check_shape(const int64_t *size, int rank);
void ty_row_major_strides(const int64_t *size, int rank, int64_t *stride);
void ty_channels_last_strides(const int64_t *size, int rank, int64_t *stride); /* rank 2 or more */
/* Dense strides that put the dimensions in the order of the strides `order`. */
void ty_ordered_strides(const int64_t *size, int rank, const int64_t *order, int64_t *stride);
/* Dimensions of size 1 are passed over, and an empty view has any strides. */
bool ty_has_strides(const ty_view *view, const int64_t *stride);
bool ty_same_shape(const ty_view *a, const ty_view *b);
/* Same storage, dtype and elements in the same places. */
bool ty_same_view(const ty_view *a, const ty_view *b);
bool ty_is_contiguous(const ty_view *view);
bool ty_is_channels_last(const ty_view *view);
/* Whether the elements fill one gapless range, each once, in any order of dimensions. */
bool ty_is_dense(const ty_view *view);
/* Whether two positions can name one element, as after expand or unfold. */
bool ty_overlaps_itself(const ty_view *view);
/* Elements from the view's first to just past its last; 0 if it is empty. */
int64_t ty_span(const ty_view *view);
/* Whether the views may share an element. */
bool ty_may_overlap(const ty_view *a, const ty_view *b);
/* Strides that give `view`'s elements the new shape without a copy. False if there are none. */
bool ty_reshaped_strides(const ty_view *view, const int64_t *size, int rank, int64_t *stride);

/* Fails for a copy that stands for a view, once the original has changed. */
ty_status ty_require_current(const ty_tensor *x);

/* Fails for a quantised dtype, with the remedy. */
ty_status ty_require_unquantized(ty_dtype dtype);

ty_phrase ty_describe(const ty_tensor *x); /* "float32[64, 8]" */

#endif
