/* Recordings, for tycho/compile.lua. Arguments and results that are not tensors are passed over. */
#include "backend/observer.h"
#include "compile/recording.h"
#include "state.h"

#include <stdlib.h>

#define RECORDING_KEY "tycho.Recording"

typedef struct {
    ty_recording *recording;
} box;

static ty_recording *check_recording(lua_State *L)
{
    const box *held = luaL_checkudata(L, 1, RECORDING_KEY);
    if (!held->recording)
        tyl_error(L, "ty.compile: this recording was dropped");
    return held->recording;
}

static int collect_tensors(lua_State *L, int first, ty_tensor **tensors)
{
    int count = 0;
    for (int index = first, top = lua_gettop(L); index <= top; index++) {
        ty_tensor *x = tyl_to_tensor(L, index);
        if (x && count == TY_MAX_RECORDED_TENSORS)
            tyl_error(L, "ty.compile: a function takes, and returns, at most %d tensors",
                      TY_MAX_RECORDED_TENSORS);
        if (x)
            tensors[count++] = x;
    }
    return count;
}

/* Returns the recording, then a stand-in for each tensor. */
static int start(lua_State *L)
{
    ty_tensor *arguments[TY_MAX_RECORDED_TENSORS];
    int count = collect_tensors(L, 1, arguments);
    box *held = lua_newuserdata(L, sizeof *held);
    held->recording = NULL;
    luaL_setmetatable(L, RECORDING_KEY);
    luaL_checkstack(L, count + LUA_MINSTACK, "too many arguments");
    tyl_call call = tyl_enter(L);
    ty_tensor **stand_ins = ty_pool_calloc((size_t)count + 1, sizeof(ty_tensor *));
    if (ty_this_thread()->recorder)
        ty_note_failure(TY_ERR_COMPILE, "ty.compile: another recording is in progress");
    held->recording = ty_start_recording(arguments, count, stand_ins);
    return 1 + tyl_return(L, &call, ty_tensors_value(stand_ins, held->recording ? count : 0));
}

static int watch(lua_State *L)
{
    ty_recording *recording = check_recording(L);
    ty_tensor *x = tyl_check_tensor(L, 2);
    tyl_call call = tyl_enter(L);
    ty_watch_tensor(recording, x);
    return tyl_return(L, &call, TY_DEFAULT);
}

static int stop(lua_State *L)
{
    ty_tensor *results[TY_MAX_RECORDED_TENSORS];
    ty_recording *recording = check_recording(L);
    ty_this_thread()->recorder = NULL;
    int count = collect_tensors(L, 2, results);
    tyl_call call = tyl_enter(L);
    ty_stop_recording(recording, results, count);
    return tyl_return(L, &call, TY_DEFAULT);
}

static int finish(lua_State *L)
{
    ty_recording *recording = check_recording(L);
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "ty.compile";
    ty_finish_recording(recording);
    return tyl_return(L, &call, TY_DEFAULT);
}

static int allocate(lua_State *L)
{
    ty_recording *recording = check_recording(L);
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "ty.compile";
    ty_allocate_recording(recording);
    return tyl_return(L, &call, TY_DEFAULT);
}

static bool call_fits(lua_State *L, ty_phrase *why)
{
    ty_tensor *arguments[TY_MAX_RECORDED_TENSORS];
    ty_recording *recording = check_recording(L);
    int count = collect_tensors(L, 2, arguments);
    tyl_call call = tyl_enter(L);
    bool answer = ty_recording_fits(recording, arguments, count, why);
    tyl_leave(L, &call);
    return answer;
}

static int fits(lua_State *L)
{
    lua_pushboolean(L, call_fits(L, NULL));
    return 1;
}

static int misfit(lua_State *L)
{
    ty_phrase why;
    lua_pushstring(L, call_fits(L, &why) ? NULL : why.text);
    return 1;
}

static int is_stale(lua_State *L)
{
    lua_pushboolean(L, ty_recording_is_stale(check_recording(L)));
    return 1;
}

static int call_recording(lua_State *L)
{
    ty_tensor *arguments[TY_MAX_RECORDED_TENSORS];
    ty_recording *recording = check_recording(L);
    collect_tensors(L, 2, arguments);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_call_recording(recording, arguments));
}

static int explain(lua_State *L)
{
    const ty_recording *recording = check_recording(L);
    ty_text text = {0};
    tyl_call call = tyl_enter(L);
    ty_explain_recording(recording, &text);
    if (text.data)
        ty_pool_add(text.data, free);
    return tyl_return(L, &call, (ty_value){.kind = TY_TEXT, .text = text.data});
}

static int drop(lua_State *L)
{
    box *held = luaL_checkudata(L, 1, RECORDING_KEY);
    ty_recording *recording = held->recording;
    held->recording = NULL;
    ty_free_recording(recording);
    return 0;
}

/* Sets the thread's recorder, none for nil, and returns the one before. */
static int swap_recorder(lua_State *L)
{
    ty_recorder *before = ty_this_thread()->recorder;
    ty_this_thread()->recorder = lua_touserdata(L, 1);
    if (before)
        lua_pushlightuserdata(L, before);
    return before != NULL;
}

static int must_run_eagerly(lua_State *L)
{
    const ty_observer *observer = ty_this_thread()->observer;
    lua_pushboolean(L, ty_this_thread()->recorder || (observer && observer->finds_anomalies));
    return 1;
}

/* pcall, across which nothing can yield. */
static int call_unbroken(lua_State *L)
{
    lua_pushboolean(L, lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0) == 0);
    lua_insert(L, 1);
    return lua_gettop(L);
}

void tyl_open_recordings(lua_State *L)
{
    tyl_register_type(L, RECORDING_KEY, (const luaL_Reg[]){{"__gc", drop}, {NULL, NULL}});
    lua_newtable(L);
    tyl_register(L, (const luaL_Reg[]){{"start", start},
                                       {"watch", watch},
                                       {"stop", stop},
                                       {"finish", finish},
                                       {"allocate", allocate},
                                       {"fits", fits},
                                       {"misfit", misfit},
                                       {"is_stale", is_stale},
                                       {"call", call_recording},
                                       {"explain", explain},
                                       {"drop", drop},
                                       {"swap_recorder", swap_recorder},
                                       {"must_run_eagerly", must_run_eagerly},
                                       {"call_unbroken", call_unbroken},
                                       {NULL, NULL}});
    lua_setfield(L, -2, "recordings");
}
