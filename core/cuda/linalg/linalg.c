/* Each routine takes a whole batch in one call or kernel where that is faster, and else matrix by matrix. */
#include "backend/linalg.h"

#include "cuda/kernels/linalg.h"
#include "cuda/launch.h"
#include "cuda/linalg/libraries.h"

#include <limits.h>
#include <stdlib.h>

#define MOST_IN_A_CALL 65535 /* some batched routines fail beyond the limit of a grid's second dimension */
#define LARGEST_OWN_SQUARE 96
#define QR_ELEMENTS_FOR_EACH 32768
#define THREADS 128

typedef struct {
    const ty_task *task;
    ty_execution *execution;
    unsigned options;
    ty_lapack_type type;
    int data_type, real_type; /* as the libraries number them */
    int m, n;
    int64_t first; /* the part of the batch in hand */
    int count;
    cublasHandle_t blas;
    cusolverDnHandle_t solver;
    void *work, *host_work;
    size_t work_bytes, host_bytes;
    size_t work_capacity, host_capacity; /* the parts of a batch share one workspace */
} job;

static void *item(const job *j, int operand, int index)
{
    return ty_batch_item(j->task, operand, j->first + index);
}

#define X(i) item(j, TY_LINALG_MATRIX, i)
#define VALUES(i) item(j, TY_LINALG_VALUES, i)
#define INFO(i) ((int *)item(j, TY_LINALG_INFO, i))

#define OF_TYPE(library, prefix, name) \
    (j->type == TY_S   ? (library).prefix##S##name \
     : j->type == TY_D ? (library).prefix##D##name \
     : j->type == TY_C ? (library).prefix##C##name \
                       : (library).prefix##Z##name)
#define BLAS(name, ...) \
    ty_solver_check(OF_TYPE(ty_cublas, cublas, name)(j->blas, __VA_ARGS__), "cuBLAS's " #name)
#define SOLVER(name, ...) \
    ty_solver_check(OF_TYPE(ty_cusolver, cusolverDn, name)(j->solver, __VA_ARGS__), "cuSOLVER's " #name)
#define GENERIC(name, ...) \
    ty_solver_check(ty_cusolver.cusolverDnX##name(j->solver, __VA_ARGS__), "cuSOLVER's " #name)

/* A warm-up ends here: it has asked for all its scratch. */
#define FOR_EACH_MATRIX(i) for (int i = 0; !j->execution->warm_up && i < j->count; i++)

/* Runs one of cuSOLVER's generic routines on each matrix `i`, which its arguments may use. */
#define RUN_GENERIC(name, ...) \
    do { \
        int i = 0; \
        TY_TRY(ty_cusolver_handle(j->execution, &j->solver)); \
        TY_TRY(GENERIC(name##_bufferSize, __VA_ARGS__, &j->work_bytes, &j->host_bytes)); \
        TY_TRY(take_workspace(j)); \
        for (; !j->execution->warm_up && i < j->count; i++) \
            TY_TRY( \
                GENERIC(name, __VA_ARGS__, j->work, j->work_bytes, j->host_work, j->host_bytes, INFO(i))); \
    } while (0)

static void release_host_work(const job *j)
{
    if (j->host_work && !j->execution->warm_up) /* queued copies may still read it */
        ty_cu.cuStreamSynchronize(ty_cuda_stream(j->execution));
    free(j->host_work);
}

static ty_status take_workspace(job *j)
{
    if (j->host_bytes > j->host_capacity) {
        release_host_work(j);
        j->host_work = ty_calloc(1, j->host_capacity = j->host_bytes);
    }
    j->execution->waits |= j->host_bytes > 0; /* a capture would keep its address */
    if (j->work_capacity && j->work_bytes <= j->work_capacity)
        return ty_failure();
    j->work_capacity = j->work_bytes;
    TY_TRY(ty_failure());
    return ty_scratch(j->execution, j->work_bytes, &j->work);
}

static ty_status take_work_elements(job *j, int64_t count)
{
    j->work_bytes = (size_t)count * ty_lapack_size(j->type);
    return take_workspace(j);
}

static ty_status take_elements(job *j, int64_t count, void **out)
{
    return ty_scratch(j->execution, (size_t)count * ty_lapack_size(j->type), out);
}

/* For a kernel of linalg.cu that takes numbers. */
static ty_status launch(const job *j, const ty_cuda_source *source, ty_cuda_grid grid, const void *arguments)
{
    const int64_t defines[] = {j->task->operand[TY_LINALG_MATRIX].dtype, j->type >= TY_C ? 2 : 1};
    return ty_cuda_launch(j->execution, source, defines, &grid, arguments);
}

/* For a block that takes a whole matrix. */
static int threads_for(const job *j)
{
    return j->m * j->n <= 64 ? 32 : j->m * j->n <= 1024 ? 256 : 1024;
}

/* The addresses of the matrices of two operands, as two lists in device memory. */
static ty_status list_addresses(const job *j, int first, int second, char **lists[2])
{
    static const ty_cuda_source source = {"linalg.cu", "list_addresses"};
    ty_address_arguments a = {.count = j->count};
    TY_TRY(ty_scratch(j->execution, 2 * (size_t)j->count * sizeof(char *), (void **)&a.addresses));
    for (int list = 0; list < 2; list++) {
        const ty_operand *x = &j->task->operand[list ? second : first];
        a.first[list] = item(j, list ? second : first, 0);
        a.step[list] = x->stride[0] * (int64_t)ty_dtype_size(x->dtype);
        lists[list] = a.addresses + (ptrdiff_t)list * j->count;
    }
    return ty_cuda_launch(j->execution, &source, NULL,
                          &(ty_cuda_grid){{ty_ceil_div(j->count, THREADS)}, THREADS}, &a);
}

/* A batched call gives each matrix a small part of the GPU, so it pays only where they are many for their
 * size, or `enough` for any size. The numbers were measured on an H200. */
static bool suits_batching(const job *j, int rows_for_each, int enough)
{
    return j->count >= TY_MAX(2, TY_MIN(j->m / rows_for_each, enough));
}

/* ---- Solving ---- */

/* The libraries are column-major, so a row-major x is solved for from the right, as its transpose. */
static ty_status triangular_solve(job *j)
{
    const ty_task *task = j->task;
    bool from_right = ty_lapack_stride(task, TY_LINALG_MATRIX, 1) != 1;
    bool is_row_major = ty_lapack_stride(task, TY_LINALG_FACTOR, 1) != 1;
    int side = from_right ? CUBLAS_SIDE_RIGHT : CUBLAS_SIDE_LEFT;
    int fill = (j->options & TY_UPPER) != is_row_major ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER;
    int op = is_row_major != from_right ? CUBLAS_OP_T : CUBLAS_OP_N;
    int diagonal = j->options & TY_UNIT_DIAGONAL ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT;
    int leading = (int)TY_MAX(ty_lapack_stride(task, TY_LINALG_FACTOR, is_row_major ? 1 : 2), j->m);
    int rows = from_right ? j->n : j->m, columns = from_right ? j->m : j->n;
    const void *one = ty_lapack_one(j->type);
    TY_TRY(ty_cublas_handle(j->execution, &j->blas));
    if (suits_batching(j, 32, j->n < 16 ? 8 : 2)) {
        char **lists[2];
        TY_TRY(list_addresses(j, TY_LINALG_FACTOR, TY_LINALG_MATRIX, lists));
        return j->execution->warm_up ? TY_OK
                                     : BLAS(trsmBatched, side, fill, op, diagonal, rows, columns, one,
                                            lists[0], leading, lists[1], rows, j->count);
    }
    FOR_EACH_MATRIX(i)
    TY_TRY(BLAS(trsm_v2, side, fill, op, diagonal, rows, columns, one, item(j, TY_LINALG_FACTOR, i), leading,
                X(i), rows));
    return TY_OK;
}

static ty_status ldl_solve(job *j)
{
    static const ty_cuda_source source = {"linalg.cu", "solve_ldl", "DTYPE PARTS"};
    ty_ldl_arguments a = {item(j, TY_LINALG_FACTOR, 0), item(j, TY_LINALG_INTEGERS, 0), j->m,
                          (j->options & TY_HERMITIAN) != 0, X(0)};
    return launch(j, &source, (ty_cuda_grid){{j->n, j->count}, THREADS}, &a);
}

static ty_status permutation(job *j)
{
    static const ty_cuda_source source = {"linalg.cu", "follow_swaps"};
    ty_permutation_arguments a = {item(j, TY_LINALG_INTEGERS, 0),
                                  X(0),
                                  j->count,
                                  (int)j->task->operand[TY_LINALG_INTEGERS].size[1],
                                  j->m,
                                  (j->options & TY_UNDO) != 0,
                                  (j->options & TY_FROM_ONE) != 0};
    return ty_cuda_launch(j->execution, &source, NULL,
                          &(ty_cuda_grid){{ty_ceil_div(a.count * a.length, THREADS)}, THREADS}, &a);
}

/* ---- Factoring ---- */

static ty_status cholesky(job *j)
{
    if (!suits_batching(j, 40, 5)) {
        RUN_GENERIC(potrf, NULL, CUBLAS_FILL_MODE_LOWER, j->n, j->data_type, X(i), j->n, j->data_type);
        return TY_OK;
    }
    char **lists[2];
    TY_TRY(ty_cusolver_handle(j->execution, &j->solver));
    TY_TRY(list_addresses(j, TY_LINALG_MATRIX, TY_LINALG_MATRIX, lists));
    return j->execution->warm_up
               ? TY_OK
               : SOLVER(potrfBatched, CUBLAS_FILL_MODE_LOWER, j->n, lists[0], j->n, INFO(0), j->count);
}

static ty_status lu(job *j)
{
    if (j->m == j->n && (j->m <= TY_SMALL_MATRIX || suits_batching(j, 48, INT_MAX))) {
        char **lists[2];
        TY_TRY(ty_cublas_handle(j->execution, &j->blas));
        TY_TRY(list_addresses(j, TY_LINALG_MATRIX, TY_LINALG_MATRIX, lists));
        return j->execution->warm_up ? TY_OK
                                     : BLAS(getrfBatched, j->n, lists[0], j->n, VALUES(0), INFO(0), j->count);
    }
    int length = 0;
    TY_TRY(ty_cusolver_handle(j->execution, &j->solver));
    TY_TRY(SOLVER(getrf_bufferSize, j->m, j->n, X(0), j->m, &length));
    TY_TRY(take_work_elements(j, length));
    FOR_EACH_MATRIX(i)
    TY_TRY(SOLVER(getrf, j->m, j->n, X(i), j->m, j->work, VALUES(i), INFO(i)));
    return TY_OK;
}

static ty_status qr(job *j)
{
    static const ty_cuda_source source = {"linalg.cu", "factor_qr", "DTYPE PARTS"};
    if (j->count >= j->m * j->n / QR_ELEMENTS_FOR_EACH)
        return launch(j, &source, (ty_cuda_grid){{j->count}, threads_for(j)},
                      &(ty_qr_arguments){X(0), VALUES(0), j->m, j->n});
    RUN_GENERIC(geqrf, NULL, j->m, j->n, j->data_type, X(i), j->m, j->data_type, VALUES(i), j->data_type);
    return TY_OK;
}

static ty_status ldl(job *j)
{
    static const ty_cuda_source pivot = {"linalg.cu", "pivot_ldl", "DTYPE PARTS"},
                                update = {"linalg.cu", "update_ldl", "DTYPE PARTS"};
    ty_ldl_arguments a = {X(0), VALUES(0), j->n, (j->options & TY_HERMITIAN) != 0, .info = INFO(0)};
    TY_TRY(ty_scratch(j->execution, (size_t)j->count * sizeof *a.widths, (void **)&a.widths));
    TY_TRY(take_elements(j, 2L * j->n * j->count, &a.kept));
    for (; a.column < j->n; a.column++) {
        TY_TRY(launch(j, &pivot, (ty_cuda_grid){{j->count}, THREADS}, &a));
        TY_TRY(launch(j, &update, (ty_cuda_grid){{j->n - a.column - 1, j->count}, THREADS}, &a));
    }
    return TY_OK;
}

/* ---- Iterating ---- */

static int mode_of(const job *j)
{
    return j->options & TY_VECTORS ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
}

static ty_status eigh(job *j)
{
    int fill = j->options & TY_UPPER ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER;
    j->execution->waits = true;
    if (!suits_batching(j, 100, INT_MAX)) {
        RUN_GENERIC(syevd, NULL, mode_of(j), fill, j->n, j->data_type, X(i), j->n, j->real_type, VALUES(i),
                    j->data_type);
        return TY_OK;
    }
#define ARGUMENTS \
    NULL, mode_of(j), fill, j->n, j->data_type, X(0), j->n, j->real_type, VALUES(0), j->data_type
    TY_TRY(ty_cusolver_handle(j->execution, &j->solver));
    TY_TRY(GENERIC(syevBatched_bufferSize, ARGUMENTS, &j->work_bytes, &j->host_bytes, j->count));
    TY_TRY(take_workspace(j));
    return j->execution->warm_up ? TY_OK
                                 : GENERIC(syevBatched, ARGUMENTS, j->work, j->work_bytes, j->host_work,
                                           j->host_bytes, INFO(0), j->count);
#undef ARGUMENTS
}

static ty_status eig(job *j)
{
    j->execution->waits = true;
    RUN_GENERIC(geev, NULL, CUSOLVER_EIG_MODE_NOVECTOR, mode_of(j), j->n, j->data_type, X(i), j->n,
                j->data_type, VALUES(i), j->data_type, NULL, 1, j->data_type, item(j, TY_LINALG_RIGHT, i),
                j->n, j->data_type);
    return TY_OK;
}

/* These routines want room for the vectors even where they give none. */
static ty_status jacobi_svd(job *j, gesvdjInfo_t settings)
{
    int m = j->m, n = j->n, length = 0;
    bool is_small = TY_MAX(m, n) <= TY_SMALL_MATRIX, has_vectors = j->options & TY_VECTORS;
    void *u = item(j, TY_LINALG_LEFT, 0), *v = item(j, TY_LINALG_RIGHT, 0);
    if (!has_vectors) {
        TY_TRY(take_elements(j, (int64_t)m * (is_small ? m * j->count : TY_MIN(m, n)), &u));
        TY_TRY(take_elements(j, (int64_t)n * (is_small ? n * j->count : TY_MIN(m, n)), &v));
    }
    if (is_small) {
        TY_TRY(SOLVER(gesvdjBatched_bufferSize, mode_of(j), m, n, X(0), m, VALUES(0), u, m, v, n, &length,
                      settings, j->count));
        TY_TRY(take_work_elements(j, length));
        return j->execution->warm_up ? TY_OK
                                     : SOLVER(gesvdjBatched, mode_of(j), m, n, X(0), m, VALUES(0), u, m, v, n,
                                              j->work, length, INFO(0), settings, j->count);
    }
    int is_thin =
        !has_vectors || j->task->operand[TY_LINALG_LEFT].size[2] == j->task->operand[TY_LINALG_RIGHT].size[2];
    TY_TRY(SOLVER(gesvdj_bufferSize, mode_of(j), is_thin, m, n, X(0), m, VALUES(0), u, m, v, n, &length,
                  settings));
    TY_TRY(take_work_elements(j, length));
    FOR_EACH_MATRIX(i)
    TY_TRY(SOLVER(gesvdj, mode_of(j), is_thin, m, n, X(i), m, VALUES(i),
                  has_vectors ? item(j, TY_LINALG_LEFT, i) : u, m,
                  has_vectors ? item(j, TY_LINALG_RIGHT, i) : v, n, j->work, length, INFO(i), settings));
    return TY_OK;
}

static ty_status svd(job *j)
{
    gesvdjInfo_t settings = NULL;
    j->execution->waits = true;
    TY_TRY(ty_cusolver_handle(j->execution, &j->solver));
    TY_TRY(ty_solver_check(ty_cusolver.cusolverDnCreateGesvdjInfo(&settings), "cusolverDnCreateGesvdjInfo"));
    ty_status status = jacobi_svd(j, settings);
    ty_cusolver.cusolverDnDestroyGesvdjInfo(settings);
    return status;
}

static ty_status square_small(job *j)
{
    static const ty_cuda_source source = {"linalg.cu", "square_repeatedly", "DTYPE PARTS"};
    ty_squaring_arguments a = {X(0), NULL, item(j, TY_LINALG_INTEGERS, 0), j->n};
    TY_TRY(take_elements(j, (int64_t)j->n * j->n * j->count, &a.spare));
    return launch(j, &source, (ty_cuda_grid){{j->count}, threads_for(j)}, &a);
}

static ty_status repeated_squaring(job *j)
{
    static const double zero[2];
    if (j->n <= LARGEST_OWN_SQUARE)
        return square_small(j);
    ty_execution *execution = j->execution;
    int n = j->n;
    execution->waits = true;
    TY_TRY(ty_cublas_handle(execution, &j->blas));
    TY_TRY(take_work_elements(j, (int64_t)n * n));
    FOR_EACH_MATRIX(i)
    {
        int32_t times = 0;
        TY_TRY(ty_cuda_driver.copy(execution->device, &times, item(j, TY_LINALG_INTEGERS, i), sizeof times,
                                   TY_TO_HOST, execution->stream));
        TY_TRY(TY_CU(cuStreamSynchronize, ty_cuda_stream(execution)));
        for (; times > 0; times--) {
            TY_TRY(BLAS(gemm_v2, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, ty_lapack_one(j->type), X(i), n, X(i), n,
                        zero, j->work, n));
            TY_TRY(ty_cuda_driver.copy(execution->device, X(i), j->work,
                                       (size_t)n * (size_t)n * ty_lapack_size(j->type), TY_BETWEEN_DEVICES,
                                       execution->stream));
        }
    }
    return TY_OK;
}

/* An eigenproblem takes 260 KiB of workspace, however small it is. A call's may be about 1/64 of the memory.
 */
static int64_t most_in_a_call(const ty_task *task, int64_t count)
{
    enum { FEW = 512 };
    ty_device_facts facts = {0};
    if (task->as.linalg.routine != TY_EIGH || count <= FEW)
        return MOST_IN_A_CALL;
    ty_cuda_driver.describe(task->device, &facts);
    return TY_MIN(TY_MAX((int64_t)(facts.total_bytes >> 24), FEW), MOST_IN_A_CALL);
}

ty_status ty_cuda_linalg(const ty_task *task, ty_execution *execution)
{
    static ty_status (*const routines[TY_LINALG_ROUTINES])(job *) = {[TY_TRIANGULAR_SOLVE] = triangular_solve,
                                                                     [TY_CHOLESKY] = cholesky,
                                                                     [TY_LU] = lu,
                                                                     [TY_PERMUTATION] = permutation,
                                                                     [TY_QR] = qr,
                                                                     [TY_LDL] = ldl,
                                                                     [TY_LDL_SOLVE] = ldl_solve,
                                                                     [TY_EIGH] = eigh,
                                                                     [TY_EIG] = eig,
                                                                     [TY_SVD] = svd,
                                                                     [TY_REPEATED_SQUARING] =
                                                                         repeated_squaring};
    static const int data_types[] = {CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F};
    const int64_t *size = task->operand[TY_LINALG_MATRIX].size;
    ty_lapack_type type = ty_lapack_type_of(task);
    job j = {task,         execution,   task->as.linalg.options, type, data_types[type], data_types[type % 2],
             (int)size[1], (int)size[2]};
    ty_status status = TY_OK;
    for (int64_t most = most_in_a_call(task, size[0]); !status && j.first < size[0]; j.first += j.count) {
        j.count = (int)TY_MIN(size[0] - j.first, most);
        status = routines[task->as.linalg.routine](&j);
    }
    release_host_work(&j);
    return status;
}
