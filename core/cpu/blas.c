#include "cpu/blas.h"

#include <pthread.h>
#include <string.h>

enum { ROW_MAJOR = 101, COLUMN_MAJOR = 102, AS_IT_IS = 111, TRANSPOSED = 112, OPENMP_BUILD = 2 };

static struct {
    void (*sgemm)(int, int, int, int, int, int, float, const void *, int, const void *, int, float, void *,
                  int);
    void (*dgemm)(int, int, int, int, int, int, double, const void *, int, const void *, int, double, void *,
                  int);
    void (*dgemv)(int, int, int, int, double, const void *, int, const void *, int, double, void *, int);
    void (*set_num_threads)(int);
    int (*get_parallel)(void);
    const char *(*get_config)(void);
    ty_cpu_library library;
} blas;

static void open_library(void)
{
    /* Debian's libopenblas.so.0 is the build that starts a pool of its own, when both are installed. */
    ty_cpu_library *library = &blas.library;
    if (ty_open_cpu_library(library, (const char *[]){TY_OPENBLAS_PATH, "libopenblas.so.0", NULL}) &&
        ty_find_cpu_function(library, "cblas_sgemm", &blas.sgemm) &&
        ty_find_cpu_function(library, "cblas_dgemm", &blas.dgemm) &&
        ty_find_cpu_function(library, "cblas_dgemv", &blas.dgemv) &&
        ty_find_cpu_function(library, "openblas_set_num_threads", &blas.set_num_threads) &&
        ty_find_cpu_function(library, "openblas_get_parallel", &blas.get_parallel) &&
        ty_find_cpu_function(library, "openblas_get_config", &blas.get_config) &&
        blas.get_parallel() != OPENMP_BUILD)
        blas.set_num_threads(1);
}

static bool is_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return !*blas.library.problem;
}

#define MISSING "cannot be loaded (%s); install the package libopenblas0-openmp"

ty_status ty_blas_open(void)
{
    return is_open() ? TY_OK : ty_fail(TY_ERR_LIBRARY, "OpenBLAS " MISSING, blas.library.problem);
}

const ty_cpu_library *ty_blas_library(void)
{
    return &blas.library;
}

void ty_blas_report(ty_text *report)
{
    if (is_open())
        ty_append(report, "OpenBLAS\t%s\n", blas.get_config());
    else
        ty_append(report, "!OpenBLAS\t" MISSING "\n", blas.library.problem);
}

ty_status ty_blas_check(const ty_gemm *p)
{
    const int64_t sizes[] = {
        p->m, p->n, p->k, p->a.row_stride, p->a.column_stride, p->b.row_stride, p->b.column_stride};
    for (int i = 0; i < TY_COUNT(sizes); i++)
        if (sizes[i] > INT32_MAX)
            return ty_fail(TY_ERR_UNSUPPORTED,
                           "a size or stride of %lld is more than OpenBLAS takes (%d); "
                           "multiply in parts",
                           (long long)sizes[i], INT32_MAX);
    return TY_OK;
}

typedef struct {
    int order, stride;
} layout;

static layout layout_of(ty_matrix matrix, int64_t rows, int64_t columns)
{
    if (columns == 1 || (matrix.column_stride == 1 && (rows == 1 || matrix.row_stride >= columns)))
        return (layout){AS_IT_IS, (int)(rows == 1 ? columns : matrix.row_stride)};
    return (layout){TRANSPOSED, (int)matrix.column_stride};
}

/* For one row, dgemm would copy all of b first. sgemv is not used, as its long sums lose too much. */
static void multiply_row(const ty_gemm *p, layout b)
{
    if (p->beta == 0) /* so that it cannot matter how a version scales a NaN by 0 */
        memset(p->c, 0, (size_t)p->n * sizeof(double));
    blas.dgemv(b.order == AS_IT_IS ? COLUMN_MAJOR : ROW_MAJOR, AS_IT_IS, (int)p->n, (int)p->k, p->alpha,
               p->b.data, b.stride, p->a.data, (int)p->a.column_stride, p->beta == 0 ? 1 : p->beta, p->c, 1);
}

void ty_blas_gemm(const ty_gemm *p)
{
    layout a = layout_of(p->a, p->m, p->k), b = layout_of(p->b, p->k, p->n);
    int m = (int)p->m, n = (int)p->n, k = (int)p->k, c_stride = (int)(m == 1 ? n : p->c_stride);
    int threads = ty_enter_cpu_library(&blas.library);
    if (p->dtype == TY_FLOAT64 && m == 1 && n > 1 && k > 1)
        multiply_row(p, b);
    else if (p->dtype == TY_FLOAT32)
        blas.sgemm(ROW_MAJOR, a.order, b.order, m, n, k, (float)p->alpha, p->a.data, a.stride, p->b.data,
                   b.stride, (float)p->beta, p->c, c_stride);
    else
        blas.dgemm(ROW_MAJOR, a.order, b.order, m, n, k, p->alpha, p->a.data, a.stride, p->b.data, b.stride,
                   p->beta, p->c, c_stride);
    ty_leave_cpu_library(&blas.library, threads);
}
