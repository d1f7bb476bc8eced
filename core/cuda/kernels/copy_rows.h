/* The arguments of copy_rows.cu. */
#ifndef TY_CUDA_KERNELS_COPY_ROWS_H
#define TY_CUDA_KERNELS_COPY_ROWS_H

#define TY_UNITS_A_THREAD 4

/* Sizes and steps count units of UNIT bytes. */
typedef struct {
    const void *from;
    void *to;
    uint32_t total, length, from_step, to_step;
    uint32_t first_block; /* UINT32_MAX after the last part */
} ty_copied_rows;

#endif
