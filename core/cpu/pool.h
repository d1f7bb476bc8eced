/* Pooling of float32 or float64 images. */
#ifndef TY_CPU_POOL_H
#define TY_CPU_POOL_H

#include "cpu/image.h"
#include "cpu/isa.h"

typedef struct {
    ty_pool_parameters as; /* with three dimensions */
    ty_image large, small; /* the windows slide over `large`, and each gives a pixel of `small` */
    void *large_data, *small_data;
    void *choice;
    ty_dtype dtype, choice_dtype;
    bool backward;
} ty_pooling;

/* A range body, whose items are pixels of `small` going forward, and whole images going backward. */
TY_SIMD_DECLARE(void, ty_pool_range, (void *pooling, int64_t first, int64_t end, int worker));

#endif
