/* The operator table. A row declares an operator once, for the C API, the Lua binding, help, the reference
 * page and the generic specs. Rows that share a name are overloads, tried in order. A name such as
 * "special.ndtr" puts the function in that table of `ty`.
 *
 * `args` is a list of "type name" or "type name=default"; those after a lone `*` are by name only in Lua.
 * A default of `none` leaves the argument TY_NONE, with every field zero.
 *     tensor                  .tensor
 *     tensors                 .tensors and .count
 *     operand                 a tensor, or a TY_BOOLEAN, TY_INTEGER, TY_REAL or TY_COMPLEX
 *     number                  one of those four; pass it on whole, or read it with ty_as_real
 *     real, int, bool, text   .real, .integer, .integer, .text
 *     ints, reals             one number or a list: .integers or .reals, and .count
 *     shape                   a list of integers; in Lua, as the last positional argument, also one by one
 *     dim                     .integer, checked against the first tensor argument and counted from 0
 *     newdim                  the same for a tensor of one more dimension
 *     dims                    one or a list, as in `dim`, none twice; in Lua as for `shape` when required
 *     position                .integer, counted from 0, or from the end if negative; the operator checks it
 *     positions               one or a list of those
 *     dtype, device, generator
 *     mean|sum|none           one of these words; .integer is its number from 0
 * Defaults are written as in C: dimensions count from 0. Tensors that hold positions or labels count from
 * ty_origin(), inside operators too; add it to dimensions and positions in messages. */
#ifndef TY_DISPATCH_OPERATOR_H
#define TY_DISPATCH_OPERATOR_H

#include "autograd/formula.h"

#define TY_MAX_ARGS 16

typedef enum {
    TY_FUNCTIONAL = 1 << 0,    /* in nn.functional, not in ty */
    TY_EVERYWHERE = 1 << 1,    /* in both */
    TY_INTERNAL = 1 << 2,      /* in neither: Tycho's own Lua reaches it through native.operators */
    TY_NO_METHOD = 1 << 3,     /* not a method of tensors, although its first argument is one */
    TY_RETURNS_LIST = 1 << 4,  /* run_many's tensors are one Lua list, not several results */
    TY_MIXES_DEVICES = 1 << 5, /* otherwise tensors on different devices are refused */
    TY_AUTOCAST_LOW = 1 << 6,  /* under autocast, float32 tensor arguments become the autocast dtype */
    /* Under autocast, half-precision tensor arguments become float32. A formula can instead read them as they
     * are and give its output the dtype ty_precise_dtype(x). */
    TY_AUTOCAST_FLOAT = 1 << 7,
    TY_ONCE_DIFFERENTIABLE = 1 << 8, /* `backward` runs kernels directly: a second derivative is refused */
    TY_IN_PLACE_TOO = 1 << 9,        /* also makes NAME_; element-wise rows have it unless functional */
    TY_AUTOCAST_WIDEST = 1 << 10, /* under autocast, float tensor arguments take the dtype they promote to */
    TY_TAKES_QUANTIZED = 1 << 11, /* otherwise quantised tensors and dtypes are refused */
    /* Otherwise complex tensors, numbers and dtypes are refused, unless ops/complex/forms.c names the row. */
    TY_TAKES_COMPLEX = 1 << 16,
} ty_operator_flag;

/* The dtypes an element-wise row takes and gives. */
typedef enum {
    TY_PROMOTED,  /* any; the result has the promoted dtype */
    TY_NUMBERS,   /* the same, but not bool */
    TY_LIKE_X,    /* not bool; the result has the first argument's dtype, which must hold the others */
    TY_FLOATS,    /* integers and booleans become float32 */
    TY_INTEGRAL,  /* integers and booleans only */
    TY_PREDICATE, /* any; the result is bool */
} ty_dtype_rule;

/* What `backward` works from. Tensor arguments and results that the row's `saves` does not name keep their
 * shape, strides, dtype and device but have no storage. */
typedef struct {
    const ty_value *arg;
    ty_tensor *const *result;
    ty_tensor *const *grad; /* for each result; NULL for those of several that got none */
    int result_count;
    /* Indexed by argument; a list's tensors take consecutive places, which moves later arguments along. */
    const bool *needs;
    /* To fill in where needed; NULL is zero. The tape sums over broadcast dimensions and converts dtypes. */
    ty_tensor **d;
    bool is_last; /* no later pass needs the saved results */
} ty_backward;

/* A row is one of three kinds.
 * - Element-wise: `value` is a formula of the operand and number arguments, or statements that set `y`.
 *   `grad`, if given, is as in autograd/formula.h, with the result called y.
 * - Composite: `run` or `run_many` calls other operators and formulas, and gradients follow from theirs.
 * - Primitive: it also has `backward`. It runs outside the tape and must return tensors of its own making. */
typedef struct {
    const char *name, *args, *doc;
    const char *returns; /* for the reference, when not one tensor: "tensor values, tensor positions" */
    const char *example; /* a line of Lua */
    unsigned flags;

    ty_dtype_rule dtypes;
    const char *value, *grad;

    ty_tensor *(*run)(const ty_value *arg);
    /* Returns a boolean, a number, TY_NONE, or tensors as from ty_results. */
    ty_value (*run_many)(const ty_value *arg);
    void (*backward)(const ty_backward *);
    const char *saves; /* names of tensor arguments, and `result` or `result2`, `result3`, ... */
} ty_operator;

/* Calls an operator by name with positional arguments, options included. */
ty_value ty_invoke(const char *name, const ty_value *args, int count);
/* Result `index` of ty_invoke, or the placeholder. */
ty_tensor *ty_result(ty_value results, int index);
/* A copy of the list that the pool owns. */
ty_value ty_results(ty_tensor *const *tensors, int count);

#define TY_OP_MANY(name, ...) ty_invoke(name, TY_VALUES(__VA_ARGS__), TY_VALUE_COUNT(__VA_ARGS__))
#define TY_OP(name, ...) ty_result(TY_OP_MANY(name, __VA_ARGS__), 0)
#define TY_RESULTS(...) ty_results((ty_tensor *[]){__VA_ARGS__}, TY_COUNT(((ty_tensor *[]){__VA_ARGS__})))

#endif
