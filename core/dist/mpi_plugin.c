/* The MPI plug-in. To build it against another MPI, from the root of the source tree:
 *
 *     mpicc -O2 -shared -fPIC -Icore -Icore/include core/dist/mpi_plugin.c -o libtycho_mpi.so */
#include "dist/mpi_plugin.h"

#include "tensor/dtype.h"

#include <mpi.h>
#include <stdlib.h>

#define TRY(call) \
    do { \
        int code_ = (call); \
        if (code_ != MPI_SUCCESS) \
            return code_; \
    } while (0)

static MPI_Comm control, data;
static int own_rank;
static bool owns_mpi; /* or else a host program has initialised it */

typedef struct {
    MPI_Request *at;
    int count, capacity;
} request_list;

static request_list started[TY_COLLECTIVE_KINDS];

/* MPI tells a user's operation only the type, so each pair of a dtype and a combination has a type. */
enum { COMBINATIONS = TY_COMBINE_MIN + 1 };
static MPI_Datatype tagged[TY_DTYPE_COUNT][COMBINATIONS];
static MPI_Op tagged_operation;
static ty_combiner *combine;

// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature
static void combine_tagged(void *from, void *into, int *count, MPI_Datatype *type)
{
    TY_EACH_DTYPE (dtype)
        for (int combination = 0; ty_is_float(dtype) && combination < COMBINATIONS; combination++)
            if (tagged[dtype][combination] == *type)
                combine(from, into, *count, dtype, (ty_combination)combination);
}

static MPI_Datatype type_of(ty_dtype dtype)
{
    switch (dtype) {
    case TY_INT8: return MPI_INT8_T;
    case TY_INT32: return MPI_INT32_T;
    case TY_INT64: return MPI_INT64_T;
    case TY_FLOAT16:
    case TY_BFLOAT16: return MPI_UINT16_T;
    case TY_FLOAT32: return MPI_FLOAT;
    case TY_FLOAT64: return MPI_DOUBLE;
    default: return MPI_UINT8_T;
    }
}

static const char *library_name(void)
{
    static char name[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    return MPI_Get_library_version(name, &length) == MPI_SUCCESS ? name : "MPI";
}

static const char *explain(int code)
{
    static char message[MPI_MAX_ERROR_STRING];
    int length;
    return MPI_Error_string(code, message, &length) == MPI_SUCCESS ? message : "an unknown error";
}

static int find_local_rank(int *rank)
{
    MPI_Comm host;
    TRY(MPI_Comm_split_type(control, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    TRY(MPI_Comm_rank(host, rank));
    return MPI_Comm_free(&host);
}

static int join(ty_world *world, ty_combiner *combiner)
{
    int initialised, provided;
    TRY(MPI_Initialized(&initialised));
    owns_mpi = !initialised;
    if (owns_mpi)
        TRY(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided));
    TRY(MPI_Comm_dup(MPI_COMM_WORLD, &control));
    TRY(MPI_Comm_set_errhandler(control, MPI_ERRORS_RETURN));
    TRY(MPI_Comm_dup(control, &data));
    combine = combiner;
    TRY(MPI_Op_create(combine_tagged, 1, &tagged_operation));
    TY_EACH_DTYPE (dtype)
        for (int combination = 0; ty_is_float(dtype) && combination < COMBINATIONS; combination++) {
            TRY(MPI_Type_contiguous(1, type_of(dtype), &tagged[dtype][combination]));
            TRY(MPI_Type_commit(&tagged[dtype][combination]));
        }
    TRY(MPI_Comm_rank(control, &own_rank));
    TRY(MPI_Comm_size(control, &world->size));
    world->rank = own_rank;
    return find_local_rank(&world->local_rank);
}

static int gather(const void *own, void *all, const int *sizes, const int *places)
{
    return MPI_Allgatherv(own, sizes[own_rank], MPI_BYTE, all, sizes, places, MPI_BYTE, control);
}

static int gather_sizes(int own, int *all)
{
    return MPI_Allgather(&own, 1, MPI_INT, all, 1, MPI_INT, control);
}

static int begin(const ty_collective *c, MPI_Request *request)
{
    const MPI_Op operations[COMBINATIONS] = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN};
    bool is_tagged = ty_is_half(c->dtype) || (ty_is_float(c->dtype) && c->combination >= TY_COMBINE_MAX);
    MPI_Datatype type = is_tagged ? tagged[c->dtype][c->combination] : type_of(c->dtype);
    MPI_Op operation = is_tagged ? tagged_operation : operations[c->combination];
    int count = (int)c->count;
    switch (c->kind) {
    case TY_ALL_REDUCE: return MPI_Iallreduce(MPI_IN_PLACE, c->to, count, type, operation, data, request);
    case TY_BROADCAST: return MPI_Ibcast(c->to, count, type, c->root, data, request);
    case TY_ALL_GATHER: return MPI_Iallgather(c->from, count, type, c->to, count, type, data, request);
    default: return MPI_Ireduce_scatter_block(c->from, c->to, count, type, operation, data, request);
    }
}

static int start(const ty_collective *collective)
{
    request_list *list = &started[collective->kind];
    if (list->count == list->capacity) {
        MPI_Request *grown = realloc(list->at, ((size_t)list->capacity + 256) * sizeof(MPI_Request));
        if (!grown)
            return MPI_ERR_NO_MEM;
        list->at = grown;
        list->capacity += 256;
    }
    TRY(begin(collective, &list->at[list->count]));
    list->count++;
    return MPI_SUCCESS;
}

static int progress(void)
{
    for (request_list *list = started; list < started + TY_COLLECTIVE_KINDS; list++) {
        int done = 0;
        TRY(list->count ? MPI_Testall(list->count, list->at, &done, MPI_STATUSES_IGNORE) : MPI_SUCCESS);
        list->count = done ? 0 : list->count;
    }
    return MPI_SUCCESS;
}

static int wait(ty_collective_kind kind)
{
    int count = started[kind].count;
    started[kind].count = 0;
    return count ? MPI_Waitall(count, started[kind].at, MPI_STATUSES_IGNORE) : MPI_SUCCESS;
}

static bool is_running(void)
{
    int finalised = 1;
    MPI_Finalized(&finalised);
    return !finalised;
}

static void leave(void)
{
    wait(TY_ALL_GATHER); /* of weights that were fetched ahead, and never used */
    if (owns_mpi)
        MPI_Finalize();
}

static void end_job(int status)
{
    MPI_Abort(MPI_COMM_WORLD, status);
}

const ty_mpi_plugin ty_mpi = {
    .version = TY_MPI_PLUGIN_VERSION,
    .library_name = library_name,
    .explain = explain,
    .join = join,
    .gather = gather,
    .gather_sizes = gather_sizes,
    .start = start,
    .progress = progress,
    .wait = wait,
    .is_running = is_running,
    .leave = leave,
    .end_job = end_job,
};
