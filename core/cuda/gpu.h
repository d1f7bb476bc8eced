/* An open GPU, and the driver's calls. */
#ifndef TY_CUDA_GPU_H
#define TY_CUDA_GPU_H

#include "backend/task.h"
#include "cuda/abi/driver.h"
#include "cuda/kernels/faults.h"
#include "cuda/library.h"

typedef struct {
    TY_DRIVER_CALLS(TY_CUDA_POINTER)
} ty_driver_calls;

extern ty_driver_calls ty_cu;

/* Records a driver's error in its own words. TY_TRY(TY_CU(cuStreamSynchronize, stream)). */
ty_status ty_cuda_failure(CUresult result, const char *call);
#define TY_CU(call, ...) ty_cuda_status(ty_cu.call(__VA_ARGS__), #call)

static inline ty_status ty_cuda_status(CUresult result, const char *call)
{
    return result == CUDA_SUCCESS ? TY_OK : ty_cuda_failure(result, call);
}

typedef struct {
    char model[128];
    int architecture; /* 90 for compute capability 9.0 */
    int multiprocessors;
    int shared_bytes; /* the most shared memory that one block can have */
    CUcontext context;
    void *faults; /* what kernels pass to flag_fault() */
    ty_fault_record *fault_record;
} ty_gpu;

static inline ty_gpu *ty_gpu_of(const ty_device *device)
{
    return device->state;
}

/* Makes the GPU current on this thread. Call it before using a vendor library; ty_cuda_launch does. */
ty_status ty_cuda_enter(const ty_device *device);
/* For calls whose failure has no one to tell: releases, which also run while the process ends. */
bool ty_cuda_enter_quietly(const ty_device *device);

#define TY_CUDA_COUNTERS 4096

struct ty_stream {
    CUstream handle;
    unsigned *counters;
};

static inline CUstream ty_cuda_stream(const ty_execution *execution)
{
    return execution->stream->handle;
}

/* TY_CUDA_COUNTERS zeros in device memory that no concurrent kernel shares, for is_last_block(). A kernel
 * must leave them zero. NULL in a warm-up. */
ty_status ty_cuda_counters(const ty_execution *execution, unsigned **out);

bool ty_cuda_is_capturing(void); /* on this thread */
/* Has this thread's capture call `let_go` when it is destroyed. False with a failure pending. */
bool ty_cuda_add_to_capture(void (*let_go)(void *held), void *held);
/* Waits for all the GPU's work before something is given back, where a failure has no one to tell. */
bool ty_cuda_wait_quietly(const ty_device *device);

extern const ty_driver ty_cuda_driver;

/* The driver takes device addresses as integers. */
static inline CUdeviceptr ty_cuda_address(const void *data)
{
    return (uintptr_t)data;
}

#endif
