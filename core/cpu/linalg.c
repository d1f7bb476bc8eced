/* LINALG. Threads share a batch, or else the work on each matrix. */
#include "cpu/kernels.h"
#include "cpu/lapack.h"
#include "cpu/parallel.h"
#include "cpu/triangular.h"

#include <string.h>

/* A routine is first called with no `work`, to ask how much it needs. */
typedef struct {
    const ty_task *task;
    unsigned options;
    ty_lapack_type type;
    int m, n, k;
    int threads; /* that LAPACK may use */
    int64_t index;
    char *work;
    size_t work_used;
    int length; /* of the main workspace, in elements */
    union {
        float single[2];
        double wide[2];
    } wanted, unwanted; /* LAPACK's answers when asked for that, and for the others */
    int *info;
} job;

static void *item(const job *j, int operand)
{
    return ty_batch_item(j->task, operand, j->index);
}

static ty_submatrix matrix(const job *j, int operand)
{
    const int64_t *size = j->task->operand[operand].size;
    return (ty_submatrix){item(j, operand),
                          j->type,
                          (int)size[1],
                          (int)size[2],
                          ty_lapack_stride(j->task, operand, 1),
                          ty_lapack_stride(j->task, operand, 2)};
}

static void *take(job *j, int64_t count, size_t size)
{
    size_t start = j->work_used;
    j->work_used += (size_t)ty_round_up(count * (int64_t)size, 64);
    return j->work ? j->work + start : (void *)&j->unwanted;
}

static void *take_reals(job *j, int64_t count)
{
    return take(j, count, ty_lapack_size(j->type % 2));
}

#define X item(j, TY_LINALG_MATRIX)
#define VALUES item(j, TY_LINALG_VALUES)
#define LAPACK(routine, ...) TY_LAPACK(routine, j->type, j->threads, __VA_ARGS__)
/* The main workspace lies after what the routine has taken. */
#define WORKSPACE j->work ? (void *)(j->work + j->work_used) : &j->wanted, &j->length

static void triangular_solve(job *j)
{
    if (j->work)
        ty_solve_triangular(matrix(j, TY_LINALG_FACTOR), matrix(j, TY_LINALG_MATRIX), j->options);
}

static void cholesky(job *j)
{
    if (j->work)
        *j->info = ty_factor_cholesky(matrix(j, TY_LINALG_MATRIX));
}

static void lu(job *j)
{
    if (j->work)
        ty_factor_lu(matrix(j, TY_LINALG_MATRIX), VALUES);
}

static void permutation(job *j)
{
    if (!j->work)
        return;
    const int32_t *pivots = item(j, TY_LINALG_INTEGERS);
    int64_t *rows = X, swaps = j->task->operand[TY_LINALG_INTEGERS].size[1];
    for (int i = 0; i < j->m; i++)
        rows[i] = i + ((j->options & TY_FROM_ONE) != 0);
    for (int64_t turn = 0; turn < swaps; turn++) {
        int64_t own = j->options & TY_UNDO ? swaps - 1 - turn : turn, other = (int64_t)pivots[own] - 1,
                row = rows[own];
        if (other >= 0 && other < j->m)
            rows[own] = rows[other], rows[other] = row;
    }
}

static void qr(job *j)
{
    void *spare = take(j, j->options & TY_VECTORS ? j->m : 0, ty_lapack_size(j->type));
    LAPACK(TY_GEQRF, &j->m, &j->n, X, &j->m, VALUES, WORKSPACE, j->info);
    if (!j->work || !(j->options & TY_VECTORS))
        return;
    int columns = (int)j->task->operand[TY_LINALG_LEFT].size[2];
    void *q = item(j, TY_LINALG_LEFT);
    memcpy(q, X, (size_t)j->m * (size_t)j->k * ty_lapack_size(j->type));
    LAPACK(TY_UNGQR, &j->m, &columns, &j->k, q, &j->m, VALUES, spare, &columns, j->info);
}

static void ldl(job *j)
{
    LAPACK(j->options & TY_HERMITIAN ? TY_HETRF : TY_SYTRF, "L", &j->n, X, &j->n, VALUES, WORKSPACE, j->info);
}

static void ldl_solve(job *j)
{
    int32_t *pivots = take(j, j->m, sizeof *pivots);
    if (!j->work)
        return;
    for (int i = 0; i < j->m; i++)
        pivots[i] = (int32_t)((const int64_t *)item(j, TY_LINALG_INTEGERS))[i];
    LAPACK(j->options & TY_HERMITIAN ? TY_HETRS : TY_SYTRS, "L", &j->m, &j->n, item(j, TY_LINALG_FACTOR),
           &j->m, pivots, X, &j->m, j->info);
}

static const char *vectors_wanted(const job *j)
{
    return j->options & TY_VECTORS ? "V" : "N";
}

static void eigh(job *j)
{
    int n = j->n, integer_count = 3 + 5 * n, real_count = j->options & TY_VECTORS ? 1 + 5 * n + 2 * n * n : n;
    int *integers = take(j, integer_count, sizeof(int));
    const char *triangle = j->options & TY_UPPER ? "U" : "L";
    if (j->type < TY_C) {
        LAPACK(TY_HEEVD, vectors_wanted(j), triangle, &n, X, &n, VALUES, WORKSPACE, integers, &integer_count,
               j->info);
        return;
    }
    void *reals = take_reals(j, real_count);
    LAPACK(TY_HEEVD, vectors_wanted(j), triangle, &n, X, &n, VALUES, WORKSPACE, reals, &real_count, integers,
           &integer_count, j->info);
}

static void eig(job *j)
{
    int n = j->n;
    void *vectors = item(j, TY_LINALG_RIGHT);
    if (j->type < TY_C) {
        char *imaginary = (char *)VALUES + (size_t)n * ty_lapack_size(j->type);
        LAPACK(TY_GEEV, "N", vectors_wanted(j), &n, X, &n, VALUES, imaginary, NULL, &n, vectors, &n,
               WORKSPACE, j->info);
        return;
    }
    void *reals = take_reals(j, 2L * n);
    LAPACK(TY_GEEV, "N", vectors_wanted(j), &n, X, &n, VALUES, NULL, &n, vectors, &n, WORKSPACE, reals,
           j->info);
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define ADJOINT(name, T) \
    static void name(T *to, const T *from, int64_t rows, int64_t columns, int parts) \
    { \
        for (int64_t column = 0; column < columns; column++) \
            for (int64_t row = 0; row < rows; row++, to += parts) { \
                const T *x = from + (row * columns + column) * parts; \
                to[0] = x[0]; \
                if (parts == 2) \
                    to[1] = -x[1]; \
            } \
    }
// NOLINTEND(bugprone-macro-parentheses)

ADJOINT(adjoint_of_floats, float)
ADJOINT(adjoint_of_doubles, double)

static void svd(job *j)
{
    bool has_vectors = j->options & TY_VECTORS;
    int64_t k = j->k, longer = TY_MAX(j->m, j->n);
    int rows = has_vectors ? (int)j->task->operand[TY_LINALG_RIGHT].size[2] : 1;
    const char *mode = !has_vectors ? "N" : rows == j->task->operand[TY_LINALG_LEFT].size[2] ? "S" : "A";
    void *u = item(j, TY_LINALG_LEFT), *vh = take(j, (int64_t)rows * j->n, ty_lapack_size(j->type));
    int *integers = take(j, 8 * k, sizeof(int));
    if (j->type < TY_C) {
        LAPACK(TY_GESDD, mode, &j->m, &j->n, X, &j->m, VALUES, u, &j->m, vh, &rows, WORKSPACE, integers,
               j->info);
    } else {
        void *reals = take_reals(j, has_vectors ? k * TY_MAX(5 * k + 7, 2 * (longer + k) + 1) : 7 * k);
        LAPACK(TY_GESDD, mode, &j->m, &j->n, X, &j->m, VALUES, u, &j->m, vh, &rows, WORKSPACE, reals,
               integers, j->info);
    }
    if (j->work && has_vectors && j->type % 2 == TY_S)
        adjoint_of_floats(item(j, TY_LINALG_RIGHT), vh, j->n, rows, j->type == TY_C ? 2 : 1);
    else if (j->work && has_vectors)
        adjoint_of_doubles(item(j, TY_LINALG_RIGHT), vh, j->n, rows, j->type == TY_Z ? 2 : 1);
}

static void repeated_squaring(job *j)
{
    ty_submatrix x = matrix(j, TY_LINALG_MATRIX), square = x;
    size_t bytes = (size_t)j->n * (size_t)j->n * ty_lapack_size(j->type);
    square.data = take(j, 1, bytes);
    for (int times = j->work ? *(const int32_t *)item(j, TY_LINALG_INTEGERS) : 0; times > 0; times--) {
        ty_multiply_submatrices(square, 1, x, x, 0);
        memcpy(x.data, square.data, bytes);
    }
}

static const struct {
    void (*run)(job *);
    double nanoseconds; /* for each of m * n * k */
} routines[TY_LINALG_ROUTINES] = {[TY_TRIANGULAR_SOLVE] = {triangular_solve, 0.05},
                                  [TY_CHOLESKY] = {cholesky, 0.02},
                                  [TY_LU] = {lu, 0.04},
                                  [TY_PERMUTATION] = {permutation, 0},
                                  [TY_QR] = {qr, 0.1},
                                  [TY_LDL] = {ldl, 0.05},
                                  [TY_LDL_SOLVE] = {ldl_solve, 0.3},
                                  [TY_EIGH] = {eigh, 0.3},
                                  [TY_EIG] = {eig, 1},
                                  [TY_SVD] = {svd, 0.5},
                                  [TY_REPEATED_SQUARING] = {repeated_squaring, 0.1}};

typedef struct {
    job first;
    size_t work_bytes; /* of each worker */
} batch;

static void run_share(void *context, int worker, int workers)
{
    const batch *b = context;
    job j = b->first;
    int64_t count = j.task->operand[TY_LINALG_MATRIX].size[0],
            end = ty_share_start(count, worker + 1, workers);
    j.work += (size_t)worker * b->work_bytes;
    for (j.index = ty_share_start(count, worker, workers); j.index < end; j.index++) {
        j.info = item(&j, TY_LINALG_INFO);
        j.work_used = 0;
        routines[j.task->as.linalg.routine].run(&j);
    }
}

/* LAPACK's threads meet at many barriers, so they pay only for much work. */
#define LEAST_THREAD_NANOSECONDS 4e6

ty_status ty_cpu_linalg(const ty_task *task, ty_execution *execution)
{
    TY_TRY(ty_lapack_open());
    const int64_t *size = task->operand[TY_LINALG_MATRIX].size;
    int routine = task->as.linalg.routine, m = (int)size[1], n = routine == TY_PERMUTATION ? 1 : (int)size[2],
        info = 0;
    job j = {
        task,         task->as.linalg.options, ty_lapack_type_of(task), m, n, TY_MIN(m, n), 1, .length = -1,
        .info = &info};
    routines[routine].run(&j);
    /* A float32 may have rounded it down. */
    double length = 1 + (j.type % 2 == TY_S ? j.wanted.single[0] * (1 + 1e-6) : j.wanted.wide[0]);
    if (length > INT32_MAX)
        return ty_fail(TY_ERR_UNSUPPORTED, "a matrix of %d by %d needs more workspace than LAPACK can count",
                       m, n);
    j.length = (int)length;
    take(&j, j.length, ty_lapack_size(j.type));

    int depth = task->operand[TY_LINALG_FACTOR].kind == TY_MEMORY ? m : j.k;
    double nanoseconds = 100 + (routines[routine].nanoseconds * depth + 5) * m * n;
    int workers = ty_workers_for(size[0], nanoseconds);
    int threads = (int)TY_MIN(ty_cpu_threads(), nanoseconds / LEAST_THREAD_NANOSECONDS);
    if (threads > 2 * workers)
        workers = 1;
    j.threads = workers == 1 ? threads : 1;
    TY_TRY(ty_scratch(execution, (size_t)workers * j.work_used, (void **)&j.work));
    ty_parallel_shares(workers, run_share, &(batch){j, j.work_used});
    return TY_OK;
}
