/* One call of attention, with its arguments checked. */
#ifndef TY_OPS_LAYERS_ATTENTION_H
#define TY_OPS_LAYERS_ATTENTION_H

#include "dispatch/common.h"

typedef struct {
    ty_tensor *q, *k, *v;
    ty_tensor *mask; /* NULL, bool, or of q's dtype */
    ty_attention_parameters how;
    ty_tensor *first_key, *last_key; /* NULL, or int64[..., queries or 1, 1] */
    ty_value random_state;           /* with `draws_each`: what `dropout` would draw from for the weights */
    int64_t first_draw;
} ty_attention;

/* The differentiable result of the backend's own kernel, or NULL if it has none for this call. */
ty_tensor *ty_fused_attention(const ty_attention *call);
/* The gradients of that kernel's q, k, v and mask, made of operators so that they have gradients themselves.
 */
void ty_composed_attention_grads(const ty_attention *call, ty_tensor *seed, ty_tensor *d_out, ty_tensor **d);

#endif
