/* DLPack and foreign memory. Addresses cross as 64-bit integers; tycho/exchange.lua has the pointers. */
#include "state.h"

#include "io/foreign_memory.h"
#include "tycho/exchange.h"

static void *check_address(lua_State *L, int index)
{
    ty_value address = TY_DEFAULT;
    luaL_argcheck(L, tyl_to_number(L, index, &address) && address.kind == TY_INTEGER, index,
                  "not an address");
    return (void *)(uintptr_t)address.integer;
}

static int return_owned(lua_State *L, tyl_call *call, ty_tensor *x)
{
    return tyl_return(L, call, ty_tensor_value(x ? ty_pooled_tensor(x) : NULL));
}

/* to_dlpack(x, versioned) */
static int to_dlpack(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    struct DLManagedTensor *managed = NULL;
    struct DLManagedTensorVersioned *versioned = NULL;
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "to_dlpack";
    if (lua_toboolean(L, 2))
        ty_tensor_to_dlpack_versioned(x, &versioned);
    else
        ty_tensor_to_dlpack(x, &managed);
    return tyl_return(L, &call,
                      ty_integer_value((int64_t)(managed ? (uintptr_t)managed : (uintptr_t)versioned)));
}

/* from_dlpack(address, versioned) */
static int from_dlpack(lua_State *L)
{
    void *managed = check_address(L, 1);
    ty_tensor *x = NULL;
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "from_dlpack";
    if (lua_toboolean(L, 2))
        ty_tensor_from_dlpack_versioned(managed, &x);
    else
        ty_tensor_from_dlpack(managed, &x);
    return return_owned(L, &call, x);
}

static void release_owner(void *owner)
{
    tyl_release_callback(owner);
}

/* A GPU's owner must outlast the queued work, which only the storage's release waits for. */
tyl_callback *tyl_callback_of_storage(const ty_storage *storage)
{
    return storage && storage->release && ty_is_cpu(storage->device)
               ? ty_foreign_owner(storage, release_owner)
               : NULL;
}

/* wrap_memory(address, dtype, shape, strides or nil, device, read_only, owner) */
static int wrap_memory(lua_State *L)
{
    int64_t shape[TY_MAX_RANK], strides[TY_MAX_RANK] = {0};
    ty_memory memory = {.data = check_address(L, 1), .shape = shape, .release = release_owner};
    memory.dtype = tyl_check_dtype(L, 2, TY_NO_DTYPE);
    memory.rank = tyl_check_sizes(L, 3, shape);
    memory.strides = lua_toboolean(L, 4) && tyl_check_sizes(L, 4, strides) ? strides : NULL;
    memory.device = tyl_check_device(L, 5, ty_cpu())->name;
    memory.read_only = lua_toboolean(L, 6);
    memory.owner = tyl_new_callback(L, 7); /* which holds any value, and can be let go on any thread */
    ty_tensor *x = NULL;
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "from_blob";
    if (ty_tensor_wrap(&memory, &x))
        tyl_release_callback(memory.owner);
    return return_owned(L, &call, x);
}

void tyl_open_exchange(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"to_dlpack", to_dlpack},
                                       {"from_dlpack", from_dlpack},
                                       {"wrap_memory", wrap_memory},
                                       {NULL, NULL}});
}
