#include "cuda/linalg/libraries.h"

#include "cuda/blas/cublaslt.h"
#include "cuda/handles.h"

#define CUBLAS_WORKSPACE (4 << 20)

ty_cublas_calls ty_cublas;
ty_cusolver_calls ty_cusolver;

static ty_cuda_version version_by(int (*get_property)(int, int *))
{
    ty_cuda_version version = {0};
    get_property(MAJOR_VERSION, &version.major);
    get_property(MINOR_VERSION, &version.minor);
    get_property(PATCH_LEVEL, &version.patch);
    return version;
}

static ty_cuda_version cublas_version(void)
{
    return version_by(ty_cublas.cublasGetProperty);
}

static ty_cuda_version cusolver_version(void)
{
    return version_by(ty_cusolver.cusolverGetProperty);
}

ty_cuda_library ty_cublas_library = {.title = "cuBLAS",
                                     .files = {{"libcublas.so.13", 13}, {"libcublas.so.12", 12}},
                                     .remedy = "pip install nvidia-cublas (nvidia-cublas-cu12 for CUDA 12)",
                                     .symbols = TY_CUBLAS_CALLS(TY_CUDA_SYMBOL),
                                     .table = &ty_cublas,
                                     .read_version = cublas_version,
                                     .oldest = {12, 0, 0}};

ty_cuda_library ty_cusolver_library = {.title = "cuSOLVER",
                                       .files = {{"libcusolver.so.12", 13}, {"libcusolver.so.11", 12}},
                                       .remedy =
                                           "pip install nvidia-cusolver (nvidia-cusolver-cu12 for CUDA 12)",
                                       .symbols = TY_CUSOLVER_CALLS(TY_CUDA_SYMBOL),
                                       .table = &ty_cusolver,
                                       .read_version = cusolver_version,
                                       .oldest = {11, 7, 1}};

ty_status ty_solver_check(int status, const char *call)
{
    return status ? ty_fail(TY_ERR_LIBRARY, "%s failed with status %d", call, status) : TY_OK;
}

/* Each library needs the one before, and must get the copy that we chose. */
static ty_status load_cublas(void)
{
    TY_TRY(ty_cuda_load(&ty_cublaslt_library));
    return ty_cuda_load(&ty_cublas_library);
}

static ty_status create_cublas(void **handle)
{
    return ty_solver_check(ty_cublas.cublasCreate_v2((cublasHandle_t *)handle), "cublasCreate");
}

static ty_status create_cusolver(void **handle)
{
    return ty_solver_check(ty_cusolver.cusolverDnCreate((cusolverDnHandle_t *)handle), "cusolverDnCreate");
}

ty_status ty_cublas_handle(ty_execution *execution, cublasHandle_t *handle)
{
    void *workspace = NULL; /* or it would allocate some inside a capture */
    TY_TRY(load_cublas());
    TY_TRY(ty_cuda_own_handle(execution->device, TY_CUBLAS_HANDLE, create_cublas, (void **)handle));
    TY_TRY(ty_scratch(execution, CUBLAS_WORKSPACE, &workspace));
    if (execution->warm_up)
        return TY_OK;
    TY_TRY(
        ty_solver_check(ty_cublas.cublasSetStream_v2(*handle, ty_cuda_stream(execution)), "cublasSetStream"));
    return ty_solver_check(ty_cublas.cublasSetWorkspace_v2(*handle, workspace, CUBLAS_WORKSPACE),
                           "cublasSetWorkspace");
}

ty_status ty_cusolver_handle(const ty_execution *execution, cusolverDnHandle_t *handle)
{
    TY_TRY(load_cublas());
    TY_TRY(ty_cuda_load(&ty_cusolver_library));
    TY_TRY(ty_cuda_own_handle(execution->device, TY_CUSOLVER_HANDLE, create_cusolver, (void **)handle));
    return ty_solver_check(ty_cusolver.cusolverDnSetStream(*handle, ty_cuda_stream(execution)),
                           "cusolverDnSetStream");
}
