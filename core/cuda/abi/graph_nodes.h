/* The driver's calls for editing a graph, from CUDA 12.3. Checked against <cuda.h> by tool/check-abi. */
#ifndef TY_CUDA_ABI_GRAPH_NODES_H
#define TY_CUDA_ABI_GRAPH_NODES_H

#include <stddef.h>

struct CUgraph_st;
typedef struct CUgraphNode_st *CUgraphNode;
typedef int CUgraphNodeType;

enum { CU_GRAPH_NODE_TYPE_MEMSET = 2, CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10, CU_GRAPH_NODE_TYPE_MEM_FREE = 11 };

typedef struct {
    unsigned long long dst;
    size_t pitch;
    unsigned value, elementSize;
    size_t width, height;
} CUDA_MEMSET_NODE_PARAMS;

typedef struct {
    struct CUfunc_st *func;
    unsigned gridDimX, gridDimY, gridDimZ;
    unsigned blockDimX, blockDimY, blockDimZ;
    unsigned sharedMemBytes;
    void **kernelParams, **extra;
    void *kern, *ctx;
} CUDA_KERNEL_NODE_PARAMS;

// clang-format off
#define TY_GRAPH_NODE_CALLS(X) \
    X(int, cuGraphGetNodes, (struct CUgraph_st *, CUgraphNode *, size_t *)) \
    X(int, cuGraphNodeGetType, (CUgraphNode, CUgraphNodeType *)) \
    X(int, cuGraphMemsetNodeGetParams, (CUgraphNode, CUDA_MEMSET_NODE_PARAMS *)) \
    X(int, cuGraphNodeGetDependencies_v2, (CUgraphNode, CUgraphNode *, void *, size_t *)) \
    X(int, cuGraphNodeGetDependentNodes_v2, (CUgraphNode, CUgraphNode *, void *, size_t *)) \
    X(int, cuGraphAddKernelNode_v2, (CUgraphNode *, struct CUgraph_st *, const CUgraphNode *, size_t, \
                                     const CUDA_KERNEL_NODE_PARAMS *)) \
    X(int, cuGraphAddDependencies_v2, (struct CUgraph_st *, const CUgraphNode *, const CUgraphNode *, const void *, size_t)) \
    X(int, cuGraphDestroyNode, (CUgraphNode))
// clang-format on

#endif
