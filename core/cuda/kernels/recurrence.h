/* The arguments of recurrence.cu; see RECURRENCE in backend/sequence_kernels.h. */
#ifndef TY_CUDA_KERNELS_RECURRENCE_H
#define TY_CUDA_KERNELS_RECURRENCE_H

/* A block has a thread for each of this many sequences and this many hidden units. */
#define TY_RECURRENCE_TILE 16
/* Between the counters of two teams, so that each has a cache line of its own. */
#define TY_RECURRENCE_COUNTER_GAP 32
/* How many of a thread's fours of weights stay in its registers. */
#define TY_RECURRENCE_HELD(fours) ((fours) <= 32 ? (fours) : 22)

typedef struct {
    const float *projected, *weight, *bias;
    const int64_t *lengths;
    const float *h, *c;
    float *states, *cells, *gates;
    const float *d_states, *d_cells;
    float *d_projected, *d_recurrent, *d_h, *d_c;
    float *exchange; /* for the gradient: [teams, 2, slices, slices, tile, tile] */
    unsigned *counters;
    int steps, batch, reverse;
} ty_recurrence_arguments;

#endif
