/* Freeing dead tensors in microseconds, however large Lua's heap is.
 *
 * LuaJIT's collector is incremental: while it is marking, its write barriers see to it that no black object
 * points to a white one. So it is led to the end of its marking and held there. What is old is then black,
 * what has been made since is white, and a white object is alive only if a stack, or a table that was written
 * to, leads to it through other white ones. A scan follows just those paths, and frees the tensors of the
 * white handles that it does not meet. Only LuaJIT frees Lua's own objects: it takes its cycle up again once
 * the heap has grown as usual, and the next scan starts another.
 *
 * Stacks are left unmarked, or the tensors that happen to be in use would count as old. Instead a scan has
 * LuaJIT mark whatever turns out to be large, such as a model or a list of samples. An old tensor that dies
 * waits for a full collection. */
#include "luajit_heap.h"
#include "state.h"

#include <stdlib.h>
#include <string.h>

#define HELD UINT64_MAX /* as the heap's estimate: the cycle is still the one that we started */

enum { SEEN = TYL_UNUSED_MARK, NO_MODE = 1 << 3 };
enum { WEAK_KEYS = 1, WEAK_VALUES = 2 };
/* In slots: what one root may lead to, and all tables that were written to, before it is marked as old. */
enum { MOST_PER_ROOT = 2048, MOST_DIRTY = 16384 };
/* Now and then far less is enough, for a root that holds no tensors but a model's. Or every scan would read a
 * small model, or a list of names, again. */
enum { MOST_PER_IDLE_ROOT = 128, SCANS_BETWEEN_AGEINGS = 64 };

typedef struct {
    void **at;
    int count, capacity;
} list;

typedef struct tyl_young {
    tyl_heap *heap; /* NULL if its layout is unknown */
    tyl_object *open_upvalues;
    tyl_object *newest; /* the last userdata that `userdata` took notice of */
    list userdata;      /* those that were white, and may still matter */
    unsigned scans;
    /* During a scan: */
    list seen, threads;
    list weak_handles;  /* pairs: a handle, and the slot to clear if it is dead */
    uint64_t threshold; /* the heap's own, which stepping and stopping overwrite */
    tyl_slot mode_key;
    ptrdiff_t text_offset; /* in a string */
    size_t work, spent;    /* slots read in this attempt, and in earlier ones */
    int visited;           /* of `seen` */
    tyl_object *large;     /* ends the attempt: a white object to mark */
    bool has_failed;
} tyl_young;

static void add(tyl_young *y, list *to, void *item)
{
    if (to->count < to->capacity || ty_grow(&to->at, to->count, &to->capacity, sizeof item))
        to->at[to->count++] = item;
    else
        y->has_failed = true;
}

static bool is_unseen(const tyl_object *object)
{
    return object->marks & TYL_WHITE && !(object->marks & SEEN);
}

static tyl_handle *handle_of(tyl_object *object)
{
    return object->type == TYL_USERDATA ? tyl_as_handle(&object->userdata.data, object->userdata.bytes)
                                        : NULL;
}

/* Then it could still use what it holds, after it has died. */
static bool may_finalize(tyl_object *userdata)
{
    return userdata->userdata.metatable && !handle_of(userdata);
}

/* ---- Marking objects as old ---- */

static void add_to(tyl_object **gray_list, tyl_object *object)
{
    object->marks &= ~(TYL_WHITE | TYL_BLACK);
    object->next_gray = *gray_list;
    *gray_list = object;
}

/* In some releases, a trace that was compiled while an upvalue was open assigns to it without a barrier even
 * when it has closed. So variables stay white. */
static void unmark_variables(tyl_heap *heap, tyl_object *function)
{
    bool has_any = false;
    for (int i = 0; !function->is_c_function && i < function->upvalue_count; i++) {
        tyl_object *upvalue = function->function.upvalue[i].object;
        if (!upvalue->is_constant)
            upvalue->marks = (upvalue->marks & ~TYL_BLACK) | (heap->white & TYL_WHITE);
        has_any |= !upvalue->is_constant;
    }
    if (has_any)
        add_to(&heap->dirty, function);
}

/* Runs LuaJIT's marking, an object a step, up to the point where it would go on to free things. What is put
 * on the dirty list instead, it comes back to then. */
static void mark_gray(lua_State *L, tyl_heap *heap)
{
    int step_size = lua_gc(L, LUA_GCSETSTEPMUL, 1);
    heap->debt = 0;
    if (heap->phase == TYL_PAUSED)
        lua_gc(L, LUA_GCSTEP, 0);
    for (tyl_object *next = heap->gray; next; next = heap->gray) {
        if (next->type == TYL_THREAD) {
            heap->gray = next->next_gray;
            add_to(&heap->dirty, next);
        } else {
            lua_gc(L, LUA_GCSTEP, 0);
        }
        if (next->type == TYL_FUNCTION)
            unmark_variables(heap, next);
    }
    lua_gc(L, LUA_GCSETSTEPMUL, step_size);
    lua_gc(L, LUA_GCSTOP, 0);
}

/* Only a table, a function or a thread can wait on a list, so the object is put into a table. */
static void make_gray(lua_State *L, tyl_heap *heap, const tyl_object *object)
{
    lua_createtable(L, 1, 0);
    tyl_object *box = tyl_address_in(*tyl_top_slot(L));
    box->table.array[1] = tyl_slot_for(object);
    add_to(&heap->gray, box);
    lua_pop(L, 1);
}

static size_t slots_of(const tyl_object *table)
{
    return (size_t)table->table.array_length + table->table.last_node + 1;
}

/* Moves one object, or all from it on, from the dirty list to the gray one. */
static void take_dirty(tyl_young *y, tyl_object **link, bool takes_rest)
{
    do {
        tyl_object *object = *link;
        *link = object->next_gray;
        add_to(&y->heap->gray, object);
        y->spent += object->type == TYL_TABLE ? slots_of(object) : 0;
    } while (takes_rest && *link);
}

/* ---- Following references ---- */

static void reach(tyl_young *y, tyl_object *object)
{
    if (!object || !is_unseen(object))
        return;
    add(y, object->type == TYL_THREAD ? &y->threads : &y->seen, object);
    object->marks |= y->has_failed ? 0 : SEEN;
}

/* Strings and cdata hold nothing. What prototypes and traces hold, a program cannot get back. */
static tyl_object *object_in(tyl_slot slot)
{
    uint64_t type = tyl_type_in(slot);
    bool holds = type == TYL_TABLE || type == TYL_USERDATA || type == TYL_FUNCTION || type == TYL_THREAD;
    return holds ? tyl_address_in(slot) : NULL;
}

static int weakness(const tyl_young *y, const tyl_object *table)
{
    const tyl_object *metatable = table->table.metatable;
    for (uint32_t i = 0;
         metatable && !(metatable->absent_metamethods & NO_MODE) && i <= metatable->table.last_node; i++) {
        const tyl_node *node = &metatable->table.nodes[i];
        if (node->key != y->mode_key || tyl_type_in(node->value) != tyl_type_in(y->mode_key))
            continue;
        const char *mode = (char *)tyl_address_in(node->value) + y->text_offset;
        return (strchr(mode, 'k') ? WEAK_KEYS : 0) | (strchr(mode, 'v') ? WEAK_VALUES : 0);
    }
    return 0;
}

typedef void visitor(tyl_young *, tyl_object *);

/* A program can take any object out of a weak table, so only handles may die there. */
static inline void visit_entry(tyl_young *y, visitor *visit, tyl_slot slot, bool is_weak, tyl_slot *value)
{
    tyl_object *object = object_in(slot);
    if (!object || !is_unseen(object))
        return;
    if (is_weak && handle_of(object)) {
        add(y, &y->weak_handles, object);
        add(y, &y->weak_handles, value);
    } else {
        visit(y, object);
    }
}

static void visit_table(tyl_young *y, tyl_object *table, visitor *visit)
{
    int weak = weakness(y, table);
    visit(y, table->table.metatable);
    for (tyl_slot *slot = table->table.array, *end = slot + table->table.array_length; slot < end; slot++)
        visit_entry(y, visit, *slot, weak & WEAK_VALUES, slot);
    for (tyl_node *node = table->table.nodes, *last = node + table->table.last_node; node <= last; node++)
        if (node->value != TYL_NIL) {
            visit_entry(y, visit, node->key, weak & WEAK_KEYS, &node->value);
            visit_entry(y, visit, node->value, weak & WEAK_VALUES, &node->value);
        }
}

static void visit_function(tyl_young *y, const tyl_object *function, visitor *visit)
{
    visit(y, function->function.environment);
    for (int i = 0; i < function->upvalue_count; i++)
        visit(y, object_in(function->is_c_function ? function->function.upvalue[i + 1].slot
                                                   : *function->function.upvalue[i].object->upvalue.slot));
}

/* Visits all that has been reached, and what it leads to. False if that is too much for one root. */
static bool visit_reached(tyl_young *y, size_t work)
{
    while (y->visited < y->seen.count) {
        tyl_object *object = y->seen.at[y->visited++];
        work += object->type == TYL_TABLE ? slots_of(object) : 1;
        if (work > MOST_PER_ROOT)
            return false;
        if (object->type == TYL_TABLE) {
            visit_table(y, object, reach);
        } else if (object->type == TYL_FUNCTION) {
            visit_function(y, object, reach);
        } else {
            reach(y, object->userdata.metatable);
            reach(y, object->userdata.environment);
        }
    }
    y->work += work;
    return true;
}

static bool has_seen_plain_tensors(const tyl_young *y, int first)
{
    for (int i = first; i < y->seen.count; i++) {
        const tyl_handle *handle = handle_of(y->seen.at[i]);
        if (handle && handle->tensor && handle->tensor->role == TY_PLAIN)
            return true;
    }
    return false;
}

static void visit_root(tyl_young *y, tyl_object *root)
{
    if (y->large || !root || !is_unseen(root))
        return;
    int first = y->seen.count, threads = y->threads.count;
    size_t most_work = y->work + MOST_PER_IDLE_ROOT;
    reach(y, root);
    if (!visit_reached(y, 0) || (y->scans % SCANS_BETWEEN_AGEINGS == 0 && y->work > most_work &&
                                 y->threads.count == threads && !has_seen_plain_tensors(y, first)))
        y->large = root;
}

/* What lies past the top is cleared, as LuaJIT does: a later frame would bring it back into view. */
static void visit_stack(tyl_young *y, const tyl_object *thread)
{
    visit_root(y, thread->thread.environment);
    tyl_slot *slot = thread->thread.stack;
    for (; slot < thread->thread.top; slot++)
        visit_root(y, object_in(*slot));
    for (; slot < thread->thread.end; slot++)
        *slot = TYL_NIL;
    y->work += (size_t)(thread->thread.top - thread->thread.stack);
}

/* ---- The roots ---- */

/* False if some are to be marked instead. */
static bool visit_dirty_tables(tyl_young *y)
{
    size_t start = y->work;
    for (tyl_object **link = &y->heap->dirty; *link && !y->large; link = &(*link)->next_gray) {
        tyl_object *table = *link;
        if (table->type != TYL_TABLE)
            continue;
        bool are_many = y->work - start > MOST_DIRTY, is_large = slots_of(table) > MOST_PER_ROOT;
        if (!are_many && !is_large)
            visit_table(y, table, reach);
        if (are_many || is_large || !visit_reached(y, slots_of(table))) {
            take_dirty(y, link, are_many);
            return false;
        }
    }
    return true;
}

/* Those of strings, numbers and the like, which no barrier guards. */
static void visit_shared_metatables(lua_State *L, tyl_young *y)
{
    for (int i = 1; i <= lua_gettop(L); i++)
        if (lua_getmetatable(L, i)) {
            visit_root(y, object_in(*tyl_top_slot(L)));
            lua_pop(L, 1);
        }
}

/* Marks as seen every white object that the program can get at. False if it met something large instead. */
static bool visit_roots(lua_State *L, tyl_young *y)
{
    for (tyl_object *object = y->heap->dirty; object; object = object->next_gray) {
        if (object->type == TYL_THREAD)
            visit_stack(y, object);
        if (object->type == TYL_FUNCTION)
            visit_function(y, object, visit_root);
        y->work += object->type == TYL_FUNCTION ? object->upvalue_count : 0;
    }
    reach(y, (tyl_object *)L);
    for (tyl_object *open = y->open_upvalues->upvalue.next; open != y->open_upvalues;
         open = open->upvalue.next)
        visit_root(y, open->marks & TYL_WHITE ? NULL : object_in(*open->upvalue.slot));
    visit_shared_metatables(L, y);
    if (!visit_dirty_tables(y))
        return false;
    for (tyl_object *table = y->heap->weak; table; table = table->next_gray) {
        visit_table(y, table, visit_root);
        y->work += slots_of(table);
    }
    for (int i = 0; i < y->userdata.count; i++)
        visit_root(y, may_finalize(y->userdata.at[i]) ? y->userdata.at[i] : NULL);
    for (int i = 0; i < y->threads.count; i++)
        visit_stack(y, y->threads.at[i]);
    return !y->large;
}

static void unmark(list *objects)
{
    for (int i = 0; i < objects->count; i++)
        ((tyl_object *)objects->at[i])->marks &= ~SEEN;
    objects->count = 0;
}

/* ---- A scan ---- */

static void hold_collector(lua_State *L, tyl_young *y)
{
    tyl_heap *heap = y->heap;
    if (heap->phase == TYL_MARKING && heap->estimate == HELD)
        return;
    while (heap->phase != TYL_PAUSED && !lua_gc(L, LUA_GCSTEP, 0))
        continue;
    y->threshold = heap->threshold;
    mark_gray(L, heap);
    heap->estimate = HELD;
    y->newest = NULL;
    y->userdata.count = 0;
}

static void list_new_userdata(lua_State *L, tyl_young *y)
{
    lua_newuserdata(L, 0);
    tyl_object *newest = tyl_address_in(*tyl_top_slot(L));
    lua_pop(L, 1);
    for (tyl_object *object = newest->older; object != y->newest; object = object->older) {
        if (!(object->marks & TYL_WHITE))
            continue;
        if (object->userdata_kind > TYL_FILE || (may_finalize(object) && y->userdata.count > MOST_PER_ROOT))
            make_gray(L, y->heap, object);
        else
            add(y, &y->userdata, object);
    }
    y->newest = newest;
}

/* Hands the pool the tensors of the handles that were not seen. Releasing one could run Lua. */
static void take_dead_tensors(tyl_young *y)
{
    for (int i = 0; i < y->weak_handles.count; i += 2)
        if (is_unseen(y->weak_handles.at[i]))
            *(tyl_slot *)y->weak_handles.at[i + 1] = TYL_NIL;
    int kept = 0;
    for (int i = 0; i < y->userdata.count; i++) {
        tyl_object *object = y->userdata.at[i];
        tyl_handle *dead = is_unseen(object) ? handle_of(object) : NULL;
        if (object->marks & SEEN)
            y->userdata.at[kept++] = object;
        if (dead && dead->tensor) {
            ty_pooled_tensor(dead->tensor);
            dead->tensor = NULL;
        }
    }
    y->userdata.count = kept;
}

static int scan_protected(lua_State *L)
{
    tyl_young *y = lua_touserdata(L, 1);
    hold_collector(L, y);
    lua_gc(L, LUA_GCSTOP, 0);
    const char *text = (lua_pushliteral(L, "__mode"), lua_tostring(L, -1));
    y->mode_key = *tyl_top_slot(L);
    y->text_offset = text - (char *)tyl_address_in(y->mode_key);
    lua_pushnil(L); /* the stack now gets a value of each type that shares a metatable */
    lua_pushboolean(L, true);
    lua_pushnumber(L, 0);
    lua_pushthread(L);
    lua_pushcfunction(L, scan_protected);
    list_new_userdata(L, y);
    for (bool is_done = false; !is_done && !y->has_failed;) {
        mark_gray(L, y->heap);
        y->spent += y->work;
        y->work = 0, y->visited = 0, y->weak_handles.count = 0, y->large = NULL;
        is_done = visit_roots(L, y);
        if (is_done && !y->has_failed)
            take_dead_tensors(y);
        unmark(&y->seen);
        unmark(&y->threads);
        if (y->large)
            make_gray(L, y->heap, y->large);
    }
    return 0;
}

size_t tyl_free_young_tensors(void *context)
{
    lua_State *L = context;
    tyl_state *state = tyl_find_state(L);
    /* It is stopped in finalizers too. */
    if (!lua_gc(L, LUA_GCISRUNNING, 0))
        return 0;
    if (!state->young && (state->young = calloc(1, sizeof(tyl_young))) && !getenv("TYCHO_NO_YOUNG_SCAN"))
        state->young->heap = tyl_find_heap(L, &state->young->open_upvalues);
    tyl_young *y = state->young;
    if (!y || !y->heap)
        return 0;
    int mark = ty_pool_mark();
    /* Once LuaJIT has taken a step of its own, variables may be black. */
    if (y->threshold != y->heap->threshold && y->heap->estimate == HELD)
        y->heap->estimate = 0;
    y->threshold = y->heap->threshold;
    y->work = y->spent = 0;
    y->scans++;
    bool has_raised = lua_cpcall(L, scan_protected, y); /* somebody's finalizer failed, or memory ran out */
    lua_pop(L, has_raised);
    if ((has_raised || y->has_failed) && y->heap->estimate == HELD)
        y->heap->estimate = 0; /* the lists are incomplete */
    y->heap->threshold = y->threshold;
    y->has_failed = false;
    ty_clear_failure();
    size_t work = y->spent + y->work;
    ty_pool_drain(mark);
    return work;
}

bool tyl_has_newer_holders(lua_State *L, int index, bool (*matters)(const ty_tensor *))
{
    if (!tyl_is_layout_known(L))
        return true;
    const void *mark = lua_touserdata(L, index);
    lua_newuserdata(L, 0);
    tyl_object *object = tyl_address_in(*tyl_top_slot(L));
    lua_pop(L, 1);
    for (; object && &object->userdata.data != mark; object = object->older) {
        const tyl_handle *handle = handle_of(object);
        if (handle ? handle->tensor && matters(handle->tensor) : may_finalize(object))
            return true;
    }
    return !object || ((tyl_object *)L)->thread.heap->finalizing;
}

void tyl_free_young(tyl_young *y)
{
    if (!y)
        return;
    free(y->userdata.at);
    free(y->seen.at);
    free(y->threads.at);
    free(y->weak_handles.at);
    free(y);
}
