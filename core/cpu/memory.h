/* The CPU's memory, below the caching allocator. */
#ifndef TY_CPU_MEMORY_H
#define TY_CPU_MEMORY_H

#include "device/device.h"

void *ty_cpu_allocate(ty_device *device, size_t bytes);
void ty_cpu_release(ty_device *device, void *data, size_t bytes);

#endif
