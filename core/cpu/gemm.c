#include "cpu/gemm.h"

#include "cpu/blas.h"

ty_status ty_gemm_prepare(ty_dtype dtype)
{
    (void)dtype;
    return ty_blas_open();
}

void ty_gemm_run(const ty_gemm *p)
{
    ty_blas_gemm(p);
    for (int64_t i = 0; p->bias && i < p->m; i++)
        for (int64_t j = 0; j < p->n; j++)
            if (p->dtype == TY_FLOAT32)
                ((float *)p->c)[i * p->c_stride + j] += ((const float *)p->bias)[j];
            else
                ((double *)p->c)[i * p->c_stride + j] += ((const double *)p->bias)[j];
}

size_t ty_gemm_packed_bytes(ty_dtype dtype, int64_t k, int64_t n)
{
    (void)dtype, (void)k, (void)n;
    return 0;
}

void ty_gemm_pack(ty_dtype dtype, int64_t k, int64_t n, ty_matrix b, void *packed)
{
    (void)dtype, (void)k, (void)n, (void)b, (void)packed;
}
