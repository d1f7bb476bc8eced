/* What the files of the Lua binding share. */
#ifndef TY_LUA_BINDING_H
#define TY_LUA_BINDING_H

#include "dispatch/common.h"

#include <lauxlib.h>
#include <lua.h>

/* A stay in the core. Between tyl_enter and tyl_leave the core sees the calling coroutine's modes, counts
 * from 1, and may run Lua's collector; nothing that can raise a Lua error belongs there.
 *
 *     ty_tensor *x = tyl_check_tensor(L, 1);
 *     tyl_call call = tyl_enter(L);
 *     return tyl_return(L, &call, ty_tensor_value(ty_contiguous(x)));
 */
typedef struct {
    struct tyl_state *state;
    ty_modes outer_modes;
    ty_collector outer_collector;
    const char *outer_operator;
    struct ty_observer *outer_observer;
    ty_task_log *outer_log;
    int mark;
} tyl_call;

/* L must be running a function registered by tyl_register. */
tyl_call tyl_enter(lua_State *L);
/* Drains the pool and raises the pending failure, if any, at the user's line. */
void tyl_leave(lua_State *L, tyl_call *call);
/* Leaves with `value` pushed, a list of tensors as several results. Returns how many were pushed. */
int tyl_return(lua_State *L, tyl_call *call, ty_value value);
/* The same, but a list of tensors becomes one Lua list. */
int tyl_return_list(lua_State *L, tyl_call *call, ty_value list);
/* Raises an error at the first line on the stack that is not Tycho's own. Formats as printf does. */
int tyl_error(lua_State *L, const char *format, ...) TY_PRINTF(2, 3);

/* Whether the calling coroutine is in the anomaly mode, a checkpointed function or one of ty.func, so that a
 * compiled function must run eagerly. */
bool tyl_needs_each_operator(lua_State *L);

/* Adds functions to the table on top of the stack. */
void tyl_register(lua_State *L, const luaL_Reg *functions);
/* Makes the metatable `name` for a kind of userdata. */
void tyl_register_type(lua_State *L, const char *name, const luaL_Reg *methods);

/* NULL if the value is no tensor. The Lua value keeps the tensor alive. */
ty_tensor *tyl_to_tensor(lua_State *L, int index);
ty_tensor *tyl_check_tensor(lua_State *L, int index);
/* A parameter has been made or moved: its GPU gets ready for the work that it will bring. */
void tyl_prepare_device_for(const ty_tensor *x);
/* The first `count` items of a list, in a userdata left on the stack; NULL for those that are no tensors. */
ty_tensor **tyl_to_tensors(lua_State *L, int index, int count);
/* The same for a whole list, of tensors only. */
ty_tensor **tyl_check_tensors(lua_State *L, int index, int *count);
/* Pushes a new handle with its own reference, or nil for NULL. */
void tyl_push_tensor(lua_State *L, ty_tensor *x);
/* Drops the handle's reference now, as x:free() does. */
void tyl_free_tensor(lua_State *L, int index);
/* A number, boolean or 64-bit integer cdata. False for anything else. */
bool tyl_to_number(lua_State *L, int index, ty_value *number);
int64_t tyl_check_whole(lua_State *L, int index);
/* The length of the table at `index`. Raises an error that starts with `owner` if it has a hole or a stray
 * key. */
int tyl_check_list(lua_State *L, int index, const char *owner);
/* Reads a list of at most TY_MAX_RANK sizes or strides, and returns their number. */
int tyl_check_sizes(lua_State *L, int index, int64_t *sizes);
/* A Lua number or boolean, or cdata for an integer beyond 2^53. */
void tyl_push_number(lua_State *L, ty_value number);
/* A device or dtype by name; `fallback` for nil. */
ty_device *tyl_check_device(lua_State *L, int index, ty_device *fallback);
ty_dtype tyl_check_dtype(lua_State *L, int index, ty_dtype fallback);
/* NULL if the value is no generator. */
ty_generator *tyl_to_generator(lua_State *L, int index);

/* A Lua function that the core holds. It may be released on any thread. */
typedef struct tyl_callback tyl_callback;

tyl_callback *tyl_new_callback(lua_State *L, int index);
void tyl_release_callback(tyl_callback *callback);
/* From inside the core: runs `body`, protected, with the callback at index 1 and `context` as a light
 * userdata at index 2. A Lua error becomes the pending failure, and tyl_leave raises it unchanged. */
ty_status tyl_call_back(tyl_callback *callback, lua_CFunction body, void *context);

#endif
