#include "cuda/launch.h"

#include "backend/observer.h"
#include "base/hash.h"
#include "cuda/compiler.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_COMPILERS 32

struct ty_cuda_kernel {
    _Atomic(CUfunction) code; /* NULL until it is built */
    CUmodule module;
    int captured;         /* launches of it that captures hold */
    atomic_bool is_eager; /* it has been launched outside a capture, and so stays loaded */
    atomic_size_t shared_limit;
    pthread_mutex_t lock;
    const ty_device *device;
    const char *text; /* its own, without the prelude */
    char function[64], entry[72];
    int threads;
};

/* ---- Building ---- */

static ty_status build_unlocked(ty_cuda_kernel *kernel)
{
    CUmodule module;
    CUfunction code;
    TY_TRY(ty_cuda_enter(kernel->device));
    char *source = ty_cuda_whole_source(kernel->text, kernel->function, kernel->entry, kernel->threads);
    if (!source)
        return ty_failure();
    ty_status status =
        ty_cuda_build(kernel->device, &(ty_cuda_request){source, kernel->entry}, &module, &code);
    free(source);
    TY_TRY(status);
    kernel->module = module;
    kernel->code = code;
    return TY_OK;
}

static ty_status build(ty_cuda_kernel *kernel)
{
    pthread_mutex_lock(&kernel->lock);
    ty_status status = kernel->code ? TY_OK : build_unlocked(kernel);
    pthread_mutex_unlock(&kernel->lock);
    return status;
}

ty_cuda_kernel *ty_cuda_kernel_from(ty_device *device, const char *text, const char *function, int threads)
{
    static ty_table kernels = TY_TABLE_INIT;
    ty_text key = {0};
    ty_append(&key, "%d %d %s\n%s", device->slot, threads, function, text);
    ty_cuda_kernel *kernel = ty_failure() ? NULL : ty_table_get(&kernels, key.data, key.length);
    ty_cuda_kernel *fresh = kernel || ty_failure() ? NULL : ty_calloc(1, sizeof *fresh);
    if (fresh) {
        pthread_mutex_init(&fresh->lock, NULL);
        fresh->device = device;
        fresh->text = strchr(key.data, '\n') + 1;
        fresh->threads = threads;
        snprintf(fresh->function, sizeof fresh->function, "%s", function);
        snprintf(fresh->entry, sizeof fresh->entry, "ty_%s", function);
        kernel = ty_table_put(&kernels, key.data, key.length, fresh);
        if (kernel == fresh)
            return kernel; // NOLINT(clang-analyzer-unix.Malloc): it keeps key.data
    }
    free(fresh);
    free(key.data);
    return kernel;
}

/* ---- Unloading: most kernels of a capture serve no other, and each module takes memory on the GPU ---- */

/* For a capture that ends, once for each launch in it. */
static void release_kernel(void *held)
{
    ty_cuda_kernel *kernel = held;
    pthread_mutex_lock(&kernel->lock);
    CUmodule unused = --kernel->captured == 0 && !kernel->is_eager && kernel->code ? kernel->module : NULL;
    if (unused) {
        kernel->code = NULL;
        kernel->shared_limit = 0;
    }
    pthread_mutex_unlock(&kernel->lock);
    if (unused && ty_cuda_wait_quietly(kernel->device))
        ty_cu.cuModuleUnload(unused);
}

static ty_status hold(ty_cuda_kernel *kernel)
{
    bool is_captured = ty_cuda_is_capturing();
    if (!is_captured && kernel->is_eager)
        return TY_OK;
    if (is_captured && !ty_cuda_add_to_capture(release_kernel, kernel))
        return ty_failure();
    pthread_mutex_lock(&kernel->lock);
    kernel->captured += is_captured;
    kernel->is_eager = kernel->is_eager || !is_captured;
    pthread_mutex_unlock(&kernel->lock);
    return TY_OK;
}

/* ---- Warm-ups ---- */

typedef struct {
    ty_cuda_kernel **kernel;
    int count, capacity;
    atomic_int next;
} wish_list;

static _Thread_local wish_list missing;

static ty_status note_missing(ty_cuda_kernel *kernel)
{
    for (int i = 0; i < missing.count; i++)
        if (missing.kernel[i] == kernel)
            return TY_OK;
    if (!ty_grow((void *)&missing.kernel, missing.count, &missing.capacity, sizeof(ty_cuda_kernel *)))
        return ty_failure();
    missing.kernel[missing.count++] = kernel;
    return TY_OK;
}

static void *build_some(void *shared)
{
    wish_list *list = shared;
    for (int i; (i = list->next++) < list->count && build(list->kernel[i]) == TY_OK;)
        continue;
    return NULL;
}

ty_status ty_cuda_finish_warm_up(ty_device *device)
{
    (void)device;
    cpu_set_t cores;
    pthread_t helpers[MAX_COMPILERS];
    int wanted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1, started = 0;
    wanted = TY_MIN(TY_MIN(wanted, MAX_COMPILERS), missing.count);
    while (started < wanted - 1 && pthread_create(&helpers[started], NULL, build_some, &missing) == 0)
        started++;
    build_some(&missing);
    for (int i = 0; i < started; i++)
        pthread_join(helpers[i], NULL);
    /* What a helper failed at fails again here, where the message can be read. */
    ty_status status = ty_failure();
    for (int i = 0; i < missing.count && !status; i++)
        status = build(missing.kernel[i]);
    free((void *)missing.kernel);
    missing = (wish_list){0};
    return status;
}

/* ---- Launching ---- */

static ty_status allow_shared(ty_cuda_kernel *kernel, size_t bytes)
{
    pthread_mutex_lock(&kernel->lock);
    bytes = TY_MAX(bytes, kernel->shared_limit);
    ty_status status =
        TY_CU(cuFuncSetAttribute, kernel->code, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)bytes);
    if (!status)
        kernel->shared_limit = bytes;
    pthread_mutex_unlock(&kernel->lock);
    return status;
}

/* Whether a kernel may start while the one before it drains. Such a launch also costs the host less.
 * What a replayed task is promised about earlier ones holds only within its graph. */
static bool can_overlap(const ty_execution *execution)
{
    return (!execution->replayed || ty_cuda_is_capturing()) &&
           ty_gpu_of(execution->device)->architecture >= 90 && ty_cuda_is_at_least(&ty_driver_library, 12, 3);
}

ty_status ty_cuda_launch_kernel(ty_execution *execution, ty_cuda_kernel *kernel, const ty_cuda_grid *grid,
                                const void *arguments)
{
    const int64_t *blocks = grid->blocks;
    if (blocks[0] == 0)
        return TY_OK;
    if (blocks[0] > INT32_MAX || blocks[1] > UINT16_MAX || blocks[2] > UINT16_MAX)
        return ty_fail(TY_ERR_UNSUPPORTED, "the GPU kernel %s cannot be launched with %s blocks",
                       kernel->function, ty_format_shape(blocks, 3).text);
    if (execution->warm_up)
        return kernel->code ? TY_OK : note_missing(kernel);
    TY_TRY(hold(kernel));
    if (!kernel->code)
        TY_TRY(build(kernel));
    TY_TRY(ty_cuda_enter(execution->device));
    if (grid->shared_bytes > kernel->shared_limit)
        TY_TRY(allow_shared(kernel, grid->shared_bytes));

    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (grid->cooperative)
        attributes[count++] = (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.flag = 1};
    else if (can_overlap(execution))
        attributes[count++] =
            (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value.flag = 1};
    if (grid->clustered)
        attributes[count++] = (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  .value.cluster = {1, 1, (unsigned)blocks[2]}};
    CUlaunchConfig config = {.gridDimX = (unsigned)blocks[0],
                             .gridDimY = (unsigned)TY_MAX(blocks[1], 1),
                             .gridDimZ = (unsigned)TY_MAX(blocks[2], 1),
                             .blockDimX = (unsigned)grid->threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)grid->shared_bytes,
                             .hStream = ty_cuda_stream(execution),
                             .attrs = attributes,
                             .numAttrs = count};
    TY_TRY(ty_observe_launch(execution));
    return TY_CU(cuLaunchKernelEx, &config, kernel->code, (void *[]){(void *)arguments}, NULL);
}

/* ---- The files of kernels/ ---- */

int ty_cuda_define_count(const ty_cuda_source *source)
{
    const char *words = source->defines;
    int count = 0;
    for (const char *at = words; at && *at; at++)
        count += *at != ' ' && (at == words || at[-1] == ' ');
    return count;
}

ty_cuda_kernel *ty_cuda_specialise(ty_device *device, const ty_cuda_source *source, const int64_t *values,
                                   int threads, const char *preamble)
{
    ty_text text = {0};
    const char *name = source->defines;
    for (int i = 0, count = ty_cuda_define_count(source); i < count; i++) {
        name += strspn(name, " ");
        int length = (int)strcspn(name, " ");
        ty_append(&text, "#define %.*s %" PRId64 "\n", length, name, values[i]);
        name += length;
    }
    ty_append(&text, "%s#include \"%s\"\n", preamble, source->file);
    ty_cuda_kernel *kernel =
        ty_failure() ? NULL : ty_cuda_kernel_from(device, text.data, source->function, threads);
    free(text.data);
    return kernel;
}

ty_status ty_cuda_launch(ty_execution *execution, const ty_cuda_source *source, const int64_t *values,
                         const ty_cuda_grid *grid, const void *arguments)
{
    static ty_table variants = TY_TABLE_INIT;
    int count = ty_cuda_define_count(source);
    if (count > TY_CUDA_MAX_DEFINES)
        return ty_fail(TY_ERR_ARGUMENT, "the kernel %s has too many defines", source->function);
    int64_t key[3 + TY_CUDA_MAX_DEFINES] = {(intptr_t)source, execution->device->slot, grid->threads};
    for (int i = 0; i < count; i++)
        key[3 + i] = values[i];
    size_t length = (size_t)(3 + count) * sizeof *key;
    ty_cuda_kernel *kernel = ty_table_get(&variants, key, length);
    if (!kernel) {
        kernel = ty_cuda_specialise(execution->device, source, values, grid->threads, "");
        if (!kernel || !ty_table_put(&variants, key, length, kernel))
            return ty_failure();
    }
    return ty_cuda_launch_kernel(execution, kernel, grid, arguments);
}
