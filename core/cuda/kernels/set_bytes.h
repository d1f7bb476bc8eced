/* The arguments of set_bytes.cu. */
#ifndef TY_CUDA_KERNELS_SET_BYTES_H
#define TY_CUDA_KERNELS_SET_BYTES_H

typedef struct {
    unsigned long long address;
    unsigned value; /* its low `period` bytes repeat */
    int period, count;
} ty_set_bytes_arguments;

#endif
