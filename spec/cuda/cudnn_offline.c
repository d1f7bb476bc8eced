/* Asks the real cuDNN, with no GPU, whether an H100 has plans for our graphs. tool/check-cudnn runs it.
 * Acceptance says nothing about the numbers: the specs check those on a GPU. */
#include "cuda/dnn/dnn.h"
#include "cuda/sequence/attention.h"
#include "cuda/window/window.h"

#include <stdio.h>

/* As cuDNN 9.19 describes the card. */
static const char h100[] =
    "{\"maxGridSize\":[2147483647,65535,65535],\"maxBlockSize\":[1024,1024,64],\"regsPerBlock\":65536,"
    "\"multiProcessorCount\":132,\"warpSize\":32,\"maxSharedMemoryPerBlock\":49152,"
    "\"maxSharedMemoryPerBlockOptin\":232448,\"reservedSharedMemoryPerBlock\":1024,"
    "\"maxRegistersPerSM\":65536,\"maxCtasPerSM\":32,\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":2048,"
    "\"pciDeviceId\":6,\"isTccDriver\":0,\"supportCoopLaunch\":1,\"totalGlobalMem\":85017493504,"
    "\"smClockRateKHz\":1980000,\"memClockRateKHz\":2619000,\"l2CacheSize\":52428800,\"cudaDeviceId\":0,"
    "\"deviceVer\":900,\"driverVer\":13000,\"deviceName\":\"NVIDIA H100 80GB HBM3\"}";

static int failures, checks;
static ty_storage nowhere;

static void expect(bool wanted, bool got, const char *what, const char *detail)
{
    checks++;
    if (got != wanted || ty_failure()) {
        failures++;
        printf("%s, %s: %s\n", what, detail,
               ty_failure() ? ty_error_message()
               : got        ? "accepted"
                            : "refused");
        ty_clear_failure();
    }
}

/* ---- Convolutions ---- */

typedef struct {
    const char *name;
    int rank;
    int64_t size, inputs, outputs, window, stride, before, after, dilation, groups;
} layer;

static ty_operand images(ty_dtype dtype, int rank, int64_t count, int64_t channels, int64_t size)
{
    return (ty_operand){.view = {&nowhere, 0, dtype, rank, {count, channels, size, size, size}},
                        .kind = TY_MEMORY};
}

static bool takes_conv(const layer *l, ty_kernel kernel, ty_dtype dtype, bool tf32, bool deterministic)
{
    ty_operand operand[4] = {0};
    ty_task task = {.kernel = kernel,
                    .operand = operand,
                    .as.conv = {.groups = l->groups, .tf32 = tf32, .deterministic = deterministic}};
    for (int d = 0; d < l->rank - 2; d++) {
        task.as.conv.stride[d] = l->stride, task.as.conv.dilation[d] = l->dilation;
        task.as.conv.pad_before[d] = l->before, task.as.conv.pad_after[d] = l->after;
    }
    ty_conv_roles roles = ty_roles_of(&task);
    int64_t windows = (l->size + l->before + l->after - l->dilation * (l->window - 1) - 1) / l->stride + 1;
    *roles.x = images(dtype, l->rank, 16, l->inputs, l->size);
    *roles.weight = images(dtype, l->rank, l->outputs, l->inputs / l->groups, l->window);
    *roles.y = images(dtype, l->rank, 16, l->outputs, windows);
    return ty_cudnn_conv_suits(&task);
}

static void check_convolutions(void)
{
    static const layer layers[] = {
        {"3x3", 4, 56, 64, 64, 3, 1, 1, 1, 1, 1},        {"strided 1x1", 4, 14, 1024, 2048, 1, 2, 0, 0, 1, 1},
        {"stem", 4, 224, 3, 64, 7, 2, 3, 3, 1, 1},       {"odd channels", 4, 9, 5, 7, 3, 2, 1, 1, 1, 1},
        {"dilated", 4, 28, 32, 32, 3, 1, 2, 2, 2, 1},    {"grouped", 4, 28, 64, 128, 3, 1, 1, 1, 1, 4},
        {"depthwise", 4, 28, 96, 96, 3, 2, 1, 1, 1, 96}, {"uneven padding", 4, 28, 32, 32, 4, 1, 1, 2, 1, 1},
        {"volume", 5, 12, 16, 32, 3, 1, 1, 1, 1, 1},
    };
    static const ty_dtype dtypes[] = {TY_FLOAT16, TY_BFLOAT16, TY_FLOAT32, TY_FLOAT32, TY_FLOAT64};
    static const char *const forms[] = {"forward", "input gradient", "weight gradient"};
    for (int i = 0; i < TY_COUNT(layers); i++)
        for (int precision = 0; precision < TY_COUNT(dtypes); precision++)
            for (int variant = 0; variant < 6; variant++) {
                bool tf32 = precision == 2, deterministic = variant >= 3;
                char detail[100];
                snprintf(detail, sizeof detail, "%s %s%s", tf32 ? "tf32" : ty_dtype_name(dtypes[precision]),
                         forms[variant % 3], deterministic ? ", deterministic" : "");
                expect(true,
                       takes_conv(&layers[i], TY_KERNEL_CONV + variant % 3, dtypes[precision], tf32,
                                  deterministic),
                       layers[i].name, detail);
            }
    expect(false, takes_conv(&layers[0], TY_KERNEL_CONV, TY_INT64, false, false), "3x3", "int64");
}

/* ---- Attention ---- */

typedef struct {
    const char *name;
    int64_t batch, heads, key_heads, queries, keys, width;
    ty_attention_parameters how;
    bool is_packed;
} attention;

static ty_operand heads_of(const attention *a, ty_dtype dtype, int64_t heads, int64_t length)
{
    int64_t row = (a->is_packed ? 3 : 1) * heads * a->width;
    ty_view view = {
        &nowhere, 0, dtype, 4, {a->batch, heads, length, a->width}, {length * row, a->width, row, 1}};
    return (ty_operand){.view = view, .kind = TY_MEMORY};
}

static bool takes_attention(const attention *a, ty_kernel kernel, ty_dtype dtype, bool deterministic)
{
    ty_operand keys = heads_of(a, dtype, a->key_heads, a->keys);
    ty_operand operand[TY_ATTENTION_OPERANDS] = {heads_of(a, dtype, a->heads, a->queries), keys, keys};
    for (int i = 0; i < 3; i++)
        operand[TY_ATTENTION_D_Q + i] = operand[i];
    ty_task task = {.kernel = kernel, .operand = operand, .as.attention = a->how};
    task.as.attention.scale = 0.125;
    task.as.attention.deterministic = deterministic;
    return ty_cudnn_attention_suits(&task);
}

static void check_attention(void)
{
    static const attention cases[] = {
        {"packed causal attention", 16, 12, 12, 1024, 1024, 64, {.causal = true}, true},
        {"cross attention", 2, 3, 3, 256, 1024, 32},
        {"grouped queries", 2, 8, 2, 512, 512, 128, {.causal = true}},
    };
    for (int i = 0; i < TY_COUNT(cases); i++) {
        expect(true, takes_attention(&cases[i], TY_KERNEL_ATTENTION, TY_FLOAT16, false), cases[i].name,
               "inference");
        for (int fixed = 0; fixed < 2; fixed++)
            expect(!fixed, takes_attention(&cases[i], TY_KERNEL_ATTENTION_GRAD, TY_BFLOAT16, fixed),
                   cases[i].name, fixed ? "deterministic training" : "training");
    }
    static const attention padded = {"a padded last tile", 2, 4, 4, 192, 192, 64};
    expect(false, takes_attention(&padded, TY_KERNEL_ATTENTION_GRAD, TY_BFLOAT16, false), padded.name,
           "training");
}

int main(void)
{
    if (ty_dnn_assume_device(h100)) {
        printf("%s\n", ty_error_message());
        return 1;
    }
    check_convolutions();
    check_attention();
    printf("cuDNN answered %d of %d graphs as expected\n", checks - failures, checks);
    return failures > 0;
}
