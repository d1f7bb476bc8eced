/* MATMUL. */
#include "cpu/blas.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

bool ty_cpu_supports_matmul(const ty_task *task)
{
    ty_dtype dtype = task->operand[TY_MATMUL_A].dtype;
    bool sums = task->operand[TY_MATMUL_A_SUMS].kind != TY_ABSENT;
    if (ty_is_half(dtype)) /* what a linear layer and its input's gradient need */
        return ty_gemm_is_own(TY_FLOAT32) && !sums && !task->as.matmul.activation &&
               task->operand[TY_MATMUL_A].stride[2] == 1 && task->operand[TY_MATMUL_OUT].size[0] == 1 &&
               task->operand[TY_MATMUL_OUT].dtype == dtype;
    /* The sums are cheap while a transposed a, such as a layer's gradient, is being packed. */
    if (sums && (task->operand[TY_MATMUL_A].stride[1] != 1 || task->operand[TY_MATMUL_OUT].size[0] != 1))
        return false;
    return ty_gemm_is_own(dtype) || (!sums && !task->as.matmul.activation);
}

static ty_matrix matrix_of(const ty_operand *x, int64_t batch)
{
    return (ty_matrix){ty_element_after(ty_operand_data(x), batch * x->stride[0], x->dtype), x->stride[1],
                       x->stride[2]};
}

static ty_gemm matmul_of(const ty_task *task, int64_t batch)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *out = &operand[TY_MATMUL_OUT];
    ty_gemm matmul = {a->dtype,
                      out->size[1],
                      out->size[2],
                      a->size[2],
                      matrix_of(a, batch),
                      matrix_of(&operand[TY_MATMUL_B], batch),
                      .c = ty_operand_data(out),
                      .c_stride = out->size[2],
                      .alpha = task->as.matmul.alpha,
                      .beta = operand[TY_MATMUL_ADDEND].kind ? task->as.matmul.beta : 0,
                      .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
                      .addend = ty_operand_data(&operand[TY_MATMUL_ADDEND]),
                      .activation = task->as.matmul.activation,
                      .before = ty_operand_data(&operand[TY_MATMUL_BEFORE]),
                      .grad_at = ty_operand_data(&operand[TY_MATMUL_GRAD_AT]),
                      .a_sums = ty_operand_data(&operand[TY_MATMUL_A_SUMS])};
    ty_gemm_shift_result(&matmul, batch * matmul.m * matmul.n);
    return matmul;
}

static void multiply_batches(void *task, int64_t first, int64_t end, int worker)
{
    (void)worker;
    for (int64_t batch = first; batch < end; batch++) {
        ty_gemm matmul = matmul_of(task, batch);
        ty_gemm_run(&matmul);
    }
}

/* ---- Half precision: b, the weight, is read where it lies, and the other operands pass through float32 ----
 */

typedef struct {
    ty_gemm half;
    float *a, *c;
} wide_copies;

static void widen_rows(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const wide_copies *wide = context;
    const ty_gemm *p = &wide->half;
    ty_converter *widen = ty_tile.load[p->dtype][ty_type_slot(TY_FLOAT32)];
    for (int64_t i = first; i < end; i++) {
        widen(wide->a + i * p->k, ty_element_after(p->a.data, i * p->a.row_stride, p->dtype), (size_t)p->k);
        if (p->addend)
            widen(wide->c + i * p->n, ty_element_after(p->addend, i * p->n, p->dtype), (size_t)p->n);
    }
}

static void narrow_result(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const wide_copies *wide = context;
    ty_converter *narrow = ty_tile.store[wide->half.dtype][ty_type_slot(TY_FLOAT32)];
    narrow(ty_element_after(wide->half.c, first, wide->half.dtype), wide->c + first, (size_t)(end - first));
}

static ty_status multiply_halves(ty_gemm p, ty_execution *execution)
{
    const double nanoseconds_each = 0.2;
    void *scratch = NULL;
    int64_t a_floats = ty_round_up(p.m * p.k, TY_STRIP);
    TY_TRY(ty_scratch(execution, (size_t)(a_floats + (p.m + 1) * p.n) * sizeof(float), &scratch));
    wide_copies wide = {p, scratch, (float *)scratch + a_floats};
    ty_parallel_for(p.m, nanoseconds_each * (double)(p.k + (p.addend ? p.n : 0)), widen_rows, &wide);
    if (p.bias) {
        p.bias = wide.c + p.m * p.n;
        ty_tile.load[p.dtype][ty_type_slot(TY_FLOAT32)](wide.c + p.m * p.n, wide.half.bias, (size_t)p.n);
    }
    p.half_b = p.dtype;
    p.dtype = TY_FLOAT32;
    p.a = (ty_matrix){wide.a, p.k, 1};
    p.addend = p.c = wide.c;
    ty_gemm_run(&p);
    ty_parallel_for(p.m * p.n, nanoseconds_each, narrow_result, &wide);
    return TY_OK;
}

ty_status ty_cpu_matmul(const ty_task *task, ty_execution *execution)
{
    ty_gemm first = matmul_of(task, 0);
    if (ty_is_half(first.dtype))
        return multiply_halves(first, execution);
    TY_TRY(ty_gemm_prepare(first.dtype));
    if (!ty_gemm_is_own(first.dtype))
        TY_TRY(ty_blas_check(&first));
    /* Threads take whole matmuls while there is one for each, and share those that remain. */
    int64_t batches = task->operand[TY_MATMUL_OUT].size[0];
    double cost = ty_gemm_nanoseconds(&first);
    int64_t whole = batches - batches % ty_workers_for_time((double)batches * cost);
    ty_parallel_for(whole, cost, multiply_batches, (void *)task);
    multiply_batches((void *)task, whole, batches, 0);
    return TY_OK;
}
