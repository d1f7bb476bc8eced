/* A convolution goes through both its images at an even pace, but in an order that the processor does not
 * foresee. So each part of the work fetches a later part of them. */
#ifndef TY_CPU_SIMD_CONV_LOOKAHEAD_H
#define TY_CPU_SIMD_CONV_LOOKAHEAD_H

#include "cpu/conv.h"
#include "cpu/simd/microkernel.h"

typedef struct {
    ty_lookahead images[2];
    int64_t bytes[2]; /* of each, for one step */
} ty_conv_lookahead;

/* For the `fraction` of the work that follows the fraction `done`, and takes about `steps` steps. */
static inline ty_conv_lookahead ty_look_past(const ty_convolution *conv, double done, double fraction,
                                             int64_t steps)
{
    ty_conv_lookahead ahead;
    for (int i = 0; i < 2; i++) {
        const ty_image *image = i ? &conv->y : &conv->x;
        int64_t count = image->batch * image->pixels * image->channels,
                each = (int64_t)((double)count * fraction) + 1;
        int64_t first = (int64_t)((double)count * done) + each +
                        (conv->weight.size[1] - 1) * image->size[2] * image->channels;
        /* A stride beyond the window leaves much of x alone. */
        bool is_sparse = !i && conv->as.stride[1] > conv->weight.size[1];
        ahead.images[i] = ty_lookahead_over(i ? conv->y_data : conv->x_data, count, first,
                                            is_sparse ? first : first + each);
        ahead.bytes[i] = each * (int64_t)sizeof(float) / (steps + 1) + 1;
    }
    return ahead;
}

static inline ty_conv_lookahead ty_look_past_part(const ty_convolution *conv, int64_t part, int64_t parts,
                                                  int64_t steps)
{
    return ty_look_past(conv, (double)part / (double)parts, 1 / (double)parts, steps);
}

TY_INLINE void ty_fetch_step(ty_conv_lookahead *ahead)
{
    ty_fetch_bytes(&ahead->images[0], ahead->bytes[0]);
    ty_fetch_bytes(&ahead->images[1], ahead->bytes[1]);
}

#endif
