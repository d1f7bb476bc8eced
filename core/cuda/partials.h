/* The second step of a sum that many blocks share. */
#ifndef TY_CUDA_PARTIALS_H
#define TY_CUDA_PARTIALS_H

#include "backend/task.h"

/* Sets `total`, which is dense, to the sum of as many floats from each of `blocks`; doubles if it is
 * float64. */
ty_status ty_add_partials(const ty_operand *total, const void *partials, int64_t blocks,
                          ty_execution *execution);

#endif
