/* Crossing between Lua and the core: modes, errors, the collector and callbacks. */
#include "state.h"

#include <luajit.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

tyl_state *tyl_find_state(lua_State *L)
{
    lua_getfield(L, LUA_REGISTRYINDEX, TYL_STATE_KEY);
    tyl_state **box = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return *box;
}

/* ---- Errors ---- */

static void push_error(lua_State *L, const char *message)
{
    lua_pushstring(L, message); /* first, as running Lua may replace the thread's message */
    lua_getfield(L, LUA_REGISTRYINDEX, "tycho.user_line");
    lua_call(L, 0, 1);
    lua_insert(L, -2);
    lua_concat(L, 2);
}

int tyl_error(lua_State *L, const char *format, ...)
{
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    push_error(L, message);
    return lua_error(L);
}

static void raise_failure(lua_State *L, tyl_state *state)
{
    ty_clear_failure();
    if (state->pending_error == LUA_NOREF) {
        push_error(L, ty_error_message());
    } else {
        lua_rawgeti(L, LUA_REGISTRYINDEX, state->pending_error);
        luaL_unref(L, LUA_REGISTRYINDEX, state->pending_error);
        state->pending_error = LUA_NOREF;
        luaL_callmeta(L, -1, "__rethrow"); /* see errors.carry */
    }
    lua_error(L);
}

/* ---- Callbacks ---- */

/* L is NULL once the Lua state has closed. */
void tyl_forget_released(lua_State *L, tyl_state *state)
{
    if (L && atomic_load(&state->released))
        tyl_reclaim_callbacks(L, state); /* before their references are reused */
    for (tyl_callback *callback = atomic_exchange(&state->released, NULL), *next = NULL; callback;
         callback = next) {
        next = callback->next;
        if (L)
            luaL_unref(L, LUA_REGISTRYINDEX, callback->reference);
        free(callback);
    }
}

static void release_state(tyl_state *state)
{
    if (atomic_fetch_sub(&state->references, 1) == 1) {
        tyl_forget_released(NULL, state);
        tyl_free_young(state->young);
        free(state);
    }
}

tyl_callback *tyl_new_callback(lua_State *L, int index)
{
    lua_pushvalue(L, index);
    tyl_watch_for_cycles(L, tyl_find_state(L));
    int reference = luaL_ref(L, LUA_REGISTRYINDEX);
    tyl_callback *callback = malloc(sizeof *callback);
    if (!callback) {
        luaL_unref(L, LUA_REGISTRYINDEX, reference);
        tyl_error(L, "out of host memory");
        return NULL;
    }
    *callback = (tyl_callback){tyl_find_state(L), reference};
    callback->state->references++;
    return callback;
}

void tyl_release_callback(tyl_callback *callback)
{
    tyl_state *state = callback->state;
    while (!atomic_compare_exchange_weak(&state->released, &callback->next, callback))
        continue;
    release_state(state);
}

typedef struct {
    const tyl_callback *callback;
    lua_CFunction body;
    void *context;
    bool is_foreign;
} invocation;

static int invoke(lua_State *L)
{
    invocation *call = lua_touserdata(L, 1);
    call->is_foreign = tyl_find_state(L) != call->callback->state;
    if (call->is_foreign)
        return 0;
    lua_settop(L, 0);
    tyl_reclaim_callbacks(L, call->callback->state);
    lua_rawgeti(L, LUA_REGISTRYINDEX, call->callback->reference);
    lua_pushlightuserdata(L, call->context);
    return call->body(L);
}

ty_status tyl_call_back(tyl_callback *callback, lua_CFunction body, void *context)
{
    TY_TRY(ty_failure());
    lua_State *L = ty_this_thread()->collector.context;
    invocation call = {callback, body, context, !L};
    if (L && lua_cpcall(L, invoke, &call)) {
        ty_note_failure(TY_ERR_GRADIENT, "%s",
                        lua_isstring(L, -1) ? lua_tostring(L, -1) : "a Lua function failed");
        callback->state->pending_error = luaL_ref(L, LUA_REGISTRYINDEX);
    }
    if (call.is_foreign)
        return ty_fail(TY_ERR_GRADIENT,
                       "this graph holds a Lua function, so only its Lua state can run backward");
    return ty_failure();
}

/* ---- Stays in the core ---- */

static int collect_protected(lua_State *L)
{
    tyl_state *state = tyl_find_state(L);
    tyl_forget_released(L, state);
    if (state->references > 1) {
        lua_gc(L, LUA_GCSTOP, 0); /* until the collection */
        tyl_lend_callbacks(L, state);
    }
    lua_gc(L, LUA_GCCOLLECT, 0);
    return 0;
}

/* A compiled trace holds the functions that it called, and through them whole models. */
static int flush_traces(lua_State *L)
{
    luaJIT_setmode(L, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_FLUSH);
    return 0;
}

static size_t collect(void *context, bool is_last_resort)
{
    lua_State *L = context;
    if (is_last_resort && lua_cpcall(L, flush_traces, NULL))
        lua_pop(L, 1); /* it cannot be done in a finalizer */
    if (lua_cpcall(L, collect_protected, NULL))
        lua_pop(L, 1); /* somebody's finalizer failed, which is no concern of this allocation */
    return (size_t)lua_gc(L, LUA_GCCOUNT, 0) * 1024;
}

/* From the modes on top of the stack. */
static void read_watchers(lua_State *L, const tyl_state *state, ty_observer **observer, ty_task_log **log)
{
    lua_rawgeti(L, -1, TYL_ANOMALY);
    lua_rawgeti(L, -2, TYL_PROFILE);
    lua_rawgeti(L, -3, TYL_CHECKPOINT);
    tyl_observers *profile = lua_touserdata(L, -2);
    ty_task_log **region = lua_touserdata(L, -1);
    if (lua_isnil(L, -3) ? state->finds_anomalies : lua_toboolean(L, -3))
        *observer = &(profile ? profile : state->observers)->finding_anomalies;
    else
        *observer = profile ? &profile->plain : NULL;
    *log = region ? *region : NULL;
    lua_pop(L, 3);
}

/* The same. Returns whether a function of ty.func is running. */
static bool read_transforms(lua_State *L, ty_modes *modes)
{
    lua_rawgeti(L, -1, TYL_MAPPING);
    lua_rawgeti(L, -2, TYL_ORDER);
    lua_Number order = lua_tonumber(L, -1);
    modes->mapping = lua_touserdata(L, -2);
    modes->is_transformed = modes->mapping || order > 1;
    lua_pop(L, 2);
    return modes->mapping || order > 0;
}

bool tyl_needs_each_operator(lua_State *L)
{
    tyl_state *state = *(tyl_state **)lua_touserdata(L, TYL_STATE);
    if (!state->modes.watched_coroutines || !tyl_push_modes(L, state))
        return state->finds_anomalies;
    ty_observer *observer = NULL;
    ty_task_log *log = NULL;
    read_watchers(L, state, &observer, &log);
    bool is_in_transform = read_transforms(L, &(ty_modes){0});
    lua_pop(L, 1);
    return log || is_in_transform || (observer && observer->finds_anomalies);
}

tyl_call tyl_enter(lua_State *L)
{
    tyl_state *state = *(tyl_state **)lua_touserdata(L, TYL_STATE);
    ty_thread *thread = ty_this_thread();
    tyl_call call = {state,
                     thread->modes,
                     thread->collector,
                     thread->operator_name,
                     thread->observer,
                     thread->task_log,
                     thread->pool_count};
    thread->status = TY_OK;
    thread->operator_name = NULL;
    thread->collector = (ty_collector){collect, L, tyl_free_young_tensors};
    thread->modes = (ty_modes){.grad = true, .origin = 1};
    thread->observer = state->finds_anomalies ? &state->observers->finding_anomalies : NULL;
    thread->task_log = NULL;
    thread->last_old_storage = ty_last_storage_id();
    if (tyl_push_modes(L, state)) {
        if (state->modes.watched_coroutines) {
            read_watchers(L, state, &thread->observer, &thread->task_log);
            read_transforms(L, &thread->modes);
        }
        lua_rawgeti(L, -1, TYL_GRAD);
        lua_rawgeti(L, -2, TYL_AUTOCAST);
        thread->modes.grad = lua_toboolean(L, -2);
        if (lua_toboolean(L, -1))
            thread->modes.autocast = *lua_tostring(L, -1) == 'b' ? TY_BFLOAT16 : TY_FLOAT16;
        lua_pop(L, 3);
    }
    return call;
}

static void step_out(lua_State *L, const tyl_call *call)
{
    ty_thread *thread = ty_this_thread();
    thread->modes = call->outer_modes;
    thread->collector = call->outer_collector;
    thread->operator_name = call->outer_operator;
    thread->observer = call->outer_observer;
    thread->task_log = call->outer_log;
    if (call->state->cycles.is_lending)
        tyl_reclaim_callbacks(L, call->state);
    if (atomic_load_explicit(&call->state->released, memory_order_relaxed))
        tyl_forget_released(L, call->state);
    if (thread->status) {
        ty_pool_drain(call->mark);
        raise_failure(L, call->state);
    }
}

void tyl_leave(lua_State *L, tyl_call *call)
{
    step_out(L, call);
    ty_pool_drain(call->mark);
}

int tyl_return(lua_State *L, tyl_call *call, ty_value value)
{
    if (value.kind == TY_TENSORS && !lua_checkstack(L, value.count + LUA_MINSTACK))
        ty_note_failure(TY_ERR_ARGUMENT, "%d results are too many for Lua", value.count);
    step_out(L, call);
    int count = value.kind == TY_TENSORS ? value.count : value.kind != TY_NONE;
    if (value.kind == TY_TENSOR)
        tyl_push_result(L, call->state, value.tensor);
    else if (value.kind == TY_TEXT)
        lua_pushstring(L, value.text);
    else if (value.kind != TY_TENSORS && value.kind != TY_NONE)
        tyl_push_number(L, value);
    for (int i = 0; value.kind == TY_TENSORS && i < count; i++)
        tyl_push_result(L, call->state, value.tensors[i]);
    ty_pool_drain(call->mark);
    return count;
}

/* ---- Set-up ---- */

void tyl_register(lua_State *L, const luaL_Reg *functions)
{
    for (; functions->name; functions++) {
        lua_getfield(L, LUA_REGISTRYINDEX, TYL_STATE_KEY);
        lua_getfield(L, LUA_REGISTRYINDEX, TYL_TENSOR_KEY);
        lua_pushcclosure(L, functions->func, 2);
        lua_setfield(L, -2, functions->name);
    }
}

void tyl_register_type(lua_State *L, const char *name, const luaL_Reg *methods)
{
    luaL_newmetatable(L, name);
    tyl_register(L, methods);
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_pop(L, 1);
}

typedef struct {
    tyl_state *state;
    tyl_state closing; /* for finalizers that run after the box's own */
} state_box;

static int close_state(lua_State *L)
{
    state_box *box = lua_touserdata(L, 1);
    box->closing = (tyl_state){.references = 1,
                               .modes = box->state->modes,
                               .sizes_metatable = box->state->sizes_metatable,
                               .pending_error = LUA_NOREF,
                               .observers = box->state->observers,
                               .cycles = box->state->cycles};
    release_state(box->state);
    box->state = &box->closing;
    return 0;
}

int tyl_new_weak_table(lua_State *L, const char *mode)
{
    lua_newtable(L);
    lua_newtable(L);
    lua_pushstring(L, mode);
    lua_setfield(L, -2, "__mode");
    lua_setmetatable(L, -2);
    return luaL_ref(L, LUA_REGISTRYINDEX);
}

static void create_state(lua_State *L)
{
    lua_getglobal(L, "require");
    lua_pushliteral(L, "tycho.check");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "list");
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.check_list");
    lua_getfield(L, -1, "user_line");
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.user_line");

    lua_getfield(L, -1, "Sizes");
    int sizes_metatable = luaL_ref(L, LUA_REGISTRYINDEX);
    tyl_cycles cycles = {tyl_new_weak_table(L, "k"), tyl_new_weak_table(L, "v"), tyl_new_weak_table(L, "v")};

    tyl_state **box = lua_newuserdata(L, sizeof(state_box));
    *box = malloc(sizeof(tyl_state));
    if (!*box) {
        luaL_error(L, "out of host memory");
        return;
    }
    **box = (tyl_state){
        .references = 1, .sizes_metatable = sizes_metatable, .pending_error = LUA_NOREF, .cycles = cycles};
    lua_newtable(L);
    lua_pushcfunction(L, close_state);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    lua_setfield(L, LUA_REGISTRYINDEX, TYL_STATE_KEY);
    lua_pop(L, 1);
}

void tyl_open_call(lua_State *L)
{
    if (luaL_newmetatable(L, TYL_TENSOR_KEY))
        create_state(L);
    lua_pop(L, 1);
}
