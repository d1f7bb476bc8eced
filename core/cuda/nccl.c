/* Collectives between GPUs. NCCL gets a stream of its own, which events tie to the caller's; under capture
 * that makes it a branch of the graph. */
#include "cuda/abi/nccl.h"
#include "backend/network.h"
#include "cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    TY_NCCL_CALLS(TY_CUDA_POINTER)
} nccl;

static ty_cuda_version nccl_version(void)
{
    int code = 0;
    nccl.ncclGetVersion(&code);
    return ty_cuda_version_from(code);
}

/* NCCL has no call for this. Its banner, such as "2.28.9+cuda13.0", lies ahead of its kernels. */
static int read_cuda(const char *path)
{
    enum { SEARCHED_BYTES = 8 << 20 };
    static const char mark[] = "+cuda";
    FILE *file = fopen(path, "rb");
    char *bytes = file ? calloc(SEARCHED_BYTES + 1, 1) : NULL;
    const char *at = bytes ? memmem(bytes, fread(bytes, 1, SEARCHED_BYTES, file), mark, strlen(mark)) : NULL;
    int major = at ? (int)strtol(at + strlen(mark), NULL, 10) : 0;
    free(bytes);
    if (file)
        fclose(file);
    return major;
}

static ty_cuda_library library = {
    .title = "NCCL",
    .files = {{"libnccl.so.2", 0}},
    .remedy = "pip install nvidia-nccl-cu13 (nvidia-nccl-cu12 for CUDA 12)",
    .symbols = TY_NCCL_CALLS(TY_CUDA_SYMBOL),
    .table = &nccl,
    .read_version = nccl_version,
    .oldest = {2, 18, 0},
    .read_cuda = read_cuda,
};

static ty_status status_of(ncclResult_t result)
{
    if (result == ncclSuccess)
        return TY_OK;
    return ty_fail(TY_ERR_LIBRARY, "NCCL failed: %s. %s", nccl.ncclGetErrorString(result),
                   nccl.ncclGetLastError(NULL));
}

/* The last collectives of one kind. */
typedef struct {
    ty_event *done;
    bool is_busy; /* they were started and not waited for */
} milestone;

typedef struct {
    ty_network network;
    ty_device *device;
    ncclComm_t communicator;
    ty_stream *stream;
    ty_event *ready;
    milestone last[2][TY_COLLECTIVE_KINDS]; /* eager and replayed: a capture's events serve it alone */
} nccl_network;

static ncclResult_t queue(const nccl_network *self, const ty_collective *c)
{
    static const ncclDataType_t types[TY_DTYPE_COUNT] = {
        [TY_UINT8] = ncclUint8,     [TY_INT8] = ncclInt8,       [TY_INT32] = ncclInt32,
        [TY_INT64] = ncclInt64,     [TY_FLOAT16] = ncclFloat16, [TY_BFLOAT16] = ncclBfloat16,
        [TY_FLOAT32] = ncclFloat32, [TY_FLOAT64] = ncclFloat64,
    };
    static const ncclRedOp_t operations[] = {
        [TY_COMBINE_SUM] = ncclSum, [TY_COMBINE_PRODUCT] = ncclProd, [TY_COMBINE_MAX] = ncclMax,
        [TY_COMBINE_MIN] = ncclMin, [TY_COMBINE_AVERAGE] = ncclAvg,
    };
    ncclDataType_t type = types[c->dtype];
    ncclRedOp_t operation = operations[c->combination];
    size_t count = (size_t)c->count;
    CUstream stream = self->stream->handle;
    switch (c->kind) {
    case TY_ALL_REDUCE:
        return nccl.ncclAllReduce(c->from, c->to, count, type, operation, self->communicator, stream);
    case TY_BROADCAST:
        return nccl.ncclBroadcast(c->from, c->to, count, type, c->root, self->communicator, stream);
    case TY_ALL_GATHER: return nccl.ncclAllGather(c->from, c->to, count, type, self->communicator, stream);
    default:
        return nccl.ncclReduceScatter(c->from, c->to, count, type, operation, self->communicator, stream);
    }
}

/* NCCL runs a group as one kernel, so small tensors need no packing. */
static ty_status start(ty_network *network, const ty_collective *list, int count,
                       const ty_execution *execution)
{
    nccl_network *self = (nccl_network *)network;
    ty_device *device = self->device;
    milestone *last = &self->last[execution->replayed][list->kind];
    TY_TRY(device->driver->record_event(device, self->ready, execution->stream));
    TY_TRY(device->driver->stream_wait(device, self->stream, self->ready));
    last->is_busy = true;
    ncclResult_t result = nccl.ncclGroupStart();
    for (int i = 0; i < count && result == ncclSuccess; i++)
        result = queue(self, &list[i]);
    ncclResult_t ending = nccl.ncclGroupEnd();
    TY_TRY(status_of(result == ncclSuccess ? ending : result));
    return device->driver->record_event(device, last->done, self->stream);
}

static ty_status wait(ty_network *network, ty_collective_kind kind, const ty_execution *execution)
{
    nccl_network *self = (nccl_network *)network;
    milestone *last = &self->last[execution->replayed][kind];
    bool was_busy = last->is_busy;
    last->is_busy = false;
    return was_busy ? self->device->driver->stream_wait(self->device, execution->stream, last->done) : TY_OK;
}

/* The other processes may still need this one's part of a collective. An all-reduce that nothing waited for
 * is from a backward pass that failed, and they may never start it. */
static void finish_at_exit(int status, void *network)
{
    const nccl_network *self = network;
    if (status == 0 && !self->last[false][TY_ALL_REDUCE].is_busy)
        self->device->driver->synchronize(self->device, NULL);
}

ty_status ty_cuda_network_address(ty_network_address *out)
{
    /* Buffers can be registered only if all ranks capture together, and one may record a new shape alone. */
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    TY_TRY(ty_cuda_load(&ty_driver_library)); /* which decides what NCCL can run */
    return ty_cuda_load(&library) ? ty_failure()
           : out                  ? status_of(nccl.ncclGetUniqueId((ncclUniqueId *)out))
                                  : TY_OK;
}

static ty_status join(nccl_network *self, const ty_network_address *address, int rank, int size)
{
    ty_device *device = self->device;
    ncclUniqueId id;
    memcpy(&id, address, sizeof id);
    TY_TRY(ty_cuda_load(&library));
    TY_TRY(device->driver->create_stream(device, &self->stream));
    TY_TRY(device->driver->create_event(device, false, &self->ready));
    for (int i = 0; i < 2 * TY_COLLECTIVE_KINDS; i++)
        TY_TRY(device->driver->create_event(device, false, &self->last[i % 2][i / 2].done));
    ncclResult_t result = nccl.ncclCommInitRank(&self->communicator, size, id, rank);
    if (result == ncclInvalidUsage)
        return ty_fail(TY_ERR_DEVICE, "NCCL refused %s; each rank needs a GPU of its own. %s", device->name,
                       nccl.ncclGetLastError(NULL));
    return status_of(result);
}

ty_status ty_cuda_open_network(ty_device *device, const ty_network_address *address, int rank, int size,
                               ty_network **out)
{
    nccl_network *self = ty_calloc(1, sizeof *self);
    *out = NULL;
    if (!self)
        return ty_failure();
    *self = (nccl_network){{.averages = true, .start = start, .wait = wait}, device};
    if (join(self, address, rank, size)) {
        for (int i = 0; i < 2 * TY_COLLECTIVE_KINDS; i++)
            device->driver->destroy_event(device, self->last[i % 2][i / 2].done);
        device->driver->destroy_event(device, self->ready);
        if (self->stream)
            device->driver->destroy_stream(device, self->stream);
        free(self);
        return ty_failure();
    }
    on_exit(finish_at_exit, self);
    *out = &self->network;
    return TY_OK;
}

void ty_cuda_report_network(ty_text *report)
{
    if (ty_cuda_load(&library)) {
        ty_clear_failure();
        ty_append(report, "?NCCL\t%s\n", ty_this_thread()->message);
    } else {
        ty_append(report, "NCCL\t%d.%d.%d, %s\n", library.version.major, library.version.minor,
                  library.version.patch, library.path);
    }
}
