/* The binding's own record of a Lua state. */
#ifndef TY_LUA_STATE_H
#define TY_LUA_STATE_H

#include "binding.h"

/* The upvalues of every registered function. */
#define TYL_STATE lua_upvalueindex(1)
#define TYL_METATABLE lua_upvalueindex(2)

/* Keys in the registry. */
#define TYL_STATE_KEY "tycho.state"
#define TYL_TENSOR_KEY "tycho.Tensor"

/* A coroutine with other than the default modes has a list of these, which tycho/modes.lua makes. */
enum { TYL_GRAD = 1, TYL_AUTOCAST, TYL_SCOPE };

/* Where a tensor's memory was, for prefetching alone. */
typedef struct {
    const char *tensor, *storage;
} tyl_hint;

typedef struct tyl_state {
    atomic_int references; /* the Lua state's, and one for each callback */
    int coroutines_with_modes;
    int modes_table, pending_error; /* references in the registry */
    _Atomic(tyl_callback *) released;
    tyl_hint recent[4]; /* of the last results */
    unsigned results;
} tyl_state;

typedef struct {
    const void *tag;
    ty_tensor *tensor; /* NULL once freed */
    tyl_hint earlier;  /* Lua finalizes the newest first, so this tensor's turn probably comes soon after */
} tyl_handle;

/* Pushes the calling coroutine's modes, or returns false and pushes nothing. */
bool tyl_push_modes(lua_State *L, const tyl_state *state);
/* tyl_push_tensor for a registered function, which has the metatable at hand. */
void tyl_push_result(lua_State *L, tyl_state *state, ty_tensor *x);
/* The same, taking over the caller's reference. */
void tyl_push_owned_result(lua_State *L, tyl_state *state, ty_tensor *x);

/* call_watched(watcher, fn, ...): see watching.c. */
int tyl_call_watched(lua_State *L);

#endif
