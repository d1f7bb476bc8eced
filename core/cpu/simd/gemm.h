/* Our own float32 matmul, on one thread. docs/cpu.md has what it gains over OpenBLAS. */
#ifndef TY_CPU_SIMD_GEMM_H
#define TY_CPU_SIMD_GEMM_H

#include "cpu/gemm.h"
#include "cpu/isa.h"

#include <pthread.h>

/* b is taken in slabs, down its rows and then across. */
typedef struct {
    int64_t depth, columns;   /* of a whole slab */
    int64_t depth_at, column; /* of the one in hand */
    bool in_place;            /* rather than packed */
} ty_slab_order;

/* How far a thread has come with a matmul. Another may take rows off its end, from a multiple of
 * TY_BLOCK_ROWS on, and finish them. They get the same bits, since the slabs are the same. */
typedef struct {
    _Alignas(128) pthread_mutex_t lock;
    ty_gemm matmul;
    ty_slab_order slabs;
    int64_t rows_begun; /* in that slab; 0 while there is nothing to take */
} ty_gemm_progress;

/* `progress` may be NULL. */
TY_SIMD_DECLARE(void, ty_multiply_floats, (const ty_gemm *matmul, ty_gemm_progress *progress));
/* The rest of a matmul, from the slab in hand on. */
TY_SIMD_DECLARE(void, ty_multiply_slabs, (ty_gemm matmul, ty_slab_order slabs, ty_gemm_progress *progress));
/* Column j, a multiple of the panel width, starts at packed[j * k]. */
TY_SIMD_DECLARE(void, ty_pack_floats, (int64_t k, int64_t n, const ty_matrix *b, float *packed));
TY_SIMD_DECLARE(int64_t, ty_panel_width, (void));

#endif
