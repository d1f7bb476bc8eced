/* OpenBLAS, opened on first use. */
#ifndef TY_CPU_BLAS_H
#define TY_CPU_BLAS_H

#include "base/text.h"
#include "cpu/gemm.h"
#include "cpu/library.h"

ty_status ty_blas_open(void);
const ty_cpu_library *ty_blas_library(void); /* once it is open */
/* Refuses sizes beyond its 32-bit integers. */
ty_status ty_blas_check(const ty_gemm *matmul);
/* The matmul without its bias, on the calling thread. */
void ty_blas_gemm(const ty_gemm *matmul);
void ty_blas_report(ty_text *report);

#endif
