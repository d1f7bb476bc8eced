/* The processes of a job, which MPI starts and connects. */
#ifndef TY_DIST_WORLD_H
#define TY_DIST_WORLD_H

#include "backend/network.h"
#include "dist/mpi_plugin.h"

/* Loads MPI and joins the job; later calls do nothing. From then on, a process that exits with a failure, or
 * while others still wait for it, ends them all. */
ty_status ty_join_world(void);
const ty_world *ty_joined_world(void); /* NULL before joining */
/* Fails unless this is the thread that joined. */
ty_status ty_require_world(void);

typedef struct {
    const char *bytes;
    const int *size, *place; /* by rank */
} ty_messages;

/* Gives every process the messages of all, in the pool. A message starts with a line that says what its
 * sender is doing, so that processes which are out of step can tell. */
ty_status ty_exchange_messages(const char *own, size_t size, ty_messages *all);

ty_network *ty_host_network(void);
/* MPI moves data only while it is being called. */
ty_status ty_progress_host_network(void);

void ty_dist_report(ty_text *report);

#endif
