#include "backend/observer.h"

#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_ENTRIES = 1000000, MOST_UNTIMED = 8192 };

void ty_begin_profile(ty_profile *profile)
{
    profile->began = ty_now();
    profile->allocated = ty_this_thread()->allocated;
}

static ty_status mark(ty_device *device, ty_stream *stream, ty_event **event)
{
    TY_TRY(device->driver->create_event(device, true, event));
    return device->driver->record_event(device, *event, stream);
}

static ty_status tie_clocks(ty_profile *profile, ty_device *device, ty_stream *stream)
{
    if (profile->origin[device->slot].event)
        return TY_OK;
    TY_TRY(mark(device, stream, &profile->origin[device->slot].event));
    TY_TRY(device->driver->host_wait(device, profile->origin[device->slot].event));
    profile->origin[device->slot].time = ty_now() - profile->began;
    return TY_OK;
}

static void drop_event(ty_device *device, ty_event **event)
{
    if (*event)
        device->driver->destroy_event(device, *event);
    *event = NULL;
}

static ty_status read_times(const ty_profile *profile, ty_profile_entry *entry)
{
    ty_device *device = entry->device;
    const ty_driver *driver = device->driver;
    TY_TRY(driver->host_wait(device, entry->ended));
    TY_TRY(driver->seconds_between(device, profile->origin[device->slot].event, entry->begun, &entry->start));
    entry->start += profile->origin[device->slot].time;
    return driver->seconds_between(device, entry->begun, entry->ended, &entry->seconds);
}

ty_status ty_read_profile_times(ty_profile *profile)
{
    for (; profile->timed < profile->count; profile->timed++) {
        ty_profile_entry *entry = &profile->entries[profile->timed];
        if (entry->ended)
            TY_TRY(read_times(profile, entry));
        drop_event(entry->device, &entry->begun);
        drop_event(entry->device, &entry->ended);
    }
    return TY_OK;
}

static ty_status run_on_gpu(ty_profile_entry *entry, const ty_task *task, ty_execution *execution,
                            ty_status (*run)(const ty_task *, ty_execution *))
{
    char name[128];
    snprintf(name, sizeof name, "%s%s", entry->operator_name, entry->backward ? " backward" : "");
    TY_TRY(mark(task->device, execution->stream, &entry->begun));
    ty_cuda_mark_range(name);
    ty_observer *observer = ty_this_thread()->observer;
    observer->unlaunched = task->kernel == TY_KERNEL_LOOP ? entry->begun : NULL;
    ty_status status = run(task, execution);
    observer->unlaunched = NULL;
    ty_cuda_mark_range(NULL);
    return status ? status : mark(task->device, execution->stream, &entry->ended);
}

static ty_status make_room(ty_profile *profile)
{
    if (profile->count >= MOST_ENTRIES)
        return ty_fail(TY_ERR_MEMORY, "a profile holds at most %d kernels; profile fewer steps",
                       MOST_ENTRIES);
    if (profile->count - profile->timed >= MOST_UNTIMED)
        TY_TRY(ty_read_profile_times(profile));
    bool grown = ty_grow(&profile->entries, profile->count, &profile->capacity, sizeof(ty_profile_entry));
    return grown ? TY_OK : TY_ERR_MEMORY;
}

ty_status ty_observe_task(ty_observer *observer, const ty_task *task, ty_execution *execution,
                          ty_status (*run)(const ty_task *, ty_execution *))
{
    const ty_thread *thread = ty_this_thread();
    ty_profile *profile = observer->profile;
    observer->tasks_run++;
    if (!profile)
        return run(task, execution);
    bool on_cpu = ty_is_cpu(task->device);
    if (!on_cpu)
        TY_TRY(tie_clocks(profile, task->device, execution->stream));
    const char *owner = observer->backward_name ? observer->backward_name : thread->operator_name;
    ty_profile_entry entry = {.operator_name = owner ? owner : task->name,
                              .kernel_name = task->name,
                              .site = ty_site(),
                              .backward = observer->backward_name != NULL,
                              .device = task->device};
    entry.start = ty_now() - profile->began;
    ty_status status = on_cpu ? run(task, execution) : run_on_gpu(&entry, task, execution, run);
    entry.seconds = ty_now() - profile->began - entry.start;
    entry.allocated = thread->allocated - profile->allocated;
    entry.live = ty_read_memory_stats(task->device).live;
    profile->allocated = thread->allocated;
    if (!status)
        status = make_room(profile);
    if (status) {
        drop_event(task->device, &entry.begun);
        drop_event(task->device, &entry.ended);
    } else {
        profile->entries[profile->count++] = entry;
    }
    return status;
}

void ty_free_profile(ty_profile *profile)
{
    for (int i = 0; i < profile->count; i++) {
        ty_profile_entry *entry = &profile->entries[i];
        drop_event(entry->device, &entry->begun);
        drop_event(entry->device, &entry->ended);
        drop_event(entry->device, &profile->origin[entry->device->slot].event);
    }
    free(profile->entries);
    *profile = (ty_profile){0};
}
