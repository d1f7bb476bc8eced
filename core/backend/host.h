/* On the CPU an eager call pays for each of its loops, which a recording would fuse and a GPU would queue. So
 * some operators take a shorter way there. */
#ifndef TY_BACKEND_HOST_H
#define TY_BACKEND_HOST_H

#include "backend/samples.h"

/* Whether x's elements lie in the host's memory now, and nothing records, maps or watches the tasks on them.
 */
static inline bool ty_is_eager_on_host(const ty_tensor *x)
{
    const ty_thread *thread = ty_this_thread();
    return !thread->status && !thread->recorder && !thread->task_log && !thread->observer &&
           !thread->modes.mapping && ty_is_cpu(x->device) && !x->is_positions && !ty_is_sample(x) &&
           x->storage && x->storage->data;
}

#endif
