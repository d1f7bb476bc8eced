/* Keeps each coroutine's modes, in a table with weak keys, and notices when a coroutine has left them behind.
 *
 * A coroutine that is dropped inside a mode just leaves the table, so the entries are counted again now and
 * then: with none, no call looks anything up.
 *
 * OpenResty's LuaJIT can also reset a coroutine, and nginx gives the next request one that an earlier request
 * abandoned. A reset runs no Lua, but it gives the coroutine the main thread's globals. So there a coroutine
 * with modes has a proxy for its globals, and its modes count only while it still has. */
#include "state.h"

#define LOOKUPS_BETWEEN_COUNTS 4096 /* for each entry, so that counting costs a call next to nothing */

void lua_resetthread(lua_State *L, lua_State *coroutine) __attribute__((weak));

static bool has_main_globals(lua_State *coroutine, const tyl_modes *modes)
{
    return modes->globals && lua_topointer(coroutine, LUA_GLOBALSINDEX) == modes->globals;
}

static bool was_reset(lua_State *coroutine, const tyl_modes *modes)
{
    return has_main_globals(coroutine, modes) && coroutine != modes->main_thread;
}

static bool is_watched(lua_State *L, int index)
{
    bool found = false;
    for (int mode = TYL_ANOMALY; mode <= TYL_ORDER && lua_istable(L, index); mode++) {
        lua_rawgeti(L, index, mode);
        found |= !lua_isnil(L, -1);
        lua_pop(L, 1);
    }
    return found;
}

/* The table is on top of the stack. */
static void count_again(lua_State *L, tyl_modes *modes)
{
    modes->coroutines = modes->watched_coroutines = 0;
    modes->lookups = 0;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (was_reset(lua_tothread(L, -2), modes)) {
            lua_pushvalue(L, -2);
            lua_pushnil(L);
            lua_rawset(L, -5);
        } else {
            modes->coroutines++;
            modes->watched_coroutines += is_watched(L, -1);
        }
    }
}

bool tyl_push_modes(lua_State *L, tyl_state *state)
{
    tyl_modes *modes = &state->modes;
    if (modes->coroutines == 0)
        return false;
    lua_rawgeti(L, LUA_REGISTRYINDEX, modes->table);
    if (++modes->lookups > (int64_t)modes->coroutines * LOOKUPS_BETWEEN_COUNTS)
        count_again(L, modes);
    lua_pushthread(L);
    lua_rawget(L, -2);
    lua_replace(L, -2);
    if (!lua_isnil(L, -1) && !was_reset(L, modes))
        return true;
    lua_pop(L, 1);
    return false;
}

static int get_modes(lua_State *L)
{
    return tyl_push_modes(L, tyl_find_state(L));
}

static void mark_coroutine(lua_State *L, const tyl_modes *modes, bool has_modes)
{
    lua_rawgeti(L, LUA_REGISTRYINDEX, modes->marked_globals);
    if (has_modes && has_main_globals(L, modes)) {
        lua_replace(L, LUA_GLOBALSINDEX);
    } else if (!has_modes && lua_rawequal(L, -1, LUA_GLOBALSINDEX)) {
        luaL_getmetafield(L, -1, "__index");
        lua_replace(L, LUA_GLOBALSINDEX);
    }
}

/* set_modes(table or nil) */
static int set_modes(lua_State *L)
{
    tyl_modes *modes = &tyl_find_state(L)->modes;
    lua_settop(L, 1);
    bool has_modes = !lua_isnil(L, 1);
    if (has_modes)
        luaL_checktype(L, 1, LUA_TTABLE);
    lua_rawgeti(L, LUA_REGISTRYINDEX, modes->table);
    lua_pushthread(L);
    lua_rawget(L, 2);
    if (lua_pushthread(L))
        modes->main_thread = L;
    lua_pushvalue(L, 1);
    lua_rawset(L, 2);
    modes->coroutines += has_modes - !lua_isnil(L, 3);
    modes->watched_coroutines += is_watched(L, 1) - is_watched(L, 3);
    if (modes->globals && L != modes->main_thread)
        mark_coroutine(L, modes, has_modes);
    return 0;
}

static void make_marked_globals(lua_State *L, tyl_modes *modes)
{
    lua_newtable(L);
    lua_newtable(L);
    lua_getglobal(L, "_G");
    modes->globals = lua_topointer(L, -1);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, "__index");
    lua_setfield(L, -2, "__newindex");
    lua_setmetatable(L, -2);
    modes->marked_globals = luaL_ref(L, LUA_REGISTRYINDEX);
}

void tyl_open_modes(lua_State *L)
{
    tyl_modes *modes = &tyl_find_state(L)->modes;
    if (!modes->table) {
        modes->table = tyl_new_weak_table(L, "k");
        if (lua_resetthread)
            make_marked_globals(L, modes);
    }
    tyl_register(L, (const luaL_Reg[]){{"get_modes", get_modes}, {"set_modes", set_modes}, {NULL, NULL}});
}
