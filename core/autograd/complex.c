#include "autograd/complex.h"

#include "autograd/copies.h"
#include "autograd/views.h"
#include "backend/host.h"

/* Whether a real view's elements lie where the real parts of complex numbers could. */
static bool is_on_even_places(const ty_view *view, int rank)
{
    bool even = view->offset % 2 == 0;
    for (int d = 0; d < rank; d++)
        even &= view->size[d] == 1 || view->stride[d] % 2 == 0;
    return even;
}

/* The complex tensor whose real parts are x's first `rank` dimensions, outside the tape. */
static ty_tensor *complex_over(const ty_tensor *x, int rank)
{
    ty_view view = x->view;
    view.dtype = ty_complex_dtype(x->dtype);
    view.rank = rank;
    view.offset /= 2;
    for (int d = 0; d < rank; d++)
        view.stride[d] /= 2;
    ty_tensor *z = ty_from_view(&view);
    z->device = x->device;
    return z;
}

/* ---- Two tensors of parts ---- */

static void join_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    ty_parts parts = ty_parts_of(grad[0]);
    d[0] = parts.re;
    d[1] = parts.im;
}

/* As ty_complex_of, but parts that already alternate in one storage are not copied. */
static ty_tensor *join(ty_tensor *re, ty_tensor *im)
{
    static const ty_node_type type = {join_backward};
    ty_view next = re ? re->view : (ty_view){0};
    next.offset++;
    if (!re || !im || !ty_same_view(&next, &im->view) || !is_on_even_places(&re->view, re->rank))
        return ty_complex_of(re, im);
    ty_tensor *z = complex_over(re, re->rank);
    ty_node *node = ty_needs_grad(re) || ty_needs_grad(im) ? ty_new_node(&type, "complex", 2, 1, 0, 0) : NULL;
    if (node) {
        ty_connect_input(node, 0, re);
        ty_connect_input(node, 1, im);
        ty_connect_output(node, 0, z);
    }
    return z;
}

ty_tensor *ty_evaluate_parts(ty_formula *formula, const ty_value *inputs, int count, ty_dtype dtype)
{
    ty_tensor *parts[2];
    ty_evaluate(formula, &(ty_evaluation){inputs, count, dtype, .output_dtype = {ty_complex_dtype(dtype)}},
                parts);
    return ty_failure() ? ty_placeholder() : join(parts[0], parts[1]);
}

ty_tensor *ty_complex_of(ty_tensor *re, ty_tensor *im)
{
    static ty_formula formula = {"complex", "re im", "y yi", "y = re; yi = im"};
    const ty_value inputs[] = {re ? TY_VALUE(re) : TY_VALUE(0), im ? TY_VALUE(im) : TY_VALUE(0)};
    return ty_evaluate_parts(&formula, inputs, 2, (re ? re : im)->dtype);
}

static void parts_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    d[0] = join(grad[0], grad[1]);
}

ty_parts ty_parts_of(ty_tensor *z)
{
    static const ty_node_type type = {parts_backward};
    ty_parts parts = {ty_part_of(z, 0), ty_part_of(z, 1)};
    ty_node *node = ty_needs_grad(z) ? ty_new_node(&type, "a view", 1, 2, 0, 0) : NULL;
    if (node) {
        ty_connect_input(node, 0, z);
        ty_connect_output(node, 0, parts.re);
        ty_connect_output(node, 1, parts.im);
    }
    ty_link_view(parts.re, z);
    ty_link_view(parts.im, z);
    return parts;
}

/* ---- One tensor of pairs ---- */

static void pairs_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)node, (void)needs;
    d[0] = ty_is_complex(grad[0]->dtype) ? ty_view_as_real(grad[0]) : ty_view_as_complex(grad[0]);
}

static ty_tensor *other_view(ty_tensor *y, ty_tensor *x)
{
    static const ty_node_type type = {pairs_backward};
    if (ty_needs_grad(x))
        ty_connect(&type, "a view", x, y, 0);
    ty_link_view(y, x);
    return ty_failure() ? ty_placeholder() : y;
}

ty_tensor *ty_view_as_real(ty_tensor *z)
{
    if (z->rank == TY_MAX_RANK)
        return ty_refuse(TY_ERR_SHAPE, "%s needs one more dimension for its two parts, and the limit is %d",
                         ty_describe(z).text, TY_MAX_RANK);
    ty_tensor *x = ty_part_of(z, 0);
    x->size[x->rank] = 2;
    x->stride[x->rank++] = 1;
    return other_view(x, z);
}

ty_tensor *ty_view_as_complex(ty_tensor *x)
{
    if (ty_failure())
        return ty_placeholder();
    if (x->stride[x->rank - 1] != 1 || !is_on_even_places(&x->view, x->rank - 1))
        x = ty_copy(x, x->device, x->dtype, NULL);
    return ty_failure() ? x : other_view(complex_over(x, x->rank - 1), x);
}

ty_tensor *ty_conj(ty_tensor *x)
{
    static ty_formula formula = {"conj", "re im", "y yi", "y = re; yi = -im"};
    if (!ty_is_complex(x->dtype))
        return x;
    ty_parts z = ty_parts_of(x);
    return ty_evaluate_parts(&formula, TY_VALUES(z.re, z.im), 2, z.re->dtype);
}

ty_tensor *ty_adjoint(ty_tensor *x)
{
    return ty_transpose(ty_conj(x), -2, -1);
}

/* ---- Formulas ---- */

/* Returns the set of inputs that became two. */
static uint32_t split_inputs(const ty_evaluation *evaluation, ty_value *inputs, int *count)
{
    uint32_t doubled = 0;
    for (int i = 0; i < evaluation->input_count; i++) {
        ty_value input = evaluation->inputs[i];
        if (input.kind == TY_COMPLEX) {
            inputs[(*count)++] = ty_real_value(input.reals[0]);
            input = ty_real_value(input.reals[1]);
        } else if (input.kind == TY_TENSOR && ty_is_complex(input.tensor->dtype)) {
            ty_parts parts = ty_parts_of(input.tensor);
            inputs[(*count)++] = ty_tensor_value(parts.re);
            input = ty_tensor_value(parts.im);
        }
        doubled |= (uint32_t)(*count > i + __builtin_popcount(doubled)) << i;
        inputs[(*count)++] = input;
    }
    return doubled;
}

/* Whether it is the sum or difference of two complex tensors, whose parts then need not be told apart. */
static bool adds_pairs(const ty_program *program, const ty_evaluation *evaluation)
{
    const ty_instruction *code = program->code;
    bool adds = program->count == 4 && evaluation->input_count == 2 && code[0].opcode == TY_LOAD &&
                code[1].opcode == TY_LOAD && (code[2].opcode == TY_ADD || code[2].opcode == TY_SUB) &&
                code[3].opcode == TY_STORE && ty_is_complex(evaluation->dtype) && !evaluation->reduced &&
                !evaluation->into[0] && !evaluation->output_dtype[0] && !evaluation->like;
    for (int i = 0; adds && i < 2; i++) {
        const ty_tensor *z = evaluation->inputs[i].kind == TY_TENSOR ? evaluation->inputs[i].tensor : NULL;
        adds = z && z->dtype == evaluation->dtype && ty_is_eager_on_host(z) && !ty_needs_grad(z) &&
               ty_is_contiguous(&z->view) && ty_same_shape(&z->view, &evaluation->inputs[0].tensor->view);
    }
    return adds;
}

static ty_tensor *apply_to_pairs(ty_function *function, const ty_tensor *a, const ty_tensor *b)
{
    ty_tensor *y = ty_empty(a->device, a->dtype, a->size, a->rank), *parts[TY_MAX_FORMULA_OUTPUTS];
    if (!ty_failure())
        ty_apply_function(function,
                          &(ty_evaluation){TY_INPUTS(ty_all_parts(a), ty_all_parts(b)), function->type,
                                           .into = {ty_all_parts(y)}},
                          parts);
    return y;
}

void ty_apply_to_parts(ty_function *function, const ty_evaluation *evaluation, ty_tensor **outputs)
{
    if (adds_pairs(function->program, evaluation)) {
        outputs[0] = apply_to_pairs(function, evaluation->inputs[0].tensor, evaluation->inputs[1].tensor);
        return;
    }
    int output_count = function->program->output_count;
    if (2 * output_count > TY_MAX_FORMULA_OUTPUTS) {
        ty_note_failure(TY_ERR_UNSUPPORTED, "the formula %s has too many outputs for complex numbers",
                        function->name);
        return;
    }
    ty_value inputs[2 * TY_MAX_LOOP_OPERANDS];
    ty_evaluation real = {inputs, 0, function->type, evaluation->reduced, .like = evaluation->like};
    uint32_t complex_inputs = split_inputs(evaluation, inputs, &real.input_count), complex_outputs = 0;
    for (int i = 0, at = 0; i < output_count; i++) {
        ty_tensor *into = evaluation->into[i];
        ty_dtype dtype = into                          ? into->dtype
                         : evaluation->output_dtype[i] ? evaluation->output_dtype[i]
                                                       : evaluation->dtype;
        complex_outputs |= (uint32_t)ty_is_complex(dtype) << i;
        real.output_dtype[at] = into ? TY_NO_DTYPE : dtype;
        for (int part = 0; part < ty_part_count(dtype); part++)
            real.into[at++] = into && ty_is_complex(dtype) ? ty_part_of(into, part) : into;
    }
    ty_function *lowered = ty_lower_function(function, complex_inputs, complex_outputs);
    ty_tensor *parts[TY_MAX_FORMULA_OUTPUTS];
    if (lowered && !ty_failure())
        ty_apply_function(lowered, &real, parts);
    for (int i = 0, at = 0; i < output_count && !ty_failure(); at += 1 + (complex_outputs >> i++ & 1))
        outputs[i] = evaluation->into[i]        ? evaluation->into[i]
                     : complex_outputs >> i & 1 ? join(parts[at], parts[at + 1])
                                                : parts[at];
}
