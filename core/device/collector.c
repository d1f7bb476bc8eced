#include "device/collector.h"

#include "base/log.h"
#include "device/allocator.h"

#define MIB ((size_t)1 << 20)
#define BYTES_PER_SLOT 1024 /* take several times longer to compute than a slot of the heap takes to scan */
#define MOST_DEBT (4096 * MIB)

/* Each thread has its own collector, and so its own account of the last collections. */
static _Thread_local struct {
    size_t live[TY_MAX_DEVICES];
    size_t heap;
    double next_timely;
    size_t charged;                 /* with the thread's `allocated`, a clock in bytes */
    size_t young_at, young_paid_at; /* when the last young collection ran, and when all are paid for */
} last;

/* Work is counted rather than timed, so that a program's peak is the same in each run. The allowance for debt
 * lets a scan be slow now and then, as after a list of samples was shuffled. */
bool ty_collect_young_if_due(size_t live, size_t bytes)
{
    ty_thread *thread = ty_this_thread();
    size_t (*collect_young)(void *) = thread->collector.collect_young;
    size_t now = thread->allocated + last.charged;
    if (!collect_young || thread->status || now + bytes < last.young_at + TY_MAX(MIB, live / 64) ||
        now + MOST_DEBT < last.young_paid_at)
        return false;
    thread->collector.collect_young = NULL; /* nothing more dies until the host runs again */
    size_t cost = BYTES_PER_SLOT * collect_young(thread->collector.context);
    last.young_at = now;
    last.young_paid_at = TY_MAX(last.young_paid_at, now) + cost;
    return true;
}

void ty_collect(ty_device *device, bool is_last_resort)
{
    ty_thread *thread = ty_this_thread();
    ty_collector collector = thread->collector;
    if (!collector.collect || thread->status)
        return;
    thread->collector.collect = NULL; /* finalizers may allocate */
    thread->collector.collect_young = collector.collect_young = NULL;
    double start = ty_now();
    last.heap = collector.collect(collector.context, is_last_resort);
    double end = ty_now();
    thread->collector = collector;
    last.live[device->slot] = ty_read_memory_stats(device).live;
    last.next_timely = end + 19 * (end - start);
}

/* When it costs under 5% of the time, and in any case before garbage could outgrow both the live data and an
 * allowance that follows the collector's cost. */
bool ty_collect_if_due(ty_device *device, size_t bytes)
{
    size_t live = ty_read_memory_stats(device).live;
    size_t survived = last.live[device->slot] = TY_MIN(last.live[device->slot], live);
    size_t growth = live - survived;
    size_t allowance = TY_MIN(TY_MAX(16 * last.heap, 128 * MIB), 1024 * MIB);
    bool is_due =
        growth + bytes >= 4 * MIB && (growth > TY_MAX(allowance, survived) || ty_now() >= last.next_timely);
    if (is_due)
        ty_collect(device, false);
    return is_due;
}

void ty_charge_collector(size_t bytes)
{
    last.charged += bytes;
}

void ty_collect_on_receipt(ty_device *device, size_t bytes)
{
    ty_charge_collector(bytes);
    ty_collect_young_if_due(0, 0);
    ty_collect_if_due(device, 0);
}
