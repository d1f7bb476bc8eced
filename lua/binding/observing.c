/* Profiles, the anomaly mode and NVTX ranges, for tycho.profile and tycho.watch. */
#include "binding.h"

#include "backend/observer.h"
#include "base/hash.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WATCHER_KEY "tycho.watcher"

/* A Lua state has one, made on first use. */
typedef struct {
    ty_observer observer; /* first, so that the thread's observer leads here */
    ty_profile profile;
    char own_source[]; /* how the names of Tycho's own chunks start */
} watcher;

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
    const ty_thread *thread = ty_this_thread();
    const char *own = ((const watcher *)thread->observer)->own_source;
    lua_State *L = thread->collector.context;
    lua_Debug frame;
    for (int level = 1; L && lua_getstack(L, level, &frame); level++) {
        if (!lua_getinfo(L, "Sl", &frame) || frame.currentline <= 0 ||
            strstr(frame.source, own) == frame.source)
            continue;
        char line[LUA_IDSIZE + 16];
        snprintf(line, sizeof line, "%s:%d", frame.short_src, frame.currentline);
        return intern(line);
    }
    return NULL;
}

static void attach_if_needed(watcher *w)
{
    ty_this_thread()->observer = w->observer.profile || w->observer.finds_anomalies ? &w->observer : NULL;
}

static int close_watcher(lua_State *L)
{
    watcher *w = lua_touserdata(L, 1);
    ty_free_profile(&w->profile);
    if (ty_this_thread()->observer == &w->observer)
        ty_this_thread()->observer = NULL;
    return 0;
}

static watcher *find_watcher(lua_State *L)
{
    lua_getfield(L, LUA_REGISTRYINDEX, WATCHER_KEY);
    watcher *w = lua_touserdata(L, -1);
    lua_pop(L, 1);
    if (w)
        return w;
    lua_Debug check;
    lua_getfield(L, LUA_REGISTRYINDEX, "tycho.user_line");
    lua_getinfo(L, ">S", &check);
    size_t length = strlen(check.source) - strlen("check.lua");
    w = lua_newuserdata(L, sizeof *w + length + 1);
    *w = (watcher){.observer.locate = locate};
    snprintf(w->own_source, length + 1, "%s", check.source);
    lua_newtable(L);
    lua_pushcfunction(L, close_watcher);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    lua_setfield(L, LUA_REGISTRYINDEX, WATCHER_KEY);
    return w;
}

static int begin_profile(lua_State *L)
{
    watcher *w = find_watcher(L);
    if (w->observer.profile)
        return tyl_error(L, "ty.profile: a profile is already being taken");
    ty_free_profile(&w->profile);
    ty_begin_profile(&w->profile);
    w->observer.profile = &w->profile;
    attach_if_needed(w);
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

static int end_profile(lua_State *L)
{
    watcher *w = find_watcher(L);
    w->observer.profile = NULL;
    attach_if_needed(w);
    tyl_call call = tyl_enter(L);
    ty_read_profile_times(&w->profile);
    tyl_leave(L, &call);
    lua_createtable(L, w->profile.count, 0);
    for (int i = 0; i < w->profile.count; i++) {
        push_event(L, &w->profile.entries[i]);
        lua_rawseti(L, -2, i + 1);
    }
    ty_free_profile(&w->profile);
    return 1;
}

/* Says whether the mode was on, and sets it if there is an argument. */
static int find_anomalies(lua_State *L)
{
    const ty_observer *before = ty_this_thread()->observer;
    bool was_on = before && before->finds_anomalies;
    if (lua_gettop(L) > 0) {
        watcher *w = find_watcher(L);
        w->observer.finds_anomalies = lua_toboolean(L, 1);
        attach_if_needed(w);
    }
    lua_pushboolean(L, was_on);
    return 1;
}

/* Opens a range, or with no name closes the last. */
static int mark_range(lua_State *L)
{
    ty_cuda_mark_range(luaL_optstring(L, 1, NULL));
    return 0;
}

void tyl_open_observing(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"begin_profile", begin_profile},
                                       {"end_profile", end_profile},
                                       {"find_anomalies", find_anomalies},
                                       {"mark_range", mark_range},
                                       {NULL, NULL}});
}
