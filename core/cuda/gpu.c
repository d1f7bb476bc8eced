/* Loads the driver and opens GPUs. */
#include "cuda/gpu.h"

#include "cuda/backend.h"

#include <pthread.h>
#include <stdlib.h>

ty_driver_calls ty_cu;

static ty_cuda_version driver_version(void)
{
    int version = 0;
    ty_cu.cuDriverGetVersion(&version);
    return (ty_cuda_version){version / 1000, version % 1000 / 10, 0};
}

ty_cuda_library ty_driver_library = {
    .title = "the CUDA driver",
    .files = {{"libcuda.so.1", 0}},
    .remedy = "install NVIDIA's driver, release 525 or later",
    .is_driver = true,
    .symbols = TY_DRIVER_CALLS(TY_CUDA_SYMBOL),
    .table = &ty_cu,
    .read_version = driver_version,
    .oldest = {12, 0, 0},
};

ty_status ty_cuda_failure(CUresult result, const char *call)
{
    const char *name = NULL, *meaning = NULL;
    ty_cu.cuGetErrorName(result, &name);
    ty_cu.cuGetErrorString(result, &meaning);
    ty_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? TY_ERR_MEMORY : TY_ERR_LIBRARY;
    return ty_fail(status, "%s failed: %s (%s, %d)", call, meaning ? meaning : "unknown error",
                   name ? name : "CUDA error", result);
}

/* The driver does not work in a process that was forked after it had started, and may hang there. */
static bool is_forked;

static void note_fork(void)
{
    is_forked = true;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

static ty_status refuse_fork(void)
{
    return ty_fail(TY_ERR_DEVICE,
                   "this process was forked from one that had used the GPU, and CUDA does not work "
                   "after a fork; first use the GPU, or ask for one, in the child");
}

bool ty_cuda_enter_quietly(const ty_device *device)
{
    return !is_forked && ty_cu.cuCtxSetCurrent(ty_gpu_of(device)->context) == CUDA_SUCCESS;
}

ty_status ty_cuda_enter(const ty_device *device)
{
    if (is_forked)
        return refuse_fork();
    return TY_CU(cuCtxSetCurrent, ty_gpu_of(device)->context);
}

ty_status ty_cuda_count(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *count = is_forked; /* there is a GPU, which is worth a warning */
    if (is_forked)
        return refuse_fork();
    TY_TRY(ty_cuda_load(&ty_driver_library));
    TY_TRY(TY_CU(cuInit, 0));
    pthread_once(&once, watch_forks);
    TY_TRY(TY_CU(cuDeviceGetCount, count));
    return *count > 0 ? TY_OK : ty_fail(TY_ERR_DEVICE, "the CUDA driver sees no GPU");
}

static ty_status read_properties(ty_gpu *gpu, CUdevice handle)
{
    int major, minor;
    TY_TRY(TY_CU(cuDeviceGetName, gpu->model, sizeof gpu->model, handle));
    TY_TRY(TY_CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
    TY_TRY(TY_CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
    TY_TRY(
        TY_CU(cuDeviceGetAttribute, &gpu->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle));
    TY_TRY(TY_CU(cuDeviceGetAttribute, &gpu->shared_bytes,
                 CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle));
    gpu->architecture = 10 * major + minor;
    if (gpu->architecture < 70)
        return ty_fail(TY_ERR_DEVICE, "%s has compute capability %d.%d, and Tycho needs 7.0 or later",
                       gpu->model, major, minor);
    return TY_OK;
}

ty_status ty_cuda_check_usable(void)
{
    CUdevice handle;
    TY_TRY(TY_CU(cuDeviceGet, &handle, 0));
    TY_TRY(read_properties(&(ty_gpu){0}, handle));
    return ty_cuda_library_stamp(&ty_nvrtc_library) ? TY_OK : ty_cuda_load(&ty_nvrtc_library);
}

static ty_status make_fault_flag(ty_gpu *gpu, const ty_stream *stream)
{
    CUdeviceptr address;
    TY_TRY(TY_CU(cuMemHostAlloc, (void **)&gpu->fault_record, sizeof *gpu->fault_record,
                 CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    *gpu->fault_record = (ty_fault_record){0};
    ty_fault_flag flag = {.record = gpu->fault_record};
    TY_TRY(TY_CU(cuMemAlloc_v2, &address, sizeof flag));
    gpu->faults = (void *)(uintptr_t)address;
    TY_TRY(TY_CU(cuMemcpyAsync, address, ty_cuda_address(&flag), sizeof flag, stream->handle));
    return TY_CU(cuStreamSynchronize, stream->handle);
}

static ty_status start(ty_device *device, int index)
{
    ty_gpu *gpu = ty_gpu_of(device);
    CUdevice handle;
    TY_TRY(TY_CU(cuDeviceGet, &handle, index));
    TY_TRY(read_properties(gpu, handle));
    TY_TRY(TY_CU(cuDevicePrimaryCtxRetain, &gpu->context, handle));
    TY_TRY(ty_cuda_driver.create_stream(device, &device->default_stream));
    return make_fault_flag(gpu, device->default_stream);
}

ty_status ty_cuda_open(ty_device *device, int index)
{
    int count;
    TY_TRY(ty_cuda_count(&count));
    device->state = ty_calloc(1, sizeof(ty_gpu));
    if (!device->state)
        return ty_failure();
    device->driver = &ty_cuda_driver;
    device->backend = &ty_cuda_backend;
    ty_status status = start(device, index);
    if (status) {
        free(device->state);
        device->state = NULL;
    }
    return status;
}
