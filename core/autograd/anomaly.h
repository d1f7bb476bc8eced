/* The anomaly mode: operators and gradients are checked for NaN as they are made. */
#ifndef TY_AUTOGRAD_ANOMALY_H
#define TY_AUTOGRAD_ANOMALY_H

#include "autograd/tape.h"
#include "backend/observer.h"

static inline bool ty_finds_anomalies(void)
{
    const ty_thread *thread = ty_this_thread();
    return thread->observer && thread->observer->finds_anomalies && !thread->recorder;
}

/* Whether a tensor, or one of a list, holds a NaN. Waits for the device. False for other kinds of value. */
bool ty_holds_nan(ty_value value);
/* Runs a node's `backward` under the thread's observer. */
void ty_observe_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d);

#endif
