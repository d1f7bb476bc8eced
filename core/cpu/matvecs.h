/* Matmuls of a few rows by weights whose rows are contiguous. They need AVX2 or better. */
#ifndef TY_CPU_MATVECS_H
#define TY_CPU_MATVECS_H

#include "cpu/narrow_gemm.h"

/* Up to this many rows of a would leave so many of a panel's lanes idle that a dot product for each is
 * faster. */
enum { TY_MOST_DOT_ROWS = 4 };

/* Up to TY_MOST_MATVECS with the same a. Each w is quantised, for an a of float32, or else has a's float
 * dtype. */
ty_status ty_run_matvecs(const ty_narrow_gemm *parts, int count, ty_execution *execution);

#endif
