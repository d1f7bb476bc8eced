/* Memory, streams, events and graphs on a GPU. */
#include "backend/preloading.h"
#include "cuda/gpu.h"
#include "cuda/launch.h"
#include "cuda/memsets.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNTER_BYTES (TY_CUDA_COUNTERS * sizeof(unsigned))
#define MAX_CAPTURED_STREAMS 32

/* A graph may be replayed beside any stream, so each of its branches has counters of its own. */
struct ty_captured_work {
    CUgraphExec graph;
    unsigned *counters;
    const ty_stream *branch[MAX_CAPTURED_STREAMS];
    struct holding {
        void (*let_go)(void *held);
        void *held;
    } * holdings;
    int holding_count, holding_capacity;
};

static _Thread_local ty_captured_work *capturing;
/* Waiting for a whole GPU fails while any thread captures, and spoils the capture. Captures are the readers.
 */
static pthread_rwlock_t capture_lock = PTHREAD_RWLOCK_INITIALIZER;

static CUresult wait_for_context(void)
{
    pthread_rwlock_wrlock(&capture_lock);
    CUresult result = ty_cu.cuCtxSynchronize();
    pthread_rwlock_unlock(&capture_lock);
    return result;
}

bool ty_cuda_wait_quietly(const ty_device *device)
{
    return !capturing && ty_cuda_enter_quietly(device) && wait_for_context() == CUDA_SUCCESS;
}

/* ---- Memory ---- */

static void *allocate(ty_device *device, size_t bytes)
{
    CUdeviceptr address = 0;
    if (ty_cuda_enter(device))
        return NULL;
    CUresult result = ty_cu.cuMemAlloc_v2(&address, TY_MAX(bytes, 1));
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY)
        ty_cuda_failure(result, "cuMemAlloc");
    return result == CUDA_SUCCESS ? (void *)(uintptr_t)address : NULL;
}

static void release(ty_device *device, void *data, size_t bytes)
{
    (void)bytes;
    if (data && ty_cuda_enter_quietly(device))
        ty_cu.cuMemFree_v2(ty_cuda_address(data));
}

static void *reserve(ty_device *device, size_t bytes)
{
    CUdeviceptr address = 0;
    bool is_reserved =
        ty_cuda_enter_quietly(device) && ty_cu.cuMemAddressReserve(&address, bytes, 0, 0, 0) == CUDA_SUCCESS;
    return is_reserved ? (void *)(uintptr_t)address : NULL;
}

static bool commit(ty_device *device, void *data, size_t bytes)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device->slot - 1},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUmemAllocationProp how = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = access.location};
    CUmemGenericAllocationHandle memory = 0;
    if (!ty_cuda_enter_quietly(device) || ty_cu.cuMemCreate(&memory, bytes, &how, 0))
        return false;
    bool is_mapped = ty_cu.cuMemMap(ty_cuda_address(data), bytes, 0, memory, 0) == CUDA_SUCCESS;
    ty_cu.cuMemRelease(memory); /* the mapping keeps it */
    if (is_mapped && ty_cu.cuMemSetAccess(ty_cuda_address(data), bytes, &access, 1) == CUDA_SUCCESS)
        return true;
    if (is_mapped)
        ty_cu.cuMemUnmap(ty_cuda_address(data), bytes);
    return false;
}

static void release_reserved(ty_device *device, void *data, size_t committed, size_t reserved)
{
    if (!ty_cuda_wait_quietly(device))
        return;
    if (committed)
        ty_cu.cuMemUnmap(ty_cuda_address(data), committed);
    ty_cu.cuMemAddressFree(ty_cuda_address(data), reserved);
}

static ty_status describe(ty_device *device, ty_device_facts *facts)
{
    snprintf(facts->model, sizeof facts->model, "%s", ty_gpu_of(device)->model);
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuMemGetInfo_v2, &facts->free_bytes, &facts->total_bytes);
}

static ty_status copy(ty_device *device, void *to, const void *from, size_t bytes, ty_direction direction,
                      ty_stream *stream)
{
    (void)direction; /* the driver tells from the addresses */
    if (bytes == 0)
        return TY_OK;
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuMemcpyAsync, ty_cuda_address(to), ty_cuda_address(from), bytes, stream->handle);
}

static void *allocate_pinned(ty_device *device, size_t bytes)
{
    void *data;
    if (!ty_cuda_enter_quietly(device) ||
        ty_cu.cuMemHostAlloc(&data, TY_MAX(bytes, 1), CU_MEMHOSTALLOC_PORTABLE))
        return NULL;
    return data;
}

static void release_pinned(ty_device *device, void *data)
{
    if (data && ty_cuda_enter_quietly(device))
        ty_cu.cuMemFreeHost(data);
}

static ty_status allocate_counters(int sets, CUstream stream, unsigned **out)
{
    CUdeviceptr address;
    TY_TRY(TY_CU(cuMemAlloc_v2, &address, sets * COUNTER_BYTES));
    *out = (unsigned *)(uintptr_t)address;
    TY_TRY(TY_CU(cuMemsetD8Async, address, 0, sets * COUNTER_BYTES, stream));
    return TY_CU(cuStreamSynchronize, stream);
}

ty_status ty_cuda_counters(const ty_execution *execution, unsigned **out)
{
    *out = execution->warm_up ? NULL : execution->stream->counters;
    if (!capturing || execution->warm_up)
        return TY_OK;
    for (int i = 0; i < MAX_CAPTURED_STREAMS; i++)
        if (!capturing->branch[i] || capturing->branch[i] == execution->stream) {
            capturing->branch[i] = execution->stream;
            *out = capturing->counters + (size_t)i * TY_CUDA_COUNTERS;
            return TY_OK;
        }
    return ty_fail(TY_ERR_UNSUPPORTED, "a capture may use %d streams at most", MAX_CAPTURED_STREAMS);
}

/* ---- Streams ---- */

static void destroy_stream(ty_device *device, ty_stream *stream)
{
    if (stream->handle && ty_cuda_enter_quietly(device)) {
        ty_cu.cuStreamSynchronize(stream->handle);
        ty_cu.cuStreamDestroy_v2(stream->handle);
    }
    release(device, stream->counters, COUNTER_BYTES);
    free(stream);
}

static ty_status create_stream(ty_device *device, ty_stream **out)
{
    *out = NULL;
    TY_TRY(ty_cuda_enter(device));
    ty_stream *stream = ty_calloc(1, sizeof *stream);
    if (!stream)
        return ty_failure();
    ty_status status = TY_CU(cuStreamCreate, &stream->handle, CU_STREAM_NON_BLOCKING);
    if (!status)
        status = allocate_counters(1, stream->handle, &stream->counters);
    if (status)
        destroy_stream(device, stream);
    else
        *out = stream;
    return status;
}

static ty_status report_fault(const ty_gpu *gpu, CUstream stream)
{
    ty_fault_record *record = gpu->fault_record;
    int64_t fault = __atomic_exchange_n(&record->fault, TY_FAULT_NONE, __ATOMIC_ACQ_REL);
    if (fault == TY_FAULT_NONE)
        return TY_OK;
    ty_status status = ty_report_fault((ty_fault)fault, record->value, record->limit);
    ty_cu.cuMemsetD8Async(ty_cuda_address(gpu->faults), 0, sizeof(unsigned), stream);
    ty_cu.cuStreamSynchronize(stream);
    return status;
}

static ty_status wait_for_all_streams(void)
{
    if (capturing)
        return ty_fail(TY_ERR_COMPILE, "this thread cannot wait for the GPU while it captures work");
    return ty_cuda_status(wait_for_context(), "cuCtxSynchronize");
}

static ty_status synchronize(ty_device *device, ty_stream *stream)
{
    TY_TRY(ty_cuda_enter(device));
    TY_TRY(stream ? TY_CU(cuStreamSynchronize, stream->handle) : wait_for_all_streams());
    return report_fault(ty_gpu_of(device), (stream ? stream : device->default_stream)->handle);
}

/* ---- Events: a ty_event is the driver's own ---- */

static ty_status create_event(ty_device *device, bool timed, ty_event **out)
{
    CUevent event = NULL;
    *out = NULL;
    TY_TRY(ty_cuda_enter(device));
    TY_TRY(TY_CU(cuEventCreate, &event, timed ? 0 : CU_EVENT_DISABLE_TIMING));
    *out = (ty_event *)event;
    return TY_OK;
}

static void destroy_event(ty_device *device, ty_event *event)
{
    if (event && ty_cuda_enter_quietly(device))
        ty_cu.cuEventDestroy_v2((CUevent)event);
}

static ty_status record_event(ty_device *device, ty_event *event, ty_stream *stream)
{
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuEventRecord, (CUevent)event, stream->handle);
}

static ty_status stream_wait(ty_device *device, ty_stream *stream, ty_event *event)
{
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuStreamWaitEvent, stream->handle, (CUevent)event, 0);
}

static ty_status host_wait(ty_device *device, ty_event *event)
{
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuEventSynchronize, (CUevent)event);
}

static ty_status seconds_between(ty_device *device, ty_event *start, ty_event *end, double *seconds)
{
    float milliseconds;
    TY_TRY(host_wait(device, end));
    TY_TRY(TY_CU(cuEventElapsedTime, &milliseconds, (CUevent)start, (CUevent)end));
    *seconds = 1e-3 * milliseconds;
    return TY_OK;
}

/* ---- Graphs ---- */

bool ty_cuda_is_capturing(void)
{
    return capturing != NULL;
}

bool ty_cuda_add_to_capture(void (*let_go)(void *held), void *held)
{
    if (!ty_grow(&capturing->holdings, capturing->holding_count, &capturing->holding_capacity,
                 sizeof(struct holding)))
        return false;
    capturing->holdings[capturing->holding_count++] = (struct holding){let_go, held};
    return true;
}

static void destroy_capture(ty_device *device, ty_captured_work *work)
{
    if (!work)
        return;
    if (work->graph && ty_cuda_enter_quietly(device))
        ty_cu.cuGraphExecDestroy(work->graph);
    release(device, work->counters, MAX_CAPTURED_STREAMS * COUNTER_BYTES);
    for (int i = 0; i < work->holding_count; i++)
        work->holdings[i].let_go(work->holdings[i].held);
    free(work->holdings);
    free(work);
}

static ty_status begin_capture(ty_device *device, ty_stream *stream)
{
    if (capturing)
        return ty_fail(TY_ERR_COMPILE, "this thread is already capturing GPU work");
    ty_cuda_await_preloading(); /* a library that is starting may wait for the whole GPU */
    TY_TRY(ty_cuda_enter(device));
    ty_captured_work *work = ty_calloc(1, sizeof *work);
    if (!work)
        return ty_failure();
    ty_status status = allocate_counters(MAX_CAPTURED_STREAMS, stream->handle, &work->counters);
    pthread_rwlock_rdlock(&capture_lock);
    if (!status)
        status = TY_CU(cuStreamBeginCapture_v2, stream->handle, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    if (status) {
        pthread_rwlock_unlock(&capture_lock);
        destroy_capture(device, work);
    } else {
        capturing = work;
    }
    return status;
}

static ty_status end_capture(ty_device *device, ty_stream *stream, ty_captured_work **out)
{
    ty_captured_work *work = capturing;
    CUgraph graph = NULL;
    capturing = *out = NULL;
    if (!work)
        return ty_fail(TY_ERR_COMPILE, "this thread is not capturing GPU work");
    ty_cuda_enter_quietly(device);
    ty_status status = TY_CU(cuStreamEndCapture, stream->handle, &graph);
    pthread_rwlock_unlock(&capture_lock);
    if (!status)
        status = ty_cuda_replace_memsets(device, graph);
    if (!status)
        status = TY_CU(cuGraphInstantiateWithFlags, &work->graph, graph, 0);
    if (graph)
        ty_cu.cuGraphDestroy(graph);
    if (status)
        destroy_capture(device, work);
    else
        *out = work;
    return status;
}

static ty_status replay(ty_device *device, ty_captured_work *work, ty_stream *stream)
{
    TY_TRY(ty_cuda_enter(device));
    return TY_CU(cuGraphLaunch, work->graph, stream->handle);
}

const ty_driver ty_cuda_driver = {
    .allocate = allocate,
    .release = release,
    .describe = describe,
    .copy = copy,
    .reserve = reserve,
    .commit = commit,
    .release_reserved = release_reserved,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .synchronize = synchronize,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record_event = record_event,
    .stream_wait = stream_wait,
    .host_wait = host_wait,
    .seconds_between = seconds_between,
    .capture_name = "CUDA graph",
    .begin_capture = begin_capture,
    .end_capture = end_capture,
    .replay = replay,
    .destroy_capture = destroy_capture,
};
