/* Telling in one sweep over memory that none of some tables has changed. A model's guards are thousands of
 * lookups, each of which misses the cache once the weights have passed through it. */
#include "luajit_heap.h"
#include "state.h"

#include <string.h>

typedef struct {
    const tyl_object *table, *metatable;
    const tyl_slot *array;
    const tyl_node *nodes;
    size_t array_bytes, node_bytes;
} entry;

/* The tables' contents follow the entries. */
typedef struct {
    size_t count;
    entry entries[];
} snapshot;

static entry entry_of(const tyl_object *table)
{
    return (entry){table,
                   table->table.metatable,
                   table->table.array,
                   table->table.nodes,
                   table->table.array_length * sizeof(tyl_slot),
                   ((size_t)table->table.last_node + 1) * sizeof(tyl_node)};
}

int tyl_table_bytes(lua_State *L)
{
    if (!lua_istable(L, 1) || !tyl_is_layout_known(L))
        return 0;
    entry own = entry_of(lua_topointer(L, 1));
    lua_pushnumber(L, (double)(own.array_bytes + own.node_bytes));
    return 1;
}

static entry listed(lua_State *L, size_t i)
{
    lua_rawgeti(L, 1, (int)i + 1);
    entry found = entry_of(lua_topointer(L, -1));
    lua_pop(L, 1);
    return found;
}

int tyl_take_snapshot(lua_State *L)
{
    size_t count = lua_objlen(L, 1), room = 0;
    for (size_t i = 0; i < count; i++)
        room += listed(L, i).array_bytes + listed(L, i).node_bytes;
    snapshot *taken = lua_newuserdata(L, sizeof *taken + count * sizeof(entry) + room);
    char *copy = (char *)(taken->entries + count);
    taken->count = count;
    for (size_t i = 0; i < count; i++) {
        entry own = taken->entries[i] = listed(L, i);
        if (own.array_bytes + own.node_bytes > room) /* a finalizer has added to a table meanwhile */
            return 0;
        room -= own.array_bytes + own.node_bytes;
        if (own.array_bytes)
            memcpy(copy, own.array, own.array_bytes);
        copy = mempcpy(copy + own.array_bytes, own.nodes, own.node_bytes);
    }
    return 1;
}

static void prefetch(const entry *own)
{
    __builtin_prefetch(&own->table->table.array);
    __builtin_prefetch(&own->table->table.last_node);
    for (size_t at = 0; at < own->node_bytes + 64; at += 64)
        __builtin_prefetch((const char *)own->nodes + at);
}

int tyl_next_changed(lua_State *L)
{
    enum { AHEAD = 8 };
    const snapshot *taken = lua_touserdata(L, 1);
    const char *copy = (const char *)(taken->entries + taken->count);
    for (size_t i = 0, first = (size_t)lua_tointeger(L, 2); i < taken->count; i++) {
        const entry *was = &taken->entries[i];
        if (i >= first) {
            prefetch(&taken->entries[TY_MIN(i + AHEAD, taken->count - 1)]);
            entry now = entry_of(was->table);
            if (memcmp(&now, was, sizeof now) != 0 ||
                (now.array_bytes && memcmp(now.array, copy, now.array_bytes) != 0) ||
                memcmp(now.nodes, copy + now.array_bytes, now.node_bytes) != 0) {
                lua_pushinteger(L, (lua_Integer)i + 1);
                return 1;
            }
        }
        copy += was->array_bytes + was->node_bytes;
    }
    return 0;
}
