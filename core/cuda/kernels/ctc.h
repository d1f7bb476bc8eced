/* The arguments of ctc.cu: the operands of TY_KERNEL_CTC, and their sizes. */
#ifndef TY_CUDA_KERNELS_CTC_H
#define TY_CUDA_KERNELS_CTC_H

typedef struct {
    const void *scores;
    const int64_t *labels, *frames, *states;
    void *lattices;
    int64_t batch, time, width, classes;
} ty_ctc_arguments;

#endif
