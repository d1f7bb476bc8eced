/* A chain is a row of cheap steps, all in float32 or all in float64, compiled to one loop of machine code.
 * Its values stay in registers, and it reads, computes and writes at once. It gives the bits that its steps
 * give one by one. */
#ifndef TY_CPU_CHAIN_H
#define TY_CPU_CHAIN_H

#include "cpu/loop_plan.h"

#define TY_LONGEST_CHAIN 64

/* Whether a chain can hold this operation of tile_kernels.h. None can without AVX2, or where the system lets
 * no process make code. */
bool ty_is_link(int operation, ty_dtype type);
/* Of the `links` from step `first` on. With short rows, it reads up to a strip past the end of
 * an array with a value for each row. The code lives as long as the process. NULL on failure. */
ty_chain *ty_compile_chain(const ty_tile_plan *plan, int first);

/* Of an arithmetic step. Conversions that can be links are those of float32. */
static inline ty_dtype ty_link_type(const ty_tile_step *step)
{
    return step->type == TY_FLOAT64 ? TY_FLOAT64 : TY_FLOAT32;
}

static inline ty_row_length ty_row_length_of(int columns)
{
    return (ty_row_length){columns, UINT32_MAX / (uint32_t)columns + UINT64_C(1), 1 / (float)columns};
}

#endif
