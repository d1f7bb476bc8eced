#include "autograd/copies.h"

#include "autograd/complex.h"
#include "autograd/views.h"
#include "backend/transfer.h"

ty_tensor *ty_detach(const ty_tensor *x)
{
    ty_tensor *y = ty_from_view(&x->view);
    y->device = x->device;
    y->is_positions = x->is_positions;
    y->is_copied_view = x->is_copied_view;
    return y;
}

/* The tape brings the gradient back to x's dtype and device. */
static void pass_on(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    d[0] = grad[0];
}

ty_tensor *ty_note_copy(ty_tensor *x, ty_tensor *y)
{
    static const ty_node_type type = {pass_on};
    if (ty_needs_grad(x) && ty_is_inexact(y->dtype))
        ty_connect(&type, "copy", x, y, 0);
    return ty_failure() ? ty_placeholder() : y;
}

ty_tensor *ty_copy(ty_tensor *x, ty_device *device, ty_dtype dtype, const int64_t *order)
{
    ty_tensor *y = ty_empty_ordered(device, dtype, x->size, x->rank, order);
    ty_copy_elements(y, x);
    y = ty_note_copy(x, y);
    ty_recorder *recorder = ty_this_thread()->recorder;
    if (recorder && recorder->lineage)
        recorder->lineage->copied(recorder->lineage, x, y);
    return y;
}

ty_tensor *ty_convert(ty_tensor *x, ty_device *device, ty_dtype dtype)
{
    return x->device == device && x->dtype == dtype ? x : ty_copy(x, device, dtype, x->stride);
}

ty_tensor *ty_cast(ty_tensor *x, ty_dtype dtype)
{
    return ty_convert(x, x->device, dtype);
}

ty_tensor *ty_contiguous(ty_tensor *x)
{
    return ty_is_contiguous(&x->view) ? x : ty_copy(x, x->device, x->dtype, NULL);
}

ty_tensor *ty_channels_last(ty_tensor *x)
{
    if (x->rank < 3)
        return ty_contiguous(x);
    int64_t stride[TY_MAX_RANK];
    ty_channels_last_strides(x->size, x->rank, stride);
    return ty_has_strides(&x->view, stride) ? x : ty_copy(x, x->device, x->dtype, stride);
}

ty_tensor *ty_fill(ty_tensor *x, ty_value number)
{
    static ty_formula fill = {.name = "fill", .inputs = "value", .outputs = "y", .body = "y = value"};
    /* Rounded here, so that the kernel needs no wider type than x's. */
    if (number.kind != TY_COMPLEX)
        number = ty_round_to(number, ty_part_dtype(x->dtype));
    return ty_evaluate(&fill, &(ty_evaluation){TY_INPUTS(number), .dtype = x->dtype, .into = {x}}, NULL);
}

ty_tensor *ty_full(ty_device *device, ty_dtype dtype, const int64_t *size, int rank, ty_value number)
{
    return ty_fill(ty_empty(device, dtype, size, rank), number);
}

ty_tensor *ty_zeros_like(const ty_tensor *x)
{
    return ty_fill(ty_empty_like(x, x->dtype), ty_integer_value(0));
}

ty_tensor *ty_sum_over(ty_tensor *x, ty_dims dims, ty_dtype dtype, ty_value divisor)
{
    static ty_formula sum = {
        .name = "sum", .inputs = "x", .outputs = "y'", .body = "y = sum(x)", .grad = "d_x = g"};
    static ty_formula mean = {
        .name = "mean", .inputs = "x n", .outputs = "y'", .body = "y = sum(x) / n", .grad = "d_x = g / n"};
    if (ty_is_complex(x->dtype)) { /* part by part, which keeps the written gradients */
        ty_parts z = ty_parts_of(ty_cast(x, dtype));
        return ty_complex_of(ty_sum_over(z.re, dims, z.re->dtype, divisor),
                             ty_sum_over(z.im, dims, z.im->dtype, divisor));
    }
    bool divides = divisor.kind != TY_NONE;
    ty_evaluation evaluation = {TY_VALUES(x, divisor), 1 + divides, dtype, dims};
    return ty_evaluate(divides ? &mean : &sum, &evaluation, NULL);
}

ty_tensor *ty_sum_to(ty_tensor *x, const int64_t *size, int rank)
{
    ty_dims dims = 0;
    for (int d = 0, own = rank - x->rank; d < x->rank; d++, own++)
        dims |= (ty_dims)(x->size[d] != 1 && (own < 0 || size[own] == 1)) << d;
    if (dims)
        x = ty_sum_over(x, dims, x->dtype, TY_DEFAULT);
    return x->rank == rank ? x : ty_reshape(x, size, rank);
}

bool ty_broadcasts_to(const ty_view *small, const ty_view *large)
{
    int added = large->rank - small->rank;
    for (int d = 0; d < small->rank && added >= 0; d++)
        if (small->size[d] != 1 && small->size[d] != large->size[d + added])
            return false;
    return added >= 0;
}
