#include "dist/world.h"

#include "base/plugins.h"
#include "base/pool.h"

#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const ty_mpi_plugin *mpi;
static ty_world world;
static atomic_bool joined;
static pthread_t joining_thread;
static pid_t joining_process;

static ty_status status_of(int code)
{
    return code ? ty_fail(TY_ERR_LIBRARY, "MPI failed on rank %d: %s", world.rank, mpi->explain(code))
                : TY_OK;
}

/* ---- The plug-in ---- */

static void find_plugin(char *path, size_t size)
{
    const char *chosen = getenv("TYCHO_MPI_PLUGIN");
    if (chosen && *chosen)
        snprintf(path, size, "%s", chosen);
    else
        ty_path_beside_core("libtycho_mpi.so", path, size);
}

static ty_status load_plugin(void)
{
    if (mpi)
        return TY_OK;
    char path[PATH_MAX];
    find_plugin(path, sizeof path);
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* MPI's own plug-ins need its symbols */
    const ty_mpi_plugin *found = library ? dlsym(library, "ty_mpi") : NULL;
    if (!found)
        return ty_fail(
            TY_ERR_LIBRARY,
            "cannot load the MPI plug-in (%s). Install MPI with its headers (Debian: libopenmpi-dev) "
            "and build Tycho again, or name a plug-in in TYCHO_MPI_PLUGIN",
            dlerror());
    if (found->version != TY_MPI_PLUGIN_VERSION)
        return ty_fail(TY_ERR_LIBRARY, "%s is from another version of Tycho; build it again", path);
    mpi = found;
    return TY_OK;
}

void ty_dist_report(ty_text *report)
{
    if (load_plugin()) {
        ty_clear_failure();
        ty_append(report, "?MPI\t%s\n", ty_this_thread()->message);
    } else {
        const char *name = mpi->library_name();
        ty_append(report, "MPI\t%.*s\n", (int)strcspn(name, ",\n"), name);
    }
    if (ty_gpu_count() > 0)
        ty_cuda_report_network(report);
}

/* ---- Messages ---- */

ty_status ty_exchange_messages(const char *own, size_t size, ty_messages *all)
{
    TY_TRY(ty_require_world());
    int *sizes = ty_pool_calloc(2 * (size_t)world.size, sizeof(int)), total = 0;
    if (!sizes)
        return ty_failure();
    int *places = sizes + world.size;
    TY_TRY(status_of(mpi->gather_sizes((int)TY_MIN(size, INT_MAX), sizes)));
    for (int rank = 0; rank < world.size; rank++) {
        if (sizes[rank] >= INT_MAX - total)
            return ty_fail(TY_ERR_ARGUMENT, "the ranks' values take more than 2 GiB together; send tensors");
        places[rank] = total;
        total += sizes[rank];
    }
    char *bytes = ty_pool_calloc((size_t)total + 1, 1);
    *all = (ty_messages){bytes, sizes, places};
    return bytes ? status_of(mpi->gather(own, bytes, sizes, places)) : ty_failure();
}

/* ---- Joining and leaving ---- */

static bool others_have_ended(void)
{
    static const char farewell[] = "the end of the program\n";
    ty_messages all;
    if (ty_exchange_messages(farewell, sizeof farewell - 1, &all)) {
        fprintf(stderr, "tycho: rank %d: %s\n", world.rank, ty_error_message());
        return false;
    }
    for (int rank = 0; rank < world.size; rank++) {
        const char *message = all.bytes + all.place[rank];
        if (strncmp(message, farewell, sizeof farewell - 1) != 0) {
            fprintf(stderr, "tycho: rank %d has ended while rank %d waits for it at %.*s\n", world.rank, rank,
                    (int)strcspn(message, "\n"), message);
            return false;
        }
    }
    return true;
}

static void leave(int status, void *unused)
{
    (void)unused;
    if (getpid() != joining_process || !mpi->is_running())
        return;
    fflush(NULL);
    ty_clear_failure();
    if (world.size == 1 || (status == 0 && others_have_ended())) {
        mpi->leave();
    } else {
        fprintf(stderr, "tycho: rank %d of %d failed, which ends the job\n", world.rank, world.size);
        mpi->end_job(status ? status : 1);
    }
}

static double combined(double a, double b, ty_combination combination)
{
    if (combination == TY_COMBINE_SUM || isnan(a) || isnan(b))
        return a + b;
    return combination == TY_COMBINE_PRODUCT ? a * b
           : combination == TY_COMBINE_MAX   ? fmax(a, b)
                                             : fmin(a, b);
}

static void combine(const void *from, void *into, int count, ty_dtype dtype, ty_combination combination)
{
    if (ty_is_half(dtype)) {
        float (*widen)(uint16_t) = dtype == TY_FLOAT16 ? ty_half_to_float : ty_bfloat_to_float;
        uint16_t (*narrow)(float) = dtype == TY_FLOAT16 ? ty_float_to_half : ty_float_to_bfloat;
        const uint16_t *a = from;
        uint16_t *b = into;
        for (int i = 0; i < count; i++)
            b[i] = narrow((float)combined(widen(a[i]), widen(b[i]), combination));
    } else if (dtype == TY_FLOAT32) {
        for (int i = 0; i < count; i++)
            ((float *)into)[i] = (float)combined(((const float *)from)[i], ((float *)into)[i], combination);
    } else {
        for (int i = 0; i < count; i++)
            ((double *)into)[i] = combined(((const double *)from)[i], ((double *)into)[i], combination);
    }
}

ty_status ty_join_world(void)
{
    if (joined)
        return TY_OK;
    TY_TRY(load_plugin());
    TY_TRY(status_of(mpi->join(&world, combine)));
    joining_thread = pthread_self();
    joining_process = getpid();
    ty_settings.local_rank = world.local_rank;
    joined = true;
    on_exit(leave, NULL);
    return TY_OK;
}

const ty_world *ty_joined_world(void)
{
    return joined ? &world : NULL;
}

ty_status ty_require_world(void)
{
    if (joined && pthread_equal(joining_thread, pthread_self()))
        return TY_OK;
    return ty_fail(TY_ERR_UNSUPPORTED, "only the thread that called ty.dist.init can talk to other ranks");
}

/* ---- Collectives on the CPU ---- */

/* MPI counts in ints, so a long collective goes in pieces where it can. */
static ty_status start_in_pieces(ty_collective rest)
{
    const int64_t most = rest.from == rest.to ? 1 << 28 : INT_MAX;
    if (rest.count > most && rest.from != rest.to)
        return ty_fail(TY_ERR_UNSUPPORTED,
                       "on the CPU, a rank's share must be under 2 GiB; split the tensor");
    while (rest.count > 0) {
        ty_collective piece = rest;
        piece.count = TY_MIN(rest.count, most);
        TY_TRY(status_of(mpi->start(&piece)));
        rest.from = rest.to = (char *)rest.to + (size_t)piece.count * ty_dtype_size(piece.dtype);
        rest.count -= piece.count;
    }
    return TY_OK;
}

ty_status ty_progress_host_network(void)
{
    TY_TRY(ty_require_world());
    return status_of(mpi->progress());
}

static ty_status start(ty_network *network, const ty_collective *list, int count,
                       const ty_execution *execution)
{
    (void)network, (void)execution;
    for (int i = 0; i < count; i++)
        TY_TRY(start_in_pieces(list[i]));
    return status_of(mpi->progress());
}

static ty_status wait(ty_network *network, ty_collective_kind kind, const ty_execution *execution)
{
    (void)network, (void)execution;
    return status_of(mpi->wait(kind));
}

ty_network *ty_host_network(void)
{
    static ty_network network = {.start = start, .wait = wait};
    return &network;
}
