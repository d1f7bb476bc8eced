/* When to run the host's garbage collector, which cannot see the bytes of tensors. */
#ifndef TY_DEVICE_COLLECTOR_H
#define TY_DEVICE_COLLECTOR_H

#include "device/device.h"

/* Frees the dead among recent tensors, if that is worth its cost before `bytes` more are taken. */
bool ty_collect_young_if_due(size_t live, size_t bytes);
/* The same with a full collection. Both say whether they ran. */
bool ty_collect_if_due(ty_device *device, size_t bytes);
void ty_collect(ty_device *device, bool is_last_resort);
/* Brings the next young collection nearer, as an allocation of that size would. */
void ty_charge_collector(size_t bytes);
/* For a thread that is given tensors, and may allocate none: its collector gets the turn of a cache miss. */
void ty_collect_on_receipt(ty_device *device, size_t bytes);

#endif
