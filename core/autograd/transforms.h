/* What ty.func needs of the tape: the way into vmap and out of it, and variables to differentiate by. */
#ifndef TY_AUTOGRAD_TRANSFORMS_H
#define TY_AUTOGRAD_TRANSFORMS_H

#include "autograd/tape.h"
#include "backend/samples.h"

/* ty_split_samples and ty_join_samples, on the tape. */
ty_tensor *ty_unstack_samples(ty_tensor *x, ty_level level);
ty_tensor *ty_stack_samples(ty_tensor *x, ty_level level);
/* x, repeated for the samples of those levels that it lacks. */
ty_tensor *ty_repeat_for_samples(ty_tensor *x, ty_levels levels);
/* A gradient as the tensor with these levels gets it, in the running backward pass. */
ty_tensor *ty_conform_levels(ty_tensor *grad, const ty_levels *levels);
/* Says that the next products and scattered sums are the gradient of this input of the running node; -1 ends
 * that. One that is to be summed over samples then does so itself, and needs no memory for each. */
void ty_computes_gradient_of(int input);

/* x's elements under a new place on the tape. That leads on to x if x needs a gradient, and is no leaf. */
ty_tensor *ty_new_variable(ty_tensor *x);
/* Says that the function of this variable has returned. False if it wrote to the variable. */
bool ty_close_variable(ty_tensor *variable);
/* Whether a gradient of these could reach a leaf, or a variable that is not closed. */
bool ty_is_differentiated(ty_tensor *const *tensors, int count);

#endif
