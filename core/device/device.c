#include "base/fork.h"
#include "base/log.h"
#include "device/allocator.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ty_device devices[TY_MAX_DEVICES];
static atomic_bool opened[TY_MAX_DEVICES];
TY_STATIC_LOCK(opening);

static ty_status open_slot(int slot)
{
    if (atomic_load_explicit(&opened[slot], memory_order_acquire))
        return TY_OK;
    ty_status status = TY_OK;
    pthread_mutex_lock(&opening);
    if (!opened[slot]) {
        ty_device *device = &devices[slot];
        device->slot = slot;
        if (slot)
            snprintf(device->name, sizeof device->name, "cuda:%d", (uint8_t)(slot - 1));
        else
            snprintf(device->name, sizeof device->name, "cpu");
        status = ty_allocator_create(device);
        if (!status)
            status = slot ? ty_cuda_open(device, slot - 1) : ty_cpu_open(device);
        opened[slot] = !status;
    }
    pthread_mutex_unlock(&opening);
    return status;
}

ty_device *ty_cpu(void)
{
    open_slot(0);
    return &devices[0];
}

ty_device *ty_opened_device(int slot)
{
    return opened[slot] ? &devices[slot] : NULL;
}

int ty_own_gpu(void)
{
    return ty_settings.local_rank ? ty_settings.local_rank % TY_MAX(ty_gpu_count(), 1) : 0;
}

/* The number in "cuda" or "cuda:N", or -1. */
static long gpu_index(const char *name)
{
    if (strcmp(name, "cuda") == 0)
        return ty_own_gpu();
    if (strncmp(name, "cuda:", 5) != 0 || name[5] < '0' || name[5] > '9')
        return -1;
    char *end = NULL;
    long index = strtol(name + 5, &end, 10);
    return *end ? -1 : index;
}

ty_status ty_find_device(const char *name, ty_device **out)
{
    *out = NULL;
    if (strcmp(name, "cpu") == 0) {
        *out = ty_cpu();
        return TY_OK;
    }
    long index = gpu_index(name);
    if (index < 0)
        return ty_fail(TY_ERR_DEVICE, "unknown device \"%.40s\"; use \"cpu\", \"cuda\" or \"cuda:N\"", name);
    if (index >= TY_MAX_DEVICES - 1 || !opened[index + 1]) {
        int count = 0;
        TY_TRY(ty_cuda_count(&count));
        count = TY_MIN(count, TY_MAX_DEVICES - 1);
        if (index >= count)
            return ty_fail(TY_ERR_DEVICE, "there is no device \"%.40s\": the last GPU is \"cuda:%d\"", name,
                           count - 1);
        TY_TRY(open_slot((int)index + 1));
    }
    *out = &devices[index + 1];
    return TY_OK;
}

int ty_gpu_count(void)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    int count = 0;
    if (ty_failure())
        return 0;
    if (!ty_cuda_count(&count) && !ty_cuda_check_usable())
        return TY_MIN(count, TY_MAX_DEVICES - 1);
    if (count > 0 && !atomic_flag_test_and_set(&warned))
        ty_log(TY_LOG_WARNING, "the GPU is not used: %s", ty_this_thread()->message);
    ty_clear_failure();
    return 0;
}

ty_status ty_wait_for(ty_device *device)
{
    return ty_is_cpu(device) ? TY_OK : device->driver->synchronize(device, ty_current_stream(device));
}
