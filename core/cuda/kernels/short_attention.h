/* The arguments of short_attention.cu; see ATTENTION in backend/sequence_kernels.h. */
#ifndef TY_CUDA_KERNELS_SHORT_ATTENTION_H
#define TY_CUDA_KERNELS_SHORT_ATTENTION_H

typedef struct {
    void *data;
    int64_t batch, head; /* strides */
    int position;
} ty_heads;

typedef struct {
    ty_heads q, k, v, out, d_out, d_q, d_k, d_v;
    float *log_sum; /* may be null in the forward pass */
    int heads, queries, keys;
    int diagonal; /* query i sees the keys up to i + diagonal */
    float scale;
} ty_short_attention_arguments;

#endif
