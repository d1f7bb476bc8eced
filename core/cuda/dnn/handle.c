/* Loads cuDNN, and gives each thread a handle for each GPU. */
#include "cuda/blas/cublaslt.h"
#include "cuda/dnn/graph.h"

#include <dlfcn.h>
#include <pthread.h>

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

/* A thread's handles. Plans outlive the thread that made them, so its handles pass to the next new thread. */
typedef struct handles {
    cudnnHandle_t of_device[TY_MAX_DEVICES];
    struct handles *next;
} handles;

static pthread_key_t own_handles;
static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static handles *spare;

static void give_up(void *own)
{
    pthread_mutex_lock(&spare_lock);
    ((handles *)own)->next = spare;
    spare = own;
    pthread_mutex_unlock(&spare_lock);
}

static void create_key(void)
{
    pthread_key_create(&own_handles, give_up);
}

static handles *this_threads_handles(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    handles *own = pthread_getspecific(own_handles);
    if (own)
        return own;
    pthread_mutex_lock(&spare_lock);
    own = spare;
    spare = own ? own->next : NULL;
    pthread_mutex_unlock(&spare_lock);
    own = own ? own : ty_calloc(1, sizeof *own);
    pthread_setspecific(own_handles, own);
    return own;
}

ty_status ty_dnn_handle(ty_device *device, ty_stream *stream, void **handle)
{
    TY_TRY(ty_dnn_load());
    if (ty_gpu_of(device)->architecture < 75 && ty_cuda_is_at_least(&ty_cudnn_library, 9, 11))
        return ty_fail(TY_ERR_LIBRARY,
                       "%s is cuDNN %d.%d, and 9.11 dropped GPUs of compute capability 7.0; pip install "
                       "'nvidia-cudnn-cu12<9.11', or name such a folder in TYCHO_CUDA_PATH",
                       ty_cudnn_library.path, ty_cudnn_library.version.major, ty_cudnn_library.version.minor);
    TY_TRY(ty_cuda_enter(device));
    handles *own = this_threads_handles();
    if (!own)
        return TY_ERR_MEMORY;
    if (!own->of_device[device->slot]) {
        cudnnHandle_t created;
        if (ty_cudnn.cudnnCreate(&created) != CUDNN_STATUS_SUCCESS) {
            ty_empty_cache(device); /* it needs device memory of its own */
            TY_TRY(ty_dnn_check(ty_cudnn.cudnnCreate(&created), "cudnnCreate"));
        }
        own->of_device[device->slot] = created;
    }
    *handle = own->of_device[device->slot];
    return stream ? ty_dnn_check(ty_cudnn.cudnnSetStream(*handle, stream->handle), "cudnnSetStream") : TY_OK;
}
