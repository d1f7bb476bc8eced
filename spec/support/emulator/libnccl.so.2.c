/* NCCL between emulated GPUs, one in each process, on the MPI plug-in that ty.dist has loaded. */
#include "cuda/abi/nccl.h"
#include "dist/mpi_plugin.h"
#include "emulator.h"
#include "tensor/dtype.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define DECLARE(result, name, parameters) result name parameters;
TY_NCCL_CALLS(DECLARE)

static const ncclUniqueId only_id = {"an emulated address"};
static const ty_mpi_plugin *mpi;
static int ranks;

// clang-format off
ncclResult_t ncclGetVersion(int *version) { *version = 22809; return 0; }
const char *ncclGetErrorString(ncclResult_t result) { return result ? "refused by the emulator" : ""; }
const char *ncclGetLastError(ncclComm_t communicator) { (void)communicator; return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { *id = only_id; return 0; }
ncclResult_t ncclGroupStart(void) { return 0; }
ncclResult_t ncclGroupEnd(void) { return 0; }
// clang-format on

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank)
{
    mpi = dlsym(RTLD_DEFAULT, "ty_mpi");
    ranks = size;
    *out = (ncclComm_t)&ranks;
    return mpi && rank < size && memcmp(&id, &only_id, sizeof id) == 0 ? ncclSuccess : ncclInvalidUsage;
}

static void divide(char *element, ty_dtype dtype, int64_t count)
{
    void *core = dlopen("libtycho.so", RTLD_LAZY | RTLD_NOLOAD);
    ty_value (*load)(const void *, ty_dtype) = dlsym(core, "ty_load_element");
    void (*store)(void *, ty_dtype, ty_value) = dlsym(core, "ty_store_element");
    for (int64_t i = 0; i < count; i++, element += ty_dtype_size(dtype))
        store(element, dtype, ty_real_value(load(element, dtype).real / ranks));
}

static void run(void *data)
{
    ty_collective collective = *(ty_collective *)data;
    bool averages = collective.combination == TY_COMBINE_AVERAGE;
    collective.combination = averages ? TY_COMBINE_SUM : collective.combination;
    if (mpi->start(&collective) || mpi->wait(collective.kind))
        abort();
    if (averages)
        divide(collective.to, collective.dtype, collective.count);
}

static ncclResult_t queue(ty_collective_kind kind, const void *from, void *to, size_t count,
                          ncclDataType_t type, ncclRedOp_t operation, int root, ncclComm_t communicator,
                          void *stream)
{
    static const ty_dtype dtypes[] = {
        [ncclInt8] = TY_INT8,       [ncclUint8] = TY_UINT8,       [ncclInt32] = TY_INT32,
        [ncclInt64] = TY_INT64,     [ncclFloat16] = TY_FLOAT16,   [ncclFloat32] = TY_FLOAT32,
        [ncclFloat64] = TY_FLOAT64, [ncclBfloat16] = TY_BFLOAT16,
    };
    static const ty_combination combinations[] = {
        [ncclSum] = TY_COMBINE_SUM, [ncclProd] = TY_COMBINE_PRODUCT, [ncclMax] = TY_COMBINE_MAX,
        [ncclMin] = TY_COMBINE_MIN, [ncclAvg] = TY_COMBINE_AVERAGE,
    };
    ty_collective collective = {kind, combinations[operation], root, dtypes[type], (int64_t)count, from, to};
    if (communicator != (ncclComm_t)&ranks || emulator_enqueue(stream, run, &collective, sizeof collective))
        return ncclInvalidUsage;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, void *stream)
{
    return queue(TY_ALL_REDUCE, from, to, count, type, operation, 0, communicator, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, void *stream)
{
    return queue(TY_BROADCAST, from, to, count, type, ncclSum, root, communicator, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, void *stream)
{
    return queue(TY_ALL_GATHER, from, to, count, type, ncclSum, 0, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator, void *stream)
{
    return queue(TY_REDUCE_SCATTER, from, to, count, type, operation, 0, communicator, stream);
}
