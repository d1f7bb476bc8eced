/* cuBLASLt as plain loops in float64. Its second algorithm differs only in asking for workspace. */
#include "cuda/abi/cublaslt.h"
#include "emulator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DECLARE(result, name, parameters) result name parameters;
TY_CUBLASLT_CALLS(DECLARE)

enum { WORKSPACE = 1000, HAS_AUXILIARY = CUBLASLT_EPILOGUE_GELU_AUX & ~CUBLASLT_EPILOGUE_GELU };

/* Attributes are kept under their numbers. */
typedef union {
    int64_t integer;
    void *address;
} attribute;

struct lt_description {
    int scale_type;
    attribute value[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD + 1];
};

struct lt_layout {
    int type;
    int64_t rows, columns, leading;
    attribute value[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET + 1];
};

/* ---- Elements ---- */

static double load(const void *base, int type, int64_t i)
{
    if (type == CUDA_R_64F || type == CUDA_R_32F)
        return type == CUDA_R_64F ? ((const double *)base)[i] : ((const float *)base)[i];
    int fraction_bits = type == CUDA_R_16F ? 10 : 7, top = 0x7fff >> fraction_bits;
    int bits = ((const uint16_t *)base)[i], exponent = bits >> fraction_bits & top,
        fraction = bits % (1 << fraction_bits);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent      ? ldexp(fraction + (1 << fraction_bits), exponent - top / 2 - fraction_bits)
                                  : ldexp(fraction, 1 - top / 2 - fraction_bits);
    return bits >> 15 ? -size : size;
}

static uint16_t round_to_half(double value, int fraction_bits)
{
    int top = 0x7fff >> fraction_bits, infinity = top << fraction_bits;
    if (isnan(value))
        return 0x7fff;
    double exponent = fmin(fmax(logb(value), 1 - (top >> 1)), top);
    double bits = ldexp(exponent + (top >> 1) - 1, fraction_bits) +
                  rint(ldexp(fabs(value), fraction_bits - (int)exponent));
    return (uint16_t)((signbit(value) ? 0x8000 : 0) | (int)fmin(bits, infinity));
}

static void store(void *base, int type, int64_t i, double value)
{
    if (type == CUDA_R_64F)
        ((double *)base)[i] = value;
    else if (type == CUDA_R_32F)
        ((float *)base)[i] = (float)value;
    else
        ((uint16_t *)base)[i] = round_to_half(value, type == CUDA_R_16F ? 10 : 7);
}

/* ---- The product ---- */

typedef struct {
    struct lt_description how;
    struct lt_layout layout[3];
    const void *factor[2], *addend;
    void *result;
    double alpha, beta;
} product;

#define SETTING(p, name) ((p)->how.value[CUBLASLT_MATMUL_DESC_##name])

static int64_t place(const struct lt_layout *layout, int64_t batch, int64_t row, int64_t column)
{
    return batch * layout->value[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET].integer +
           column * layout->leading + row;
}

static double factor(const product *p, int which, int64_t batch, int64_t row, int64_t column)
{
    const struct lt_layout *layout = &p->layout[which];
    int64_t transposed = which ? SETTING(p, TRANSB).integer : SETTING(p, TRANSA).integer;
    return load(p->factor[which], layout->type,
                place(layout, batch, transposed ? column : row, transposed ? row : column));
}

static double finish(const product *p, int64_t row, int64_t column, double x)
{
    int64_t epilogue = SETTING(p, EPILOGUE).integer, at = column * SETTING(p, EPILOGUE_AUX_LD).integer + row;
    void *auxiliary = SETTING(p, EPILOGUE_AUX_POINTER).address;
    int type = p->layout[2].type;
    if (epilogue & CUBLASLT_EPILOGUE_BIAS)
        x += load(SETTING(p, BIAS_POINTER).address, type, row);
    double z = epilogue == CUBLASLT_EPILOGUE_DGELU ? load(auxiliary, type, at) : x;
    double t = tanh(sqrt(M_2_PI) * (z + 0.044715 * z * z * z));
    if (epilogue == CUBLASLT_EPILOGUE_DGELU)
        return x * (1 + t + z * (1 - t * t) * sqrt(M_2_PI) * (1 + 3 * 0.044715 * z * z)) / 2;
    if (epilogue & HAS_AUXILIARY)
        store(auxiliary, type, at, x);
    return epilogue & CUBLASLT_EPILOGUE_GELU ? x * (1 + t) / 2 : x;
}

static void multiply_column(const product *p, int64_t batch, int64_t column)
{
    const struct lt_layout *out = &p->layout[2];
    int64_t length = SETTING(p, TRANSA).integer ? p->layout[0].rows : p->layout[0].columns;
    for (int64_t row = 0; row < out->rows; row++) {
        double sum = 0, column_sum = 0;
        for (int64_t k = 0; k < length; k++) {
            double b = factor(p, 1, batch, k, column);
            sum += factor(p, 0, batch, row, k) * b;
            column_sum += b;
        }
        int64_t at = place(out, batch, row, column);
        sum = p->alpha * sum + (p->beta != 0 ? p->beta * load(p->addend, out->type, at) : 0);
        store(p->result, out->type, at, finish(p, row, column, sum));
        if (SETTING(p, EPILOGUE).integer == CUBLASLT_EPILOGUE_BGRADB)
            store(SETTING(p, BIAS_POINTER).address, out->type, column, column_sum);
    }
}

static void multiply(void *data)
{
    const product *p = data;
    for (int64_t batch = 0; batch < p->layout[2].value[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT].integer; batch++)
        for (int64_t column = 0; column < p->layout[2].columns; column++)
            multiply_column(p, batch, column);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t how, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace, size_t workspace_bytes,
                              void *stream)
{
    if (!handle || c_layout != d_layout ||
        (algorithm->data[0] && (!workspace || workspace_bytes < WORKSPACE)))
        return CUBLAS_STATUS_INVALID_VALUE;
    /* The library takes an auxiliary matrix beside a plain bias, and then gives NaN. */
    if (how->value[CUBLASLT_MATMUL_DESC_EPILOGUE].integer == CUBLASLT_EPILOGUE_BIAS &&
        how->value[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER].address)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (getenv("TYCHO_EMULATOR_DRY"))
        return CUBLAS_STATUS_SUCCESS;
    product p = {*how,
                 {*a_layout, *b_layout, *d_layout},
                 {a, b},
                 c,
                 d,
                 load(alpha, how->scale_type, 0),
                 load(beta, how->scale_type, 0)};
    return emulator_enqueue(stream, multiply, &p, sizeof p);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t *found, int *count)
{
    (void)handle, (void)c, (void)preference;
    if (a->leading < a->rows || b->leading < b->rows)
        return CUBLAS_STATUS_INVALID_VALUE;
    /* Like the real one, it has no epilogues for some cases. */
    if (d->type == CUDA_R_64F &&
        how->value[CUBLASLT_MATMUL_DESC_EPILOGUE].integer != CUBLASLT_EPILOGUE_DEFAULT)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    for (*count = 0; *count < most && *count < 2; ++*count)
        found[*count] = (cublasLtMatmulHeuristicResult_t){.algo = {{(uint64_t)*count}},
                                                          .workspaceSize = *count ? WORKSPACE : 0};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t *algorithm,
                                       cublasLtMatmulHeuristicResult_t *result)
{
    cublasLtMatmulHeuristicResult_t found[2];
    int count = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, how, a, b, c, d, NULL, 2, found, &count);
    if (status == CUBLAS_STATUS_SUCCESS)
        result->workspaceSize = found[algorithm->data[0]].workspaceSize;
    return status;
}

/* ---- Descriptors ---- */

static char anything;

size_t cublasLtGetVersion(void)
{
    return 130100;
}

const char *cublasLtGetStatusName(cublasStatus_t status)
{
    return status ? "CUBLAS_STATUS_INVALID_VALUE" : "CUBLAS_STATUS_SUCCESS";
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return status ? "the emulator refuses the call" : "no error";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle)
{
    *handle = (cublasLtHandle_t)&anything;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *how, int compute_type, int scale_type)
{
    (void)compute_type;
    *how = calloc(1, sizeof **how);
    (*how)->scale_type = scale_type;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t how, int name, const void *value,
                                              size_t bytes)
{
    memcpy(&how->value[name], value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t how)
{
    free(how);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, int type, uint64_t rows,
                                          uint64_t columns, int64_t leading)
{
    *layout = malloc(sizeof **layout);
    **layout = (struct lt_layout){
        .type = type, .rows = (int64_t)rows, .columns = (int64_t)columns, .leading = leading};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, int name, const void *value,
                                                size_t bytes)
{
    memcpy(&layout->value[name], value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout)
{
    free(layout);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference)
{
    *preference = (cublasLtMatmulPreference_t)&anything;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference)
{
    return preference ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference, int name,
                                                    const void *value, size_t bytes)
{
    (void)name, (void)value, (void)bytes;
    return cublasLtMatmulPreferenceDestroy(preference);
}
