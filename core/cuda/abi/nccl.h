/* The part of NCCL's interface that Tycho uses. Checked against <nccl.h>. */
#ifndef TY_CUDA_ABI_NCCL_H
#define TY_CUDA_ABI_NCCL_H

#include <stddef.h>

typedef int ncclResult_t;
typedef int ncclDataType_t;
typedef int ncclRedOp_t;
typedef struct nccl_communicator *ncclComm_t;
typedef struct {
    char internal[128];
} ncclUniqueId;

enum {
    ncclSuccess = 0,
    ncclInvalidUsage = 5,

    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,

    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclInt64 = 4,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
};

// clang-format off
#define TY_NCCL_CALLS(X) \
    X(ncclResult_t, ncclGetVersion, (int *)) \
    X(const char *, ncclGetErrorString, (ncclResult_t)) \
    X(const char *, ncclGetLastError, (ncclComm_t)) \
    X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *)) \
    X(ncclResult_t, ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int)) \
    X(ncclResult_t, ncclGroupStart, (void)) \
    X(ncclResult_t, ncclGroupEnd, (void)) \
    X(ncclResult_t, ncclAllReduce, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, void *)) \
    X(ncclResult_t, ncclBroadcast, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, void *)) \
    X(ncclResult_t, ncclAllGather, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, void *)) \
    X(ncclResult_t, ncclReduceScatter, \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, void *))
// clang-format on

#endif
