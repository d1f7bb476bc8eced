/* The arguments of integer_matmul.cu; see INTEGER_MATMUL in backend/kernels.h. */
#ifndef TY_CUDA_KERNELS_INTEGER_MATMUL_H
#define TY_CUDA_KERNELS_INTEGER_MATMUL_H

enum { TY_INTEGER_ROWS = 64, TY_INTEGER_COLUMNS = 32 }; /* of the result, that a warp takes */

typedef struct {
    const uint8_t *data, *zeros;
    int64_t zeros_step;
    int32_t rows;
    uint32_t flip; /* the top bits of unsigned bytes: without them, bytes and zeros alike are 128 less */
} ty_integer_factor;

typedef struct {
    ty_integer_factor a, w;
    uint32_t *out;
    int32_t length;
} ty_integer_matmul_arguments;

#endif
