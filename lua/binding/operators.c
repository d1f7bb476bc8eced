/* One Lua function for each operator of the table. */
#include "dispatch/table.h"
#include "state.h"

#include <stdio.h>
#include <string.h>

#define ENTRY lua_upvalueindex(3)

enum { MAX_POSITIONAL = TY_MAX_ARGS + TY_MAX_RANK };

typedef struct {
    const char *name; /* of the operator */
    ty_value positional[MAX_POSITIONAL], named[TY_MAX_ARGS];
    const char *names[TY_MAX_ARGS];
    int64_t words[64]; /* for short lists; long ones get a userdata, left on the stack */
    size_t words_used;
} reader;

static void *list_memory(lua_State *L, reader *r, size_t count)
{
    if (r->words_used + count > TY_COUNT(r->words)) {
        luaL_checkstack(L, LUA_MINSTACK, "lists");
        return lua_newuserdata(L, count * sizeof(int64_t));
    }
    r->words_used += count;
    return r->words + r->words_used - count;
}

static ty_value read_list(lua_State *L, reader *r, int index)
{
    int count = tyl_check_list(L, index, r->name);
    union {
        int64_t integer;
        double real;
        ty_tensor *tensor;
    } *items = list_memory(L, r, (size_t)count);
    ty_kind kind = TY_INTEGERS;
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, index, i + 1);
        ty_tensor *x = tyl_to_tensor(L, -1);
        ty_value number = TY_DEFAULT;
        kind = i == 0 && x ? TY_TENSORS : kind;
        if (kind == TY_TENSORS
                ? !x
                : !tyl_to_number(L, -1, &number) || number.kind == TY_BOOLEAN || number.kind == TY_COMPLEX)
            tyl_error(L, "%s: a list must hold only tensors or only numbers, but item %d is %s", r->name,
                      i + 1,
                      x                    ? "a tensor"
                      : lua_istable(L, -1) ? "a table; make a tensor of nested lists with ty.tensor"
                                           : luaL_typename(L, -1));
        lua_pop(L, 1);
        number = ty_unsigned_zero(number);
        for (int k = 0; kind == TY_INTEGERS && number.kind == TY_REAL && k < i; k++)
            items[k].real = (double)items[k].integer;
        kind = number.kind == TY_REAL ? TY_REALS : kind;
        if (kind == TY_TENSORS)
            items[i].tensor = x;
        else if (kind == TY_REALS)
            items[i].real = ty_as_real(number);
        else
            items[i].integer = number.integer;
    }
    return (ty_value){kind, count, .integers = &items->integer};
}

static ty_value read_value(lua_State *L, reader *r, int index)
{
    ty_value value = ty_tensor_value(tyl_to_tensor(L, index));
    int type = value.kind ? LUA_TNIL : lua_type(L, index);
    if (type == LUA_TNIL || tyl_to_number(L, index, &value))
        return value;
    if (type == LUA_TSTRING)
        return ty_text_value(lua_tostring(L, index));
    if (type == LUA_TTABLE)
        return read_list(L, r, index);
    value = ty_generator_value(tyl_to_generator(L, index));
    if (!value.kind)
        tyl_error(L, "%s: cannot take a %s as an argument", r->name, lua_typename(L, type));
    return value;
}

static bool is_options(lua_State *L, int index)
{
    if (!lua_istable(L, index) || lua_objlen(L, index) > 0)
        return false;
    lua_pushnil(L);
    bool has_keys = lua_next(L, index);
    bool has_names = has_keys && lua_type(L, -2) != LUA_TNUMBER;
    lua_pop(L, has_keys ? 2 : 0);
    return has_names;
}

static int read_options(lua_State *L, reader *r, int index)
{
    int count = 0;
    lua_pushnil(L);
    for (; lua_next(L, index); count++) {
        if (lua_type(L, -2) != LUA_TSTRING || count == TY_MAX_ARGS)
            tyl_error(L, "%s: options are a few values under string keys", r->name);
        int key = lua_gettop(L) - 1;
        luaL_checkstack(L, LUA_MINSTACK, "options");
        r->names[count] = lua_tostring(L, key);
        r->named[count] = read_value(L, r, key + 1);
        lua_pushvalue(L, key); /* above whatever a long list left */
    }
    return count;
}

int tyl_return_list(lua_State *L, tyl_call *call, ty_value list)
{
    /* The handles are made after leaving; until then the pool must keep the tensors. */
    int mark = call->mark;
    call->mark = ty_failure() ? mark : ty_pool_mark();
    tyl_leave(L, call);
    lua_createtable(L, list.count, 0);
    for (int i = 0; i < list.count; i++) {
        tyl_push_result(L, call->state, list.tensors[i]);
        lua_rawseti(L, -2, i + 1);
    }
    ty_pool_drain(mark);
    return 1;
}

/* Whether its last arguments are numbers, one by one, with no options that a nil could stand for. */
static bool ends_in_sizes(const ty_entry *entry)
{
    return entry->count > 0 && entry->count == entry->positional && !entry->overload &&
           entry->parameter[entry->count - 1].type == TY_TAKES_SHAPE;
}

static bool is_method(const ty_entry *entry)
{
    return entry->count > 0 && !(entry->row->flags & (TY_FUNCTIONAL | TY_INTERNAL | TY_NO_METHOD)) &&
           !strchr(entry->name, '.') &&
           (entry->parameter->type == TY_TAKES_TENSOR || entry->parameter->type == TY_TAKES_OPERAND);
}

/* Adds to the failure of a call that lacks its first tensor, as x.sum() does. */
static void suggest_colon(lua_State *L, const ty_entry *entry, const ty_arguments *given)
{
    while (!is_method(entry) && entry->overload)
        entry = entry->overload;
    int required = 0;
    for (int i = 0; i < entry->count; i++)
        required += !entry->parameter[i].is_optional;
    bool starts_well = given->count > 0 && given->positional[0].kind == TY_TENSOR;
    lua_Debug frame;
    if (!is_method(entry) || (starts_well && given->count + given->named_count >= required) ||
        !lua_getstack(L, 0, &frame) || !lua_getinfo(L, "n", &frame) || strstr(frame.namewhat, "method"))
        return;
    ty_thread *thread = ty_this_thread();
    size_t used = strlen(thread->message);
    snprintf(thread->message + used, sizeof thread->message - used,
             "; as a method it needs a colon: x:%s(...)", entry->name);
}

static int call_operator(lua_State *L)
{
    ty_entry *entry = lua_touserdata(L, ENTRY);
    reader r;
    r.name = entry->name;
    r.words_used = 0;
    ty_arguments given = {r.positional, lua_gettop(L), r.names, r.named, 0, true};
    int tensors = 0; /* most calls have nothing else */
    for (ty_tensor *x; tensors < TY_MIN(given.count, MAX_POSITIONAL) && (x = tyl_to_tensor(L, tensors + 1));)
        r.positional[tensors++] = ty_tensor_value(x);
    while (given.count > tensors && lua_isnil(L, given.count))
        given.count--;
    if (given.count < lua_gettop(L) && lua_type(L, given.count) == LUA_TNUMBER && ends_in_sizes(entry))
        return tyl_error(L,
                         "%s: argument %d is nil; for a size from the end write x:size(-1), not x.shape[-1]",
                         entry->name, given.count + 1);
    if (given.count > tensors && is_options(L, given.count))
        given.named_count = read_options(L, &r, given.count--);
    if (given.count > MAX_POSITIONAL)
        return tyl_error(L, "%s: %d arguments are too many", entry->name, given.count);
    for (int i = tensors; i < given.count; i++)
        r.positional[i] = read_value(L, &r, i + 1);

    tyl_call call = tyl_enter(L);
    ty_value result = ty_dispatch(entry, &given);
    if (ty_failure())
        suggest_colon(L, entry, &given);
    if (entry->row->flags & TY_RETURNS_LIST && result.kind == TY_TENSORS)
        return tyl_return_list(L, &call, result);
    if (result.kind == TY_TENSOR && given.count > 0 && r.positional[0].kind == TY_TENSOR &&
        result.tensor == r.positional[0].tensor) {
        tyl_leave(L, &call);
        lua_settop(L, 1);
        if (result.tensor->history)
            tyl_note_handle(L, call.state, 1);
        return 1;
    }
    return tyl_return(L, &call, result);
}

/* An element-wise operator: on small tensors, entering the core would cost as much as all the rest. */
static int call_elementwise(lua_State *L)
{
    ty_entry *entry = lua_touserdata(L, ENTRY);
    ty_value arg[TY_MAX_ARGS];
    tyl_state *state = *(tyl_state **)lua_touserdata(L, TYL_STATE);
    if (lua_gettop(L) != entry->count || state->modes.watched_coroutines || state->finds_anomalies)
        return call_operator(L);
    for (int i = 0; i < entry->count; i++) {
        arg[i] = ty_tensor_value(tyl_to_tensor(L, i + 1));
        bool is_far = arg[i].kind && !ty_is_cpu(arg[i].tensor->device);
        if (is_far ||
            (!arg[i].kind && (lua_type(L, i + 1) != LUA_TNUMBER || !tyl_to_number(L, i + 1, &arg[i]))))
            return call_operator(L);
    }
    ty_tensor *y = ty_try_small_call(entry, arg);
    if (!y)
        return call_operator(L);
    tyl_push_owned_result(L, state, y);
    return 1;
}

static void set_text(lua_State *L, const char *key, const char *text)
{
    lua_pushstring(L, text);
    lua_setfield(L, -2, key);
}

static void set_flag(lua_State *L, const char *key, bool flag)
{
    lua_pushboolean(L, flag);
    lua_setfield(L, -2, key);
}

static int operator_rows(lua_State *L)
{
    int count = 0;
    const ty_entry *entries = ty_entries(&count);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        const ty_operator *row = entries[i].row;
        lua_newtable(L);
        set_text(L, "name", entries[i].name);
        set_text(L, "family", entries[i].family);
        set_text(L, "args", row->args);
        set_text(L, "doc", row->doc);
        set_text(L, "returns", row->returns);
        set_text(L, "example", entries[i].in_place ? NULL : row->example);
        set_text(L, "in_place_of", entries[i].in_place ? row->name : NULL);
        set_flag(L, "functional", row->flags & TY_FUNCTIONAL);
        set_flag(L, "everywhere", row->flags & TY_EVERYWHERE);
        set_flag(L, "internal", row->flags & TY_INTERNAL);
        set_flag(L, "returns_list", row->flags & TY_RETURNS_LIST);
        set_flag(L, "method", is_method(&entries[i]));
        set_flag(L, "elementwise", row->value != NULL);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* nearest_name(name, list of names) */
static int nearest_name(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_pushnil(L);
    for (int i = 1, best = INT32_MAX; i <= (int)lua_objlen(L, 2); i++) {
        lua_rawgeti(L, 2, i);
        int distance = ty_edit_distance(name, luaL_checkstring(L, -1));
        lua_remove(L, distance < best ? -2 : -1);
        best = TY_MIN(best, distance);
    }
    return 1;
}

/* Puts the function on top of the stack into the module's table `group`. */
static void add_to(lua_State *L, int module, const char *group, const char *name)
{
    lua_getfield(L, module, group);
    lua_pushvalue(L, -2);
    lua_setfield(L, -2, name);
    lua_pop(L, 1);
}

/* The same for a name such as "special.ndtr", which goes into `namespaces.special`. */
static void add_to_namespace(lua_State *L, int module, const char *name)
{
    const char *dot = strrchr(name, '.');
    lua_getfield(L, module, "namespaces");
    lua_pushlstring(L, name, (size_t)(dot - name));
    luaL_findtable(L, -2, lua_tostring(L, -1), 0);
    lua_pushvalue(L, -4);
    lua_setfield(L, -2, dot + 1);
    lua_pop(L, 3);
}

void tyl_open_operators(lua_State *L)
{
    int module = lua_gettop(L);
    tyl_register(L, (const luaL_Reg[]){
                        {"operator_rows", operator_rows}, {"nearest_name", nearest_name}, {NULL, NULL}});
    static const char *const groups[] = {"operators", "tensor_functions", "functional", "namespaces"};
    for (int i = 0; i < TY_COUNT(groups); i++) {
        lua_newtable(L);
        lua_setfield(L, module, groups[i]);
    }
    int count = 0;
    ty_entry *entries = ty_entries(&count);
    for (ty_entry *entry = entries; entry < entries + count; entry++) {
        unsigned flags = entry->row->flags;
        lua_getfield(L, LUA_REGISTRYINDEX, TYL_STATE_KEY);
        lua_getfield(L, LUA_REGISTRYINDEX, TYL_TENSOR_KEY);
        lua_pushlightuserdata(L, ty_find_entry(entry->name));
        lua_pushcclosure(L, ty_has_shortcut(ty_find_entry(entry->name)) ? call_elementwise : call_operator,
                         3);
        add_to(L, module, "operators", entry->name);
        const char *dot = strrchr(entry->name, '.');
        if (dot && !(flags & TY_FUNCTIONAL))
            add_to_namespace(L, module, entry->name);
        else if (!(flags & (TY_FUNCTIONAL | TY_INTERNAL)))
            add_to(L, module, "tensor_functions", entry->name);
        if (flags & (TY_FUNCTIONAL | TY_EVERYWHERE))
            add_to(L, module, "functional", dot ? dot + 1 : entry->name);
        if (is_method(entry))
            add_to(L, module, "tensor_methods", entry->name);
        lua_pop(L, 1);
    }
}
