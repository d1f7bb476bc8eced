/* Element-wise comparisons, logic and choice. */
#include "dispatch/common.h"

#define PAIR "operand x, operand other"
#define TEST(name, args, text, doc) \
    { \
        (name), (args), (doc), .dtypes = TY_PREDICATE, .value = (text) \
    }
#define BITS(name, text, doc) \
    { \
        (name), PAIR, (doc), .dtypes = TY_INTEGRAL, .value = (text) \
    }

static ty_formula choice = {"where", "condition yes no", "y", "y = where(condition, yes, no)"};

static ty_tensor *where(const ty_value *arg)
{
    ty_require_mask(arg[0].tensor, "the condition");
    return ty_evaluate(&choice, &(ty_evaluation){arg, 3, ty_promote_values(arg + 1, 2)}, NULL);
}

static ty_tensor *fill_masked(const ty_value *arg, ty_tensor *into)
{
    ty_tensor *x = arg[0].tensor;
    ty_require_mask(arg[1].tensor, "the mask");
    if (arg[2].kind != TY_TENSOR)
        ty_check_number_fits(arg[2], x->dtype);
    ty_evaluation evaluation = {TY_INPUTS(arg[1], arg[2], x), x->dtype, .into = {into}, .like = x};
    return ty_evaluate(&choice, &evaluation, NULL);
}

static ty_tensor *masked_fill(const ty_value *arg)
{
    return fill_masked(arg, NULL);
}

static ty_tensor *masked_fill_in_place(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (ty_require_writable(x))
        return ty_placeholder();
    if (ty_needs_grad(x) || (arg[2].kind == TY_TENSOR && ty_needs_grad(arg[2].tensor)))
        return ty_assign(x, TY_VALUE(masked_fill(arg)));
    return fill_masked(arg, x);
}

static ty_tensor *bitwise_not(const ty_value *arg)
{
    return arg[0].tensor->dtype == TY_BOOL ? TY_OP("logical_not", arg[0]) : TY_OP("bitwise_xor", arg[0], -1);
}

const ty_operator ty_logic_operators[] = {
    TEST("eq", PAIR, "x == other", "Where x equals other."),
    TEST("ne", PAIR, "x != other", "Where x differs from other."),
    TEST("lt", PAIR, "x < other", "Where x is less than other."),
    TEST("le", PAIR, "x <= other", "Where x is at most other."),
    TEST("gt", PAIR, "x > other", "Where x is greater than other."),
    TEST("ge", PAIR, "x >= other", "Where x is at least other."),
    TEST("logical_and", PAIR, "x && other", "Where both are non-zero."),
    TEST("logical_or", PAIR, "x || other", "Where either is non-zero."),
    TEST("logical_xor", PAIR, "!x != !other", "Where exactly one is non-zero."),
    TEST("logical_not", "tensor x", "!x", "Where x is zero."),
    TEST("isnan", "tensor x", "isnan(x)", "Where x is NaN."),
    TEST("isinf", "tensor x", "isinf(x)", "Where x is infinite."),
    TEST("isposinf", "tensor x", "real(x) == inf", "Where x is plus infinity."),
    TEST("isneginf", "tensor x", "real(x) == -inf", "Where x is minus infinity."),
    TEST("signbit", "tensor x", "x < 0 || 1 / real(x) < 0", "Where x is negative or -0."),
    TEST("isfinite", "tensor x", "isfinite(x)", "Where x is neither infinite nor NaN."),
    BITS("bitwise_and", "bit_and(x, other)", "The bits set in both."),
    BITS("bitwise_or", "bit_or(x, other)", "The bits set in either."),
    BITS("bitwise_xor", "bit_xor(x, other)", "The bits set in exactly one."),
    BITS("bitwise_left_shift", "shift_left(x, other)", "x with its bits moved up by other."),
    BITS("bitwise_right_shift", "shift_right(x, other)",
         "x with its bits moved down by other, keeping the sign."),
    {"bitwise_not", "tensor x", "x with every bit flipped.", .flags = TY_IN_PLACE_TOO, .run = bitwise_not,
     .example = "ty.tensor({ 3, 1 }):long():bitwise_not()"},
    {"where", "tensor condition, operand x, operand other",
     "x where the condition holds, else other. As a method it is `x:where(condition, other)`.",
     .example = "ty.where(ty.tensor({ true, false }), 1, -1)", .flags = TY_NO_METHOD, .run = where},
    {"masked_fill", "tensor x, tensor mask, operand value", "x, with value where the mask holds.",
     .run = masked_fill, .example = "ty.ones(2):masked_fill(ty.tensor({ true, false }), 0)"},
    {"masked_fill_", "tensor x, tensor mask, operand value", "The in-place form of masked_fill.",
     .run = masked_fill_in_place, .example = "ty.ones(2):masked_fill_(ty.tensor({ true, false }), 0)"},
    {0},
};
