/* Prints all that a MATMUL does besides multiplying into the source of one of our kernels, as
 * kernels/programs.cuh describes. */
#ifndef TY_CUDA_BLAS_PROGRAMS_H
#define TY_CUDA_BLAS_PROGRAMS_H

#include "backend/matmul.h"
#include "cuda/kernels/programs.h"
#include "cuda/launch.h"

/* An operand's place among the kernel's. Each product's b comes first, in order. */
int ty_operand_number(const ty_task *matmul, const ty_operand *operand);

/* As ty_cuda_launch. Fills in `operands`, which lies within `arguments`. */
ty_status ty_launch_matmul(const ty_task *matmul, ty_execution *execution, const ty_cuda_source *source,
                           const int64_t *defines, const ty_cuda_grid *grid, const void *arguments,
                           ty_program_operand *operands);

/* Roughly how many of the GPU's instructions the program takes at each position. */
int ty_instructions_for(const ty_program *program);

/* Whether an input of the epilogue has a bit for each column. Only the large kernel is given such inputs. */
bool ty_holds_bits(const ty_task *matmul, const ty_operand *input);

#endif
