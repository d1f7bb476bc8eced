/* Kernels over sequences: attention and recurrent layers. */
#ifndef TY_BACKEND_SEQUENCE_KERNELS_H
#define TY_BACKEND_SEQUENCE_KERNELS_H

#include "tycho/tycho.h"

typedef struct {
    double scale;
} ty_attention_parameters;

typedef struct {
    int layers;
} ty_rnn_parameters;

#endif
