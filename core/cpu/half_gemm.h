/* Matmuls of float16 or bfloat16, with sums in float32. They need ty_gemm_is_own(TY_FLOAT32). */
#ifndef TY_CPU_HALF_GEMM_H
#define TY_CPU_HALF_GEMM_H

#include "backend/task.h"
#include "cpu/gemm.h"

/* c is dense. It and the addend are of `c_dtype`: that of the factors or, without a bias, float32. */
ty_status ty_half_gemm_run(const ty_gemm *matmul, ty_dtype c_dtype, ty_execution *execution);

#endif
