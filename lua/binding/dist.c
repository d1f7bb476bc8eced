/* The job and its collectives. tycho/dist checks the arguments, and that the ranks agree on them. */
#include "binding.h"

#include "dist/collectives.h"

#include <string.h>

/* Gives the rank, the size, the local rank, and whether this was the first call. */
static int join_world(lua_State *L)
{
    bool is_first = !ty_joined_world();
    tyl_call call = tyl_enter(L);
    ty_join_world();
    tyl_leave(L, &call);
    const ty_world *world = ty_joined_world();
    lua_pushinteger(L, world->rank);
    lua_pushinteger(L, world->size);
    lua_pushinteger(L, world->local_rank);
    lua_pushboolean(L, is_first);
    return 4;
}

static int own_gpu(lua_State *L)
{
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_integer_value(ty_own_gpu()));
}

static int push_messages(lua_State *L)
{
    const ty_messages *all = lua_touserdata(L, 1);
    lua_newtable(L);
    for (int rank = 0; rank < ty_joined_world()->size; rank++) {
        lua_pushlstring(L, all->bytes + all->place[rank], (size_t)all->size[rank]);
        lua_rawseti(L, -2, rank + 1);
    }
    return 1;
}

/* Gives a list of every rank's string. */
static int exchange_messages(lua_State *L)
{
    size_t size;
    const char *own = luaL_checklstring(L, 1, &size);
    ty_messages all;
    lua_pushcfunction(L, push_messages);
    lua_pushlightuserdata(L, &all);
    tyl_call call = tyl_enter(L);
    int failed = ty_exchange_messages(own, size, &all) ? 0 : lua_pcall(L, 1, 1, 0);
    tyl_leave(L, &call);
    return failed ? lua_error(L) : 1;
}

/* Loads the GPUs' library, and with `true` gives an address for connect_device. */
static int network_address(lua_State *L)
{
    ty_network_address address = {{0}};
    bool wanted = lua_toboolean(L, 1);
    tyl_call call = tyl_enter(L);
    ty_cuda_network_address(wanted ? &address : NULL);
    tyl_leave(L, &call);
    lua_pushlstring(L, address.bytes, wanted ? sizeof address : 0);
    return 1;
}

static int connect_device(lua_State *L)
{
    ty_device *device = tyl_check_device(L, 1, ty_cpu());
    ty_network_address address;
    size_t size;
    const char *bytes = luaL_checklstring(L, 2, &size);
    luaL_argcheck(L, size == sizeof address, 2, "not an address");
    memcpy(&address, bytes, size);
    tyl_call call = tyl_enter(L);
    ty_connect_device(device, &address);
    tyl_leave(L, &call);
    return 0;
}

/* The arguments are kind, combination, root, a list of sources and a list of destinations. */
static int with_group(lua_State *L, ty_status (*action)(const ty_collective_group *))
{
    static const char *const kinds[] = {"all_reduce", "broadcast", "all_gather", "reduce_scatter", NULL};
    static const char *const combinations[] = {"sum", "product", "max", "min", "avg", NULL};
    lua_settop(L, 5);
    ty_collective_group group = {
        .kind = (ty_collective_kind)luaL_checkoption(L, 1, NULL, kinds),
        .combination = (ty_combination)luaL_checkoption(L, 2, "sum", combinations),
        .root = (int)luaL_optinteger(L, 3, 0),
    };
    int sources = 0;
    group.from = tyl_check_tensors(L, 4, &sources);
    group.to = tyl_check_tensors(L, 5, &group.count);
    luaL_argcheck(L, sources == group.count, 5, "not one for each source");
    tyl_call call = tyl_enter(L);
    action(&group);
    tyl_leave(L, &call);
    return 0;
}

static int start_collectives(lua_State *L)
{
    return with_group(L, ty_start_collectives);
}

static int wait_for_collectives(lua_State *L)
{
    return with_group(L, ty_wait_for_collectives);
}

static int abandon_collectives(lua_State *L)
{
    (void)L;
    ty_abandon_collectives();
    return 0;
}

static int progress_collectives(lua_State *L)
{
    tyl_call call = tyl_enter(L);
    ty_progress_host_network();
    tyl_leave(L, &call);
    return 0;
}

/* The order of a tensor's dimensions in memory, as a string, and whether its elements lie without gaps. */
static int dimension_order(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    int64_t stride[TY_MAX_RANK];
    char order[TY_MAX_RANK];
    size_t length = 0;
    ty_ordered_strides(x->size, x->rank, x->stride, stride);
    for (int d = 0; d < x->rank; d++) {
        char outer = '1';
        for (int e = 0; e < x->rank; e++)
            outer = (char)(outer + (x->size[e] > 1 && stride[e] > stride[d]));
        if (x->size[d] > 1)
            order[length++] = outer;
    }
    lua_pushlstring(L, order, length);
    lua_pushboolean(L, ty_is_dense(&x->view));
    return 2;
}

void tyl_open_dist(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"join_world", join_world},
                                       {"own_gpu", own_gpu},
                                       {"exchange_messages", exchange_messages},
                                       {"network_address", network_address},
                                       {"connect_device", connect_device},
                                       {"start_collectives", start_collectives},
                                       {"wait_for_collectives", wait_for_collectives},
                                       {"abandon_collectives", abandon_collectives},
                                       {"progress_collectives", progress_collectives},
                                       {"dimension_order", dimension_order},
                                       {NULL, NULL}});
}
