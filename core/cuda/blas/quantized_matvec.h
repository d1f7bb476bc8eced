/* Matmuls of a few rows with quantised weights, by kernels/quantized_matvec.cu. */
#ifndef TY_CUDA_BLAS_QUANTIZED_MATVEC_H
#define TY_CUDA_BLAS_QUANTIZED_MATVEC_H

#include "backend/task.h"

/* Restates a quantised matmul as a MATMUL, with TY_MATMUL_OPERANDS in `operand`. False if that does not suit.
 */
bool ty_as_quantized_matvec(const ty_task *quantized, ty_task *matmul, ty_operand *operand);
bool ty_quantized_matvec_suits(const ty_task *matmul);
/* `ends` are those of a GROUPED_QUANTIZED_MATMUL that was restated, or NULL. */
ty_status ty_run_quantized_matvec(const ty_task *matmul, const ty_operand *ends, ty_execution *execution);

#endif
