/* Runs a function that is being recorded, and tells tycho/compile/watcher.lua what its Lua gets hold of.
 *
 * Lua code can only read a value that is in one of its registers, and inside a hook the stack holds just
 * those. So a hook on every instruction sees all that the function reads, and a little more. */
#include "backend/task.h"
#include "luajit_heap.h"
#include "state.h"

#include <stdlib.h>

#define REMEMBERED 2048 /* values, so that one is not reported at every instruction */
#define REGISTERS 256
#define WIPED_SLOTS 4000

static const char TOUCH[] = "touch";

/* On the stack `aside`: the watcher, its table of known objects, and the error that ended the watch. */
enum { WATCHER = 1, KNOWN, ERROR };

/* What the watcher may answer. */
enum {
    NOTHING,
    OPENED,       /* values that meant nothing to it may now be known */
    NOTED,        /* of a value, or a C function: it has no need to hear of it again */
    READS_TABLES, /* of a C function, likewise */
    OWN_LUA,
    USERS_LUA
};

/* The last answer about a value. The watcher keeps alive those that it does not want to hear of again. */
typedef struct {
    const void *value;
    const char *method;   /* another kind of value may come to have the same address */
    int answer, openings; /* how many there had been */
} memo;

typedef struct {
    /* Holds the watcher, and runs its methods. What they left on the function's own stack would look like
     * something that it had read. */
    lua_State *aside;
    bool is_users, has_run, is_over, is_layout_known;
    int openings;
    /* What the instruction before had. Most instructions change one register. */
    uint64_t function, held[REGISTERS]; /* see `identity` */
    int held_count, held_openings;
    memo memos[2][REMEMBERED]; /* of values in the hands of Tycho's functions, and of the user's */
} watch;

static _Thread_local watch *current;

/* Calls a method of the watcher with the value at `index`, and `is_users`. An error ends the watch. */
static int report(lua_State *L, watch *w, const char *method, int index)
{
    lua_getfield(w->aside, WATCHER, method);
    lua_pushvalue(w->aside, WATCHER);
    lua_pushvalue(L, index);
    lua_xmove(L, w->aside, 1);
    lua_pushboolean(w->aside, w->is_users);
    w->is_over = lua_pcall(w->aside, 3, 1, 0) != 0;
    int answer = (int)lua_tointeger(w->aside, -1);
    lua_settop(w->aside, w->is_over ? ERROR : KNOWN);
    return answer;
}

/* Most values were made by the call, and are of no interest. */
static bool is_known(lua_State *L, watch *w, int index)
{
    lua_pushvalue(L, index);
    lua_xmove(L, w->aside, 1);
    lua_rawget(w->aside, KNOWN);
    bool known = !lua_isnil(w->aside, -1);
    lua_pop(w->aside, 1);
    return known;
}

static int report_once(lua_State *L, watch *w, const char *method, int index, const void *value)
{
    memo *last = &w->memos[w->is_users][((uintptr_t)value >> 4) % REMEMBERED];
    if (last->value != value || last->method != method ||
        (last->answer == NOTHING && last->openings != w->openings)) {
        bool is_idle = w->is_over || (method == TOUCH && !is_known(L, w, index));
        int answer = is_idle ? NOTHING : report(L, w, method, index);
        w->openings += answer == OPENED || answer == USERS_LUA || (w->is_users && answer == NOTED);
        *last = (memo){value, method, answer, w->openings};
    }
    return last->answer;
}

/* Tells a register's values apart. Its slot does so in a fraction of the time of a call. */
static inline uint64_t identity(lua_State *L, const watch *w, int index)
{
    return w->is_layout_known ? ((tyl_object *)L)->thread.base[index - 1]
                              : (uintptr_t)lua_topointer(L, index);
}

static void before_instruction(lua_State *L, watch *w, lua_Debug *frame)
{
    uint64_t function = w->is_layout_known ? ((tyl_object *)L)->thread.base[-2] : 0; /* below its frame */
    if (!function || function != w->function) {
        lua_getinfo(L, "f", frame);
        function = identity(L, w, lua_gettop(L));
        if (function != w->function)
            w->is_users = report_once(L, w, "enter", -1, lua_topointer(L, -1)) == USERS_LUA;
        lua_pop(L, 1);
    }
    int top = lua_gettop(L);
    int known = function == w->function && w->openings == w->held_openings ? w->held_count : 0;
    w->function = function, w->held_openings = w->openings, w->held_count = TY_MIN(top, REGISTERS);
    for (int i = 0; i < top; i++) {
        uint64_t held = identity(L, w, i + 1);
        if (i < known && held == w->held[i] && w->openings == w->held_openings)
            continue;
        if (i < REGISTERS)
            w->held[i] = held;
        int type = lua_type(L, i + 1);
        /* A function matters only once it is called. */
        if (type > LUA_TNUMBER && type != LUA_TFUNCTION)
            report_once(L, w, type == LUA_TSTRING ? "touch_string" : TOUCH, i + 1, lua_topointer(L, i + 1));
    }
}

static void before_call(lua_State *L, watch *w, lua_Debug *frame)
{
    w->function = 0; /* a call may free a value, and put another at its address */
    lua_getinfo(L, "f", frame);
    bool reads_tables =
        lua_iscfunction(L, -1) && report_once(L, w, "call_c", -1, lua_topointer(L, -1)) == READS_TABLES;
    lua_pop(L, 1);
    for (int i = 1, top = lua_gettop(L); reads_tables && i <= top && !w->is_over; i++)
        if (lua_istable(L, i))
            w->openings += report(L, w, "read_whole", i) == OPENED;
}

static void hook(lua_State *L, lua_Debug *frame)
{
    watch *w = current;
    /* What runs outside the recording runs again on each call, and needs no guard. */
    if (!w || w->is_over || !ty_this_thread()->recorder)
        return;
    w->has_run = true;
    if (frame->event == LUA_HOOKCALL)
        before_call(L, w, frame);
    else
        before_instruction(L, w, frame);
}

static void wipe_stack(lua_State *L)
{
    int top = lua_gettop(L);
    if (lua_checkstack(L, WIPED_SLOTS))
        lua_settop(L, top + WIPED_SLOTS);
    lua_settop(L, top);
}

/* Returns what pcall does; nothing can yield across it. The watcher may be nil. Otherwise its field `verdict`
 * becomes true if the watch was whole, or else the error that ended it. Compiled traces must be off. */
int tyl_call_watched(lua_State *L)
{
    if (lua_isnil(L, 1)) {
        lua_pushboolean(L, lua_pcall(L, lua_gettop(L) - 2, LUA_MULTRET, 0) == 0);
        lua_replace(L, 1);
        return lua_gettop(L);
    }
    lua_State *aside = lua_newthread(L);
    watch *w = calloc(1, sizeof *w), *outer = current;
    if (!w)
        return luaL_error(L, "out of memory");
    w->aside = aside;
    w->is_layout_known = tyl_is_layout_known(L);
    lua_insert(L, 1);
    lua_pushvalue(L, 2);
    lua_getfield(L, 2, "parent");
    lua_xmove(L, aside, 2);
    lua_Hook earlier = lua_gethook(L);
    int mask = lua_gethookmask(L), count = lua_gethookcount(L);
    wipe_stack(L);
    current = w;
    lua_sethook(L, hook, LUA_MASKCALL | LUA_MASKCOUNT, 1);
    bool ok = lua_pcall(L, lua_gettop(L) - 3, LUA_MULTRET, 0) == 0;
    bool is_ours = lua_gethook(L) == hook; /* a debugger or Ctrl-C may have set another */
    if (is_ours)
        lua_sethook(L, earlier, mask, count);
    current = outer;
    if (!w->is_over)
        lua_pushboolean(aside, is_ours && w->has_run);
    free(w);
    lua_setfield(aside, WATCHER, "verdict");
    luaL_checkstack(L, 1, "too many results");
    lua_pushboolean(L, ok);
    lua_replace(L, 2);
    return lua_gettop(L) - 1;
}
