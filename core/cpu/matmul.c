/* MATMUL. */
#include "backend/matmul.h"
#include "cpu/blas.h"
#include "cpu/half_gemm.h"
#include "cpu/kernels.h"
#include "cpu/loop_tile.h"
#include "cpu/parallel.h"
#include "cpu/simd/unpacked_matmuls.h"

#include <string.h>

/* ---- An epilogue, as a loop over parts of the result ---- */

typedef struct {
    ty_gemm_ending ending;
    ty_operand operand[TY_MAX_LOOP_OPERANDS]; /* the first is where the product goes */
    ty_task task;
    ty_loop_in_parts loop;
} epilogue;

static bool is_dense_floats(const ty_operand *x)
{
    return x->kind == TY_MEMORY && x->dtype == TY_FLOAT32 && x->stride[1] == 1 &&
           (x->size[0] == 1 || x->stride[0] == x->size[1]);
}

static void run_epilogue(const ty_gemm_ending *ending, int64_t row, int64_t rows, int64_t column,
                         int64_t columns)
{
    ty_run_loop_part(&((const epilogue *)ending)->loop, row, rows, column, columns);
}

/* The product goes to `out`, or else to an output that the loop then overwrites. False if there is neither.
 */
static bool prepare_epilogue(const ty_task *task, epilogue *e)
{
    const ty_program *program = task->as.matmul.epilogue;
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS),
                outputs = ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS);
    ty_operand *product = e->operand;
    int64_t rows = ty_matmul_rows(task), columns = task->operand[TY_MATMUL_B].size[2];
    *product = *ty_matmul_operand(task, TY_MATMUL_OUT);
    product->view = (ty_view){product->storage,           product->offset, TY_FLOAT32, 2, {rows, columns},
                              {rows > 1 ? columns : 0, 1}};
    for (int i = 0; i < outputs.count && product->kind == TY_ABSENT; i++)
        *product = is_dense_floats(&outputs.at[i]) ? outputs.at[i] : *product;
    memcpy(e->operand + 1, inputs.at, (size_t)inputs.count * sizeof(ty_operand));
    memcpy(e->operand + 1 + inputs.count, outputs.at, (size_t)outputs.count * sizeof(ty_operand));
    e->ending = (ty_gemm_ending){run_epilogue};
    for (int i = 1; i <= inputs.count + outputs.count && e->ending.beside_count < TY_COUNT(e->ending.beside);
         i++) {
        bool is_new = is_dense_floats(&e->operand[i]);
        for (int k = 0; k < i; k++)
            is_new &= e->operand[k].storage != e->operand[i].storage;
        if (is_new)
            e->ending.beside[e->ending.beside_count++] = ty_operand_data(&e->operand[i]);
    }
    e->task = (ty_task){TY_KERNEL_LOOP,
                        task->device,
                        task->name,
                        program->input_count,
                        program->output_count,
                        e->operand,
                        .as.loop = {program, 2, 0, {rows, columns}}};
    return product->kind == TY_MEMORY && !program->summed_outputs &&
           ty_prepare_loop_parts(&e->task, &e->loop);
}

bool ty_cpu_supports_matmul(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    if (ty_is_half(a->dtype))
        return ty_gemm_is_own(TY_FLOAT32) && ty_is_plain_matmul(task) && out->size[0] == 1 &&
               (out->dtype == a->dtype || !ty_matmul_has(task, TY_MATMUL_BIAS));
    if (ty_is_plain_matmul(task))
        return true;
    /* The sums are cheap while a transposed a, such as a layer's gradient, is being packed. */
    if (ty_matmul_has(task, TY_MATMUL_A_SUMS) && (a->stride[1] != 1 || out->size[0] != 1))
        return false;
    epilogue e;
    return ty_gemm_is_own(a->dtype) && !task->as.matmul.prologue && ty_product_count(task) == 1 &&
           !task->as.matmul.further_terms && !ty_matmul_has(task, TY_MATMUL_MOMENTS) &&
           (!task->as.matmul.epilogue || prepare_epilogue(task, &e));
}

/* ---- Batches ---- */

static ty_matrix matrix_of(const ty_operand *x, int64_t batch)
{
    return (ty_matrix){ty_element_after(ty_operand_data(x), batch * x->stride[0], x->dtype), x->stride[1],
                       x->stride[2]};
}

typedef struct {
    const ty_task *task;
    const epilogue *epilogue; /* may be NULL */
} batches;

static ty_gemm matmul_of(const batches *all, int64_t batch)
{
    const ty_task *task = all->task;
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A],
                     *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    int64_t m = out->size[1], n = out->size[2];
    return (ty_gemm){
        a->dtype,
        m,
        n,
        a->size[2],
        matrix_of(a, batch),
        matrix_of(&operand[TY_MATMUL_B], batch),
        .c = ty_element_after(ty_operand_data(all->epilogue ? all->epilogue->operand : out), batch * m * n,
                              a->dtype),
        .c_stride = n,
        .alpha = task->as.matmul.alpha,
        .beta = operand[TY_MATMUL_ADDEND].kind ? task->as.matmul.beta : 0,
        .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
        .addend = ty_element_after(ty_operand_data(&operand[TY_MATMUL_ADDEND]), batch * m * n, a->dtype),
        .a_sums = ty_operand_data(ty_matmul_operand(task, TY_MATMUL_A_SUMS)),
        .ending = all->epilogue ? &all->epilogue->ending : NULL,
        .row = batch * m};
}

static bool is_bare_floats(const ty_gemm *p)
{
    return p->dtype == TY_FLOAT32 && !p->bias && !p->addend && !p->a_sums && !p->ending;
}

/* Such as the rotations of many points, for which packing would take longer than the work. */
static bool is_tiny(const ty_gemm *p)
{
    return is_bare_floats(p) && p->m * p->n <= 32 && p->k <= 8;
}

static void multiply_tiny(void *all, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_operand *operand = ((const batches *)all)->task->operand;
    const ty_gemm p = matmul_of(all, first);
    const float *a = p.a.data, *b = p.b.data;
    float *c = p.c;
    for (int64_t batch = first; batch < end;
         batch++, a += operand[TY_MATMUL_A].stride[0], b += operand[TY_MATMUL_B].stride[0])
        for (int64_t i = 0; i < p.m; i++)
            for (int64_t j = 0; j < p.n; j++) {
                float sum = 0;
                for (int64_t k = 0; k < p.k; k++)
                    sum += a[i * p.a.row_stride + k * p.a.column_stride] *
                           b[k * p.b.row_stride + j * p.b.column_stride];
                *c++ = (float)p.alpha * sum;
            }
}

static bool is_small_matvec(const ty_gemm *p)
{
    return is_bare_floats(p) && ty_gemm_is_own(p->dtype) && (p->m == 1 || p->n == 1) && p->m * p->n >= 4 &&
           p->m * p->n * p->k <= 1024 && p->a.column_stride == 1 && p->b.row_stride == 1;
}

static void multiply_small_matvecs(void *all, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_operand *operand = ((const batches *)all)->task->operand;
    const ty_gemm p = matmul_of(all, first);
    int64_t a_stride = operand[TY_MATMUL_A].stride[0], b_stride = operand[TY_MATMUL_B].stride[0];
    ty_small_matvecs matvecs =
        p.n == 1 ? (ty_small_matvecs){end - first,    p.m,      p.k,     p.a.data, p.b.data,
                                      p.a.row_stride, a_stride, b_stride}
                 : (ty_small_matvecs){end - first,       p.n,      p.k,     p.b.data, p.a.data,
                                      p.b.column_stride, b_stride, a_stride};
    matvecs.alpha = (float)p.alpha;
    matvecs.result = p.c;
    TY_SIMD_BEST(ty_multiply_small_matvecs)(matvecs);
}

/* Counts rows through all the batches. */
static void multiply_integer_rows(void *all, int64_t first, int64_t end, int worker)
{
    (void)worker;
    int64_t m = ty_matmul_operand(((const batches *)all)->task, TY_MATMUL_OUT)->size[1];
    for (int64_t batch = first / m; batch * m < end; batch++) {
        ty_gemm p = matmul_of(all, batch);
        TY_SIMD_BEST(ty_multiply_integers)(&p, TY_MAX(first - batch * m, 0), TY_MIN(end - batch * m, m));
    }
}

/* A small matmul is over before it could fetch its own operands, so the one before does that. */
static void want_operands(ty_wanted *wanted, const ty_gemm *p)
{
    wanted->count = 0;
    int64_t floats = p->m * p->n + (p->m + p->n) * p->k;
    if (p->dtype != TY_FLOAT32 || floats < 1 << 10 || floats > 16 << 10)
        return;
    wanted->list[wanted->count++] =
        ty_lookahead_at((ty_matrix){p->c, p->c_stride, 1}, TY_FLOAT32, 0, p->m, 0, p->n);
    wanted->list[wanted->count++] = ty_lookahead_at(p->a, TY_FLOAT32, 0, p->m, 0, p->k);
    wanted->list[wanted->count++] = ty_lookahead_at(p->b, TY_FLOAT32, 0, p->k, 0, p->n);
}

static void multiply_batches(void *all, int64_t first, int64_t end, int worker)
{
    (void)worker;
    ty_wanted wanted;
    for (int64_t batch = first; batch < end; batch++) {
        ty_gemm matmul = matmul_of(all, batch);
        if (batch + 1 < end)
            want_operands(matmul.wanted = &wanted, (const ty_gemm[]){matmul_of(all, batch + 1)});
        ty_gemm_run(&matmul);
    }
}

ty_status ty_cpu_matmul(const ty_task *task, ty_execution *execution)
{
    epilogue e;
    batches all = {task, task->as.matmul.epilogue ? &e : NULL};
    if (all.epilogue && !prepare_epilogue(task, &e))
        return ty_fail(TY_ERR_UNSUPPORTED, "the CPU cannot run the epilogue of %s", task->name);
    ty_gemm first = matmul_of(&all, 0);
    if (ty_is_half(first.dtype))
        return ty_half_gemm_run(&first, ty_matmul_operand(task, TY_MATMUL_OUT)->dtype, execution);
    int64_t count = task->operand[TY_MATMUL_A].size[0];
    if (ty_is_integer(first.dtype)) {
        ty_parallel_for(count * first.m, 0.1 * (double)first.n * (double)first.k, multiply_integer_rows,
                        &all);
        return TY_OK;
    }
    TY_TRY(ty_gemm_prepare(first.dtype));
    if (!ty_gemm_is_own(first.dtype))
        TY_TRY(ty_blas_check(&first));
    if (count >= 16 && is_tiny(&first)) {
        ty_parallel_for(count, (double)(first.m * first.n * first.k), multiply_tiny, &all);
        return TY_OK;
    }
    if (count >= 16 && is_small_matvec(&first)) {
        ty_parallel_for(count, 0.1 * (double)(first.m * first.n * first.k), multiply_small_matvecs, &all);
        return TY_OK;
    }
    /* Threads take whole matmuls while there is one for each, and share those that remain. */
    double cost = ty_gemm_nanoseconds(&first);
    int64_t whole = count - count % ty_workers_for_time((double)count * cost);
    ty_parallel_for(whole, cost, multiply_batches, &all);
    multiply_batches(&all, whole, count, 0);
    return TY_OK;
}
