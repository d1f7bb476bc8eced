#include "backend/complex.h"

#include "backend/parser.h"
#include "base/hash.h"

#include <string.h>

static ty_tensor *view_of(const ty_tensor *z, const ty_view *view)
{
    ty_tensor *x = ty_from_view(view);
    x->device = z->device;
    return x;
}

ty_tensor *ty_part_of(const ty_tensor *z, int part)
{
    ty_view view = z->view;
    view.dtype = ty_part_dtype(z->dtype);
    view.offset = 2 * z->offset + part;
    for (int d = 0; d < z->rank; d++)
        view.stride[d] *= 2;
    return view_of(z, &view);
}

ty_tensor *ty_all_parts(const ty_tensor *z)
{
    return view_of(z,
                   &(ty_view){z->storage, 2 * z->offset, ty_part_dtype(z->dtype), 1, {2 * ty_numel(z)}, {1}});
}

/* ---- The rules ----
 *
 * Each is a formula of the operands a + ai i and b + bi i, and sets y and, unless the result is real, yi.
 * Gradients are derived from these, so a branch that is not taken must still have a finite derivative, and a
 * sign is removed by the same test that picks the branch: abs has no slope at 0. */

/* Includes -0, which tells the sides of a branch cut apart. */
#define IS_NEGATIVE(x) "(" x " < 0 || 1 / " x " < 0)"

/* Scaled, so that the squares neither overflow nor vanish. */
#define MAGNITUDE(to, re, im) \
    "top = detach(max(abs(" re "), abs(" im "))); top = where(top > 0, top, 1);" \
    "q = square(" re " / top) + square(" im " / top);" to " = where(isinf(" re ") || isinf(" im "), inf," \
    "where(q == 0, 0, top * sqrt(where(q == 0, 1, q))));"

#define ROOT(to, re, im) \
    "p = " re "; pi = " im ";" MAGNITUDE( \
        "m", "p", "pi") "t = sqrt((m + where(p < 0, -p, p)) / 2);" \
                        "s = where(" IS_NEGATIVE( \
                            "pi") ", -1, 1); u = where(isinf(pi), pi, pi / where(t == 0, 1, 2 * t));" to \
                                  " = where(p < 0, s * u, t);" to "i = where(p < 0, s * t, u);"

#define LOGARITHM MAGNITUDE("m", "a", "ai") "y = log(m); yi = atan2(ai, a);"
#define EXPONENTIAL \
    "e = exp(a); ai = where(a == -inf, 0, ai); y = e * cos(ai); yi = where(e == inf && ai == 0, 0, e) * " \
    "sin(ai);"
#define PRODUCT "y = a * b - ai * bi; yi = a * bi + ai * b;"
#define AGAIN "a = y; ai = yi;"

/* Mirroring in the diagonal turns each of sin, tan and their inverses into its hyperbolic twin, and back. */
#define MIRRORED(rule) "t = a; a = ai; ai = t;" rule "t = y; y = yi; yi = t;"
#define SINH "y = sinh(a) * cos(ai); yi = cosh(a) * sin(ai);"
#define TANH \
    "t = tanh(a); s = sin(ai); c = cos(ai); q = c * c + square(t * s); y = t / q; yi = s * c * (1 - t * t) " \
    "/ q;"
/* The inverse functions follow Kahan's "Branch Cuts for Complex Elementary Functions". */
#define ASIN \
    ROOT("v", "1 - a", "-ai") \
    ROOT("w", "1 + a", "ai") "y = atan2(a, v * w - vi * wi); yi = asinh(v * wi - vi * w);"
#define ATANH \
    "s = where(a < 0, -1, 1); p = s * a; gap = 1 - p;" MAGNITUDE( \
        "m", "gap", \
        "ai") "near = m < 0.5; far = where(near, 1, m); other = square(1 + where(near, p, 0)) + " \
              "square(where(near, ai, 0));" \
              "y = s * where(near, log(other) / 4 - log(m) / 2, log1p(4 * (p / far) / far) / 4); unit = " \
              "detach(far);" \
              "yi = atan2(2 * (ai / unit) / unit, (gap / unit) * ((1 + p) / unit) - square(ai / unit)) / 2;"

static const struct {
    const char *text;
    const char *with_real_b; /* where that is cheaper */
} rules[TY_STORE] = {
    [TY_ADD] = {"y = a + b; yi = ai + bi", "y = a + b; yi = ai"},
    [TY_SUB] = {"y = a - b; yi = ai - bi"},
    [TY_MUL] = {PRODUCT, "y = a * b; yi = ai * b"},
    [TY_DIV] = {"top = detach(max(abs(b), abs(bi))); unit = where(top == 0, 1, top);"
                "u = where(top == 0, 1, where(isinf(b), sign(b), b / unit));"
                "v = where(isinf(bi), sign(bi), bi / unit); q = (u * u + v * v) * top;"
                "y = (a * u + ai * v) / q; yi = (ai * u - a * v) / q",
                "y = a / b; yi = ai / b"},
    [TY_POW] = {"zero = a == 0 && ai == 0; one = b == 1 && bi == 0; at_zero = where(b == 0 && bi == 0, 1, "
                "where(b > 0, 0, nan));"
                "base = a; basei = ai; a = where(zero, 1, a);" LOGARITHM AGAIN PRODUCT AGAIN EXPONENTIAL
                "y = where(one && zero, base, where(zero, at_zero, y)); yi = where(one && zero, basei, "
                "where(zero, 0 * at_zero, yi))"},
    [TY_NEG] = {"y = -a; yi = -ai"},
    [TY_ABS] = {MAGNITUDE("y", "a", "ai")},
    [TY_EQ] = {"y = a == b && ai == bi"},
    [TY_NE] = {"y = a != b || ai != bi"},
    [TY_WHERE] = {"y = where(a, b, c); yi = where(a, bi, ci)"},
    [TY_SQRT] = {ROOT("y", "a", "ai")},
    [TY_RSQRT] = {ROOT("v", "a", "ai") "y = where(m == 0, inf, v / m); yi = -vi / m"},
    [TY_EXP] = {EXPONENTIAL},
    [TY_EXPM1] = {EXPONENTIAL "y = expm1(a) * cos(ai) - 2 * square(sin(ai / 2))"},
    [TY_LOG] = {LOGARITHM},
    [TY_LOG1P] = {"growth = a * (2 + a) + ai * ai; small = abs(growth) < 0.5; a = 1 + a;" LOGARITHM
                  "y = where(small, log1p(where(small, growth, 0)) / 2, y)"},
    [TY_LOG2] = {LOGARITHM "y = y * 1.4426950408889634; yi = yi * 1.4426950408889634"},
    [TY_LOG10] = {LOGARITHM "y = y * 0.4342944819032518; yi = yi * 0.4342944819032518"},
    [TY_SIN] = {MIRRORED(SINH)},
    [TY_COS] = {"y = cos(a) * cosh(ai); yi = -sin(a) * sinh(ai)"},
    [TY_TAN] = {MIRRORED(TANH)},
    [TY_ASIN] = {ASIN},
    [TY_ACOS] = {ROOT("v", "1 - a", "-ai")
                     ROOT("w", "1 + a", "ai") "y = 2 * atan2(v, w); yi = asinh(w * vi - wi * v)"},
    [TY_ATAN] = {MIRRORED(ATANH)},
    [TY_SINH] = {SINH},
    [TY_COSH] = {"y = cosh(a) * cos(ai); yi = sinh(a) * sin(ai)"},
    [TY_TANH] = {TANH},
    [TY_ASINH] = {MIRRORED(ASIN)},
    [TY_ACOSH] = {ROOT("v", "a - 1", "ai")
                      ROOT("w", "a + 1", "ai") "y = asinh(v * w + vi * wi); yi = 2 * atan2(vi, w)"},
    [TY_ATANH] = {ATANH},
    [TY_DETACH] = {"y = detach(a); yi = detach(ai)"},
    [TY_REDUCE_SUM] = {"y = sum(a); yi = sum(ai)"},
};

/* ---- Lowering ---- */

/* Values of the new program. `im` is -1 for a real number. */
typedef struct {
    int re, im;
} pair;

typedef struct {
    ty_scope scope;
    uint32_t complex_inputs, complex_outputs;
    pair value[TY_MAX_INSTRUCTIONS];
} lowering;

static int first_place(uint32_t doubled, int index)
{
    return index + __builtin_popcountll(doubled & ((UINT64_C(1) << index) - 1));
}

static int imaginary_part(lowering *l, pair value)
{
    ty_builder *builder = l->scope.builder;
    return value.im >= 0 ? value.im
                         : ty_emit_constant(builder, ty_type_of(builder, value.re), ty_integer_value(0));
}

/* An offset in elements of an operand, as one in its parts if it is complex. */
static int offset_in(lowering *l, int offset, bool is_complex)
{
    int value = offset < 0 ? -1 : l->value[offset].re;
    return value >= 0 && is_complex ? ty_emit(l->scope.builder, TY_ADD, TY_INT64, 0, value, value, -1)
                                    : value;
}

static pair lower_load(lowering *l, const ty_instruction *at)
{
    bool is_complex = l->complex_inputs >> at->index & 1;
    int place = first_place(l->complex_inputs, at->index), offset = offset_in(l, at->a, is_complex);
    if (is_complex && at->type == TY_INT64)
        ty_note_failure(TY_ERR_DTYPE, "needs a whole number, not a complex one");
    int re = ty_emit(l->scope.builder, at->opcode, at->type, place, offset, -1, -1);
    return (pair){re, is_complex ? ty_emit(l->scope.builder, at->opcode, at->type, place + 1, offset, -1, -1)
                                 : -1};
}

static void lower_write(lowering *l, const ty_instruction *at)
{
    bool is_complex = l->complex_outputs >> at->index & 1;
    int place = first_place(l->complex_outputs, at->index), offset = offset_in(l, at->b, is_complex);
    pair value = l->value[at->a];
    ty_emit(l->scope.builder, at->opcode, at->type, place, value.re, offset, -1);
    if (is_complex)
        ty_emit(l->scope.builder, at->opcode, at->type, place + 1, imaginary_part(l, value), offset, -1);
    else if (value.im >= 0)
        ty_note_failure(TY_ERR_DTYPE, "cannot write a complex result into a real tensor");
}

static pair lower_arithmetic(lowering *l, const ty_instruction *at)
{
    const pair none = {-1, -1};
    pair a = at->a < 0 ? none : l->value[at->a], b = at->b < 0 ? none : l->value[at->b];
    pair c = at->c < 0 ? none : l->value[at->c];
    ty_scope *scope = &l->scope;
    if (at->opcode == TY_CONSTANT)
        return (pair){ty_emit_copy(scope->builder, at, NULL, 0), -1};
    if (a.im < 0 && b.im < 0 && c.im < 0)
        return (pair){ty_emit(scope->builder, at->opcode, at->type, at->index, a.re, b.re, c.re), -1};
    if (!rules[at->opcode].text || (at->opcode == TY_WHERE && a.im >= 0)) {
        ty_note_failure(TY_ERR_DTYPE, "is not defined for complex numbers");
        return a;
    }
    bool swaps = a.im < 0 && (at->opcode == TY_ADD || at->opcode == TY_MUL);
    const pair operands[] = {swaps ? b : a, swaps ? a : b, c};
    scope->real = at->type;
    scope->count = 0;
    for (int i = 0; i < 3 && operands[i].re >= 0; i++) {
        const char *name = &"aibici"[2 * (ptrdiff_t)i];
        ty_bind(scope, name, 1, operands[i].re, -1);
        ty_bind(scope, name, 2, imaginary_part(l, operands[i]), -1);
    }
    const char *cheaper = operands[1].im < 0 ? rules[at->opcode].with_real_b : NULL;
    ty_parse(scope, cheaper ? cheaper : rules[at->opcode].text, at->type);
    return (pair){ty_lookup(scope, "y", 1, at->type), ty_lookup(scope, "yi", 2, at->type)};
}

const ty_program *ty_lower_program(const ty_program *program, uint32_t complex_inputs,
                                   uint32_t complex_outputs)
{
    static ty_table lowered = TY_TABLE_INIT;
    const uintptr_t key[] = {(uintptr_t)program, complex_inputs, complex_outputs};
    const ty_program *known = ty_table_get(&lowered, key, sizeof key);
    lowering *l = known ? NULL : ty_pool_calloc(1, sizeof *l);
    if (!l)
        return known;
    l->scope.builder = ty_new_builder();
    l->complex_inputs = complex_inputs;
    l->complex_outputs = complex_outputs;
    for (int i = 0; i < program->count && !ty_failure(); i++) {
        const ty_instruction *at = &program->code[i];
        if (ty_is_write(at->opcode))
            lower_write(l, at);
        else
            l->value[i] = ty_is_load(at->opcode) ? lower_load(l, at) : lower_arithmetic(l, at);
    }
    const ty_program *made =
        ty_failure() ? NULL
                     : ty_finish_program(l->scope.builder, first_place(complex_inputs, program->input_count),
                                         first_place(complex_outputs, program->output_count));
    return made ? ty_table_put(&lowered, key, sizeof key, (void *)made) : NULL;
}
