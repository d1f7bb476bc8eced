/* cuBLASLt is column-major, so it is asked for the transposed result: its A is our b, and its B our a. */
#include "cuda/blas/cublaslt.h"

#include "backend/match.h"
#include "backend/matmul.h"
#include "base/hash.h"
#include "cuda/abi/cublaslt.h"
#include "cuda/cache.h"
#include "cuda/operands.h"
#include "cuda/tune.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { RECORD_FORMAT = 1, TRIES = 8, MOST_WORKSPACE = 32 << 20 };
/* Summing a's rows inside the matmul saves a launch but slows the matmul: it pays up to this many elements.
 */
enum { MOST_SUMMED = 1 << 20 };
enum { MOST_LENDERS = 4, FEW_WAVES = 4 };

static struct {
    TY_CUBLASLT_CALLS(TY_CUDA_POINTER)
} lt;

static ty_cuda_version read_version(void)
{
    return ty_cuda_version_from((int)lt.cublasLtGetVersion());
}

ty_cuda_library ty_cublaslt_library = {.title = "cuBLASLt",
                                       .files = {{"libcublasLt.so.13", 13}, {"libcublasLt.so.12", 12}},
                                       .remedy = "pip install nvidia-cublas (nvidia-cublas-cu12 for CUDA 12)",
                                       .symbols = TY_CUBLASLT_CALLS(TY_CUDA_SYMBOL),
                                       .table = &lt,
                                       .read_version = read_version,
                                       .oldest = {12, 0, 0}};

static ty_status check(cublasStatus_t status, const char *call)
{
    if (status == CUBLAS_STATUS_SUCCESS)
        return TY_OK;
    return ty_fail(TY_ERR_LIBRARY, "cuBLASLt failed in %s: %s: %s", call, lt.cublasLtGetStatusName(status),
                   lt.cublasLtGetStatusString(status));
}

#define LT(call, ...) check(lt.call(__VA_ARGS__), #call)

/* One for each GPU: threads and streams may share it. */
static ty_status get_handle(ty_device *device, cublasLtHandle_t *handle)
{
    static cublasLtHandle_t handles[TY_MAX_DEVICES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    cublasLtHandle_t created = handles[device->slot];
    ty_status status = TY_OK;
    if (!created && lt.cublasLtCreate(&created) != CUBLAS_STATUS_SUCCESS) {
        ty_empty_cache(device); /* it needs device memory of its own */
        status = LT(cublasLtCreate, &created);
    }
    *handle = handles[device->slot] = status ? NULL : created;
    pthread_mutex_unlock(&lock);
    return status;
}

/* ---- Problems, in cuBLASLt's terms ---- */

enum { A, B, D, MATRICES };

typedef struct {
    int64_t type, rows, columns, leading, batch_stride, transposed, alignment;
} matrix;

/* It has no padding, and so serves as a key. */
typedef struct {
    int64_t device_slot; /* in memory only */
    int64_t format, version;
    matrix matrix[MATRICES];
    int64_t batch, compute, epilogue, deterministic;
} problem;

/* What the library writes as its D, and the operands that its epilogues read or write as a vector and a
 * matrix. */
static const ty_operand *result_of(const ty_task *task)
{
    return task->as.matmul.epilogue ? ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS).at
                                    : &task->operand[TY_MATMUL_OUT];
}

static const ty_operand *epilogue_vector(const ty_task *task)
{
    return ty_matmul_operand(task, ty_matmul_has(task, TY_MATMUL_A_SUMS) ? TY_MATMUL_A_SUMS : TY_MATMUL_BIAS);
}

static const ty_operand *epilogue_matrix(const ty_task *task)
{
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS);
    return inputs.count ? inputs.at : ty_matmul_operand(task, TY_MATMUL_OUT);
}

static bool is_like_out(const ty_operand *x, ty_dtype dtype)
{
    return x->kind == TY_MEMORY && x->dtype == dtype && x->stride[1] == 1 && x->stride[0] == x->size[1];
}

/* The library's epilogue that does what the task's program does, or 0. Its ReLU drops NaN, so is of no use.
 */
static int recognise_epilogue(const ty_task *task)
{
    const ty_program *program = task->as.matmul.epilogue;
    const ty_instruction *store = &program->code[program->count - 1];
    const ty_operand *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    ty_dtype dtype = task->operand[TY_MATMUL_A].dtype;
    /* Its tanh is an approximation, fit only for matmuls that are rounded anyway. */
    bool rounded = ty_is_half(dtype) || (dtype == TY_FLOAT32 && task->as.matmul.tf32);
    bool has_matrix = epilogue_matrix(task)->kind != TY_ABSENT;
    if (!rounded || out->dtype != dtype || out->size[0] != 1 || ty_matmul_has(task, TY_MATMUL_ADDEND) ||
        program->output_count != 1 || store->opcode != TY_STORE || !is_like_out(result_of(task), dtype) ||
        (has_matrix && out->size[2] % 8 != 0)) /* as its manual demands */
        return 0;
    if (program->input_count == 1 && ty_computes(program, store->a, "x", TY_GELU_TANH))
        return has_matrix ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
    bool is_grad = program->input_count == 2 && out->kind == TY_ABSENT &&
                   !ty_matmul_has(task, TY_MATMUL_BIAS) && is_like_out(epilogue_matrix(task), dtype) &&
                   ty_computes(program, store->a, "g x", TY_GELU_TANH "; " TY_GELU_TANH_GRAD);
    return is_grad ? CUBLASLT_EPILOGUE_DGELU : 0;
}

/* 0 if there is none, or none that is both right and worth it. */
static int choose_epilogue(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    const ty_matmul_parameters *how = &task->as.matmul;
    int bias = ty_matmul_has(task, TY_MATMUL_BIAS) ? CUBLASLT_EPILOGUE_BIAS : 0;
    if (how->prologue || how->further_factors || ty_matmul_has(task, TY_MATMUL_MOMENTS))
        return 0;
    if (ty_matmul_has(task, TY_MATMUL_A_SUMS)) {
        bool simple = !how->epilogue && !bias && out->size[0] == 1 && how->alpha == 1 &&
                      epilogue_vector(task)->dtype == out->dtype;
        return simple && a->size[1] * a->size[2] <= MOST_SUMMED ? CUBLASLT_EPILOGUE_BGRADB : 0;
    }
    if (!how->epilogue)
        return !bias ? CUBLASLT_EPILOGUE_DEFAULT : out->dtype == a->dtype ? bias : 0;
    int recognised = recognise_epilogue(task);
    return recognised ? recognised | bias : 0;
}

static matrix transpose_of(const ty_operand *x, int64_t batch)
{
    static const int types[TY_DTYPE_COUNT] = {[TY_FLOAT16] = CUDA_R_16F,
                                              [TY_BFLOAT16] = CUDA_R_16BF,
                                              [TY_FLOAT32] = CUDA_R_32F,
                                              [TY_FLOAT64] = CUDA_R_64F};
    bool row_major =
        (x->stride[2] == 1 || x->size[2] == 1) && (x->stride[1] >= x->size[2] || x->size[1] == 1);
    int inner = row_major ? 2 : 1, outer = 3 - inner;
    return (matrix){.type = types[x->dtype],
                    .rows = x->size[inner],
                    .columns = x->size[outer],
                    .leading = x->size[outer] == 1 ? x->size[inner] : x->stride[outer],
                    .batch_stride = batch > 1 && x->size[0] > 1 ? x->stride[0] : 0,
                    .transposed = !row_major,
                    .alignment = ty_cuda_alignment(x)};
}

static problem describe(const ty_task *task)
{
    const ty_operand *operand = task->operand;
    ty_dtype dtype = operand[TY_MATMUL_A].dtype;
    const ty_operand *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    int64_t batch = out->size[0];
    problem p = {.device_slot = task->device->slot,
                 .format = RECORD_FORMAT,
                 .version = (int64_t)lt.cublasLtGetVersion(),
                 .matrix = {transpose_of(&operand[TY_MATMUL_B], batch),
                            transpose_of(&operand[TY_MATMUL_A], batch), transpose_of(out, batch)},
                 .batch = batch,
                 .compute = dtype == TY_FLOAT64                           ? CUBLAS_COMPUTE_64F
                            : dtype == TY_FLOAT32 && task->as.matmul.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                          : CUBLAS_COMPUTE_32F,
                 .epilogue = choose_epilogue(task),
                 .deterministic = ty_settings.deterministic};
    for (int i = TY_MATMUL_BIAS; i < task->input_count + task->output_count; i++)
        p.matrix[D].alignment = TY_MIN(p.matrix[D].alignment, ty_cuda_alignment(&operand[i]));
    return p;
}

/* ---- Plans ---- */

typedef struct {
    problem problem;
    cublasLtHandle_t handle;
    cublasLtMatrixLayout_t layout[MATRICES];
    bool supported, has_borrowed;
    cublasLtMatmulHeuristicResult_t borrowed; /* from a problem of like sizes, for runs whose sizes vary */
    pthread_mutex_t lock; /* over the rest: each call writes its addresses into the description */
    cublasLtMatmulDesc_t description;
    cublasLtMatmulHeuristicResult_t algorithm;
    bool has_own;
    atomic_bool timed;
} plan;

#define DESCRIBE(plan, name, type, value) \
    LT(cublasLtMatmulDescSetAttribute, (plan)->description, CUBLASLT_MATMUL_DESC_##name, \
       (const void *)&(type){value}, sizeof(type))

static ty_status make_descriptors(plan *made)
{
    const problem *p = &made->problem;
    TY_TRY(LT(cublasLtMatmulDescCreate, &made->description, (int)p->compute,
              p->compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F));
    TY_TRY(DESCRIBE(made, TRANSA, int32_t, (int32_t)p->matrix[A].transposed));
    TY_TRY(DESCRIBE(made, TRANSB, int32_t, (int32_t)p->matrix[B].transposed));
    TY_TRY(DESCRIBE(made, EPILOGUE, uint32_t, (uint32_t)p->epilogue));
    TY_TRY(DESCRIBE(made, EPILOGUE_AUX_LD, int64_t, p->matrix[D].leading));
    for (int i = 0; i < MATRICES; i++) {
        const matrix *x = &p->matrix[i];
        TY_TRY(LT(cublasLtMatrixLayoutCreate, &made->layout[i], (int)x->type, (uint64_t)x->rows,
                  (uint64_t)x->columns, x->leading));
        TY_TRY(LT(cublasLtMatrixLayoutSetAttribute, made->layout[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                  &(int32_t){(int32_t)p->batch}, sizeof(int32_t)));
        TY_TRY(LT(cublasLtMatrixLayoutSetAttribute, made->layout[i],
                  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &x->batch_stride, sizeof(int64_t)));
    }
    return TY_OK;
}

static void free_plan(plan *unwanted)
{
    if (unwanted->description)
        lt.cublasLtMatmulDescDestroy(unwanted->description);
    for (int i = 0; i < MATRICES && unwanted->layout[i]; i++)
        lt.cublasLtMatrixLayoutDestroy(unwanted->layout[i]);
    free(unwanted);
}

static ty_status bind_epilogue(plan *p, void *vector, void *auxiliary)
{
    if (p->problem.epilogue == CUBLASLT_EPILOGUE_DEFAULT)
        return TY_OK;
    TY_TRY(DESCRIBE(p, BIAS_POINTER, void *, vector));
    return DESCRIBE(p, EPILOGUE_AUX_POINTER, void *, auxiliary);
}

static ty_status set_preferences(cublasLtMatmulPreference_t preference, const problem *p, uint64_t workspace)
{
#define PREFER(name, type, value) \
    LT(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_##name, \
       &(type){(type)(value)}, sizeof(type))
    TY_TRY(PREFER(MAX_WORKSPACE_BYTES, uint64_t, workspace));
    if (p->matrix[D].type == CUDA_R_16F ||
        p->matrix[D].type == CUDA_R_16BF) /* partial sums stay in float32 */
        TY_TRY(PREFER(REDUCTION_SCHEME_MASK, uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    TY_TRY(PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, p->matrix[A].alignment));
    TY_TRY(PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, p->matrix[B].alignment));
    TY_TRY(PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, p->matrix[D].alignment));
    return PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, p->matrix[D].alignment);
}

/* The library looks at how the epilogue's addresses are aligned, and a task being recorded has none. */
static ty_status bind_aligned_epilogue(plan *p)
{
    void *aligned = (void *)(uintptr_t)(256 + p->problem.matrix[D].alignment);
    return bind_epilogue(p, aligned, aligned);
}

/* The heuristic's algorithms, likeliest first. Returns how many. */
static int list_algorithms(plan *p, uint64_t workspace, int most, cublasLtMatmulHeuristicResult_t *found)
{
    cublasLtMatmulPreference_t preference;
    int count = 0;
    if (bind_aligned_epilogue(p) || LT(cublasLtMatmulPreferenceCreate, &preference))
        return 0;
    if (set_preferences(preference, &p->problem, workspace) == TY_OK) {
        cublasStatus_t status =
            lt.cublasLtMatmulAlgoGetHeuristic(p->handle, p->description, p->layout[A], p->layout[B],
                                              p->layout[D], p->layout[D], preference, most, found, &count);
        if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE)
            check(status, "cublasLtMatmulAlgoGetHeuristic");
        count = status ? 0 : count;
    }
    lt.cublasLtMatmulPreferenceDestroy(preference);
    return count;
}

/* ---- Borrowing ---- */

/* The heuristic has another kernel for nearly every size, and each takes milliseconds to load. So runs whose
 * sizes vary share its first answers for each class of problems. */
static ty_table lenders = TY_TABLE_INIT;

/* A size's octave, and how it is aligned. */
static int64_t class_of_size(int64_t size, int64_t most_aligned)
{
    int64_t aligned = size | most_aligned;
    return size ? (int64_t)__builtin_clzll((uint64_t)size) << 8 | (aligned & -aligned) : 0;
}

typedef struct {
    problem like;
    int64_t lender; /* a class has another for the sizes that the earlier ones do not suit */
} problem_class;

static problem_class class_of(const problem *p)
{
    problem_class class = {*p};
    for (matrix *x = class.like.matrix; x < class.like.matrix + MATRICES; x++) {
        x->rows = class_of_size(x->rows, 16), x->columns = class_of_size(x->columns, 1);
        x->leading = class_of_size(x->leading, 16), x->batch_stride = class_of_size(x->batch_stride, 16);
    }
    return class;
}

/* Not if the blocks would need one more wave than the lender's. */
static bool borrow(plan *p, const cublasLtMatmulHeuristicResult_t *lent)
{
    p->has_borrowed =
        !bind_aligned_epilogue(p) &&
        lt.cublasLtMatmulAlgoCheck(p->handle, p->description, p->layout[A], p->layout[B], p->layout[D],
                                   p->layout[D], &lent->algo, &p->borrowed) == CUBLAS_STATUS_SUCCESS &&
        p->borrowed.workspaceSize <= MOST_WORKSPACE &&
        (lent->wavesCount > FEW_WAVES || p->borrowed.wavesCount <= ceilf(lent->wavesCount));
    p->borrowed.algo = lent->algo;
    return p->has_borrowed;
}

/* False if the library has none. */
static bool find_algorithm(plan *p)
{
    problem_class class = class_of(&p->problem);
    for (const void *lent; (lent = ty_table_get(&lenders, &class, sizeof class)); class.lender++)
        if (borrow(p, lent))
            return true;
    p->has_own = list_algorithms(p, MOST_WORKSPACE, 1, &p->algorithm) > 0;
    void *copy = p->has_own && class.lender < MOST_LENDERS ? ty_calloc(1, sizeof p->algorithm) : NULL;
    if (copy && ty_table_put(&lenders, &class, sizeof class,
                             memcpy(copy, &p->algorithm, sizeof p->algorithm)) != copy)
        free(copy);
    return p->has_own;
}

/* NULL on failure. */
static plan *find_plan(const ty_task *task)
{
    static ty_table plans = TY_TABLE_INIT;
    if (ty_cuda_load(&ty_cublaslt_library) || ty_cuda_enter(task->device))
        return NULL;
    problem wanted = describe(task);
    plan *known = ty_table_get(&plans, &wanted, sizeof wanted);
    plan *made = known ? NULL : ty_calloc(1, sizeof *made);
    if (!made)
        return known;
    made->problem = wanted;
    pthread_mutex_init(&made->lock, NULL);
    if (wanted.epilogue && wanted.batch <= INT32_MAX && !get_handle(task->device, &made->handle) &&
        !make_descriptors(made))
        made->supported = find_algorithm(made);
    known = ty_failure() ? NULL : ty_table_put(&plans, &wanted, sizeof wanted, made);
    if (known != made)
        free_plan(made);
    return known;
}

/* ---- Running ---- */

static ty_status multiply(plan *p, const cublasLtMatmulHeuristicResult_t *algorithm, const ty_task *task,
                          ty_execution *execution)
{
    void *workspace = NULL;
    if (algorithm->workspaceSize)
        TY_TRY(ty_scratch(execution, algorithm->workspaceSize, &workspace));
    if (execution->warm_up)
        return TY_OK;

    const ty_operand *operand = task->operand;
    bool adds = ty_has_operand(task, TY_MATMUL_ADDEND), wide = p->problem.compute == CUBLAS_COMPUTE_64F;
    double alpha = task->as.matmul.alpha, beta = adds ? task->as.matmul.beta : 0;
    float narrow_alpha = (float)alpha, narrow_beta = (float)beta;
    pthread_mutex_lock(&p->lock);
    /* Given an auxiliary matrix that a bias does not need, the library's float32 kernels return NaN. */
    void *auxiliary = task->as.matmul.epilogue ? ty_operand_data(epilogue_matrix(task)) : NULL;
    ty_status status = bind_epilogue(p, ty_operand_data(epilogue_vector(task)), auxiliary);
    if (status == TY_OK)
        status = LT(cublasLtMatmul, p->handle, p->description, wide ? (void *)&alpha : &narrow_alpha,
                    ty_operand_data(&operand[TY_MATMUL_B]), p->layout[A],
                    ty_operand_data(&operand[TY_MATMUL_A]), p->layout[B], wide ? (void *)&beta : &narrow_beta,
                    ty_operand_data(adds ? &operand[TY_MATMUL_ADDEND] : result_of(task)), p->layout[D],
                    ty_operand_data(result_of(task)), p->layout[D], &algorithm->algo, workspace,
                    algorithm->workspaceSize, ty_cuda_stream(execution));
    pthread_mutex_unlock(&p->lock);
    return status;
}

typedef struct {
    plan *plan;
    cublasLtMatmulHeuristicResult_t found[TRIES];
} contest;

static ty_status run_candidate(const ty_task *task, ty_execution *execution, int candidate, void *context)
{
    contest *c = context;
    return multiply(c->plan, &c->found[candidate], task, execution);
}

static void choose_fastest(plan *p, const ty_task *task, const ty_execution *execution)
{
    ty_cache_key key = {task->device, "cublaslt", &p->problem.format,
                        sizeof p->problem - offsetof(problem, format)};
    size_t bytes = 0;
    void *saved = ty_cache_read(&key, &bytes);
    contest c = {p};
    int best = 0, count = bytes == sizeof *c.found;
    if (count) {
        memcpy(c.found, saved, bytes);
    } else {
        pthread_mutex_lock(&p->lock);
        count = list_algorithms(p, MOST_WORKSPACE, TRIES, c.found);
        pthread_mutex_unlock(&p->lock);
        best = ty_cuda_fastest(task, execution, count, run_candidate, &c);
        if (best >= 0)
            ty_cache_write(&key, &c.found[best], sizeof *c.found);
    }
    free(saved);
    pthread_mutex_lock(&p->lock);
    p->algorithm = best >= 0 ? c.found[best] : p->algorithm;
    p->has_own |= best >= 0;
    pthread_mutex_unlock(&p->lock);
}

bool ty_cublaslt_supports(const ty_task *task)
{
    const plan *p = choose_epilogue(task) ? find_plan(task) : NULL;
    return p && p->supported;
}

ty_status ty_cublaslt_run(const ty_task *task, ty_execution *execution)
{
    plan *p = find_plan(task);
    if (!p)
        return ty_failure();
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    if (!p->supported)
        return ty_fail(
            TY_ERR_UNSUPPORTED,
            "cuBLASLt has no algorithm for %s%s times %s on this GPU; try another dtype or smaller pieces",
            ty_dtype_name(a->dtype), ty_format_shape(a->size, 3).text, ty_format_shape(b->size, 3).text);
    if (ty_specialises(execution) && !p->problem.deterministic && !atomic_exchange(&p->timed, true))
        choose_fastest(p, task, execution);
    TY_TRY(ty_failure());

    pthread_mutex_lock(&p->lock);
    bool borrows = p->has_borrowed && execution->sizes_vary;
    if (!borrows && !p->has_own)
        p->has_own = list_algorithms(p, MOST_WORKSPACE, 1, &p->algorithm) > 0;
    cublasLtMatmulHeuristicResult_t algorithm = borrows || !p->has_own ? p->borrowed : p->algorithm;
    pthread_mutex_unlock(&p->lock);
    TY_TRY(ty_failure());
    return multiply(p, &algorithm, task, execution);
}
