/* The arguments of decoding.cu; see ATTENTION in backend/sequence_kernels.h. */
#ifndef TY_CUDA_KERNELS_DECODING_H
#define TY_CUDA_KERNELS_DECODING_H

typedef struct {
    void *data;
    int64_t stride[4];
} ty_decoding_operand;

typedef struct {
    ty_decoding_operand q, k, v, mask, out;
    float *partial; /* when keys are split among blocks: [rows, splits, width + 2] */
    unsigned *counters;
    int heads, group, queries, keys, keys_per_block;
    int diagonal; /* query i sees the keys up to i + diagonal */
    float scale;
    /* For APPENDING_ATTENTION. */
    ty_decoding_operand new_k, new_v;
    const int64_t *position;
    int origin, fault;
    void *faults;
} ty_decoding_arguments;

#endif
