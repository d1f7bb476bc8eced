/* A formula compiled for one arithmetic type, or a gradient derived from one. Functions are never freed. */
#ifndef TY_AUTOGRAD_FUNCTION_H
#define TY_AUTOGRAD_FUNCTION_H

#include "autograd/formula.h"

/* Which gradients to compute, as sets of the parent's outputs and inputs. */
typedef struct {
    uint32_t given;  /* outputs that have a gradient */
    uint32_t wanted; /* inputs: they become the outputs, in order */
    uint32_t summed; /* those of them to sum over the reduced dimensions */
} ty_gradient_request;

typedef struct ty_function {
    const char *name;
    ty_dtype type;
    const ty_program *program; /* what runs; NULL for a gradient that is zero */
    const ty_program *source;  /* the same with its `detach` marks */
    const ty_formula *formula; /* NULL for a gradient */
    uint32_t reduced_outputs;
    uint32_t paired_inputs; /* bit i: inputs i and i + 1 are the parts of one complex number */
    bool counts;            /* the last input is `count`, which callers do not supply */

    ty_gradient_request request;
    /* What each of a gradient's inputs is, numbered through the parent's inputs, then its outputs, then their
     * gradients, and last the parent's `count`. */
    int operand[TY_MAX_LOOP_OPERANDS];
    _Atomic(struct ty_function *) gradients;
    struct ty_function *next;
} ty_function;

/* Each returns NULL with a failure pending if it cannot be made. */
ty_function *ty_compile_formula(ty_formula *formula, ty_dtype type);
ty_function *ty_gradient_of(ty_function *function, ty_gradient_request request);
/* The function of real parts that backend/complex.h makes of this one. */
ty_function *ty_lower_function(const ty_function *function, uint32_t complex_inputs,
                               uint32_t complex_outputs);

/* ty_evaluate for a function. `outputs` has room for them all. A complex `output_dtype` makes that output and
 * the next the parts of one new tensor. */
void ty_apply_function(ty_function *function, const ty_evaluation *evaluation, ty_tensor **outputs);
/* Puts a finished evaluation on the tape. `loop` is the broadcast shape, and `inputs` include `count`. */
void ty_record_function(ty_function *function, const ty_value *inputs, ty_tensor **outputs,
                        const ty_view *loop, ty_dims reduced);

ty_operand ty_number_operand(ty_value number);
int64_t ty_reduced_count(const ty_view *loop, ty_dims reduced);

#endif
