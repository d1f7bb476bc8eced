#include "ops/geometry.h"

#include <string.h>

ty_shape ty_shape_of(const ty_tensor *x)
{
    ty_shape shape = {.rank = x->rank};
    memcpy(shape.size, x->size, (size_t)x->rank * sizeof *x->size);
    return shape;
}

ty_shape ty_spliced(ty_shape shape, int dim, int count, const int64_t *size, int new_count)
{
    ty_shape result = {0};
    if (ty_failure())
        return result;
    if (shape.rank - count + new_count > TY_MAX_RANK) {
        ty_note_failure(TY_ERR_SHAPE, "the result would have %d dimensions, and the limit is %d",
                        shape.rank - count + new_count, TY_MAX_RANK);
        return result;
    }
    for (int d = 0; d < dim; d++)
        result.size[result.rank++] = shape.size[d];
    for (int d = 0; d < new_count; d++)
        result.size[result.rank++] = size[d];
    for (int d = dim + count; d < shape.rank; d++)
        result.size[result.rank++] = shape.size[d];
    return result;
}

ty_shape ty_resized(const ty_tensor *x, int dim, int64_t size)
{
    ty_shape shape = ty_shape_of(x);
    shape.size[dim] = size;
    return shape;
}

static bool has_shape(const ty_tensor *x, const ty_shape *shape)
{
    return x->rank == shape->rank && !memcmp(x->size, shape->size, (size_t)x->rank * sizeof *x->size);
}

ty_tensor *ty_with_shape(ty_tensor *x, ty_shape shape)
{
    return has_shape(x, &shape) ? x : ty_reshape(x, shape.size, shape.rank);
}

ty_tensor *ty_expanded(ty_tensor *x, ty_shape shape)
{
    return has_shape(x, &shape) ? x : TY_OP("expand", x, ty_integers_value(shape.size, shape.rank));
}

ty_shape ty_common_shape(ty_tensor *const *tensors, int count)
{
    ty_shape shape = {0};
    for (int i = 0; i < count; i++)
        shape.rank = TY_MAX(shape.rank, tensors[i]->rank);
    for (int d = 0; d < shape.rank; d++) {
        const ty_tensor *widest = tensors[0];
        for (int i = 1; i < count; i++) {
            int64_t known = ty_size(widest, d - shape.rank), size = ty_size(tensors[i], d - shape.rank);
            if (known == 1)
                widest = tensors[i];
            else if (size != 1 && size != known)
                ty_note_failure(TY_ERR_SHAPE, "%s and %s do not broadcast to one shape",
                                ty_describe(widest).text, ty_describe(tensors[i]).text);
        }
        shape.size[d] = ty_size(widest, d - shape.rank);
    }
    return shape;
}

ty_tensor *ty_flat(ty_tensor *x)
{
    return ty_with_shape(x, (ty_shape){1, {ty_numel(x)}});
}

ty_tensor *ty_at_least_vector(ty_tensor *x)
{
    return x->rank ? x : ty_flat(x);
}

ty_tensor *ty_around_dim(ty_tensor *x, int dim)
{
    if (dim >= x->rank)
        return TY_RESHAPE(x, ty_numel(x), 1, 1);
    return TY_RESHAPE(x, ty_product(x->size, dim), x->size[dim],
                      ty_product(x->size + dim + 1, x->rank - dim - 1));
}

ty_tensor *ty_move_dim(ty_tensor *x, int from, int to)
{
    return from == to ? x : TY_OP("movedim", x, from, to);
}

ty_tensor *ty_first_along(const ty_tensor *x, ty_dims dims)
{
    ty_view first = x->view;
    for (int d = 0; d < first.rank; d++)
        if (dims >> d & 1)
            first.size[d] = 1;
    return ty_from_view(&first);
}

bool ty_prefers_channels_last(const ty_tensor *x)
{
    return x->rank >= 4 && ty_is_channels_last(&x->view) && !ty_is_contiguous(&x->view);
}

ty_tensor *ty_append_zeros(ty_tensor *x, int dim, int64_t count)
{
    ty_shape shape = ty_resized(x, dim, count);
    ty_tensor *parts[] = {x, ty_full(x->device, x->dtype, shape.size, shape.rank, ty_integer_value(0))};
    return TY_OP("cat", ty_tensors_value(parts, 2), dim);
}

ty_tensor *ty_empty_as(const ty_tensor *x, ty_shape shape)
{
    if (shape.rank == x->rank && ty_prefers_channels_last(x))
        return ty_empty_channels_last(x->device, x->dtype, shape.size, shape.rank);
    return ty_empty(x->device, x->dtype, shape.size, shape.rank);
}
