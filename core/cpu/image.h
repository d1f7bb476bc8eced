/* The geometry of a dense channels-last operand, always with three spatial dimensions. */
#ifndef TY_CPU_IMAGE_H
#define TY_CPU_IMAGE_H

#include "backend/task.h"

typedef struct {
    int64_t batch, channels;
    int64_t size[3]; /* depth, height, width */
    int64_t pixels;
} ty_image;

/* Copies an array with an entry for each spatial dimension of a rank 4 or 5 operand. */
static inline void ty_three_dims(int64_t to[3], const int64_t *from, int rank, int64_t missing)
{
    to[0] = rank == 5 ? from[0] : missing;
    to[1] = from[rank - 4];
    to[2] = from[rank - 3];
}

static inline ty_image ty_image_of(const ty_operand *x)
{
    ty_image image = {x->size[0], x->size[1], .pixels = ty_product(x->size + 2, x->rank - 2)};
    ty_three_dims(image.size, x->size + 2, x->rank, 1);
    return image;
}

/* Moves to the next place of `size`, in row-major order. */
static inline void ty_next_place(int64_t at[3], const int64_t size[3])
{
    for (int d = 2; d >= 0 && ++at[d] == size[d]; d--)
        at[d] = 0;
}

static inline void ty_place_of(int64_t pixel, const int64_t size[3], int64_t at[3])
{
    at[2] = pixel % size[2];
    at[1] = pixel / size[2] % size[1];
    at[0] = pixel / size[2] / size[1] % size[0];
}

#endif
