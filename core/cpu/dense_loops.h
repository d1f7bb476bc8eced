/* Loops over dense memory that are much faster without tiles: products of complex64 numbers, changes of sign
 * and GELU in half precision, and fills. */
#ifndef TY_CPU_DENSE_LOOPS_H
#define TY_CPU_DENSE_LOOPS_H

#include "backend/task.h"
#include "cpu/isa.h"

/* False, with nothing done, if the loop is anything else. */
bool ty_run_dense_loop(const ty_task *task, ty_execution *execution);

/* y may be a or b. */
TY_SIMD_DECLARE(void, ty_multiply_complex, (float *y, const float *a, const float *b, int64_t count));
/* y = (x & kept) ^ flipped, and y may be x. */
TY_SIMD_DECLARE(void, ty_change_signs,
                (uint16_t * y, const uint16_t *x, uint16_t kept, uint16_t flipped, int64_t count));

#endif
