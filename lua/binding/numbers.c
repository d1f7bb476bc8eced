/* Lua numbers and nested lists, to tensors and back. */
#include "binding.h"
#include "dispatch/table.h"

#include <math.h>
#include <string.h>

enum { LUA_CDATA = 10 };

/* The C API cannot make or read cdata, so 64-bit integers cross as two halves, and complex numbers as
 * two parts. */
static const char cdata_helpers[] =
    "local ffi = require('ffi')\n"
    "local function split(v)\n"
    "  if ffi.istype('int64_t', v) or ffi.istype('uint64_t', v) then\n"
    "    v = ffi.cast('uint64_t', v)\n"
    "    return tonumber(v / 0x100000000ULL), tonumber(v % 0x100000000ULL)\n"
    "  end\n"
    "  return nil, nil, ffi.istype('complex', v)\n"
    "end\n"
    "return split, function(high, low) return ffi.cast('int64_t', high * 0x100000000ULL + low) end,\n"
    "  ffi.typeof('complex')";

static bool read_cdata(lua_State *L, int index, ty_value *number)
{
    lua_pushvalue(L, index);
    lua_getfield(L, LUA_REGISTRYINDEX, "tycho.split_integer");
    lua_insert(L, -2);
    lua_call(L, 1, 3);
    bool is_integer = !lua_isnil(L, -2), is_complex = lua_toboolean(L, -1);
    uint64_t bits = (uint64_t)lua_tonumber(L, -3) << 32 | (uint64_t)lua_tonumber(L, -2);
    lua_pop(L, 3);
    *number = is_complex ? ty_complex_value(lua_topointer(L, index)) : ty_integer_value((int64_t)bits);
    return is_integer || is_complex;
}

bool tyl_to_number(lua_State *L, int index, ty_value *number)
{
    int type = lua_type(L, index);
    if (type == LUA_TBOOLEAN)
        *number = ty_boolean_value(lua_toboolean(L, index));
    if (type != LUA_TNUMBER)
        return type == LUA_TBOOLEAN || (type == LUA_CDATA && read_cdata(L, index, number));
    double real = lua_tonumber(L, index);
    bool is_whole =
        real >= -0x1p63 && real < 0x1p63 && real == (double)(int64_t)real && !(real == 0 && signbit(real));
    *number = is_whole ? ty_integer_value((int64_t)real) : ty_real_value(real);
    return true;
}

int64_t tyl_check_whole(lua_State *L, int index)
{
    return ty_real_to_integer(luaL_checknumber(L, index));
}

/* The key of a pair from lua_next as a position in a list of `length`, or 0. */
static int64_t list_position(lua_State *L, int64_t length)
{
    double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    return key >= 1 && key <= (double)length && key == (double)(int64_t)key ? (int64_t)key : 0;
}

int tyl_check_list(lua_State *L, int index, const char *owner)
{
    luaL_checktype(L, index, LUA_TTABLE);
    index = index < 0 ? lua_gettop(L) + 1 + index : index;
    int length = (int)lua_objlen(L, index), items = 0, strays = 0;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
        ++*(list_position(L, length) ? &items : &strays);
    if (items < length || strays > 0) { /* check.list has the last word, and words the error */
        lua_getfield(L, LUA_REGISTRYINDEX, "tycho.check_list");
        lua_pushfstring(L, "%s: each table", owner);
        lua_pushvalue(L, index);
        lua_call(L, 2, 0);
    }
    return length;
}

int tyl_check_sizes(lua_State *L, int index, int64_t *sizes)
{
    int count = tyl_check_list(L, index, "sizes");
    luaL_argcheck(L, count <= TY_MAX_RANK, index, "too many dimensions");
    for (int d = 0; d < count; d++) {
        lua_rawgeti(L, index, d + 1);
        sizes[d] = ty_real_to_integer(lua_tonumber(L, -1));
        lua_pop(L, 1);
    }
    return count;
}

void tyl_push_number(lua_State *L, ty_value number)
{
    const int64_t exact = INT64_C(1) << 53;
    if (number.kind == TY_BOOLEAN) {
        lua_pushboolean(L, number.integer != 0);
    } else if (number.kind == TY_REAL) {
        /* LuaJIT keeps its other types in the spare bits of NaNs. */
        lua_pushnumber(L, isnan(number.real) ? NAN : number.real);
    } else if (number.integer >= -exact && number.integer <= exact) {
        lua_pushnumber(L, (lua_Number)number.integer);
    } else {
        lua_getfield(L, LUA_REGISTRYINDEX, "tycho.join_integer");
        lua_pushnumber(L, (lua_Number)((uint64_t)number.integer >> 32));
        lua_pushnumber(L, (lua_Number)(uint32_t)number.integer);
        lua_call(L, 2, 1);
    }
}

static void push_element(lua_State *L, const char *element, ty_dtype dtype)
{
    ty_dtype part = ty_part_dtype(dtype);
    if (part != dtype)
        lua_getfield(L, LUA_REGISTRYINDEX, "tycho.complex");
    for (int i = 0; i < ty_part_count(dtype); i++)
        tyl_push_number(L, ty_load_element(element + (size_t)i * ty_dtype_size(part), part));
    if (part != dtype)
        lua_call(L, 2, 1);
}

/* ---- Lists to tensors ---- */

enum { LISTS = 1, DTYPE, DEVICE }; /* the arguments of from_lists */

/* Looks into the value on top of the stack, but no deeper than `depth`. */
static bool holds_complex(lua_State *L, int depth)
{
    ty_value number;
    bool found = lua_type(L, -1) == LUA_CDATA && read_cdata(L, -1, &number) && number.kind == TY_COMPLEX;
    for (int i = depth && lua_istable(L, -1) ? (int)lua_objlen(L, -1) : 0; i > 0 && !found; i--) {
        lua_rawgeti(L, -1, i);
        found = holds_complex(L, depth - 1);
        lua_pop(L, 1);
    }
    return found;
}

/* Takes the shape from the first item at each depth. The dtype, unless given, follows the first element, or
 * any complex one. */
static void measure(lua_State *L, ty_view *shape)
{
    int top = lua_gettop(L);
    lua_pushvalue(L, LISTS);
    while (lua_istable(L, -1)) {
        if (shape->rank == TY_MAX_RANK)
            tyl_error(L, "tensor: lists are nested more than %d deep", TY_MAX_RANK);
        shape->size[shape->rank++] = (int64_t)lua_objlen(L, -1);
        lua_rawgeti(L, -1, 1);
    }
    int type = lua_type(L, -1);
    lua_pushvalue(L, LISTS);
    if (!shape->dtype && holds_complex(L, shape->rank))
        shape->dtype = TY_COMPLEX64;
    if (!shape->dtype)
        shape->dtype = type == LUA_TBOOLEAN ? TY_BOOL : type == LUA_CDATA ? TY_INT64 : TY_FLOAT32;
    lua_settop(L, top);
}

static void read_element(lua_State *L, ty_dtype dtype, char *element)
{
    ty_value number;
    if (!tyl_to_number(L, -1, &number)) {
        tyl_error(L, "tensor: expected a number or a boolean, got %s",
                  tyl_to_tensor(L, -1) ? "a tensor; join tensors with ty.stack" : luaL_typename(L, -1));
        return;
    }
    bool is_complex = number.kind == TY_COMPLEX;
    if (ty_is_complex(dtype)) {
        ty_dtype part = ty_part_dtype(dtype);
        ty_store_element(element, part, is_complex ? ty_real_value(number.reals[0]) : number);
        ty_store_element(element + ty_dtype_size(part), part,
                         ty_real_value(is_complex ? number.reals[1] : 0));
        return;
    }
    if (is_complex)
        tyl_error(L, "tensor: a complex number does not fit in %s", ty_dtype_name(dtype));
    ty_store_element(element, dtype, number);
    if (dtype == TY_FLOAT32 && ty_float32_changes(number) && lua_isnil(L, DTYPE))
        tyl_error(L, "tensor: " TY_FLOAT32_CHANGES, (long long)number.integer);
    if (ty_is_float(dtype))
        return;
    double given = ty_as_real(number), kept = ty_as_real(ty_load_element(element, dtype));
    if (kept != given && lua_isnil(L, DTYPE))
        tyl_error(L, "tensor: the first item makes it %s, which cannot hold %.17g; give a dtype",
                  ty_dtype_name(dtype), given);
    if (kept != trunc(given) && dtype != TY_BOOL)
        tyl_error(L, "tensor: %.17g does not fit in %s", given, ty_dtype_name(dtype));
}

static void check_length(lua_State *L, const ty_view *shape, int depth)
{
    if (lua_istable(L, -1) && tyl_check_list(L, -1, "tensor") == shape->size[depth])
        return;
    tyl_error(L, "tensor: the lists are ragged: each at depth %d needs %lld items, like the first", depth + 1,
              (long long)shape->size[depth]);
}

/* Reads the value on top of the stack into `bytes` at `place`. One walk over a list's keys both reads it and
 * shows that it has no others. */
static void read_nested(lua_State *L, const ty_view *shape, int depth, char *place, size_t bytes)
{
    if (depth == shape->rank) {
        read_element(L, shape->dtype, place);
        return;
    }
    int64_t length = shape->size[depth], items = 0, strays = 0;
    if (!lua_istable(L, -1))
        check_length(L, shape, depth);
    bytes /= (size_t)TY_MAX(length, 1);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        int64_t position = list_position(L, length);
        ++*(position ? &items : &strays);
        if (position)
            read_nested(L, shape, depth + 1, place + (size_t)(position - 1) * bytes, bytes);
    }
    if (items < length || strays > 0)
        check_length(L, shape, depth);
}

static int from_lists(lua_State *L)
{
    lua_settop(L, DEVICE);
    ty_view shape = {.dtype = tyl_check_dtype(L, DTYPE, TY_NO_DTYPE)};
    ty_device *device = tyl_check_device(L, DEVICE, ty_cpu());
    luaL_checkstack(L, 2 * TY_MAX_RANK + LUA_MINSTACK, "lists");
    measure(L, &shape);
    double bytes = (double)ty_dtype_size(shape.dtype);
    for (int d = 0; d < shape.rank; d++)
        bytes *= (double)shape.size[d];
    if (bytes > 0x1p31 - 0x1p10)
        return tyl_error(L, "tensor: the lists hold more than 2 GiB; fill a tensor in pieces instead");
    char *elements = lua_newuserdata(L, (size_t)bytes);
    lua_pushvalue(L, LISTS);
    read_nested(L, &shape, 0, elements, (size_t)bytes);
    tyl_call call = tyl_enter(L);
    ty_tensor *x = ty_from_host(device, shape.dtype, shape.size, shape.rank, elements);
    if (!ty_failure() && ty_numel(x) == 1 && ty_is_float(x->dtype))
        ty_note_constant(x, ty_load_element(elements, x->dtype));
    return tyl_return(L, &call, ty_tensor_value(x));
}

/* ---- Tensors to lists ---- */

static const char *push_nested(lua_State *L, const ty_tensor *x, int depth, const char *next)
{
    if (depth == x->rank) {
        push_element(L, next, x->dtype);
        return next + ty_dtype_size(x->dtype);
    }
    lua_createtable(L, (int)x->size[depth], 0);
    for (int i = 1; i <= x->size[depth]; i++) {
        next = push_nested(L, x, depth + 1, next);
        lua_rawseti(L, -2, i);
    }
    return next;
}

static int totable(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    if (lua_gettop(L) > 1)
        return tyl_error(L, "totable: takes no arguments");
    for (int d = 0; d < x->rank; d++)
        if (x->size[d] >= 1 << 27)
            return tyl_error(L, "totable: %s is too long for a Lua table", ty_describe(x).text);
    tyl_call call = tyl_enter(L);
    tyl_return(L, &call, ty_tensor_value(ty_on_host(x)));
    const ty_tensor *host = tyl_check_tensor(L, -1);
    push_nested(L, host, 0, ty_view_data(&host->view));
    tyl_free_tensor(L, -2);
    return 1;
}

static int item(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    if (lua_gettop(L) > 1)
        return tyl_error(L, "item: takes no arguments");
    if (ty_numel(x) != 1)
        return tyl_error(L, "item: %s does not hold exactly one element; use totable()", ty_describe(x).text);
    tyl_call call = tyl_enter(L);
    const ty_tensor *host = ty_on_host(x);
    _Alignas(double) char element[2 * sizeof(double)];
    memcpy(element, ty_view_data(&host->view), ty_dtype_size(host->dtype));
    tyl_leave(L, &call);
    push_element(L, element, x->dtype);
    return 1;
}

void tyl_open_numbers(lua_State *L)
{
    if (luaL_loadbuffer(L, cdata_helpers, sizeof cdata_helpers - 1, "=tycho"))
        lua_error(L);
    lua_call(L, 0, 3);
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.complex");
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.join_integer");
    lua_setfield(L, LUA_REGISTRYINDEX, "tycho.split_integer");

    tyl_register(L, (const luaL_Reg[]){{"from_lists", from_lists}, {NULL, NULL}});
    lua_getfield(L, -1, "tensor_methods");
    tyl_register(L, (const luaL_Reg[]){{"totable", totable}, {"item", item}, {NULL, NULL}});
    lua_pop(L, 1);
}
