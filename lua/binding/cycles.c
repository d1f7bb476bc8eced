/* Cycles through the tape. A hook, or a custom operator's backward, is a Lua function that the tape holds
 * from the registry. If it leads to a tensor that holds that part of the tape, as a hook that names its own
 * model does, the collector sees a root and frees neither. The same goes for the owner of foreign memory.
 *
 * So after each collection, and before those that the allocator starts, the tape is mapped from the handles.
 * A part whose reference counts are all explained by handles is mirrored in Lua tables, which hang from those
 * handles, and its callbacks are lent: the registry holds them only weakly. Anything that could change who
 * holds the tape reclaims them first. A holder that the map does not know makes its part a root, so a mistake
 * can only be a leak. */
#include "state.h"

#include "base/index.h"
#include "compile/holdings.h"

#include <stdlib.h>

typedef enum { TENSOR, NODE, STORAGE, RECORDING, TEMPLATE } vertex_kind;

typedef struct {
    void *object;
    vertex_kind kind;
    bool is_root;
    int unexplained; /* references */
    int first_edge, end_edge;
} vertex;

typedef struct {
    tyl_state *state;
    ty_index numbers;
    vertex *vertices;
    int *edges; /* to vertices */
    int count, capacity, edge_count, edge_capacity;
} tape_map;

/* ---- Mapping ---- */

static bool may_lead_to_callback(const void *object, vertex_kind kind)
{
    const ty_tensor *x = object;
    if (!object || (kind != TENSOR && kind != STORAGE))
        return object;
    return kind == STORAGE ? tyl_callback_of_storage(object) != NULL
                           : x->history || tyl_callback_of_storage(x->storage);
}

static int references_to(void *object, vertex_kind kind)
{
    switch (kind) {
    case TENSOR: return ((ty_tensor *)object)->references;
    case NODE: return ((ty_node *)object)->references;
    case STORAGE: return ((ty_storage *)object)->references;
    case TEMPLATE: return ty_template_references(object);
    default: return 1;
    }
}

/* Accounts for one reference to the object, and returns its number or -1. */
static int explain(tape_map *map, void *object, vertex_kind kind)
{
    if (!may_lead_to_callback(object, kind))
        return -1;
    int number = ty_index_get(&map->numbers, object);
    if (number < 0) {
        if (!ty_grow(&map->vertices, map->count, &map->capacity, sizeof(vertex)) ||
            !ty_index_put(&map->numbers, object, map->count))
            return -1;
        number = map->count++;
        map->vertices[number] = (vertex){object, kind, .unexplained = references_to(object, kind)};
    }
    map->vertices[number].unexplained--;
    return number;
}

static void add_edge(tape_map *map, void *to, vertex_kind kind)
{
    int number = explain(map, to, kind);
    if (number >= 0 && ty_grow(&map->edges, map->edge_count, &map->edge_capacity, sizeof(int)))
        map->edges[map->edge_count++] = number;
}

static void add_tensor_edge(void *map, ty_tensor *x)
{
    add_edge(map, x, TENSOR);
}

static void add_node_edge(void *map, ty_node *node)
{
    add_edge(map, node, NODE);
}

static void add_edges(tape_map *map, int number)
{
    map->vertices[number].first_edge = map->edge_count;
    const ty_node *node = map->vertices[number].kind == NODE ? map->vertices[number].object : NULL;
    const ty_tensor *x = map->vertices[number].kind == TENSOR ? map->vertices[number].object : NULL;
    for (int i = 0; node && i < node->input_count; i++)
        add_edge(map, node->input[i].node, NODE);
    for (int i = 0; node && i < node->saved_count; i++) {
        add_edge(map, node->saved[i].edge.node == node ? NULL : node->saved[i].edge.node, NODE);
        add_edge(map, node->saved[i].view.storage, STORAGE);
    }
    if (node)
        add_edge(map, ty_template_of_node(node), TEMPLATE);
    if (map->vertices[number].kind == RECORDING) {
        ty_each_held_tensor(map->vertices[number].object, add_tensor_edge, map);
        add_edge(map, ty_template_of_recording(map->vertices[number].object), TEMPLATE);
    }
    if (map->vertices[number].kind == TEMPLATE)
        ty_each_held_node(map->vertices[number].object, add_node_edge, map);
    if (x)
        add_edge(map, x->storage, STORAGE);
    if (x && x->history) {
        add_edge(map, x->history->edge.node, NODE);
        add_edge(map, x->history->grad, TENSOR);
        add_edge(map, x->history->base, TENSOR);
    }
    map->vertices[number].end_edge = map->edge_count;
}

static void find_roots(tape_map *map)
{
    int *pending = ty_calloc((size_t)map->count + 1, sizeof(int)), count = 0;
    for (int i = 0; pending && i < map->count; i++)
        if (map->vertices[i].unexplained != 0)
            map->vertices[pending[count++] = i].is_root = true;
    while (count > 0) {
        const vertex *v = &map->vertices[pending[--count]];
        for (int k = v->first_edge; k < v->end_edge; k++)
            if (!map->vertices[map->edges[k]].is_root)
                map->vertices[pending[count++] = map->edges[k]].is_root = true;
    }
    free(pending);
}

/* ---- Lending ---- */

enum { HANDLES = 1, LENT, MIRRORS }; /* on the stack */

static void append(lua_State *L, int list)
{
    lua_rawseti(L, list, (int)lua_objlen(L, list) + 1);
}

static void share_callback(lua_State *L, const tape_map *map, const tyl_callback *callback, int mirror)
{
    if (!callback || callback->state != map->state)
        return;
    lua_rawgeti(L, LUA_REGISTRYINDEX, callback->reference);
    lua_pushvalue(L, -1);
    lua_rawseti(L, LENT, callback->reference);
    append(L, mirror);
}

/* Fills a vertex's table with its neighbours' tables and its callbacks. */
static void fill_mirror(lua_State *L, const tape_map *map, int number)
{
    const vertex *v = &map->vertices[number];
    lua_rawgeti(L, MIRRORS, number + 1);
    int mirror = lua_gettop(L);
    for (int k = v->first_edge; k < v->end_edge; k++) {
        lua_rawgeti(L, MIRRORS, map->edges[k] + 1);
        append(L, mirror);
    }
    if (v->kind == STORAGE)
        share_callback(L, map, tyl_callback_of_storage(v->object), mirror);
    const ty_node *node = v->kind == NODE ? v->object : NULL;
    if (node)
        share_callback(L, map, tyl_callback_of_node(node), mirror);
    for (int i = 0; node && i < node->output_count; i++)
        for (const ty_hook *hook = node->output[i].hooks; hook; hook = hook->next)
            share_callback(L, map, tyl_callback_of_hook(hook), mirror);
    lua_pop(L, 1);
}

/* For a pair from the table of handles, whose values are kinds. NULL once the handle is freed. */
static void *object_of_key(lua_State *L)
{
    const void *handle = lua_touserdata(L, -2);
    return lua_tointeger(L, -1) == TENSOR ? (void *)((const tyl_handle *)handle)->tensor
                                          : *(void *const *)handle;
}

static int lend_protected(lua_State *L)
{
    tape_map *map = lua_touserdata(L, 1);
    lua_settop(L, 0);
    lua_rawgeti(L, LUA_REGISTRYINDEX, map->state->cycles.handles);
    lua_rawgeti(L, LUA_REGISTRYINDEX, map->state->cycles.lent);
    for (lua_pushnil(L); lua_next(L, HANDLES); lua_pop(L, 1))
        explain(map, map->state->references > 1 ? object_of_key(L) : NULL, (vertex_kind)lua_tointeger(L, -1));
    for (int i = 0; i < map->count; i++)
        add_edges(map, i);
    find_roots(map);
    if (ty_failure())
        return 0;

    lua_createtable(L, map->count, 0);
    for (int i = 0; i < map->count; i++)
        if (!map->vertices[i].is_root) {
            lua_createtable(L, map->vertices[i].end_edge - map->vertices[i].first_edge, 0);
            lua_rawseti(L, MIRRORS, i + 1);
        }
    map->state->cycles.is_lending = true;
    for (int i = 0; i < map->count; i++)
        if (!map->vertices[i].is_root)
            fill_mirror(L, map, i);
    for (lua_pushnil(L); lua_next(L, HANDLES); lua_pop(L, 1)) {
        const void *object = object_of_key(L);
        lua_rawgeti(L, MIRRORS, object ? ty_index_get(&map->numbers, object) + 1 : 0);
        lua_pushvalue(L, lua_isnil(L, -1) ? LUA_GLOBALSINDEX : -1);
        lua_setfenv(L, -4);
        lua_pop(L, 1);
    }
    for (lua_pushnil(L); lua_next(L, LENT); lua_pop(L, 1)) { /* last, when nothing can fail any more */
        lua_pushboolean(L, false);
        lua_rawseti(L, LUA_REGISTRYINDEX, (int)lua_tointeger(L, -3));
    }
    return 0;
}

void tyl_lend_callbacks(lua_State *L, tyl_state *state)
{
    if (ty_failure())
        return;
    tyl_reclaim_callbacks(L, state);
    tape_map map = {state};
    if (lua_cpcall(L, lend_protected, &map))
        lua_pop(L, 1);
    ty_clear_failure(); /* with no memory for the map, the callbacks stay where they are */
    state->cycles.last_size = map.count;
    state->cycles.new_handles = 0;
    ty_index_free(&map.numbers);
    free(map.vertices);
    free(map.edges);
}

void tyl_reclaim_callbacks(lua_State *L, tyl_state *state)
{
    if (!state->cycles.is_lending)
        return;
    state->cycles.is_lending = false;
    lua_rawgeti(L, LUA_REGISTRYINDEX, state->cycles.lent);
    for (lua_pushnil(L); lua_next(L, -2);) {
        int reference = (int)lua_tointeger(L, -2);
        lua_rawseti(L, LUA_REGISTRYINDEX, reference);
        lua_pushnil(L);
        lua_rawseti(L, -3, reference);
    }
    lua_pop(L, 1);
}

/* ---- When ---- */

enum { RECENT_HANDLES = 4096 };

/* Pops a handle. */
static void add_handle(lua_State *L, const tyl_state *state, vertex_kind kind)
{
    lua_rawgeti(L, LUA_REGISTRYINDEX, state->cycles.handles);
    lua_insert(L, -2);
    lua_pushinteger(L, kind);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

/* A table of all results would slow every program. While there is no callback, a ring of the latest is enough
 * for the first hook on a graph that has just been built. */
void tyl_note_handle(lua_State *L, tyl_state *state, int index)
{
    const ty_tensor *x = ((const tyl_handle *)lua_touserdata(L, index))->tensor;
    tyl_reclaim_callbacks(L, state);
    lua_pushvalue(L, index);
    if (atomic_load_explicit(&state->references, memory_order_relaxed) == 1 && !ty_is_leaf(x)) {
        lua_rawgeti(L, LUA_REGISTRYINDEX, state->cycles.recent);
        lua_insert(L, -2);
        lua_rawseti(L, -2, (int)(state->cycles.recent_count++ % RECENT_HANDLES) + 1);
        lua_pop(L, 1);
        return;
    }
    add_handle(L, state, TENSOR);
    state->cycles.new_handles += state->cycles.new_handles < state->cycles.last_size;
    state->cycles.is_idle = false;
}

void tyl_note_recording(lua_State *L, int index)
{
    lua_pushvalue(L, index);
    add_handle(L, tyl_find_state(L), RECORDING);
}

/* A large tape is mapped again only after work in proportion to it, or once when the work has stopped. */
static bool is_worth_mapping(const tyl_cycles *cycles)
{
    return cycles->last_size / 4 <= 1024 + cycles->new_handles || (cycles->is_idle && !cycles->is_lending);
}

static int after_collection(lua_State *L)
{
    tyl_state *state = tyl_find_state(L);
    bool is_in_core = ty_this_thread()->collector.context != NULL;
    state->cycles.has_sentinel = false;
    if (!is_in_core) {
        tyl_forget_released(L, state);
        if (state->references == 1 ||
            is_worth_mapping(&state->cycles)) /* with none left, it clears the mirrors */
            tyl_lend_callbacks(L, state);
    }
    state->cycles.is_idle = true;
    if (state->references > 1 || is_in_core)
        tyl_watch_for_cycles(L, state);
    return 0;
}

void tyl_watch_for_cycles(lua_State *L, tyl_state *state)
{
    lua_rawgeti(L, LUA_REGISTRYINDEX, state->cycles.recent);
    for (int i = (int)TY_MIN(state->cycles.recent_count, RECENT_HANDLES); i > 0; i--) {
        lua_rawgeti(L, -1, i);
        if (lua_isnil(L, -1))
            lua_pop(L, 1);
        else
            add_handle(L, state, TENSOR);
    }
    lua_pop(L, 1);
    state->cycles.recent_count = 0;
    if (state->cycles.has_sentinel)
        return;
    lua_newuserdata(L, 0); /* garbage at once, so each collection finalizes one */
    if (luaL_newmetatable(L, "tycho.sentinel")) {
        lua_pushcfunction(L, after_collection);
        lua_setfield(L, -2, "__gc");
    }
    lua_setmetatable(L, -2);
    lua_pop(L, 1);
    state->cycles.has_sentinel = true;
}
