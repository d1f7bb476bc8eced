/* Tables of positions, and what is picked by them. */
#include "backend/host.h"
#include "ops/creation/creation.h"
#include "ops/geometry.h"

#include <inttypes.h>

static ty_tensor *argwhere(const ty_value *arg)
{
    return TY_OP("nonzero", arg[0]);
}

static ty_value unravel_index(const ty_value *arg)
{
    static ty_formula formula = {"unravel_index", "#place #total #stride #size #origin", "y",
                                 "y = position(place, total, origin) / stride % size + origin"};
    const int64_t *size = arg[1].integers;
    int rank = arg[1].count;
    ty_tensor *columns[TY_MAX_RANK];
    if (ty_require_integer(arg[0].tensor, "indices") || ty_check_shape(size, rank))
        return TY_DEFAULT;
    for (int d = 0; d < rank; d++) {
        ty_evaluation evaluation = {TY_INPUTS(arg[0], ty_product(size, rank),
                                              ty_product(size + d + 1, rank - d - 1), size[d], ty_origin()),
                                    TY_INT64};
        columns[d] = ty_evaluate(&formula, &evaluation, NULL);
    }
    return ty_results(columns, rank);
}

static ty_tensor *nonzero_static(const ty_value *arg)
{
    /* Zeros, and the elements that find no room, all write to one spare row at the front. */
    static ty_formula formula = {
        "nonzero_static", "#chosen #rank #rows #width #place #stride #size #origin", "y",
        "put(y, where(chosen && rank <= rows, rank * width, 0), place / stride % size + origin)"};
    ty_tensor *x = arg[0].tensor;
    int64_t rows = arg[1].integer;
    if (rows < 0 || rows == INT64_MAX)
        return ty_refuse(TY_ERR_ARGUMENT, "size must be 0 or more, got %" PRId64, rows);
    ty_tensor *chosen = ty_flat(ty_cast(ty_detach(x), TY_BOOL)), *ranks = TY_OP("cumsum", chosen, 0);
    ty_tensor *table = ty_full(x->device, TY_INT64, (int64_t[]){rows + 1, x->rank}, 2, arg[2]);
    for (int d = 0; d < x->rank; d++) {
        ty_evaluation evaluation = {
            TY_INPUTS(chosen, ranks, rows, x->rank, ty_positions_along(0, ty_numel(x), 0, 1),
                      ty_product(x->size + d + 1, x->rank - d - 1), x->size[d], ty_origin()),
            TY_INT64, .into = {TY_OP("narrow", ty_flat(table), 0, d, 1)}};
        ty_evaluate(&formula, &evaluation, NULL);
    }
    return TY_OP("narrow", table, 0, 1, rows);
}

static int64_t kept_in_row(int64_t row, int64_t columns, int64_t offset, bool upper)
{
    return TY_MAX(TY_MIN(upper ? columns - row - offset : row + offset + 1, columns), 0);
}

static ty_tensor *listed_triangle(const int64_t *size, int64_t offset, bool upper, int64_t count)
{
    ty_tensor *table = ty_empty(ty_cpu(), TY_INT64, (int64_t[]){2, count}, 2);
    if (ty_failure() || !count)
        return table;
    int64_t *rows = ty_view_data(&table->view), *columns = rows + count, origin = ty_origin();
    for (int64_t row = 0; row < size[0]; row++) {
        int64_t kept = kept_in_row(row, size[1], offset, upper),
                first = origin + (upper ? size[1] - kept : 0);
        for (int64_t j = 0; j < kept; j++) {
            rows[j] = row + origin;
            columns[j] = first + j;
        }
        rows += kept, columns += kept;
    }
    ty_storage_written(table->storage);
    return table;
}

static ty_tensor *triangle_indices(const ty_value *arg, bool upper)
{
    int64_t size[] = {arg[0].integer, arg[1].integer};
    if (arg[3].kind && !ty_is_integer(arg[3].dtype))
        return ty_refuse(TY_ERR_DTYPE, "dtype must be an integer type, not %s", ty_dtype_name(arg[3].dtype));
    ty_tensor *mask =
        ty_full(arg[4].kind ? arg[4].device : ty_cpu(), TY_BOOL, size, 2, ty_boolean_value(true));
    if (ty_failure() ||
        (arg[3].kind && ty_check_number_fits(TY_VALUE(TY_MAX(size[0], size[1])), arg[3].dtype)))
        return ty_placeholder();
    int64_t offset = TY_MAX(TY_MIN(arg[2].integer, size[1]), -size[0]), count = 0;
    for (int64_t row = 0; row < size[0] && size[1] > 0; row++)
        count += kept_in_row(row, size[1], offset, upper);
    ty_dtype dtype = arg[3].kind ? arg[3].dtype : TY_INT64;
    if (ty_is_eager_on_host(mask))
        return ty_cast(listed_triangle(size, offset, upper, count), dtype);
    mask = TY_OP(upper ? "triu" : "tril", mask, offset);
    return ty_copy(TY_OP("t", TY_OP("nonzero_static", mask, count)), mask->device, dtype, NULL);
}

static ty_tensor *tril_indices(const ty_value *arg)
{
    return triangle_indices(arg, false);
}

static ty_tensor *triu_indices(const ty_value *arg)
{
    return triangle_indices(arg, true);
}

static ty_tensor *combinations(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int64_t r = arg[1].integer, gap = !arg[2].integer, n = ty_numel(x);
    if (ty_require_rank(x, 1, "x") || r < 0 || r > INT32_MAX)
        return ty_refuse(TY_ERR_ARGUMENT, "r must be from 0 to %d, got %" PRId64, INT32_MAX, r);
    if (r == 0)
        return TY_OP("clone", TY_OP("narrow", x, 0, 0, 0));
    int64_t spare = gap ? n - r : n - 1, count = spare >= 0;
    for (int64_t k = 1; k <= TY_MIN(r, spare); k++) {
        if (__builtin_mul_overflow(count, TY_MAX(r, spare) + k, &count))
            return ty_refuse(TY_ERR_SHAPE, "%" PRId64 " of %" PRId64 " have too many combinations", r, n);
        count /= k;
    }
    /* The table follows from the sizes alone. Each row raises the last entry of the one before that can rise.
     */
    int64_t size[] = {count, r};
    int64_t *table = ty_check_shape(size, 2) ? NULL : ty_pool_calloc((size_t)(count * r), sizeof *table);
    for (int64_t row = 0; table && row < count; row++) {
        int64_t *now = table + row * r, raised = row ? r - 1 : 0;
        while (row && now[raised - r] - ty_origin() == spare + raised * gap)
            raised--;
        for (int64_t k = 0; k < r; k++)
            now[k] = k > raised ? now[k - 1] + gap : row ? now[k - r] + (k == raised) : ty_origin();
    }
    return table ? TY_OP("take", x, ty_from_host(x->device, TY_INT64, size, 2, table)) : ty_placeholder();
}

static ty_tensor *cartesian_prod(const ty_value *arg)
{
    ty_value grids = TY_OP_MANY("meshgrid", arg[0]);
    if (ty_failure() || grids.count == 1)
        return ty_result(grids, 0);
    ty_tensor *columns[TY_MAX_RANK];
    for (int i = 0; i < grids.count; i++)
        columns[i] = ty_flat(grids.tensors[i]);
    return TY_OP("stack", ty_tensors_value(columns, grids.count), 1);
}

#define POSITIONS .returns = "tensor positions"
#define TRIANGLE "int row, int col, int offset=0, *, dtype dtype=none, device device=none"

const ty_operator ty_positions_operators[] = {
    {"argwhere", "tensor x", "A row of positions for each non-zero element. Waits for the device.", POSITIONS,
     .flags = TY_TAKES_COMPLEX, .run = argwhere, .example = "ty.eye(2):argwhere()"},
    {"nonzero_static", "tensor x, *, int size, int fill_value=-1",
     "The first `size` rows of nonzero, filled up with `fill_value`. It does not wait, and so can be "
     "compiled.",
     POSITIONS, .run = nonzero_static, .example = "ty.eye(2):nonzero_static({ size = 3 })"},
    {"unravel_index", "tensor indices, ints shape",
     "Turns row-major positions in a tensor of that shape into one result for each dimension.", POSITIONS,
     .run_many = unravel_index, .example = "ty.unravel_index(ty.randn(3, 4):argmax(), { 3, 4 })"},
    {"tril_indices", TRIANGLE, "The rows and the columns, as [2, count], of what `tril` keeps of a matrix.",
     POSITIONS, .run = tril_indices, .example = "ty.tril_indices(3, 3)"},
    {"triu_indices", TRIANGLE, "The same for `triu`.", POSITIONS, .run = triu_indices,
     .example = "ty.triu_indices(3, 3, 1)"},
    {"combinations", "tensor x, int r=2, bool with_replacement=false",
     "A row for each way to choose r elements of the vector x.", .flags = TY_TAKES_COMPLEX,
     .run = combinations, .example = "ty.range(1, 4):combinations(2)"},
    {"cartesian_prod", "tensors tensors", "A row for each way to take one element of every vector.",
     .flags = TY_TAKES_COMPLEX, .run = cartesian_prod,
     .example = "ty.cartesian_prod(ty.range(1, 3), ty.range(1, 2))"},
    {0},
};
