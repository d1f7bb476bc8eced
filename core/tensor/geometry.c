/* Questions about sizes and strides. */
#include "tensor/tensor.h"

ty_status ty_check_shape(const int64_t *size, int rank)
{
    if (rank < 0 || rank > TY_MAX_RANK)
        return ty_fail(TY_ERR_SHAPE, "a tensor has at most %d dimensions, not %d", TY_MAX_RANK, rank);
    int64_t count = 1;
    for (int d = 0; d < rank; d++) {
        if (size[d] < 0)
            return ty_fail(TY_ERR_SHAPE, "the shape %s has a negative size",
                           ty_format_shape(size, rank).text);
        if (__builtin_mul_overflow(count, TY_MAX(size[d], 1), &count) || count > INT64_C(1) << 56)
            return ty_fail(TY_ERR_MEMORY, "the shape %s has more elements than memory can address",
                           ty_format_shape(size, rank).text);
    }
    return TY_OK;
}

void ty_row_major_strides(const int64_t *size, int rank, int64_t *stride)
{
    int64_t step = 1;
    for (int d = rank - 1; d >= 0; d--) {
        stride[d] = step;
        step *= TY_MAX(size[d], 1);
    }
}

void ty_channels_last_strides(const int64_t *size, int rank, int64_t *stride)
{
    int64_t step = TY_MAX(size[1], 1);
    stride[1] = 1;
    for (int d = rank - 1; d >= 2; d--) {
        stride[d] = step;
        step *= TY_MAX(size[d], 1);
    }
    stride[0] = step;
}

void ty_ordered_strides(const int64_t *size, int rank, const int64_t *order, int64_t *stride)
{
    /* Broadcast dimensions and those of size 1 say nothing about order, so they keep their places. */
    int dim[TY_MAX_RANK];
    for (int d = 0; d < rank; d++) {
        dim[d] = d;
        if (order[d] == 0 || size[d] == 1)
            continue;
        for (int at = d, before = d - 1; before >= 0; before--) {
            int other = dim[before];
            if (order[other] == 0 || size[other] == 1)
                continue;
            if (order[other] >= order[d])
                break;
            dim[at] = other;
            dim[before] = d;
            at = before;
        }
    }
    int64_t step = 1;
    for (int at = rank - 1; at >= 0; at--) {
        stride[dim[at]] = step;
        step *= TY_MAX(size[dim[at]], 1);
    }
}

bool ty_same_shape(const ty_view *a, const ty_view *b)
{
    if (a->rank != b->rank)
        return false;
    for (int d = 0; d < a->rank; d++)
        if (a->size[d] != b->size[d])
            return false;
    return true;
}

bool ty_has_strides(const ty_view *view, const int64_t *stride)
{
    for (int d = 0; d < view->rank; d++)
        if (view->size[d] != 1 && view->stride[d] != stride[d])
            return ty_product(view->size, view->rank) == 0;
    return true;
}

bool ty_same_view(const ty_view *a, const ty_view *b)
{
    return a->storage == b->storage && a->dtype == b->dtype && a->offset == b->offset &&
           ty_same_shape(a, b) && ty_has_strides(a, b->stride);
}

bool ty_is_contiguous(const ty_view *view)
{
    int64_t stride[TY_MAX_RANK];
    ty_row_major_strides(view->size, view->rank, stride);
    return ty_has_strides(view, stride);
}

bool ty_is_channels_last(const ty_view *view)
{
    if (view->rank < 3)
        return ty_is_contiguous(view);
    int64_t stride[TY_MAX_RANK];
    ty_channels_last_strides(view->size, view->rank, stride);
    return ty_has_strides(view, stride);
}

bool ty_is_dense(const ty_view *view)
{
    return ty_span(view) == ty_product(view->size, view->rank) && !ty_overlaps_itself(view);
}

bool ty_overlaps_itself(const ty_view *view)
{
    /* Each dimension must step past everything that those with smaller strides reach. */
    for (int d = 0; d < view->rank; d++) {
        int64_t reach = 0;
        for (int e = 0; e < view->rank; e++)
            if (e != d && view->stride[e] <= view->stride[d])
                reach += (view->size[e] - 1) * view->stride[e];
        if (view->size[d] > 1 && view->stride[d] <= reach)
            return ty_product(view->size, view->rank) > 0;
    }
    return false;
}

int64_t ty_span(const ty_view *view)
{
    int64_t last = 0;
    for (int d = 0; d < view->rank; d++) {
        if (view->size[d] == 0)
            return 0;
        last += (view->size[d] - 1) * view->stride[d];
    }
    return last + 1;
}

/* The range that a view covers within each period of `period` elements. False if it wraps around. */
static bool range_in_period(const ty_view *view, int64_t period, int64_t *first, int64_t *last)
{
    *first = *last = view->offset % period;
    for (int d = 0; d < view->rank; d++)
        *last += (view->size[d] - 1) * (view->stride[d] % period);
    return *last < period;
}

bool ty_may_overlap(const ty_view *a, const ty_view *b)
{
    if (!a->storage || a->storage != b->storage || !ty_span(a) || !ty_span(b))
        return false;
    if (a->dtype != b->dtype)
        return true;
    if (a->offset + ty_span(a) <= b->offset || b->offset + ty_span(b) <= a->offset)
        return false;
    /* Different columns of one matrix interleave without meeting. */
    for (int d = 0; d < a->rank; d++) {
        int64_t a_first, a_last, b_first, b_last;
        if (a->stride[d] > 1 && range_in_period(a, a->stride[d], &a_first, &a_last) &&
            range_in_period(b, a->stride[d], &b_first, &b_last) && (a_last < b_first || b_last < a_first))
            return false;
    }
    return true;
}

bool ty_reshaped_strides(const ty_view *view, const int64_t *size, int rank, int64_t *stride)
{
    ty_row_major_strides(size, rank, stride);
    if (ty_is_contiguous(view))
        return true;
    /* From the innermost outward, new dimensions must divide up each evenly spaced run of old ones. */
    int old = view->rank - 1;
    int64_t left = 1;
    int64_t step = 1;
    for (int d = rank - 1; d >= 0; d--) {
        for (; left % size[d] != 0; old--) {
            if (old < 0)
                return false;
            if (view->size[old] == 1)
                continue;
            if (left == 1)
                step = view->stride[old];
            else if (view->stride[old] != step * left)
                return false;
            left *= view->size[old];
        }
        stride[d] = step;
        step *= size[d];
        left /= size[d];
    }
    return true;
}
