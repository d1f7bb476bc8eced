/* What Tycho asks of MPI. Implementations of MPI differ in binary form, so only mpi_plugin.c sees one, and
 * it is a library of its own that any site can build. */
#ifndef TY_DIST_MPI_PLUGIN_H
#define TY_DIST_MPI_PLUGIN_H

#include "backend/collective.h"

#define TY_MPI_PLUGIN_VERSION 2

typedef struct {
    int rank, size, local_rank;
} ty_world;

/* into[i] = into[i] combined with from[i], for what MPI lacks: half precision, and extremes that keep NaN. */
typedef void ty_combiner(const void *from, void *into, int count, ty_dtype, ty_combination);

/* An int result is 0, or a code for `explain`. */
typedef struct {
    int version;
    const char *(*library_name)(void);
    const char *(*explain)(int code);
    int (*join)(ty_world *, ty_combiner *);
    /* Blocks, and keeps an order of its own apart from `start`'s. Rank r's bytes go to all + places[r]. */
    int (*gather)(const void *own, void *all, const int *sizes, const int *places);
    int (*gather_sizes)(int own, int *all);
    int (*start)(const ty_collective *); /* its count fits an int, and it does not average */
    int (*progress)(void);
    int (*wait)(ty_collective_kind);
    bool (*is_running)(void); /* false once a host program has finalised MPI */
    void (*leave)(void);
    void (*end_job)(int status);
} ty_mpi_plugin;

extern const ty_mpi_plugin ty_mpi;

#endif
