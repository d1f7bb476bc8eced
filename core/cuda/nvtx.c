#include "cuda/nvtx.h"

#include "cuda/abi/nvtx.h"
#include "device/device.h"

#include <pthread.h>

static struct {
    TY_NVTX_CALLS(TY_CUDA_POINTER)
} nvtx;

/* The library has no call that tells its version. */
static ty_cuda_version read_version(void)
{
    return (ty_cuda_version){0};
}

ty_cuda_library ty_nvtx_library = {
    .title = "NVTX",
    .files = {{"libnvtx3interop.so.1", 0}, {"libnvToolsExt.so.1", 0}},
    .remedy = "pip install nvidia-nvtx",
    .symbols = TY_NVTX_CALLS(TY_CUDA_SYMBOL),
    .table = &nvtx,
    .read_version = read_version,
};

static void load_if_present(void)
{
    ty_status pending = ty_failure();
    ty_cuda_load(&ty_nvtx_library);
    ty_this_thread()->status = pending;
}

void ty_cuda_mark_range(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_if_present);
    if (ty_nvtx_library.loaded && name)
        nvtx.nvtxRangePushA(name);
    else if (ty_nvtx_library.loaded)
        nvtx.nvtxRangePop();
}
