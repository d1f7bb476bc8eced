/* One recurrent layer in one direction, with its arguments checked. */
#ifndef TY_OPS_LAYERS_RECURRENT_H
#define TY_OPS_LAYERS_RECURRENT_H

#include "dispatch/common.h"

typedef struct {
    ty_tensor *h, *c; /* [batch, hidden]; c is NULL but for an LSTM */
} ty_rnn_state;

typedef struct {
    ty_tensor *x; /* [steps, batch, inputs] */
    ty_tensor *weight_ih, *weight_hh;
    ty_tensor *bias_ih, *bias_hh; /* both or neither */
    ty_tensor *weight_hr;         /* NULL, or what an LSTM projects its h with */
    ty_tensor *lengths;           /* NULL, or dense int64[batch] */
    ty_rnn_state state;
    ty_rnn_parameters how;
} ty_rnn_layer;

/* Each runs the layer on a backend's kernel: it returns every step's h and leaves the last state in `layer`.
 * NULL if the backend declines. */
ty_tensor *ty_run_recurrence(ty_rnn_layer *layer);
ty_tensor *ty_run_library_rnn(ty_rnn_layer *layer);

#endif
