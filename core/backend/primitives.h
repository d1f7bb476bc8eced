/* The instructions of scalar programs. */
#ifndef TY_BACKEND_PRIMITIVES_H
#define TY_BACKEND_PRIMITIVES_H

/* X(OPCODE, name in formulas, operand count, types, gradient for a, for b, for c)
 *
 * Operands have the instruction's own type; `types` is FLOAT, INTEGER or ANY. Gradients are formulas of the
 * operands a, b and c, the result y and its gradient g.
 * - Tests give 1 or 0, and `where` takes any non-zero condition, NaN included, as true.
 * - `max` and `min` give NaN if either operand is NaN. `round` takes halves to even.
 * - Integer arithmetic wraps and never traps: `div` truncates, and `div` and `fmod` by 0 give 0. An integer
 *   `pow` with a negative exponent truncates. Shifts by less than 0 or more than 63 shift everything out.
 * - `polygamma` takes its order second. `igamma_by_shape` is igamma's derivative by its first operand.
 * - The draws of backend/draws.h take their seed last. */
#define TY_ARITHMETIC(X) \
    X(ADD, "add", 2, ANY, "g", "g", 0) \
    X(SUB, "sub", 2, ANY, "g", "-g", 0) \
    X(MUL, "mul", 2, ANY, "g * b", "g * a", 0) \
    X(DIV, "div", 2, ANY, "g / b", "-g * (y / b)", 0) \
    X(FMOD, "fmod", 2, ANY, "g", "-g * trunc(a / b)", 0) \
    X(POW, "pow", 2, ANY, "where(b == 0, 0, g * b * pow(a, b - 1))", \
      "where(a == 0 && b >= 0, 0, g * y * log(a))", 0) \
    X(MAX, "max", 2, ANY, "where(a < b, 0, where(a == b, g / 2, g))", \
      "where(a > b, 0, where(a == b, g / 2, g))", 0) \
    X(MIN, "min", 2, ANY, "where(a > b, 0, where(a == b, g / 2, g))", \
      "where(a < b, 0, where(a == b, g / 2, g))", 0) \
    X(NEG, "neg", 1, ANY, "-g", 0, 0) \
    X(ABS, "abs", 1, ANY, "g * ((a > 0) - (a < 0))", 0, 0) \
    X(EQ, "eq", 2, ANY, 0, 0, 0) \
    X(NE, "ne", 2, ANY, 0, 0, 0) \
    X(LT, "lt", 2, ANY, 0, 0, 0) \
    X(LE, "le", 2, ANY, 0, 0, 0) \
    X(WHERE, "where", 3, ANY, 0, "where(a, g, 0)", "where(a, 0, g)") \
    X(BIT_AND, "bit_and", 2, INTEGER, 0, 0, 0) \
    X(BIT_OR, "bit_or", 2, INTEGER, 0, 0, 0) \
    X(BIT_XOR, "bit_xor", 2, INTEGER, 0, 0, 0) \
    X(SHIFT_LEFT, "shift_left", 2, INTEGER, 0, 0, 0) \
    X(SHIFT_RIGHT, "shift_right", 2, INTEGER, 0, 0, 0) \
    X(GCD, "gcd", 2, INTEGER, 0, 0, 0) \
    X(FLOOR, "floor", 1, FLOAT, 0, 0, 0) \
    X(CEIL, "ceil", 1, FLOAT, 0, 0, 0) \
    X(TRUNC, "trunc", 1, FLOAT, 0, 0, 0) \
    X(ROUND, "round", 1, FLOAT, 0, 0, 0) \
    X(SQRT, "sqrt", 1, FLOAT, "g / (2 * y)", 0, 0) \
    X(RSQRT, "rsqrt", 1, FLOAT, "-0.5 * g * y * y * y", 0, 0) \
    X(EXP, "exp", 1, FLOAT, "g * y", 0, 0) \
    X(EXPM1, "expm1", 1, FLOAT, "g * (y + 1)", 0, 0) \
    X(LOG, "log", 1, FLOAT, "g / a", 0, 0) \
    X(LOG1P, "log1p", 1, FLOAT, "g / (1 + a)", 0, 0) \
    X(LOG2, "log2", 1, FLOAT, "g / (a * 0.6931471805599453)", 0, 0) \
    X(LOG10, "log10", 1, FLOAT, "g / (a * 2.302585092994046)", 0, 0) \
    X(SIN, "sin", 1, FLOAT, "g * cos(a)", 0, 0) \
    X(COS, "cos", 1, FLOAT, "-g * sin(a)", 0, 0) \
    X(TAN, "tan", 1, FLOAT, "g * (1 + y * y)", 0, 0) \
    X(ASIN, "asin", 1, FLOAT, "g * rsqrt(1 - a * a)", 0, 0) \
    X(ACOS, "acos", 1, FLOAT, "-g * rsqrt(1 - a * a)", 0, 0) \
    X(ATAN, "atan", 1, FLOAT, "g / (1 + a * a)", 0, 0) \
    X(ATAN2, "atan2", 2, FLOAT, "g * b / (a * a + b * b)", "-g * a / (a * a + b * b)", 0) \
    X(SINH, "sinh", 1, FLOAT, "g * cosh(a)", 0, 0) \
    X(COSH, "cosh", 1, FLOAT, "g * sinh(a)", 0, 0) \
    X(TANH, "tanh", 1, FLOAT, "g * (1 - y * y)", 0, 0) \
    X(ASINH, "asinh", 1, FLOAT, "g * rsqrt(a * a + 1)", 0, 0) \
    X(ACOSH, "acosh", 1, FLOAT, "g * rsqrt(a * a - 1)", 0, 0) \
    X(ATANH, "atanh", 1, FLOAT, "g / (1 - a * a)", 0, 0) \
    X(ERF, "erf", 1, FLOAT, "g * 1.1283791670955126 * exp(-a * a)", 0, 0) \
    X(ERFC, "erfc", 1, FLOAT, "g * -1.1283791670955126 * exp(-a * a)", 0, 0) \
    X(ERFCX, "erfcx", 1, FLOAT, "g * (2 * a * y - 1.1283791670955126)", 0, 0) \
    X(I0E, "i0e", 1, FLOAT, "g * (i1e(a) - sign(a) * y)", 0, 0) \
    X(I1E, "i1e", 1, FLOAT, "g * where(a == 0, 0.5, i0e(a) - sign(a) * y - y / where(a == 0, 1, a))", 0, 0) \
    X(ZETA, "zeta", 2, FLOAT, "unknown(g)", "-g * a * zeta(a + 1, b)", 0) \
    X(POLYGAMMA, "polygamma", 2, FLOAT, "g * polygamma(a, b + 1)", 0, 0) \
    X(IGAMMA, "igamma", 2, FLOAT, "g * igamma_by_shape(a, b)", "g * gamma_density(a, b)", 0) \
    X(IGAMMAC, "igammac", 2, FLOAT, "-g * igamma_by_shape(a, b)", "-g * gamma_density(a, b)", 0) \
    X(IGAMMA_BY_SHAPE, "igamma_by_shape", 2, FLOAT, "unknown(g)", \
      "g * gamma_density(a, b) * (log(b) - polygamma(a, 0))", 0) \
    X(LOG_GAMMA_DRAW, "log_gamma_draw", 2, FLOAT, 0, 0, 0) \
    X(POISSON_DRAW, "poisson_draw", 2, FLOAT, 0, 0, 0) \
    X(BINOMIAL_DRAW, "binomial_draw", 3, FLOAT, 0, 0, 0) \
    X(LGAMMA, "lgamma", 1, FLOAT, "g * polygamma(a, 0)", 0, 0)

#define TY_OPCODE(opcode, ...) TY_##opcode,

typedef enum {
    TY_ARITHMETIC(TY_OPCODE)

    /* Values from outside. */
    TY_CONSTANT, /* `real` or `integer`, by type */
    TY_LOAD,     /* this position's element of input `index`, converted to the type */
    TY_LOAD_AT,  /* the same, but `a` (int64) elements further on */

    TY_CONVERT, /* `a`, of another type; floats become integers as in ty_real_to_integer */
    TY_NARROW,  /* `a` as it would read back after a store in the dtype `index` */
    TY_DETACH,  /* `a`, but no gradient passes. Programs that reach a backend have none */
    TY_RANDOM,  /* ty_random_bits(a, b), all int64 */
    /* `a`, all int64. Where it is 0, the task fails with fault `index`, value `b` and limit `c`, and this
     * position's puts are dropped. */
    TY_CHECK,

    /* `a` combined over the loop's reduced dimensions: every position gets its group's result. An empty
     * group gives the identity. Maximum and minimum keep NaN. */
    TY_REDUCE_SUM,
    TY_REDUCE_PRODUCT,
    TY_REDUCE_MAX,
    TY_REDUCE_MIN,

    /* Writes of `a` to output `index`, converted to its dtype: to bool by testing for zero, to narrower
     * integers by wrapping. A position's loads all come before its writes, so an output may be an input. */
    TY_STORE,
    TY_PUT,     /* `b` (int64) elements further on */
    TY_PUT_ADD, /* the same, but added; many positions may add to one element */
    /* The same with a product, a maximum and a minimum, for an output of the instruction's own type. */
    TY_PUT_MUL,
    TY_PUT_MAX,
    TY_PUT_MIN,
    /* GPUs only: stores the sum of `a` over the rows, in a loop of rank 2 that reduces along each row and has
     * at most TY_LONGEST_SUMMED_ROW columns. The output has stride 0 from row to row. A matmul's epilogue may
     * have these too. */
    TY_STORE_SUM,
} ty_opcode;

#define TY_LONGEST_SUMMED_ROW 4096

#define TY_ARITHMETIC_COUNT ((int)TY_CONSTANT)

#endif
