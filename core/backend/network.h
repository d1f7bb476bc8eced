/* Collectives between the processes of a job, as a device's own library provides them. */
#ifndef TY_BACKEND_NETWORK_H
#define TY_BACKEND_NETWORK_H

#include "backend/collective.h"
#include "backend/task.h"

typedef struct ty_network {
    bool averages; /* takes TY_COMBINE_AVERAGE */
    /* Begins collectives of one kind, which follow the execution's earlier work and run beside its later
     * work. */
    ty_status (*start)(struct ty_network *, const ty_collective *list, int count, const ty_execution *);
    /* Makes the execution's later work follow all that was started of this kind. */
    ty_status (*wait)(struct ty_network *, ty_collective_kind, const ty_execution *);
} ty_network;

/* One process makes an address, and all bring it to ty_cuda_open_network at the same time. */
typedef struct {
    char bytes[128];
} ty_network_address;

/* What cuda/ provides. With NULL, the first only loads the library. A network lasts as long as the process.
 */
ty_status ty_cuda_network_address(ty_network_address *out);
ty_status ty_cuda_open_network(ty_device *, const ty_network_address *, int rank, int size, ty_network **out);
void ty_cuda_report_network(ty_text *report);

#endif
