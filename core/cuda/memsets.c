/* Some of cuBLASLt's kernels have a word of their workspace cleared first. In a graph, a kernel that follows
 * such a memset starts about 8 us after the one before has ended, so a kernel of ours takes the memset's
 * place. */
#include "cuda/memsets.h"

#include "cuda/abi/graph_nodes.h"
#include "cuda/launch.h"

#include "cuda/kernels/set_bytes.h"

#include <stdlib.h>

#define THREADS 256
#define MOST_BYTES 16384
#define MOST_EDGES 16

static struct {
    TY_GRAPH_NODE_CALLS(TY_CUDA_POINTER)
} cu;

static ty_cuda_version version(void)
{
    return ty_driver_library.version;
}

/* Older drivers lack these calls. */
static ty_cuda_library library = {
    .title = "the CUDA driver's graphs",
    .files = {{"libcuda.so.1", 0}},
    .remedy = "update NVIDIA's driver",
    .is_driver = true,
    .symbols = TY_GRAPH_NODE_CALLS(TY_CUDA_SYMBOL),
    .table = &cu,
    .read_version = version,
};

#define CU(call, ...) ty_cuda_status(cu.call(__VA_ARGS__), #call)

static bool is_small_memset(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *memset)
{
    CUgraphNodeType type = 0;
    return !cu.cuGraphNodeGetType(node, &type) && type == CU_GRAPH_NODE_TYPE_MEMSET &&
           !cu.cuGraphMemsetNodeGetParams(node, memset) && memset->height <= 1 &&
           memset->width * memset->elementSize <= MOST_BYTES;
}

/* The driver removes no node from a graph that allocates or frees memory, as some of cuSOLVER's do. */
static bool is_editable(const CUgraphNode *nodes, size_t count)
{
    CUgraphNodeType type = 0;
    for (size_t i = 0; i < count; i++)
        if (cu.cuGraphNodeGetType(nodes[i], &type) || type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ||
            type == CU_GRAPH_NODE_TYPE_MEM_FREE)
            return false;
    return true;
}

static ty_status replace(ty_device *device, CUgraph graph, CUgraphNode node,
                         const CUDA_MEMSET_NODE_PARAMS *memset)
{
    static const ty_cuda_source source = {"set_bytes.cu", "set_bytes"};
    CUgraphNode before[MOST_EDGES], after[MOST_EDGES], own = NULL;
    size_t before_count = MOST_EDGES, after_count = MOST_EDGES;
    /* These fail for an edge that is no plain one. */
    if (cu.cuGraphNodeGetDependencies_v2(node, before, NULL, &before_count) || before_count >= MOST_EDGES ||
        cu.cuGraphNodeGetDependentNodes_v2(node, after, NULL, &after_count) || after_count >= MOST_EDGES)
        return TY_OK;
    ty_set_bytes_arguments arguments = {memset->dst, memset->value, (int)memset->elementSize,
                                        (int)(memset->width * memset->elementSize)};
    CUDA_KERNEL_NODE_PARAMS launch = {NULL, 1, 1, 1, THREADS, 1, 1, 0, (void *[]){&arguments}};
    ty_cuda_kernel *kernel = ty_cuda_specialise(device, &source, NULL, THREADS, "");
    TY_TRY(kernel ? ty_cuda_load_kernel(kernel, &launch.func) : ty_failure());
    TY_TRY(CU(cuGraphAddKernelNode_v2, &own, graph, before, before_count, &launch));
    for (size_t i = 0; i < after_count; i++)
        TY_TRY(CU(cuGraphAddDependencies_v2, graph, &own, &after[i], NULL, 1));
    return CU(cuGraphDestroyNode, node);
}

ty_status ty_cuda_replace_memsets(ty_device *device, CUgraph graph)
{
    size_t count = 0;
    if (!ty_cuda_is_at_least(&ty_driver_library, 12, 3) || ty_failure())
        return TY_OK;
    TY_TRY(ty_cuda_load(&library));
    TY_TRY(CU(cuGraphGetNodes, graph, NULL, &count));
    CUgraphNode *nodes = count ? ty_calloc(count, sizeof(CUgraphNode)) : NULL;
    bool edits = nodes && !CU(cuGraphGetNodes, graph, nodes, &count) && is_editable(nodes, count);
    CUDA_MEMSET_NODE_PARAMS memset;
    for (size_t i = 0; edits && i < count && !ty_failure(); i++)
        if (is_small_memset(nodes[i], &memset))
            replace(device, graph, nodes[i], &memset);
    free((void *)nodes);
    return ty_failure();
}
