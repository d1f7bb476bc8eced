/* A chain is a row of cheap float32 steps, compiled to one loop of machine code. Its values stay in
 * registers, and it reads, computes and writes at once. It gives the bits that its steps give one by one. */
#ifndef TY_CPU_CHAIN_H
#define TY_CPU_CHAIN_H

#include "cpu/loop_plan.h"

#define TY_LONGEST_CHAIN 64

/* Whether a chain can hold this operation of tile_kernels.h. None can without AVX2, or where the system lets
 * no process make code. */
bool ty_is_link(int operation);
/* Of the `links` from step `first` on. Unless rows have whole strips, it reads up to a strip past the end of
 * an array with a value for each row. The code lives as long as the process. NULL on failure. */
ty_chain *ty_compile_chain(const ty_tile_plan *plan, int first);

static inline ty_row_length ty_row_length_of(int columns)
{
    return (ty_row_length){UINT32_MAX / (uint32_t)columns + UINT64_C(1), 1 / (float)columns};
}

#endif
