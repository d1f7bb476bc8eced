#include "graph/arena.h"

#include <stdlib.h>

ty_arena *ty_share_arena(ty_arena *arena)
{
    arena = arena ? arena : ty_calloc(1, sizeof *arena);
    if (arena)
        arena->references++;
    return arena;
}

void ty_abandon_arena_memory(ty_arena *arena)
{
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++) {
        ty_storage_release(arena->memory[slot]);
        arena->memory[slot] = NULL;
    }
}

void ty_release_arena(ty_arena *arena)
{
    if (arena && --arena->references == 0) {
        ty_abandon_arena_memory(arena);
        ty_release_arena(arena->companion);
        free(arena);
    }
}

size_t ty_room_for_arena(const ty_arena *arena, ty_device *device)
{
    const ty_storage *memory = arena->memory[device->slot];
    return ty_available_memory(device) + (memory ? memory->bytes : 0);
}

/* Memory that has had to grow once will again, and each move costs every replay its capture. */
static ty_storage *make_growable(ty_device *device, size_t bytes)
{
    ty_storage *memory = ty_storage_wrap(device, NULL, bytes, NULL, NULL);
    if (memory && ty_allocate_growable(device, bytes, &memory->block)) {
        memory->data = memory->block->data;
        return memory;
    }
    ty_storage_release(memory);
    return NULL;
}

ty_status ty_fit_arena(ty_arena *arena, ty_device *device, size_t bytes)
{
    ty_storage **memory = &arena->memory[device->slot];
    if (*memory && (*memory)->bytes >= bytes)
        return TY_OK;
    if (*memory && (*memory)->block && ty_grow_block(device, (*memory)->block, bytes)) {
        (*memory)->bytes = bytes;
        return TY_OK;
    }
    if (*memory) {
        ty_storage_release(*memory);
        ty_empty_cache(device); /* nothing else is likely to want a block of that size */
        *memory = make_growable(device, bytes);
    }
    if (!*memory && !ty_failure())
        *memory = ty_storage_create(device, bytes);
    return ty_failure();
}
