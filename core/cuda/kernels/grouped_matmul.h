/* The arguments of the grouped matmuls; see GROUPED_MATMUL in backend/kernels.h. Strides count elements. */
#ifndef TY_CUDA_KERNELS_GROUPED_MATMUL_H
#define TY_CUDA_KERNELS_GROUPED_MATMUL_H

enum { TY_GROUPED_TILE = 128 }; /* rows and columns of the result that a block takes */

typedef struct {
    const int64_t *ends;
    void *faults;
    int32_t count, limit; /* of the groups, and of their ends */
    int32_t fault;        /* the one for a bad end */
} ty_groups;

typedef struct {
    const void *a, *b;
    void *out;
    int64_t a_step, b_step; /* the strides that are not 1 */
    int64_t b_group;
    ty_groups groups;
    int32_t rows, columns, length;
} ty_grouped_matmul_arguments;

#endif
