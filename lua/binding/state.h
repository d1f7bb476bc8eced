/* The binding's own record of a Lua state. */
#ifndef TY_LUA_STATE_H
#define TY_LUA_STATE_H

#include "binding.h"

#include "backend/observer.h"

/* The upvalues of every registered function. */
#define TYL_STATE lua_upvalueindex(1)
#define TYL_METATABLE lua_upvalueindex(2)

/* Keys in the registry. */
#define TYL_STATE_KEY "tycho.state"
#define TYL_TENSOR_KEY "tycho.Tensor"

/* A coroutine with other than the default modes has a table of these, which tycho/support/modes.lua makes. */
enum {
    TYL_GRAD = 1,
    TYL_AUTOCAST,
    TYL_SCOPE,
    TYL_ANOMALY,    /* a boolean, or nil for the state's own setting */
    TYL_PROFILE,    /* a userdata that starts with a tyl_observers */
    TYL_CHECKPOINT, /* a userdata that holds a ty_task_log * */
    TYL_MAPPING,    /* a userdata that is a ty_mapping */
    TYL_ORDER,      /* how many derivatives ty.func will take of what runs now */
};

typedef struct {
    ty_observer plain, finding_anomalies;
} tyl_observers;

/* Where a tensor's memory was, for prefetching alone. */
typedef struct {
    const char *tensor, *storage;
} tyl_hint;

/* See modes.c. */
typedef struct {
    int table, marked_globals; /* references in the registry */
    const void *globals;       /* NULL unless the host can reset a coroutine */
    lua_State *main_thread;    /* once it has had modes */
    int coroutines;            /* how many have modes, or a few more */
    int watched_coroutines;    /* those of them with a mode from TYL_ANOMALY on */
    int64_t lookups;           /* since they were counted */
} tyl_modes;

/* See cycles.c. */
typedef struct {
    int handles, recent, lent; /* references in the registry, to weak tables */
    unsigned recent_count;
    bool is_lending, has_sentinel, is_idle;
    int last_size, new_handles; /* of the tape when it was last mapped, and since then */
} tyl_cycles;

typedef struct tyl_state {
    atomic_int references; /* the Lua state's, and one for each callback */
    tyl_modes modes;
    bool finds_anomalies;
    tyl_observers *observers;           /* for calls outside a profile */
    int sizes_metatable, pending_error; /* references in the registry */
    _Atomic(tyl_callback *) released;
    tyl_cycles cycles;
    struct tyl_young *young; /* see young.c */
    tyl_hint recent[4];      /* of the last results */
    unsigned results;
} tyl_state;

typedef struct {
    const void *tag;
    ty_tensor *tensor; /* NULL once freed */
    tyl_hint earlier;  /* Lua finalizes the newest first, so this tensor's turn probably comes soon after */
} tyl_handle;

struct tyl_callback {
    tyl_state *state;
    int reference; /* in the registry */
    tyl_callback *next;
};

/* A reference in the registry to a new table whose keys ("k") or values ("v") are weak. */
int tyl_new_weak_table(lua_State *L, const char *mode);
/* For code that has no upvalues at hand. */
tyl_state *tyl_find_state(lua_State *L);
/* Lets go of the Lua functions of the callbacks that the core has released. */
void tyl_forget_released(lua_State *L, tyl_state *state);

/* Starts looking for cycles through callbacks, for as long as there are any. */
void tyl_watch_for_cycles(lua_State *L, tyl_state *state);
/* Tells that search of a handle whose tensor may lead to a callback. */
void tyl_note_handle(lua_State *L, tyl_state *state, int index);
/* The same for a userdata that starts with a pointer to the recording that it owns, or NULL. */
void tyl_note_recording(lua_State *L, int index);
/* Leaves the tape's callbacks to the handles that lead to them. No finalizer may run meanwhile. */
void tyl_lend_callbacks(lua_State *L, tyl_state *state);
/* Ends that. It must follow whatever may have changed who holds the tape. */
void tyl_reclaim_callbacks(lua_State *L, tyl_state *state);
/* NULL unless Lua made the hook, the node or the storage. */
tyl_callback *tyl_callback_of_storage(const ty_storage *storage);
tyl_callback *tyl_callback_of_hook(const ty_hook *hook);
tyl_callback *tyl_callback_of_node(const ty_node *node);

/* NULL unless a userdata with these contents is a handle. */
tyl_handle *tyl_as_handle(void *data, size_t bytes);
/* A ty_collector's `collect_young`, for a Lua state. */
size_t tyl_free_young_tensors(void *context);
/* Whether some userdata that was made after the one at `index` may hold a tensor that matters. */
bool tyl_has_newer_holders(lua_State *L, int index, bool (*matters)(const ty_tensor *));
void tyl_free_young(struct tyl_young *young);

/* Pushes the calling coroutine's modes, or returns false and pushes nothing. */
bool tyl_push_modes(lua_State *L, tyl_state *state);
/* tyl_push_tensor for a registered function, which has the metatable at hand. */
void tyl_push_result(lua_State *L, tyl_state *state, ty_tensor *x);
/* The same, taking over the caller's reference. */
void tyl_push_owned_result(lua_State *L, tyl_state *state, ty_tensor *x);

/* call_watched(watcher, fn, ...): see watching.c. */
int tyl_call_watched(lua_State *L);

/* table_bytes(value): how much a snapshot would copy, or nothing if it cannot take the value. */
int tyl_table_bytes(lua_State *L);
/* take_snapshot(tables), of a list of such values, which the caller must keep alive. It may give nothing. */
int tyl_take_snapshot(lua_State *L);
/* next_changed(snapshot, after): the next position in that list of a table that may have changed, if any. */
int tyl_next_changed(lua_State *L);

#endif
