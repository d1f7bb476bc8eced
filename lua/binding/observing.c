/* Profiles, the anomaly mode and NVTX ranges, for tycho.profile and tycho.watch. */
#include "state.h"

#include "base/hash.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PROFILE_KEY "tycho.Profile"

typedef struct {
    tyl_observers observers; /* first, as tyl_enter expects */
    ty_profile profile;
} profiler;

/* The tape keeps a line for as long as its node lives, so each is stored once, for good. */
static const char *intern(const char *text)
{
    static ty_table lines = TY_TABLE_INIT;
    char *known = ty_table_get(&lines, text, strlen(text));
    char *copy = known ? NULL : strdup(text);
    if (copy && (known = ty_table_put(&lines, text, strlen(text), copy)) != copy)
        free(copy);
    return known;
}

static const char *locate(void)
{
    lua_State *L = ty_this_thread()->collector.context;
    if (!L)
        return NULL;
    lua_getfield(L, LUA_REGISTRYINDEX, "tycho.own_source");
    const char *own = lua_tostring(L, -1);
    lua_pop(L, 1);
    lua_Debug frame;
    for (int level = 1; lua_getstack(L, level, &frame); level++) {
        if (!lua_getinfo(L, "Sl", &frame) || frame.currentline <= 0 ||
            strstr(frame.source, own) == frame.source)
            continue;
        char line[LUA_IDSIZE + 16];
        snprintf(line, sizeof line, "%s:%d", frame.short_src, frame.currentline);
        return intern(line);
    }
    return NULL;
}

static tyl_observers observers_for(ty_profile *profile)
{
    return (tyl_observers){{locate, profile}, {locate, profile, .finds_anomalies = true}};
}

/* Kernels are added to it while it is a coroutine's profile mode. */
static int new_profile(lua_State *L)
{
    profiler *p = lua_newuserdata(L, sizeof *p);
    *p = (profiler){observers_for(&p->profile)};
    luaL_setmetatable(L, PROFILE_KEY);
    ty_begin_profile(&p->profile);
    return 1;
}

static int free_profile(lua_State *L)
{
    ty_free_profile(&((profiler *)luaL_checkudata(L, 1, PROFILE_KEY))->profile);
    return 0;
}

static void push_event(lua_State *L, const ty_profile_entry *entry)
{
    const struct {
        const char *key;
        double value;
    } numbers[] = {{"start", entry->start},
                   {"seconds", entry->seconds},
                   {"allocated", (double)entry->allocated},
                   {"live", (double)entry->live}};
    lua_createtable(L, 0, 8);
    for (int i = 0; i < TY_COUNT(numbers); i++) {
        lua_pushnumber(L, numbers[i].value);
        lua_setfield(L, -2, numbers[i].key);
    }
    lua_pushfstring(L, "%s%s", entry->operator_name, entry->backward ? " backward" : "");
    lua_setfield(L, -2, "operator");
    lua_pushstring(L, entry->kernel_name);
    lua_setfield(L, -2, "kernel");
    lua_pushstring(L, entry->site ? entry->site : "?");
    lua_setfield(L, -2, "line");
    lua_pushstring(L, entry->device->name);
    lua_setfield(L, -2, "device");
}

static int take_events(lua_State *L)
{
    ty_profile *profile = &((profiler *)luaL_checkudata(L, 1, PROFILE_KEY))->profile;
    tyl_call call = tyl_enter(L);
    ty_read_profile_times(profile);
    tyl_leave(L, &call);
    lua_createtable(L, profile->count, 0);
    for (int i = 0; i < profile->count; i++) {
        push_event(L, &profile->entries[i]);
        lua_rawseti(L, -2, i + 1);
    }
    ty_free_profile(profile);
    return 1;
}

/* For the coroutines whose modes do not say. */
static int find_anomalies(lua_State *L)
{
    tyl_find_state(L)->finds_anomalies = lua_toboolean(L, 1);
    return 0;
}

/* Opens a range, or with no name closes the last. */
static int mark_range(lua_State *L)
{
    ty_cuda_mark_range(luaL_optstring(L, 1, NULL));
    return 0;
}

void tyl_open_observing(lua_State *L)
{
    tyl_state *state = tyl_find_state(L);
    if (!state->observers) {
        state->observers = lua_newuserdata(L, sizeof(tyl_observers));
        *state->observers = observers_for(NULL);
        lua_setfield(L, LUA_REGISTRYINDEX, "tycho.observers");
    }
    lua_Debug check;
    lua_getfield(L, LUA_REGISTRYINDEX, "tycho.user_line");
    lua_getinfo(L, ">S", &check);
    lua_pushlstring(L, check.source, strlen(check.source) - strlen("check.lua"));
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.own_source"); /* how the names of Tycho's own chunks start */
    tyl_register_type(L, PROFILE_KEY,
                      (const luaL_Reg[]){{"take_events", take_events}, {"__gc", free_profile}, {NULL, NULL}});
    tyl_register(L, (const luaL_Reg[]){{"new_profile", new_profile},
                                       {"find_anomalies", find_anomalies},
                                       {"mark_range", mark_range},
                                       {NULL, NULL}});
}
