/* Memory that replays take turns in. It grows to the largest of them. */
#ifndef TY_GRAPH_ARENA_H
#define TY_GRAPH_ARENA_H

#include "tensor/storage.h"

typedef struct ty_arena {
    atomic_int references;
    ty_storage *memory[TY_MAX_DEVICES];
    struct ty_arena
        *companion; /* counted: for replays that read what the tenant left, as backward passes do */
    void *tenant;   /* whoever has values in it that outlast a run; uncounted */
    uint64_t turns; /* counts each time that it passes to another replay */
} ty_arena;

/* Another reference to `arena`, or a new one for NULL. NULL on failure. */
ty_arena *ty_share_arena(ty_arena *arena);
void ty_release_arena(ty_arena *arena);
/* Makes the device's memory at least that large. It may move, and lose its contents. */
ty_status ty_fit_arena(ty_arena *arena, ty_device *device, size_t bytes);
/* Leaves the present memory to those who still hold some of it. */
void ty_abandon_arena_memory(ty_arena *arena);
/* The most that it could grow to. */
size_t ty_room_for_arena(const ty_arena *arena, ty_device *device);

#endif
