/* Tensor handles, and what can be read from one without running anything. */
#include "backend/preloading.h"
#include "backend/task.h"
#include "state.h"

#include <string.h>

static const char tag; /* its address marks a userdata as ours */

tyl_handle *tyl_as_handle(void *data, size_t bytes)
{
    tyl_handle *handle = data;
    return bytes == sizeof *handle && handle->tag == &tag ? handle : NULL;
}

static tyl_handle *to_handle(lua_State *L, int index)
{
    void *data = lua_touserdata(L, index);
    return data ? tyl_as_handle(data, lua_objlen(L, index)) : NULL;
}

ty_tensor *tyl_to_tensor(lua_State *L, int index)
{
    const tyl_handle *handle = to_handle(L, index);
    if (handle && !handle->tensor)
        tyl_error(L,
                  "this tensor was freed, by :free() or at the end of ty.scope; return it from the scope, or "
                  "pass it to ty.keep");
    return handle ? handle->tensor : NULL;
}

ty_tensor *tyl_check_tensor(lua_State *L, int index)
{
    ty_tensor *x = tyl_to_tensor(L, index);
    if (!x)
        tyl_error(L, "expected a tensor, got %s%s", luaL_typename(L, index),
                  index == 1 ? "; a method needs a colon, as in x:size()" : "");
    return x;
}

ty_tensor **tyl_to_tensors(lua_State *L, int index, int count)
{
    luaL_checktype(L, index, LUA_TTABLE);
    ty_tensor **tensors = lua_newuserdata(L, (size_t)count * sizeof(ty_tensor *));
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, index, i + 1);
        tensors[i] = tyl_to_tensor(L, -1);
        lua_pop(L, 1);
    }
    return tensors;
}

ty_tensor **tyl_check_tensors(lua_State *L, int index, int *count)
{
    *count = tyl_check_list(L, index, "tensors");
    ty_tensor **tensors = tyl_to_tensors(L, index, *count);
    for (int i = 0; i < *count; i++)
        if (!tensors[i])
            tyl_error(L, "item %d of the list is not a tensor", i + 1);
    return tensors;
}

/* Pushes a handle, which needs a reference of its own. With no index for the metatable, it comes from the
 * registry. */
static tyl_handle *wrap(lua_State *L, int metatable, ty_tensor *x)
{
    tyl_handle *handle = lua_newuserdata(L, sizeof *handle);
    *handle = (tyl_handle){&tag, x};
    if (metatable)
        lua_pushvalue(L, metatable);
    else
        lua_getfield(L, LUA_REGISTRYINDEX, TYL_TENSOR_KEY);
    lua_setmetatable(L, -2);
    return handle;
}

void tyl_push_tensor(lua_State *L, ty_tensor *x)
{
    if (x)
        ty_retain(wrap(L, 0, x)->tensor);
    else
        lua_pushnil(L);
    if (x && (x->history || x->requires_grad || (x->storage && x->storage->release)))
        tyl_note_handle(L, tyl_find_state(L), -1);
}

static inline void push_result(lua_State *L, tyl_state *state, ty_tensor *x, bool is_owned)
{
    tyl_hint *hint = &state->recent[state->results++ % TY_COUNT(state->recent)];
    wrap(L, TYL_METATABLE, x)->earlier = *hint;
    if (!is_owned)
        ty_retain(x);
    *hint = (tyl_hint){(const char *)x, (const char *)x->storage};
    if (ty_requires_grad(x) || (x->storage && x->storage->release))
        tyl_note_handle(L, state, -1);
    if (!state->modes.coroutines || !tyl_push_modes(L, state))
        return;
    lua_rawgeti(L, -1, TYL_SCOPE);
    if (lua_istable(L, -1)) {
        lua_pushvalue(L, -3);
        lua_pushboolean(L, true);
        lua_rawset(L, -3);
    }
    lua_pop(L, 2);
}

void tyl_push_result(lua_State *L, tyl_state *state, ty_tensor *x)
{
    if (x)
        push_result(L, state, x, false);
    else
        lua_pushnil(L);
}

void tyl_push_owned_result(lua_State *L, tyl_state *state, ty_tensor *x)
{
    push_result(L, state, x, true);
}

void tyl_free_tensor(lua_State *L, int index)
{
    tyl_handle *handle = to_handle(L, index);
    if (handle) {
        for (size_t at = 0; handle->earlier.storage && at < sizeof(ty_tensor); at += 64) {
            __builtin_prefetch(handle->earlier.tensor + at, 1);
            __builtin_prefetch(handle->earlier.storage + at, 1);
        }
        ty_tensor *x = handle->tensor;
        handle->tensor = NULL;
        ty_release(x);
    }
}

static int release(lua_State *L)
{
    tyl_free_tensor(L, 1);
    return 0;
}

static int free_now(lua_State *L)
{
    if (!to_handle(L, 1))
        tyl_check_tensor(L, 1);
    return lua_gettop(L) > 1 ? tyl_error(L, "free: takes no arguments") : release(L);
}

/* In one call, since a handle that comes out of a weak table may be finalized at the collector's next step.
 */
static int free_if_temporary(lua_State *L)
{
    const tyl_handle *handle = to_handle(L, 1);
    const ty_tensor *x = handle ? handle->tensor : NULL;
    return x && x->role == TY_PLAIN && !(ty_requires_grad(x) && ty_is_leaf(x)) ? release(L) : 0;
}

static int is_freed(lua_State *L)
{
    const tyl_handle *handle = to_handle(L, 1);
    lua_pushboolean(L, handle && !handle->tensor);
    return 1;
}

static const ty_tensor *live_tensor(lua_State *L, int index)
{
    const tyl_handle *handle = to_handle(L, index);
    return handle ? handle->tensor : NULL;
}

/* Whether two values are handles of one tensor, as two readings of x.grad are. */
static int same_tensor(lua_State *L)
{
    const ty_tensor *a = live_tensor(L, 1);
    lua_pushboolean(L, a && a == live_tensor(L, 2));
    return 1;
}

static bool looks_like_number(const ty_tensor *x)
{
    return x && x->role != TY_PARAMETER && ty_numel(x) == 1;
}

static int equal(lua_State *L)
{
    const ty_tensor *a = live_tensor(L, 1), *b = live_tensor(L, 2);
    if (a != b && looks_like_number(a) && looks_like_number(b))
        return tyl_error(L,
                         "Lua's == and ~= ask whether two tensors are the same object; compare their values "
                         "with x:item() == y:item() or x:equal(y), or objects with rawequal(x, y)");
    return same_tensor(L);
}

/* For a field that x lacks. If the function that asks has x as `self`, it is a user's method that was called
 * with a dot. */
static int refuse_as_self(lua_State *L)
{
    enum { ASKER = 3 }; /* above this function, find_missing and __index */
    lua_Debug frame;
    const char *first = lua_getstack(L, ASKER, &frame) ? lua_getlocal(L, &frame, 1) : NULL;
    if (!first || strcmp(first, "self") != 0 || !lua_rawequal(L, 1, -1))
        return 0;
    lua_getinfo(L, "n", &frame);
    if (frame.name && strcmp(frame.namewhat, "method") == 0)
        return 0;
    return tyl_error(L, "self is a tensor here; a method needs a colon, as in model:%s(x)",
                     frame.name ? frame.name : "forward");
}

/* ---- Geometry ---- */

static int push_number(lua_State *L, int64_t number)
{
    lua_pushnumber(L, (lua_Number)number);
    return 1;
}

static ty_tensor *only_tensor(lua_State *L, const char *name)
{
    if (lua_gettop(L) > 1)
        tyl_error(L, "%s: takes no arguments", name);
    return tyl_check_tensor(L, 1);
}

/* The whole list, or the entry of the dimension at index 2. */
static int push_by_dim(lua_State *L, const char *name, const ty_tensor *x, const int64_t *list)
{
    if (lua_gettop(L) > 2)
        return tyl_error(L, "%s: takes at most one dimension", name);
    if (lua_isnoneornil(L, 2)) {
        lua_createtable(L, x->rank, 0);
        for (int d = 0; d < x->rank; d++) {
            push_number(L, list[d]);
            lua_rawseti(L, -2, d + 1);
        }
        lua_rawgeti(L, LUA_REGISTRYINDEX, (*(tyl_state **)lua_touserdata(L, TYL_STATE))->sizes_metatable);
        lua_setmetatable(L, -2);
        return 1;
    }
    lua_Number dim = lua_type(L, 2) == LUA_TNUMBER ? lua_tonumber(L, 2) : 0;
    if (!(dim >= -x->rank && dim <= x->rank) || dim == 0 || dim != (int)dim)
        return tyl_error(L, "%s: %s has no dimension %s%s", name, ty_describe(x).text,
                         lua_isstring(L, 2) ? lua_tostring(L, 2) : luaL_typename(L, 2),
                         dim == 0 ? "; counting starts at 1" : "");
    return push_number(L, list[dim < 0 ? x->rank + (int)dim : (int)dim - 1]);
}

static int size(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    return push_by_dim(L, "size", x, x->size);
}

static int stride(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    return push_by_dim(L, "stride", x, x->stride);
}

static int length(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    if (x->rank == 0)
        return tyl_error(L, "%s has no dimensions, and so no length", ty_describe(x).text);
    return push_number(L, x->size[0]);
}

static int dim(lua_State *L)
{
    return push_number(L, only_tensor(L, "dim")->rank);
}

static int numel(lua_State *L)
{
    return push_number(L, ty_numel(only_tensor(L, "numel")));
}

static int storage_offset(lua_State *L)
{
    const ty_tensor *x = only_tensor(L, "storage_offset");
    return push_number(L, x->offset + ty_hidden_offset(x));
}

static int element_size(lua_State *L)
{
    const ty_dtype_traits *traits = ty_traits_of(only_tensor(L, "element_size")->dtype);
    lua_pushnumber(L, (lua_Number)traits->block_bytes / traits->block_length);
    return 1;
}

static int is_contiguous(lua_State *L)
{
    lua_pushboolean(L, ty_is_contiguous(&only_tensor(L, "is_contiguous")->view));
    return 1;
}

static int is_floating_point(lua_State *L)
{
    lua_pushboolean(L, ty_is_float(only_tensor(L, "is_floating_point")->dtype));
    return 1;
}

static int is_complex(lua_State *L)
{
    lua_pushboolean(L, ty_is_complex(only_tensor(L, "is_complex")->dtype));
    return 1;
}

static int dtype(lua_State *L)
{
    lua_pushstring(L, ty_dtype_name(tyl_check_tensor(L, 1)->dtype));
    return 1;
}

static int device(lua_State *L)
{
    lua_pushstring(L, tyl_check_tensor(L, 1)->device->name);
    return 1;
}

/* The address of the first element. From here on anything may write the storage. */
static int expose(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    if (x->storage->is_on_demand)
        return tyl_error(L, "data_ptr: a sharded weight has no memory of its own; point to a :clone() of it");
    if (x->storage->batch)
        return tyl_error(L, "data_ptr: under vmap a tensor stands for many samples; use it after the call");
    if (ty_this_thread()->recorder || !x->storage->data)
        return tyl_error(
            L, "data_ptr: a tensor has no values inside a compiled function; use it after the call");
    if (ty_is_quantized(x->dtype))
        return tyl_error(
            L, "data_ptr: a quantised tensor has no elements to point to; convert it with :float()");
    ty_storage_exposed(x->storage);
    return push_number(L, (int64_t)(uintptr_t)ty_view_data(&x->view));
}

void tyl_prepare_device_for(const ty_tensor *x)
{
    if (x->role == TY_PARAMETER && !ty_is_cpu(x->device) && ty_is_float(x->dtype))
        ty_cuda_expect_weight(x->device, x->rank);
}

static const char *const roles[] = {"plain", "parameter", "buffer", NULL};

static int role(lua_State *L)
{
    const tyl_handle *handle = to_handle(L, 1);
    if (handle && handle->tensor && lua_gettop(L) > 1) {
        handle->tensor->role = (ty_role)luaL_checkoption(L, 2, NULL, roles);
        ty_storage_is_for(handle->tensor->storage,
                          handle->tensor->role == TY_PLAIN ? TY_ACTIVATIONS : TY_WEIGHTS);
        tyl_prepare_device_for(handle->tensor);
    }
    lua_pushstring(L, handle && handle->tensor ? roles[handle->tensor->role] : NULL);
    return 1;
}

static int count_as_optimiser_state(lua_State *L)
{
    ty_storage_is_for(tyl_check_tensor(L, 1)->storage, TY_OPTIMISER_STATE);
    return 0;
}

/* By name, the `length` and `bytes` of a block of each quantised dtype. */
static void push_block_formats(lua_State *L)
{
    lua_newtable(L);
    for (ty_dtype format = TY_Q8_0; format < TY_DTYPE_COUNT; format++) {
        lua_newtable(L);
        push_number(L, ty_traits_of(format)->block_length);
        lua_setfield(L, -2, "length");
        push_number(L, ty_traits_of(format)->block_bytes);
        lua_setfield(L, -2, "bytes");
        lua_setfield(L, -2, ty_dtype_name(format));
    }
}

void tyl_open_tensor(lua_State *L)
{
    push_block_formats(L);
    lua_setfield(L, -2, "block_formats");
    tyl_register(L, (const luaL_Reg[]){{"dtype", dtype},
                                       {"device", device},
                                       {"expose", expose},
                                       {"role", role},
                                       {"count_as_optimiser_state", count_as_optimiser_state},
                                       {"is_freed", is_freed},
                                       {"free_if_temporary", free_if_temporary},
                                       {"same_tensor", same_tensor},
                                       {"refuse_as_self", refuse_as_self},
                                       {NULL, NULL}});
    lua_newtable(L);
    tyl_register(L, (const luaL_Reg[]){{"size", size},
                                       {"stride", stride},
                                       {"dim", dim},
                                       {"numel", numel},
                                       {"storage_offset", storage_offset},
                                       {"element_size", element_size},
                                       {"is_contiguous", is_contiguous},
                                       {"is_floating_point", is_floating_point},
                                       {"is_complex", is_complex},
                                       {"free", free_now},
                                       {NULL, NULL}});
    lua_setfield(L, -2, "tensor_methods");

    lua_getfield(L, LUA_REGISTRYINDEX, TYL_TENSOR_KEY);
    tyl_register(L, (const luaL_Reg[]){{"__gc", release}, {"__eq", equal}, {"__len", length}, {NULL, NULL}});
    lua_pushliteral(L, TYL_TENSOR_KEY);
    lua_setfield(L, -2, "__metatable");
    lua_setfield(L, -2, "tensor_metatable");
}
