/* Checks luajit_heap.h against the running LuaJIT, in a state of its own. No pointer is followed before the
 * fields around it have proved to be in their places. */
#include "luajit_heap.h"

#include <lauxlib.h>
#include <stdatomic.h>
#include <stddef.h>

enum { SEARCHED_BYTES = 1024 };

static tyl_object *top_object(lua_State *L, tyl_type type)
{
    tyl_slot slot = *tyl_top_slot(L);
    return tyl_type_in(slot) == type && tyl_address_in(slot)->type == type ? tyl_address_in(slot) : NULL;
}

static bool knows_threads(lua_State *L)
{
    const tyl_object *self = (tyl_object *)L;
    lua_pushnil(L);
    lua_pushthread(L);
    return sizeof(void *) == 8 && self->type == TYL_THREAD &&
           self->thread.environment == lua_topointer(L, LUA_GLOBALSINDEX) &&
           self->thread.top - self->thread.base == lua_gettop(L) && self->thread.stack < self->thread.base &&
           self->thread.top < self->thread.end && self->thread.top[-2] == TYL_NIL &&
           top_object(L, TYL_THREAD) == self;
}

static bool knows_tables(lua_State *L)
{
    lua_createtable(L, 5, 2);
    const tyl_object *table = top_object(L, TYL_TABLE);
    lua_pushvalue(L, -1);
    lua_setmetatable(L, -2);
    lua_pushvalue(L, -1);
    lua_rawseti(L, -2, 3);
    lua_pushthread(L);
    lua_pushvalue(L, -2);
    lua_rawset(L, -3);
    if (!table || table->table.metatable != table || table->table.array_length != 6 ||
        table->table.last_node != 1)
        return false;
    const tyl_node *node = table->table.nodes + (table->table.nodes->value == TYL_NIL);
    return table->table.array[3] == tyl_slot_for(table) && node->value == tyl_slot_for(table) &&
           node->key == tyl_slot_for((tyl_object *)L);
}

static bool knows_userdata(lua_State *L)
{
    lua_newuserdata(L, 1);
    const tyl_object *older = top_object(L, TYL_USERDATA);
    const void *data = lua_newuserdata(L, 3);
    const tyl_object *newer = top_object(L, TYL_USERDATA);
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    lua_setmetatable(L, -2);
    return newer && newer->older == older && &newer->userdata.data == data && newer->userdata.bytes == 3 &&
           newer->userdata_kind == TYL_PLAIN_USERDATA &&
           newer->userdata.environment == lua_topointer(L, LUA_GLOBALSINDEX) &&
           newer->userdata.metatable == lua_topointer(L, LUA_REGISTRYINDEX);
}

static bool knows_functions(lua_State *L)
{
    lua_pushthread(L);
    lua_pushcclosure(L, lua_gettop, 1);
    const tyl_object *in_c = top_object(L, TYL_FUNCTION);
    if (luaL_dostring(L, "local a, b = {} return function() b = a end"))
        return false;
    const tyl_object *in_lua = top_object(L, TYL_FUNCTION);
    const tyl_object *variable = lua_upvalueid(L, -1, 1), *constant = lua_upvalueid(L, -1, 2);
    lua_getupvalue(L, -1, 2);
    return in_c && in_c->is_c_function && in_c->upvalue_count == 1 &&
           in_c->function.upvalue[1].slot == tyl_slot_for((tyl_object *)L) && in_lua &&
           !in_lua->is_c_function && in_lua->function.environment == lua_topointer(L, LUA_GLOBALSINDEX) &&
           in_lua->function.upvalue[1].object == constant && constant->type == TYL_UPVALUE &&
           constant->is_constant && !variable->is_constant && *constant->upvalue.slot == *tyl_top_slot(L);
}

/* Also that a step marks one object, and that a write to a black table is noticed. */
static bool knows_collector(lua_State *L)
{
    const tyl_heap *heap = ((tyl_object *)L)->thread.heap;
    const tyl_object *registry = lua_topointer(L, LUA_REGISTRYINDEX);
    lua_gc(L, LUA_GCCOLLECT, 0);
    lua_gc(L, LUA_GCSETSTEPMUL, 1);
    lua_gc(L, LUA_GCSETPAUSE, 321);
    if (heap->allocate != lua_getallocf(L, NULL) ||
        heap->bytes >> 10 != (uint64_t)lua_gc(L, LUA_GCCOUNT, 0) || heap->step_size != 1 ||
        heap->pause != 321 || heap->phase != TYL_PAUSED || !(registry->marks & TYL_WHITE))
        return false;
    while (heap->phase <= TYL_MARKING && !(registry->marks & TYL_BLACK))
        lua_gc(L, LUA_GCSTEP, 0);
    lua_gc(L, LUA_GCSTOP, 0);
    lua_newtable(L);
    lua_rawseti(L, LUA_REGISTRYINDEX, 1);
    return heap->phase == TYL_MARKING && heap->gray && heap->dirty == registry && !registry->next_gray &&
           !(registry->marks & (TYL_BLACK | TYL_UNUSED_MARK));
}

/* The ring's place differs between releases. Here it is empty, so it is what points to itself. */
static ptrdiff_t find_open_upvalues(const char *heap)
{
    for (ptrdiff_t offset = sizeof(tyl_heap); offset < SEARCHED_BYTES; offset += sizeof(void *)) {
        const tyl_object *head = (const tyl_object *)(heap + offset);
        if (head->upvalue.previous == head && head->upvalue.next == head)
            return offset;
    }
    return 0;
}

static int check_layout(lua_State *L)
{
    ptrdiff_t *ring = lua_touserdata(L, 1);
    if (knows_threads(L) && knows_tables(L) && knows_userdata(L) && knows_functions(L) && knows_collector(L))
        *ring = find_open_upvalues((char *)((tyl_object *)L)->thread.heap);
    return 0;
}

tyl_heap *tyl_find_heap(lua_State *L, tyl_object **open_upvalues)
{
    ptrdiff_t ring = 0;
    lua_State *trial = luaL_newstate();
    if (trial) {
        lua_cpcall(trial, check_layout, &ring);
        lua_close(trial);
    }
    if (!ring)
        return NULL;
    tyl_heap *heap = ((tyl_object *)L)->thread.heap;
    *open_upvalues = (tyl_object *)((char *)heap + ring);
    return heap;
}

bool tyl_is_layout_known(lua_State *L)
{
    static atomic_int known = -1;
    if (known < 0)
        known = tyl_find_heap(L, &(tyl_object *){NULL}) != NULL;
    return known;
}
