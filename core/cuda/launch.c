#include "cuda/launch.h"

#include "backend/observer.h"
#include "base/hash.h"
#include "cuda/compiler.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BUILDERS 32

struct ty_cuda_kernel {
    _Atomic(CUfunction) code; /* NULL until it is built */
    CUmodule module;
    int captured;         /* launches of it that captures hold */
    atomic_bool is_eager; /* it has been launched outside a capture, and so stays loaded */
    atomic_size_t shared_limit;
    bool is_wanted; /* by a warm-up */
    bool is_handwritten;
    ty_cuda_kernel *next_wanted;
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

static ty_cuda_kernel *find_kernel(ty_device *device, const char *text, const char *function, int threads,
                                   bool is_handwritten)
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
        fresh->is_handwritten = is_handwritten;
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

ty_cuda_kernel *ty_cuda_kernel_from(ty_device *device, const char *text, const char *function, int threads)
{
    return find_kernel(device, text, function, threads, false);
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

ty_status ty_cuda_load_kernel(ty_cuda_kernel *kernel, CUfunction *code)
{
    TY_TRY(hold(kernel));
    TY_TRY(build(kernel));
    *code = kernel->code;
    return TY_OK;
}

/* ---- Warm-ups ---- */

/* Other threads build what a warm-up finds missing, while it goes on to plan and time the libraries' work.
 * What they fail at fails again at its launch, where the message can be read. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t idle;
    ty_cuda_kernel *first, *last;
    int builders;
} wanted = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* The caller has counted itself among the builders. */
static void *build_wanted(void *unused)
{
    pthread_mutex_lock(&wanted.lock);
    for (ty_cuda_kernel *kernel; (kernel = wanted.first);) {
        wanted.first = kernel->next_wanted;
        pthread_mutex_unlock(&wanted.lock);
        build(kernel);
        pthread_mutex_lock(&wanted.lock);
        kernel->is_wanted = false;
    }
    if (--wanted.builders == 0)
        pthread_cond_broadcast(&wanted.idle);
    pthread_mutex_unlock(&wanted.lock);
    return unused;
}

static void want(ty_cuda_kernel *kernel)
{
    cpu_set_t cores;
    pthread_t builder;
    int spare = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) - 1 : 0;
    pthread_mutex_lock(&wanted.lock);
    if (!kernel->is_wanted) {
        kernel->is_wanted = true;
        kernel->next_wanted = NULL;
        /* NVRTC parses one source at a time, so those that take long to compile must start early. */
        if (wanted.first && !kernel->is_handwritten)
            wanted.last = wanted.last->next_wanted = kernel;
        else if (wanted.first)
            kernel->next_wanted = wanted.first, wanted.first = kernel;
        else
            wanted.first = wanted.last = kernel;
        if (wanted.builders < TY_MIN(spare, MAX_BUILDERS) &&
            !pthread_create(&builder, NULL, build_wanted, NULL)) {
            wanted.builders++;
            pthread_detach(builder);
        }
    }
    pthread_mutex_unlock(&wanted.lock);
}

ty_status ty_cuda_finish_warm_up(ty_device *device)
{
    (void)device;
    pthread_mutex_lock(&wanted.lock);
    wanted.builders++;
    pthread_mutex_unlock(&wanted.lock);
    build_wanted(NULL);
    pthread_mutex_lock(&wanted.lock);
    while (wanted.builders)
        pthread_cond_wait(&wanted.idle, &wanted.lock);
    pthread_mutex_unlock(&wanted.lock);
    return ty_failure();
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
    if (execution->warm_up && !kernel->code)
        want(kernel);
    if (execution->warm_up)
        return TY_OK;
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
        ty_failure() ? NULL : find_kernel(device, text.data, source->function, threads, true);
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
