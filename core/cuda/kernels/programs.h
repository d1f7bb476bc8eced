/* The operands of a matmul's programs, as its kernel gets them. */
#ifndef TY_CUDA_KERNELS_PROGRAMS_H
#define TY_CUDA_KERNELS_PROGRAMS_H

/* They come last among the arguments, and a kernel declares only as many as it has. */
#ifndef TY_PROGRAM_OPERANDS
#define TY_PROGRAM_OPERANDS 56
#endif

typedef union {
    struct {
        void *data;
        int64_t down; /* elements from row to row */
    };
    struct {
        int64_t first, down, across;
    } position;
    struct {
        double real;
        int64_t integer;
        float single;
    } number;
} ty_program_operand;

#endif
