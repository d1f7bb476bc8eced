/* What the plug-in that holds pocketfft offers. It is C++, and so a library of its own, which only programs
 * that transform something load. There is one for each instruction set. */
#ifndef TY_CPU_POCKETFFT_H
#define TY_CPU_POCKETFFT_H

#include <stdbool.h>
#include <stddef.h>

/* `count` transforms of one dimension. Steps are in bytes: from line to line, and then within a line. */
typedef struct {
    bool is_double, is_inverse, is_real; /* is_real: of reals, or to reals if is_inverse */
    size_t count, length;
    const char *from;
    char *to; /* may be `from`, for complex numbers with equal steps */
    ptrdiff_t from_steps[2], to_steps[2];
} ty_fft_lines;

/* False if memory ran out. */
typedef bool ty_transform_lines(const ty_fft_lines *lines);

#endif
