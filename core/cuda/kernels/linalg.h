/* The arguments of the kernels in linalg.cu. */
#ifndef TY_CUDA_KERNELS_LINALG_H
#define TY_CUDA_KERNELS_LINALG_H

typedef struct {
    char **addresses; /* [2, count] */
    char *first[2];
    int64_t step[2], count;
} ty_address_arguments;

typedef struct {
    const int32_t *pivots; /* [count, swaps] */
    int64_t *rows;         /* [count, length] */
    int64_t count;
    int32_t swaps, length, undoes, origin;
} ty_permutation_arguments;

typedef struct {
    void *x, *spare; /* both [blocks, n, n] */
    const int32_t *times;
    int32_t n;
} ty_squaring_arguments;

typedef struct {
    void *x, *tau;
    int32_t m, n;
} ty_qr_arguments;

typedef struct {
    void *factors; /* [count, n, n] */
    void *pivots;  /* [count, n]: int32 when factoring, and int64 when solving */
    int32_t n, is_hermitian;
    void *sides; /* when solving */
    /* When factoring. */
    int32_t *info;
    int32_t *widths; /* of each matrix's step: 1, 2, or 0 if it has nothing to do */
    void *kept;      /* [count, 2, n] */
    int32_t column;
} ty_ldl_arguments;

#endif
