/* Loads cuDNN, and gives each thread a handle for each GPU. */
#include "cuda/blas/cublaslt.h"
#include "cuda/dnn/graph.h"
#include "cuda/handles.h"

#include <dlfcn.h>

ty_cudnn_calls ty_cudnn;

static ty_cuda_version read_version(void)
{
    return ty_cuda_version_from((int)ty_cudnn.cudnnGetVersion());
}

/* Any question makes cuDNN open its other files, which never unload and would then serve the next copy that
 * we try. So under a driver that is likely to be too old, it is asked in a namespace of its own. */
static int read_cuda(const char *path)
{
    bool is_doubtful = ty_driver_library.loaded && ty_driver_library.version.major < 13;
    void *handle = is_doubtful ? dlmopen(LM_ID_NEWLM, path, RTLD_LAZY) : NULL;
    handle = handle ? handle : dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle)
        return 0;
    size_t (*ask)(void);
    *(void **)&ask = dlsym(handle, "cudnnGetCudartVersion");
    int major = ask ? (int)(ask() / 1000) : 0;
    dlclose(handle);
    return major;
}

ty_cuda_library ty_cudnn_library = {.title = "cuDNN",
                                    .files = {{"libcudnn.so.9"}},
                                    .remedy = "pip install nvidia-cudnn-cu13 (nvidia-cudnn-cu12 for CUDA 12)",
                                    .symbols = TY_CUDNN_CALLS(TY_CUDA_SYMBOL),
                                    .table = &ty_cudnn,
                                    .read_version = read_version,
                                    .oldest = {9, 0, 0},
                                    .read_cuda = read_cuda};

ty_status ty_dnn_load(void)
{
    TY_TRY(ty_cuda_load(&ty_nvrtc_library));
    TY_TRY(ty_cuda_load(&ty_cublaslt_library));
    return ty_cuda_load(&ty_cudnn_library);
}

bool ty_dnn_is_present(void)
{
    static atomic_bool missing;
    if (missing || ty_failure())
        return false;
    missing = ty_dnn_load() != TY_OK;
    ty_clear_failure();
    return !missing;
}

ty_status ty_dnn_check(int status, const char *what)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return TY_OK;
    char detail[512] = "";
    ty_cudnn.cudnnGetLastErrorString(detail, sizeof detail);
    return ty_fail(TY_ERR_LIBRARY, "cuDNN %d.%d failed in %s: %s%s%s", ty_cudnn_library.version.major,
                   ty_cudnn_library.version.minor, what, ty_cudnn.cudnnGetErrorString(status),
                   *detail ? ": " : "", detail);
}

int ty_dnn_data_type(ty_dtype dtype)
{
    static const int types[TY_DTYPE_COUNT] = {
        [TY_BOOL] = CUDNN_DATA_BOOLEAN,  [TY_UINT8] = CUDNN_DATA_UINT8,
        [TY_INT8] = CUDNN_DATA_INT8,     [TY_INT16] = -1,
        [TY_INT32] = CUDNN_DATA_INT32,   [TY_INT64] = CUDNN_DATA_INT64,
        [TY_FLOAT16] = CUDNN_DATA_HALF,  [TY_BFLOAT16] = CUDNN_DATA_BFLOAT16,
        [TY_FLOAT32] = CUDNN_DATA_FLOAT, [TY_FLOAT64] = CUDNN_DATA_DOUBLE};
    return types[dtype];
}

static ty_status create_handle(void **handle)
{
    return ty_dnn_check(ty_cudnn.cudnnCreate((cudnnHandle_t *)handle), "cudnnCreate");
}

ty_status ty_dnn_handle(ty_device *device, ty_stream *stream, void **handle)
{
    TY_TRY(ty_dnn_load());
    if (ty_gpu_of(device)->architecture < 75 && ty_cuda_is_at_least(&ty_cudnn_library, 9, 11))
        return ty_fail(TY_ERR_LIBRARY,
                       "%s is cuDNN %d.%d, and 9.11 dropped GPUs of compute capability 7.0; pip install "
                       "'nvidia-cudnn-cu12<9.11', or name such a folder in TYCHO_CUDA_PATH",
                       ty_cudnn_library.path, ty_cudnn_library.version.major, ty_cudnn_library.version.minor);
    TY_TRY(ty_cuda_own_handle(device, TY_CUDNN_HANDLE, create_handle, handle));
    return stream ? ty_dnn_check(ty_cudnn.cudnnSetStream(*handle, stream->handle), "cudnnSetStream") : TY_OK;
}
