/* How a kernel tells the host that a check failed. */
#ifndef TY_CUDA_KERNELS_FAULTS_H
#define TY_CUDA_KERNELS_FAULTS_H

/* In host memory, so that looking at it costs no copy. */
typedef struct {
    int64_t fault, value, limit;
} ty_fault_record;

/* In device memory, where atomics are sure to work. */
typedef struct {
    unsigned taken;
    ty_fault_record *record;
} ty_fault_flag;

#endif
