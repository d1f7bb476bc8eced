/* Our own float32 matmul, on one thread. docs/cpu.md has what it gains over OpenBLAS. */
#ifndef TY_CPU_SIMD_GEMM_H
#define TY_CPU_SIMD_GEMM_H

#include "cpu/gemm.h"
#include "cpu/isa.h"

TY_SIMD_DECLARE(void, ty_multiply_floats, (const ty_gemm *matmul));
/* Column j, a multiple of the panel width, starts at packed[j * k]. */
TY_SIMD_DECLARE(void, ty_pack_floats, (int64_t k, int64_t n, const ty_matrix *b, float *packed));
TY_SIMD_DECLARE(int64_t, ty_panel_width, (void));

#endif
