/* The driver of an emulated H100. It refuses what the real one refuses while a stream is being captured. */
#include "cuda/abi/driver.h"
#include "cuda/abi/graph_nodes.h"
#include "emulator.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define DECLARE(result, name, parameters) result name parameters;
TY_DRIVER_CALLS(DECLARE)
TY_GRAPH_NODE_CALLS(DECLARE)

#define TOTAL_BYTES ((size_t)setting("TYCHO_EMULATOR_MIB", 2048) << 20)
#define SHARED_BYTES 232448
#define CHECK(condition) \
    if (!(condition)) \
    return CUDA_ERROR_INVALID_VALUE
#define NOT_UNDER_CAPTURE() \
    if (capture) \
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

typedef struct node {
    void (*run)(void *);
    struct node *next;
    _Alignas(16) char data[];
} node;

struct CUgraph_st {
    node *first, **end;
    struct CUstream_st *streams[64];
    int stream_count;
};
struct CUstream_st {
    CUgraph graph; /* being captured */
};
struct CUevent_st {
    CUgraph graph;
    double milliseconds;
};
struct CUfunc_st {
    void (*entry)(const void *); /* NULL for real machine code, which is not run */
    char name[80];
    int argument_bytes, thread_limit, shared_limit;
};
struct CUmod_st {
    void *library; /* NULL for real machine code */
    struct CUfunc_st function;
};

static _Thread_local CUgraph capture;
static _Thread_local CUcontext context;
static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;
static atomic_size_t allocated;
static atomic_int captures; /* of all threads */

static void run_node(node *work)
{
    pthread_mutex_lock(&running);
    work->run(work->data);
    pthread_mutex_unlock(&running);
}

int emulator_enqueue(void *stream, void (*run)(void *), const void *data, size_t bytes)
{
    CHECK(stream && context);
    CUgraph graph = ((CUstream)stream)->graph;
    node *work = calloc(1, sizeof *work + bytes);
    work->run = run;
    memcpy(work->data, data, bytes);
    if (graph) {
        *graph->end = work;
        graph->end = &work->next;
    } else {
        run_node(work);
        free(work);
    }
    return CUDA_SUCCESS;
}

static int setting(const char *variable, int usual)
{
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

// clang-format off
CUresult cuInit(unsigned flags) { return (CUresult)flags; }
CUresult cuDriverGetVersion(int *version) { *version = setting("TYCHO_EMULATOR_DRIVER", 13000); return 0; }
CUresult cuDeviceGetCount(int *count) { *count = setting("TYCHO_EMULATOR_GPUS", 1); return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return index != 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { snprintf(name, room, "Emulated GPU"); return device; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { *out = (CUcontext)&running; return device; }
CUresult cuCtxSetCurrent(CUcontext chosen) { context = chosen; return 0; }
CUresult cuCtxSynchronize(void) { return captures ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : 0; }
CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) { *free_bytes = TOTAL_BYTES - allocated; *total = TOTAL_BYTES; return 0; }
CUresult cuMemFreeHost(void *data) { NOT_UNDER_CAPTURE(); free(data); return 0; }
CUresult cuStreamCreate(CUstream *out, unsigned flags) { *out = calloc(1, sizeof **out); return flags > 1; }
CUresult cuStreamDestroy_v2(CUstream stream) { free(stream); return 0; }
CUresult cuStreamSynchronize(CUstream stream) { NOT_UNDER_CAPTURE(); return stream->graph != NULL; }
CUresult cuEventCreate(CUevent *out, unsigned flags) { *out = calloc(1, sizeof **out); return flags > 2; }
CUresult cuEventDestroy_v2(CUevent event) { free(event); return 0; }
CUresult cuEventSynchronize(CUevent event) { NOT_UNDER_CAPTURE(); return event->graph != NULL; }
CUresult cuEventElapsedTime(float *out, CUevent start, CUevent end) { *out = (float)(end->milliseconds - start->milliseconds); return 0; }
/* A graph shows no nodes, so the calls for editing them are never reached. */
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { *count = 0; return !graph || nodes; }
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) { return 1; }
CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *parameters) { return 1; }
CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode *nodes, void *edges, size_t *count) { return 1; }
CUresult cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode *nodes, void *edges, size_t *count) { return 1; }
CUresult cuGraphAddKernelNode_v2(CUgraphNode *out, CUgraph graph, const CUgraphNode *before, size_t count, const CUDA_KERNEL_NODE_PARAMS *parameters) { return 1; }
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, const void *edges, size_t count) { return 1; }
CUresult cuGraphDestroyNode(CUgraphNode node) { return 1; }
#pragma GCC diagnostic pop
CUresult cuGraphExecDestroy(CUgraphExec graph) { return cuGraphDestroy((CUgraph)graph); }
CUresult cuGetErrorString(CUresult result, const char **text) { *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the emulator"; return 0; }
// clang-format on

CUresult cuGetErrorName(CUresult result, const char **name)
{
    *name = result == CUDA_ERROR_OUT_OF_MEMORY                ? "CUDA_ERROR_OUT_OF_MEMORY"
            : result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
                                                              : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = setting("TYCHO_EMULATOR_MULTIPROCESSORS", 132);
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = setting("TYCHO_EMULATOR_CAPABILITY", 9);
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_BYTES; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return device;
}

/* ---- Memory. A block starts as NaNs, has its size in front of it, and ends at a page that faults. ---- */

static size_t round_up(size_t bytes, size_t step)
{
    return (bytes + step - 1) / step * step;
}

/* A dry run leaves large blocks untouched, so that it can plan more memory than the host has. */
static void *fill(void *data, int value, size_t bytes)
{
    return bytes > 65536 && getenv("TYCHO_EMULATOR_DRY") ? data : memset(data, value, bytes);
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t bytes)
{
    NOT_UNDER_CAPTURE();
    CHECK(context && bytes);
    if (bytes > TOTAL_BYTES - allocated)
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t page = (size_t)getpagesize(), usable = round_up(bytes + 512, page);
    char *pages =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    mprotect(pages + usable, page, PROT_NONE);
    size_t *block = fill(pages + usable - round_up(bytes, 256), 0xff, bytes);
    allocated += block[-1] = bytes;
    *out = (CUdeviceptr)block;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    NOT_UNDER_CAPTURE();
    size_t bytes = ((size_t *)address)[-1], page = (size_t)getpagesize(),
           usable = round_up(bytes + 512, page);
    allocated -= bytes;
    munmap((char *)address + round_up(bytes, 256) - usable, usable + page);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    void *pages = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED && !alignment && !hint && !flags);
    *out = (CUdeviceptr)pages;
    return CUDA_SUCCESS;
}

/* A handle is its size. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes, const CUmemAllocationProp *how,
                     unsigned long long flags)
{
    NOT_UNDER_CAPTURE();
    CHECK(bytes && bytes % (2 << 20) == 0 && how->type == CU_MEM_ALLOCATION_TYPE_PINNED && !flags);
    *out = bytes;
    return bytes > TOTAL_BYTES - allocated ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    CHECK(address && bytes == handle && !offset && !flags);
    allocated += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t count)
{
    CHECK(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    CHECK(mprotect((void *)address, bytes, PROT_READ | PROT_WRITE) == 0);
    fill((void *)address, 0xff, bytes);
    return CUDA_SUCCESS;
}

// clang-format off
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return !handle; }
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) { allocated -= bytes; return mprotect((void *)address, bytes, PROT_NONE) != 0; }
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) { return munmap((void *)address, bytes) != 0; }
// clang-format on

CUresult cuMemHostAlloc(void **out, size_t bytes, unsigned flags)
{
    NOT_UNDER_CAPTURE();
    CHECK(context && flags < 4);
    *out = aligned_alloc(256, (bytes + 255) / 256 * 256);
    return *out ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

typedef struct {
    CUdeviceptr to, from; /* without `from`, it fills */
    size_t bytes;
    unsigned char value;
} transfer;

static void run_transfer(void *data)
{
    const transfer *t = data;
    if (t->from)
        memmove((void *)t->to, (void *)t->from, t->bytes);
    else
        fill((void *)t->to, t->value, t->bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    CHECK(to && from);
    return emulator_enqueue(stream, run_transfer, &(transfer){to, from, bytes, 0}, sizeof(transfer));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
{
    return emulator_enqueue(stream, run_transfer, &(transfer){to, 0, bytes, value}, sizeof(transfer));
}

/* ---- Events and graphs ---- */

static CUresult join(CUstream stream, CUgraph graph)
{
    CHECK(graph->stream_count < 64);
    stream->graph = graph;
    graph->streams[graph->stream_count++] = stream;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = (struct CUevent_st){stream->graph, 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    CHECK(!flags && (!event->graph || event->graph == capture));
    return event->graph && !stream->graph ? join(stream, event->graph) : CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, int mode)
{
    CHECK(!capture && !stream->graph && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    capture = calloc(1, sizeof *capture);
    capture->end = &capture->first;
    captures++;
    return join(stream, capture);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *out)
{
    CHECK(capture && capture->streams[0] == stream);
    for (int i = 0; i < capture->stream_count; i++)
        capture->streams[i]->graph = NULL;
    *out = capture;
    captures--;
    capture = NULL;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags)
{
    CUgraph copy = calloc(1, sizeof *copy);
    copy->first = graph->first;
    graph->first = NULL;
    *out = (CUgraphExec)copy;
    return flags != 0;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream)
{
    CHECK(!stream->graph);
    for (node *work = ((CUgraph)graph)->first; work; work = work->next)
        run_node(work);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
    for (node *work = graph->first, *next; work; work = next) {
        next = work->next;
        free(work);
    }
    free(graph);
    return CUDA_SUCCESS;
}

/* ---- Kernels. An image is the path of a library that the stand-in for NVRTC built. ---- */

CUresult cuModuleLoadData(CUmodule *out, const void *image)
{
    bool is_real = strncmp(image, "\177ELF", 4) == 0;
    void *library = is_real ? NULL : dlopen(image, RTLD_NOW);
    *out = NULL;
    if (!is_real && !library)
        return CUDA_ERROR_INVALID_IMAGE;
    *out = calloc(1, sizeof **out);
    (*out)->library = library;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    NOT_UNDER_CAPTURE();
    CHECK(!module->library || dlclose(module->library) == 0);
    free(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name)
{
    CUfunction function = *out = &module->function;
    if (!module->library)
        return CUDA_SUCCESS;
    snprintf(function->name, sizeof function->name, "%s", name);
    *(void **)&function->entry = dlsym(module->library, name);
    function->argument_bytes = *(int *)dlsym(module->library, "argument_bytes");
    function->thread_limit = *(int *)dlsym(module->library, "thread_limit");
    function->shared_limit = 48 << 10;
    return function->entry ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name)
{
    void *found = module->library ? dlsym(module->library, name) : NULL;
    Dl_info place;
    const ElfW(Sym) * symbol;
    CHECK(found && dladdr1(found, &place, (void **)&symbol, RTLD_DL_SYMENT));
    *address = (CUdeviceptr)found;
    *bytes = symbol->st_size;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, int attribute, CUfunction function)
{
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? function->thread_limit : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, int attribute, int value)
{
    CHECK(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= SHARED_BYTES);
    function->shared_limit = value;
    return CUDA_SUCCESS;
}

typedef struct {
    emulator_grid grid;
    size_t bytes;
    char arguments[32764];
} launch;

static void run_launch(void *data)
{
    const launch *work = data;
    _Alignas(128) char arguments[sizeof work->arguments]; /* as tensor maps must be */
    emulator_run_grid(&work->grid, memcpy(arguments, work->arguments, work->bytes));
}

/* There is no copy engine, so the kernels that need one stay unused, unless none are run. */
CUresult cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *data, const unsigned long *size,
                                const unsigned long *stride, const unsigned *box, const unsigned *step,
                                int interleave, int swizzle, int promotion, int fill)
{
    (void)map, (void)type, (void)rank, (void)data, (void)size, (void)stride, (void)box, (void)step;
    (void)interleave, (void)swizzle, (void)promotion, (void)fill;
    return getenv("TYCHO_EMULATOR_DRY") ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)
{
    launch work;
    if (!function->entry)
        return CUDA_SUCCESS;
    CHECK(!extra && config->gridDimX && config->gridDimY && config->gridDimZ);
    CHECK(config->blockDimX && config->blockDimX <= 1024 && (int)config->blockDimX <= function->thread_limit);
    CHECK((int)config->sharedMemBytes <= function->shared_limit);
    CHECK(function->argument_bytes <= (int)sizeof work.arguments);
    work.bytes = (size_t)function->argument_bytes;
    work.grid = (emulator_grid){function->entry,
                                function->name,
                                {config->gridDimX, config->gridDimY, config->gridDimZ},
                                config->blockDimX,
                                config->sharedMemBytes,
                                config->numAttrs && config->attrs->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    CHECK(config->blockDimY == 1 && config->blockDimZ == 1);
    int each = strcmp(function->name, "users_entry") == 0 ? 8 : function->argument_bytes;
    for (int at = 0; at < function->argument_bytes; at += each)
        memcpy(work.arguments + at, parameters[at / each], each);
    return emulator_enqueue(config->hStream, run_launch, &work,
                            offsetof(launch, arguments) + function->argument_bytes);
}
