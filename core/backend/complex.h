/* Complex numbers as pairs of real ones, which is all that tasks, passes and kernels see of them. */
#ifndef TY_BACKEND_COMPLEX_H
#define TY_BACKEND_COMPLEX_H

#include "backend/program.h"
#include "tensor/tensor.h"

/* A view of z's real parts, for 0, or its imaginary ones, outside the tape. */
ty_tensor *ty_part_of(const ty_tensor *z, int part);
/* The memory of a dense z as a vector of real numbers, outside the tape. */
ty_tensor *ty_all_parts(const ty_tensor *z);

/* The real program that does what this one would if some inputs and outputs, given as bits, were complex.
 * Each of those becomes two, the real part first. NULL, with a failure pending, if it does what complex
 * numbers cannot. */
const ty_program *ty_lower_program(const ty_program *program, uint32_t complex_inputs,
                                   uint32_t complex_outputs);

#endif
