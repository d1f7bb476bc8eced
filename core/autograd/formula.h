/* Formulas: scalar programs written as text, run over broadcast tensors, and differentiable to any order.
 *
 *     static ty_formula rms_norm = {
 *         .name = "rms_norm", .inputs = "x weight eps", .outputs = "y scale'",
 *         .body = "scale = rsqrt(mean(x * x) + eps); unit = x * scale; y = unit * weight",
 *         .grad = "h = g * weight; d_x = (h - unit * mean(h * unit)) * scale; d_weight = g * unit"};
 *
 * Inputs are converted to the evaluation's arithmetic type, but `#name` stays int64. An output `name'` has
 * size 1 along the reduced dimensions. The body is assignments separated by `;`, with C's operators
 * (+ - * / % < <= > >= == != && || !), numbers, `inf`, `nan`, and calls of
 * - the primitives in backend/primitives.h, and the helpers at the top of backend/parser.c;
 * - sum, mean, prod, amax and amin over the reduced dimensions, whose size is `count`;
 * - real(v) and int(v), which convert, and detach(v), which stops gradients;
 * - float16(v) and bfloat16(v), which round as a store in that dtype would, for work outside the tape;
 * - uniform(state, position) in [0, 1), normal(state, position) and random_bits(state, position);
 * - position(i, size, origin), label(...) and id(...): i counted from 0, or a fault if it is out of range.
 *   Only `position` counts negative numbers from the end;
 * - check(fault, ok, value, limit), which is `ok` and must be used, with a fault such as `division`;
 * - at(input, offset), and the statements put(output, offset, v), put_add, put_mul, put_max and put_min.
 *   Offsets count elements from the operand's place at this position. No gradient passes through these.
 * Mixed operands promote to float; a number takes the type of what it meets. With a complex `dtype`, inputs
 * may be complex, and the body may do with them what backend/complex.c lists; `.grad` is then not used.
 *
 * `.grad` is optional: without it the body is differentiated. It may use every name of the body, and `g`, the
 * first output's gradient, and it sets d_NAME for each input that has a gradient, at the loop's full shape:
 * summing over broadcast dimensions is automatic. Outputs that it names are saved rather than recomputed. */
#ifndef TY_AUTOGRAD_FORMULA_H
#define TY_AUTOGRAD_FORMULA_H

#include "autograd/values.h"
#include "backend/task.h"

#define TY_MAX_FORMULA_OUTPUTS 8

typedef struct {
    const char *name, *inputs, *outputs, *body, *grad;
    _Atomic(struct ty_function *) compiled[3]; /* by arithmetic type, on first use */
} ty_formula;

typedef struct {
    const ty_value *inputs; /* tensors, numbers and booleans; tensors broadcast, and share a device */
    int input_count;
    ty_dtype dtype;                                /* of the outputs; arithmetic is in ty_math_dtype of it */
    ty_dims reduced;                               /* dimensions of the broadcast shape */
    ty_dtype output_dtype[TY_MAX_FORMULA_OUTPUTS]; /* where an output's differs from `dtype` */
    /* Tensors to write instead of new ones. They take part in the broadcast, and stay outside the tape. */
    ty_tensor *into[TY_MAX_FORMULA_OUTPUTS];
    /* A tensor that takes part in the broadcast without being read. It supplies the device if no input does,
     * and new outputs follow its order in memory, else that of the first full-sized input. */
    const ty_tensor *like;
} ty_evaluation;

/* Fills the first two fields: &(ty_evaluation){TY_INPUTS(x, weight, 1e-5), .dtype = x->dtype}. */
#define TY_INPUTS(...) .inputs = TY_VALUES(__VA_ARGS__), .input_count = TY_VALUE_COUNT(__VA_ARGS__)

/* Returns the first output. `outputs`, if not NULL, gets all of them. */
ty_tensor *ty_evaluate(ty_formula *formula, const ty_evaluation *evaluation, ty_tensor **outputs);

/* Runs a formula without reductions over many groups of tensors as one task, outside the tape. An input is a
 * number, a one-element tensor, or a list with a tensor for each group; an output is such a list, written in
 * place. A group's tensors have one shape, but an input may have one element. Groups may differ in dtype and
 * strides, at the cost of more tasks. Arithmetic follows the dtype of a group's first output. Each
 * part of a complex number is an element of its own. */
ty_status ty_evaluate_each(ty_formula *formula, const ty_value *inputs, int input_count,
                           const ty_value *outputs, int output_count);

/* Runs a formula with one stage of reductions and one output over a list of dense tensors, which is its first
 * input; the others are numbers. The result is a vector with an element for each run of TY_EACH_RUN. */
ty_tensor *ty_reduce_each(ty_formula *formula, const ty_value *inputs, int input_count, ty_device *device,
                          ty_dtype dtype);

/* The `#state` and `#position` inputs for one draw at each position of `size`; advances the generator, or
 * the thread's default one if NULL. */
typedef struct {
    ty_value state, position;
} ty_draws;

ty_draws ty_draw(ty_generator *generator, ty_device *device, const int64_t *size, int rank);

#endif
