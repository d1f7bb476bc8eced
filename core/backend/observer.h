/* Watching a thread's work: profiles and the anomaly mode. While either is on, the thread has an observer. */
#ifndef TY_BACKEND_OBSERVER_H
#define TY_BACKEND_OBSERVER_H

#include "backend/task.h"

typedef struct {
    const char *operator_name, *kernel_name;
    const char *site; /* as from ty_site */
    bool backward;
    ty_device *device;
    double start, seconds;   /* on the device; the profile began at 0 */
    size_t allocated, live;  /* bytes on the device: taken since the task before, and held after this one */
    ty_event *begun, *ended; /* a GPU's, until their times have been read */
} ty_profile_entry;

/* Starts zeroed. */
typedef struct {
    ty_profile_entry *entries;
    int count, capacity;
    int timed; /* how many entries have their times */
    double began;
    size_t allocated; /* the thread's running total at the last task */
    struct {
        ty_event *event;
        double time;
    } origin[TY_MAX_DEVICES]; /* ties a GPU's clock to the host's */
} ty_profile;

typedef struct ty_observer {
    /* The line of the user's program that is running, as text that is never freed; or NULL. */
    const char *(*locate)(void);
    ty_profile *profile;
    bool finds_anomalies;
    uint64_t tasks_run;
    ty_event *unlaunched; /* the start of a loop on a GPU, until its first launch */
    /* While a node of the tape runs: its name, and the line that recorded it. */
    const char *backward_name, *backward_site;
} ty_observer;

/* The line that the work at hand belongs to, which for a gradient is that of its forward call. NULL when no
 * one is watching. */
static inline const char *ty_site(void)
{
    const ty_observer *observer = ty_this_thread()->observer;
    return !observer ? NULL : observer->backward_site ? observer->backward_site : observer->locate();
}

/* For a GPU's backend, just before a launch: the time spent in planning a loop is no part of the kernel's. */
static inline ty_status ty_observe_launch(const ty_execution *execution)
{
    ty_observer *observer = ty_this_thread()->observer;
    ty_event *begun = observer ? observer->unlaunched : NULL;
    if (!begun)
        return TY_OK;
    observer->unlaunched = NULL;
    return execution->device->driver->record_event(execution->device, begun, execution->stream);
}

void ty_begin_profile(ty_profile *profile);
/* Runs the task with `run`, counts it, and adds it to the observer's profile if there is one. */
ty_status ty_observe_task(ty_observer *observer, const ty_task *task, ty_execution *execution,
                          ty_status (*run)(const ty_task *, ty_execution *));
/* Waits for the devices and fills in the entries' times. */
ty_status ty_read_profile_times(ty_profile *profile);
void ty_free_profile(ty_profile *profile);

#endif
