/* Tensors whose values a Lua function supplies. See backend/on_demand.h. */
#include "binding.h"

#include "backend/on_demand.h"

#include <stdlib.h>

typedef struct {
    ty_supplier supplier;
    tyl_callback *callback;
} lua_supplier;

typedef struct {
    ty_dtype dtype;
    ty_tensor *written, *fetched;
} request;

static int call_supplier(lua_State *L)
{
    request *r = lua_touserdata(L, 2);
    lua_settop(L, 1);
    lua_pushstring(L, r->dtype ? ty_dtype_name(r->dtype) : NULL);
    tyl_push_tensor(L, r->written);
    lua_call(L, 2, 1);
    if (!r->written)
        r->fetched = ty_pooled_tensor(ty_retain(tyl_check_tensor(L, 1)));
    return 0;
}

static ty_tensor *fetch(ty_supplier *supplier, ty_dtype dtype)
{
    request r = {dtype};
    return tyl_call_back(((lua_supplier *)supplier)->callback, call_supplier, &r) ? ty_placeholder()
                                                                                  : r.fetched;
}

static void store(ty_supplier *supplier, ty_tensor *fetched)
{
    tyl_call_back(((lua_supplier *)supplier)->callback, call_supplier, &(request){.written = fetched});
}

static void release(ty_supplier *supplier)
{
    tyl_release_callback(((lua_supplier *)supplier)->callback);
    free(supplier);
}

/* on_demand(shape, dense strides, source, function(dtype or nil, written or nil)) gives a tensor of the
 * source's dtype and device. The function is never collected before that tensor, so it must not lead to it.
 */
static int on_demand(lua_State *L)
{
    const ty_tensor *source = tyl_check_tensor(L, 3);
    ty_view like = {.dtype = source->dtype};
    like.rank = tyl_check_sizes(L, 1, like.size);
    bool fits = tyl_check_sizes(L, 2, like.stride) == like.rank && ty_is_dense(&like);
    luaL_argcheck(L, fits && source->storage && source->storage->data, 2, "not a dense layout");
    tyl_callback *callback = tyl_new_callback(L, 4);
    tyl_call call = tyl_enter(L);
    lua_supplier *supplier = ty_calloc(1, sizeof *supplier);
    if (!supplier) {
        tyl_release_callback(callback);
        return tyl_return(L, &call, TY_DEFAULT);
    }
    *supplier = (lua_supplier){{fetch, store, release}, callback};
    return tyl_return(L, &call, ty_tensor_value(ty_on_demand(&like, source->storage, &supplier->supplier)));
}

static int is_on_demand(lua_State *L)
{
    lua_pushboolean(L, ty_is_on_demand(tyl_check_tensor(L, 1)));
    return 1;
}

/* A number that every write to the tensor's storage raises. */
static int storage_version(lua_State *L)
{
    const ty_storage *storage = tyl_check_tensor(L, 1)->storage;
    lua_pushnumber(L, storage ? (lua_Number)ty_storage_version(storage) : 0);
    return 1;
}

void tyl_open_on_demand(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"on_demand", on_demand},
                                       {"is_on_demand", is_on_demand},
                                       {"storage_version", storage_version},
                                       {NULL, NULL}});
}
