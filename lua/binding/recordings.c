/* Recordings, for tycho/compile.lua. Arguments and results that are not tensors are passed over. */
#include "autograd/tape.h"
#include "backend/observer.h"
#include "base/hash.h"
#include "compile/recording.h"
#include "state.h"

#include <stdlib.h>

#define RECORDING_KEY "tycho.Recording"

typedef struct {
    ty_recording *recording;
} box;

static ty_recording *recording_at(lua_State *L, int index)
{
    const box *held = luaL_checkudata(L, index, RECORDING_KEY);
    if (!held->recording)
        tyl_error(L, "ty.compile: this recording was dropped");
    return held->recording;
}

static ty_recording *check_recording(lua_State *L)
{
    return recording_at(L, 1);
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

/* Returns the recording, then a proxy for each tensor. */
static int start(lua_State *L)
{
    ty_tensor *arguments[TY_MAX_RECORDED_TENSORS];
    int count = collect_tensors(L, 1, arguments);
    box *held = lua_newuserdata(L, sizeof *held);
    held->recording = NULL;
    luaL_setmetatable(L, RECORDING_KEY);
    tyl_note_recording(L, -1);
    tyl_call call = tyl_enter(L);
    ty_tensor **proxies = ty_pool_calloc((size_t)count + 1, sizeof(ty_tensor *));
    if (ty_this_thread()->recorder)
        ty_note_failure(TY_ERR_COMPILE, "ty.compile: another recording is in progress");
    held->recording = ty_start_recording(arguments, count, proxies);
    lua_insert(L, 1);
    lua_settop(L, 1); /* room for the proxies; the caller holds the arguments */
    return 1 + tyl_return(L, &call, ty_tensors_value(proxies, held->recording ? count : 0));
}

static int watch(lua_State *L)
{
    ty_recording *recording = check_recording(L);
    ty_tensor *x = tyl_check_tensor(L, 2);
    tyl_call call = tyl_enter(L);
    ty_watch_tensor(recording, x);
    return tyl_return(L, &call, TY_DEFAULT);
}

/* stop(recording, will_replay, results...) returns whether the results keep their own history. */
static int stop(lua_State *L)
{
    ty_tensor *results[TY_MAX_RECORDED_TENSORS];
    ty_recording *recording = check_recording(L);
    ty_this_thread()->recorder = NULL;
    int count = collect_tensors(L, 3, results);
    tyl_call call = tyl_enter(L);
    ty_stop_recording(recording, results, count, lua_toboolean(L, 2));
    tyl_leave(L, &call);
    lua_pushboolean(L, ty_recording_keeps_tape(recording));
    return 1;
}

static bool is_tied_to_recording(const ty_tensor *x)
{
    return ty_requires_grad(x) || (x->storage && ty_is_planned(x->storage));
}

/* Frees young tensors, and returns whether that has left nothing of the recorded call for a full collection.
 */
static int sweep(lua_State *L)
{
    check_recording(L);
    tyl_call call = tyl_enter(L);
    tyl_free_young_tensors(L);
    tyl_leave(L, &call);
    lua_pushboolean(L, !tyl_has_newer_holders(L, 1, is_tied_to_recording));
    return 1;
}

/* The recordings of the list at `index`, in a userdata left on the stack. */
static ty_recording **check_recordings(lua_State *L, int index, int *count)
{
    luaL_checktype(L, index, LUA_TTABLE);
    *count = (int)lua_objlen(L, index);
    ty_recording **list = lua_newuserdata(L, (size_t)*count * sizeof(ty_recording *));
    for (int i = 0; i < *count; i++) {
        lua_rawgeti(L, index, i + 1);
        list[i] = recording_at(L, -1);
        lua_pop(L, 1);
    }
    return list;
}

/* finish(recording, sizes_vary, siblings, donors) returns the position of the donor that gave its graph, if
 * one did. */
static int finish(lua_State *L)
{
    ty_recording *recording = check_recording(L);
    ty_siblings siblings = {0};
    siblings.all = check_recordings(L, 3, &siblings.count);
    siblings.donors = check_recordings(L, 4, &siblings.donor_count);
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "ty.compile";
    int donor = ty_finish_recording(recording, lua_toboolean(L, 2), &siblings);
    tyl_leave(L, &call);
    lua_pushinteger(L, donor + 1);
    return donor >= 0;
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

static int is_single_use(lua_State *L)
{
    lua_pushboolean(L, ty_recording_is_single_use(check_recording(L)));
    return 1;
}

/* weigh(recording, others) returns its gain, its bytes, whether it is general, and the bytes that it alone
 * captures. */
static int weigh(lua_State *L)
{
    const ty_recording *recording = check_recording(L);
    int count = 0;
    ty_recording **others = check_recordings(L, 2, &count);
    tyl_call call = tyl_enter(L);
    size_t captured = ty_captured_bytes(recording, others, count);
    tyl_leave(L, &call);
    lua_pushnumber(L, ty_recording_gain(recording));
    lua_pushnumber(L, (lua_Number)ty_recording_bytes(recording));
    lua_pushboolean(L, ty_recording_is_general(recording));
    lua_pushnumber(L, (lua_Number)captured);
    return 4;
}

/* A number that tensors of one shape share. */
static int shape_hash(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    lua_pushnumber(L, (uint32_t)ty_hash(x->size, (size_t)x->rank * sizeof *x->size, 0));
    return 1;
}

/* Whether a tensor is one that a recording made, or a view of a proxy. */
static int is_planned(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    lua_pushboolean(L, x->storage && ty_is_planned(x->storage));
    return 1;
}

/* Makes each of two handles, freed or not, stand for the other's tensor. */
static int exchange(lua_State *L)
{
    tyl_handle *a = luaL_checkudata(L, 1, TYL_TENSOR_KEY), *b = luaL_checkudata(L, 2, TYL_TENSOR_KEY);
    ty_tensor *x = a->tensor;
    a->tensor = b->tensor;
    b->tensor = x;
    return 0;
}

static int call_recording(lua_State *L)
{
    ty_tensor *arguments[TY_MAX_RECORDED_TENSORS];
    ty_recording *recording = check_recording(L);
    collect_tensors(L, 2, arguments);
    tyl_call call = tyl_enter(L);
    ty_value results = ty_call_recording(recording, arguments);
    lua_settop(L, 1); /* room for them; the pool holds them */
    return tyl_return(L, &call, results);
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
    lua_pushboolean(L, ty_this_thread()->recorder || tyl_needs_each_operator(L));
    return 1;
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
                                       {"sweep", sweep},
                                       {"is_single_use", is_single_use},
                                       {"weigh", weigh},
                                       {"shape_hash", shape_hash},
                                       {"is_planned", is_planned},
                                       {"exchange", exchange},
                                       {"call", call_recording},
                                       {"explain", explain},
                                       {"drop", drop},
                                       {"swap_recorder", swap_recorder},
                                       {"must_run_eagerly", must_run_eagerly},
                                       {"call_watched", tyl_call_watched},
                                       {"table_bytes", tyl_table_bytes},
                                       {"take_snapshot", tyl_take_snapshot},
                                       {"next_changed", tyl_next_changed},
                                       {NULL, NULL}});
    lua_setfield(L, -2, "recordings");
}
