/* Gather, scatter and embedding: the indirect loops on which all other indexing is built. */
#include "autograd/transforms.h"
#include "autograd/views.h"
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"
#include "ops/math/quantized.h"

#define PLACE "#index #size #stride #origin"

/* The part of x that `index` covers, at the first position along `dim`: offsets count from there. */
static ty_tensor *frame_of(const ty_tensor *x, int dim, const ty_tensor *index)
{
    ty_view frame = x->view;
    for (int d = 0; d < x->rank; d++)
        frame.size[d] = d == dim ? 1 : index->size[d];
    return ty_from_view(&frame);
}

static ty_status check_index(const ty_tensor *x, int dim, const ty_tensor *index)
{
    TY_TRY(ty_require_integer(index, "index"));
    if (index->rank != x->rank)
        return ty_fail(TY_ERR_SHAPE, "index %s must have as many dimensions as %s", ty_describe(index).text,
                       ty_describe(x).text);
    for (int d = 0; d < x->rank; d++)
        if (d != dim && index->size[d] > x->size[d])
            return ty_fail(TY_ERR_SHAPE, "index %s is larger than %s in dimension %d",
                           ty_describe(index).text, ty_describe(x).text, d + ty_origin());
    if (ty_size(x, dim) == 0 && ty_numel(index) > 0)
        return ty_fail(TY_ERR_INDEX, "dimension %d of %s is empty, so no position lies in it",
                       dim + ty_origin(), ty_describe(x).text);
    return TY_OK;
}

static int64_t stride_along(const ty_tensor *x, int dim)
{
    return x->rank ? x->stride[dim] : 0;
}

static ty_tensor *gather(const ty_value *arg)
{
    static ty_formula formula = {.name = "gather",
                                 .inputs = "x " PLACE,
                                 .outputs = "y",
                                 .body = "y = at(x, position(index, size, origin) * stride)"};
    ty_tensor *x = arg[0].tensor, *index = arg[2].tensor;
    int dim = (int)arg[1].integer;
    if (check_index(x, dim, index))
        return ty_placeholder();
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(frame_of(x, dim, index), index, ty_size(x, dim),
                                                  stride_along(x, dim), ty_origin()),
                                        .dtype = x->dtype, .into = {ty_empty_as(x, ty_shape_of(index))}},
                       NULL);
}

static bool is_sparse(const ty_tensor *x, const ty_tensor *index)
{
    return ty_numel(index) < ty_numel(x) / 4;
}

/* Ordered as x is, unless that would set much of a row-major source across the rows. */
static ty_tensor *empty_target(const ty_tensor *x, ty_scattering what, ty_dtype dtype)
{
    bool has_rows = what.source.kind == TY_TENSOR &&
                    ty_same_shape(&what.source.tensor->view, &what.index->view) &&
                    ty_is_contiguous(&what.source.tensor->view) && !is_sparse(x, what.index);
    return ty_empty_ordered(x->device, dtype, x->size, x->rank, has_rows ? NULL : x->stride);
}

/* Sums are gathered at full precision; the tape converts them to the input's dtype. */
static void set_gradient_of_reading(const ty_backward *b, int input, int dim, ty_tensor *index,
                                    ty_tensor *grad)
{
    const ty_tensor *x = b->arg[input].tensor;
    ty_scattering what = {dim, index, TY_VALUE(grad), true};
    ty_tensor *total = is_sparse(x, index) && !ty_is_sample(index) ? ty_open_total(input) : NULL;
    if (total) {
        ty_scatter(total, what, true);
        return;
    }
    ty_computes_gradient_of(input);
    b->d[input] = ty_scatter(ty_assign(empty_target(x, what, ty_math_dtype(x->dtype)), ty_integer_value(0)),
                             what, true);
    ty_computes_gradient_of(-1);
}

static void gather_backward(const ty_backward *b)
{
    set_gradient_of_reading(b, 0, (int)b->arg[1].integer, b->arg[2].tensor, b->grad[0]);
}

static ty_tensor *apart_from(const ty_tensor *x, ty_tensor *other)
{
    return ty_may_overlap(&x->view, &other->view) ? TY_OP("clone", other) : other;
}

static void write_elements(ty_tensor *x, ty_scattering what)
{
#define WRITE(name, put) \
    { \
        (name), "source " PLACE, "y", put "(y, position(index, size, origin) * stride, source)" \
    }
    static ty_formula formulas[] = {WRITE("scatter", "put"), WRITE("scatter_add", "put_add"),
                                    WRITE("scatter_prod", "put_mul"), WRITE("scatter_amax", "put_max"),
                                    WRITE("scatter_amin", "put_min")};
    if (ty_failure() || ty_numel(what.index) == 0)
        return;
    if (what.source.kind == TY_TENSOR)
        what.source.tensor = apart_from(x, what.source.tensor);
    ty_evaluate(&formulas[what.how],
                &(ty_evaluation){TY_INPUTS(what.source, apart_from(x, what.index), ty_size(x, what.dim),
                                           stride_along(x, what.dim), ty_origin()),
                                 .dtype = x->dtype, .into = {frame_of(x, what.dim, what.index)}},
                NULL);
}

static void copy_indexed(ty_tensor *to, const ty_tensor *from, int dim, ty_tensor *index)
{
    static ty_formula formula = {
        "scatter", "x #x_stride " PLACE, "y",
        "i = position(index, size, origin); put(y, i * stride, at(x, i * x_stride))"};
    ty_evaluate(&formula,
                &(ty_evaluation){TY_INPUTS(frame_of(from, dim, index), stride_along(from, dim), index,
                                           ty_size(to, dim), stride_along(to, dim), ty_origin()),
                                 .dtype = to->dtype, .into = {frame_of(to, dim, index)}},
                NULL);
}

/* Narrow types would round or wrap after each addition. */
static bool needs_widening(const ty_tensor *x, ty_combining how)
{
    return how != TY_OVERWRITE && x->dtype != ty_math_dtype(x->dtype);
}

/* At a cost that follows the index, since only the elements that it names are widened. */
static void write_in_place(ty_tensor *x, ty_scattering what)
{
    if (!needs_widening(x, what.how) || ty_numel(what.index) == 0) {
        write_elements(x, what);
        return;
    }
    ty_tensor *wide = ty_empty_like(x, ty_math_dtype(x->dtype));
    what.index = apart_from(x, what.index);
    copy_indexed(wide, x, what.dim, what.index);
    write_elements(wide, what);
    copy_indexed(x, wide, what.dim, what.index);
}

ty_tensor *ty_scattered_copy(ty_tensor *x, ty_scattering what)
{
    if (check_index(x, what.dim, what.index))
        return ty_placeholder();
    bool widens_all = needs_widening(x, what.how) && !is_sparse(x, what.index);
    ty_tensor *result =
        ty_assign(empty_target(x, what, widens_all ? ty_math_dtype(x->dtype) : x->dtype), TY_VALUE(x));
    write_in_place(result, what);
    return ty_cast(result, x->dtype);
}

static ty_tensor *scattered(const ty_value *arg)
{
    return ty_scattered_copy(arg[0].tensor,
                             (ty_scattering){(int)arg[1].integer, arg[2].tensor, arg[3], arg[4].integer});
}

static void scattered_backward(const ty_backward *b)
{
    const ty_value *arg = b->arg;
    if (b->needs[0])
        b->d[0] = arg[4].integer ? b->grad[0] : TY_OP("scattered", b->grad[0], arg[1], arg[2], 0, false);
    if (b->needs[3])
        b->d[3] = TY_OP("gather", b->grad[0], arg[1], arg[2]);
}

typedef struct {
    ty_view target; /* within the node's output */
    int dim;
    ty_combining how;
} sparse_write;

/* In place where nothing else sees the gradient, so that many small writes cost only their own size. */
static void sparse_write_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    const sparse_write *write = node->payload;
    const ty_view *base = &node->output->view;
    bool clears = needs[1] && write->how == TY_OVERWRITE;
    d[1] = grad[0];
    if (!ty_has_strides(&d[1]->view, base->stride) || (clears && !ty_is_private(d[1])))
        d[1] = ty_copy(d[1], d[1]->device, d[1]->dtype, base->stride);
    ty_tensor *index = ty_unpack(node, 0), *target = ty_same_part(d[1], base, &write->target);
    if (needs[0])
        d[0] = TY_OP("gather", target, write->dim, index);
    if (clears)
        ty_scatter(target, (ty_scattering){write->dim, index, ty_integer_value(0), TY_OVERWRITE}, true);
}

static bool can_record_in_place(const ty_tensor *x, ty_scattering what)
{
    const ty_tensor *base = ty_root_of(x);
    return is_sparse(x, what.index) && ty_is_float(x->dtype) && !ty_is_sample(x) &&
           base->storage == x->storage && ty_is_plain_part(&base->view, &x->view);
}

static void record_sparse_write(ty_tensor *x, ty_scattering what)
{
    static const ty_node_type type = {sparse_write_backward};
    const char *caller = ty_this_thread()->operator_name;
    ty_node *node = ty_new_node(&type, caller ? caller : "scatter_", 2, 1, 1, sizeof(sparse_write));
    if (!node)
        return;
    sparse_write *write = node->payload;
    *write = (sparse_write){x->view, what.dim, what.how};
    write->target.storage = NULL;
    ty_connect_input(node, 0, what.source.kind == TY_TENSOR ? what.source.tensor : NULL);
    ty_connect_input(node, 1, ty_root_of(x));
    ty_connect_output(node, 0, ty_root_of(x));
    ty_save(node, 0, what.index, true);
}

ty_tensor *ty_scatter(ty_tensor *x, ty_scattering what, bool in_place)
{
    if (ty_failure() || (in_place && ty_require_writable(x)) ||
        (what.source.kind != TY_TENSOR && ty_check_number_fits(what.source, x->dtype)))
        return ty_placeholder();
    bool recorded = ty_needs_grad(x) || (what.source.kind == TY_TENSOR && ty_needs_grad(what.source.tensor));
    if (in_place && (recorded ? can_record_in_place(x, what)
                              : !needs_widening(x, what.how) || is_sparse(x, what.index))) {
        if (!check_index(x, what.dim, what.index))
            write_in_place(x, what);
        if (recorded)
            record_sparse_write(x, what);
        return x;
    }
    ty_tensor *result = TY_OP("scattered", x, what.dim, what.index, what.source, what.how);
    return in_place ? ty_assign(x, TY_VALUE(result)) : result;
}

ty_tensor *ty_index_along(const ty_tensor *x, int dim, ty_tensor *index)
{
    if (ty_failure())
        return ty_placeholder();
    ty_view view = index->view;
    view.rank = x->rank;
    for (int d = 0; d < x->rank; d++) {
        view.size[d] = d == dim ? ty_numel(index) : x->size[d];
        view.stride[d] = d == dim ? stride_along(index, 0) : 0;
    }
    return ty_from_view(&view);
}

ty_value ty_covered_source(const ty_tensor *x, const ty_tensor *index, ty_value source)
{
    if (source.kind != TY_TENSOR || ty_require_same_dtype(x, "x", source.tensor, "src"))
        return source;
    ty_tensor *part = source.tensor;
    bool fits = part->rank == index->rank;
    for (int d = 0; fits && d < index->rank; d++) {
        fits = source.tensor->size[d] >= index->size[d];
        if (source.tensor->size[d] > index->size[d])
            part = TY_OP("narrow", part, d, 0, index->size[d]);
    }
    if (!fits)
        ty_note_failure(TY_ERR_SHAPE, "src %s must be at least as large as index %s in every dimension",
                        ty_describe(source.tensor).text, ty_describe(index).text);
    return TY_VALUE(part);
}

static ty_tensor *scatter_arguments(const ty_value *arg, bool accumulate, bool in_place)
{
    ty_value source = ty_covered_source(arg[0].tensor, arg[2].tensor, arg[3]);
    return ty_scatter(arg[0].tensor, (ty_scattering){(int)arg[1].integer, arg[2].tensor, source, accumulate},
                      in_place);
}

static ty_tensor *scatter(const ty_value *arg, bool in_place)
{
    return scatter_arguments(arg, false, in_place);
}
TY_BOTH_FORMS(scatter)

static ty_tensor *scatter_add(const ty_value *arg, bool in_place)
{
    return scatter_arguments(arg, true, in_place);
}
TY_BOTH_FORMS(scatter_add)

void ty_limit_row_norms(ty_tensor *weight, ty_tensor *ids, const ty_value *limit)
{
    ty_tensor *table = ty_detach(weight), *rows = TY_OP("embedding", ty_flat(ids), table);
    if (!ty_require_unquantized(table->dtype))
        TY_OP("index_copy_", table, 0, ty_flat(ids),
              ty_cast(TY_OP("renorm", rows, limit[1], 0, limit[0]), table->dtype));
}

static ty_tensor *embedding(const ty_value *arg)
{
    static ty_formula formula = {.name = "embedding",
                                 .inputs = "row " PLACE,
                                 .outputs = "y",
                                 .body = "y = at(row, id(index, size, origin) * stride)"};
    ty_tensor *ids = arg[0].tensor, *weight = arg[1].tensor;
    int64_t padding;
    if (ty_require_integer(ids, "input") || ty_require_rank(weight, 2, "weight") ||
        (arg[2].kind && ty_check_position(arg[2].integer, weight->size[0], &padding)))
        return ty_placeholder();
    if (weight->size[0] == 0 && ty_numel(ids) > 0)
        return ty_refuse(TY_ERR_INDEX, "weight %s has no rows to look up", ty_describe(weight).text);
    if (arg[3].kind)
        ty_limit_row_norms(weight, ids, arg + 3);
    if (ty_is_quantized(weight->dtype))
        return ty_quantized_rows(ids, weight);

    ty_view row = weight->view;
    row.rank = 1, row.size[0] = weight->size[1], row.stride[0] = weight->stride[1];
    ty_tensor *result = ty_empty_as(weight, ty_spliced(ty_shape_of(ids), ids->rank, 0, row.size, 1));
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(ty_from_view(&row), TY_OP("unsqueeze", ids, -1),
                                                  weight->size[0], weight->stride[0], ty_origin()),
                                        .dtype = weight->dtype, .into = {result}},
                       NULL);
}

static void embedding_backward(const ty_backward *b)
{
    const ty_tensor *weight = b->arg[1].tensor;
    ty_tensor *ids = TY_RESHAPE(b->arg[0].tensor, ty_numel(b->arg[0].tensor), 1);
    ty_tensor *grad = TY_RESHAPE(b->grad[0], ty_size(ids, 0), weight->size[1]);
    int64_t padding;
    if (b->arg[2].kind && !ty_check_position(b->arg[2].integer, weight->size[0], &padding))
        grad = TY_OP("masked_fill", grad, TY_OP("eq", ty_cast(ids, TY_INT64), padding + ty_origin()), 0);
    if (b->arg[5].integer) {
        ty_tensor *uses =
            ty_full(ids->device, TY_INT64, (int64_t[]){weight->size[0], 1}, 2, ty_integer_value(0));
        grad = TY_OP("div", grad, TY_OP("gather", TY_OP("scatter_add_", uses, 0, ids, 1), 0, ids));
    }
    set_gradient_of_reading(b, 1, 0, ty_expanded(ids, ty_shape_of(grad)), grad);
}

#define SCATTER_ARGS "tensor x, dim dim, tensor index, operand src"

const ty_operator ty_gather_operators[] = {
    {.name = "gather",
     .args = "tensor x, dim dim, tensor index",
     .run = gather,
     .backward = gather_backward,
     .saves = "index",
     .doc = "Picks along `dim` the position that `index` holds at each place. The result has index's shape.",
     .example = "ty.range(1, 6):view(2, 3):gather(2, ty.tensor({ { 3 }, { 1 } }):long())"},
    {.name = "scattered",
     .args = SCATTER_ARGS ", bool accumulate",
     .flags = TY_INTERNAL,
     .run = scattered,
     .backward = scattered_backward,
     .saves = "index",
     .doc = "A copy of x with src, which broadcasts to index, written or added at those positions."},
    TY_BOTH_ROWS(scatter, SCATTER_ARGS,
                 "Writes each element of src, or one number, to the position along `dim` that `index` holds. "
                 "Where positions repeat, any one of the writes wins.",
                 "(1, ty.tensor({ 3, 1 }):long(), ty.tensor({ 5, 6 }))"),
    TY_BOTH_ROWS(scatter_add, SCATTER_ARGS,
                 "Adds each element of src to the position along `dim` that `index` holds.",
                 "(1, ty.tensor({ 3, 1 }):long(), ty.tensor({ 5, 6 }))"),
    {.name = "embedding",
     .args = "tensor input, tensor weight, position padding_idx=none, real max_norm=none, real norm_type=2, "
             "bool scale_grad_by_freq=false",
     .flags = TY_FUNCTIONAL | TY_TAKES_QUANTIZED,
     .run = embedding,
     .backward = embedding_backward,
     .saves = "input",
     .doc = "The rows of `weight` that the ids in `input` name. Row `padding_idx` gets no gradient. Rows "
            "whose norm is above `max_norm` are first scaled down in place.",
     .example = "F.embedding(ty.tensor({ 3, 1 }):long(), ty.randn(3, 4))"},
    {0},
};
