/* What the plug-in that holds pocketfft offers. It is C++, and so a library of its own, which only programs
 * that transform something load. There is one for each instruction set. */
#ifndef TY_CPU_POCKETFFT_H
#define TY_CPU_POCKETFFT_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    bool is_double, is_inverse, is_real; /* is_real: of reals, or to reals if is_inverse */
    size_t length;
} ty_line_transform;

/* Transforms one line in place or, `in_lanes`, one in each lane of an array of vectors: those of 32 bytes
 * with AVX2, else of 16. Complex numbers are pairs. The spectrum of reals lacks the imaginary parts that are
 * always 0, and so is as long as they are. False if memory ran out. */
typedef bool ty_transform_lines(const ty_line_transform *kind, void *data, bool in_lanes);

#endif
