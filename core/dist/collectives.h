/* Collectives on tensors, outside the tape. They are tasks, so a recording keeps them.
 *
 * Every rank must start the same collectives in the same order, on dense tensors of the same shapes and
 * strides: the caller makes sure of that first, with ty_exchange_messages. */
#ifndef TY_DIST_COLLECTIVES_H
#define TY_DIST_COLLECTIVES_H

#include "dist/world.h"

/* Collectives of one kind on one device. An all-reduce or a broadcast works in place, with `from` and `to`
 * the same; otherwise one tensor of each pair is as large as all ranks' other ones together. An average may
 * overwrite `from`. */
typedef struct {
    ty_collective_kind kind;
    ty_combination combination;
    int root;
    ty_tensor *const *from, *const *to;
    int count;
} ty_collective_group;

/* All ranks call this together, once, before their first collective on a GPU. */
ty_status ty_connect_device(ty_device *device, const ty_network_address *address);

/* The tensors must stay alive and untouched from the first of these until the second has had them. A wait
 * covers all that was started of its kind. */
ty_status ty_start_collectives(const ty_collective_group *group);
ty_status ty_wait_for_collectives(const ty_collective_group *group);

/* Makes every later start fail, those already recorded too: the other ranks would never join them. */
void ty_abandon_collectives(void);

#endif
