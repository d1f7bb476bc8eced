/* Devices, their memory, and the settings that all threads share. */
#include "binding.h"

static const char *check_name(lua_State *L, int index, const char *what)
{
    if (lua_type(L, index) != LUA_TSTRING)
        tyl_error(L, "a %s is named by a string, not by a %s", what, luaL_typename(L, index));
    ty_clear_failure();
    return lua_tostring(L, index);
}

static void raise_if(lua_State *L, ty_status status)
{
    ty_clear_failure();
    if (status)
        tyl_error(L, "%s", ty_error_message());
}

ty_device *tyl_check_device(lua_State *L, int index, ty_device *fallback)
{
    if (!lua_isnoneornil(L, index))
        raise_if(L, ty_find_device(check_name(L, index, "device"), &fallback));
    return fallback;
}

ty_dtype tyl_check_dtype(lua_State *L, int index, ty_dtype fallback)
{
    if (!lua_isnoneornil(L, index))
        raise_if(L, ty_find_dtype(check_name(L, index, "dtype"), &fallback));
    return fallback;
}

static int gpu_count(lua_State *L)
{
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_integer_value(ty_gpu_count()));
}

static int open_devices(lua_State *L)
{
    lua_newtable(L);
    for (int slot = 0, count = 0; slot < TY_MAX_DEVICES; slot++)
        if (ty_opened_device(slot)) {
            lua_pushstring(L, ty_opened_device(slot)->name);
            lua_rawseti(L, -2, ++count);
        }
    return 1;
}

static void set_bytes(lua_State *L, const char *key, size_t bytes)
{
    lua_pushnumber(L, (lua_Number)bytes);
    lua_setfield(L, -2, key);
}

static int device_info(lua_State *L)
{
    ty_device *device = tyl_check_device(L, 1, ty_cpu());
    ty_device_facts facts = {{0}};
    tyl_call call = tyl_enter(L);
    device->driver->describe(device, &facts);
    tyl_leave(L, &call);
    lua_newtable(L);
    lua_pushstring(L, device->name);
    lua_setfield(L, -2, "device");
    lua_pushstring(L, facts.model);
    lua_setfield(L, -2, "name");
    set_bytes(L, "free", facts.free_bytes);
    set_bytes(L, "total", facts.total_bytes);
    return 1;
}

static int synchronize(lua_State *L)
{
    ty_device *device = tyl_check_device(L, 1, ty_cpu());
    tyl_call call = tyl_enter(L);
    ty_synchronize(device->name);
    tyl_leave(L, &call);
    return 0;
}

static int memory_stats(lua_State *L)
{
    ty_memory_stats stats = ty_read_memory_stats(tyl_check_device(L, 1, ty_cpu()));
    lua_newtable(L);
    set_bytes(L, "live", stats.live);
    set_bytes(L, "peak", stats.peak);
    set_bytes(L, "cached", stats.cached);
    return 1;
}

static int reset_peak_memory(lua_State *L)
{
    ty_reset_peak_memory(tyl_check_device(L, 1, ty_cpu()));
    return 0;
}

static int empty_cache(lua_State *L)
{
    ty_empty_cache(tyl_check_device(L, 1, ty_cpu()));
    return 0;
}

static int set_memory_limit(lua_State *L)
{
    ty_set_memory_limit(tyl_check_device(L, 1, ty_cpu()), (size_t)ty_real_to_integer(luaL_checknumber(L, 2)));
    return 0;
}

/* Each setting's function gives its value, after changing it if there is an argument. */
static int switch_setting(lua_State *L, atomic_bool *setting)
{
    if (lua_gettop(L) > 0)
        *setting = lua_toboolean(L, 1);
    lua_pushboolean(L, *setting);
    return 1;
}

static int tf32(lua_State *L)
{
    return switch_setting(L, &ty_settings.tf32);
}

static int deterministic(lua_State *L)
{
    return switch_setting(L, &ty_settings.deterministic);
}

static int threads(lua_State *L)
{
    if (lua_gettop(L) > 0)
        ty_settings.threads = (int)luaL_checkinteger(L, 1);
    lua_pushinteger(L, ty_cpu_threads());
    return 1;
}

void tyl_open_devices(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"gpu_count", gpu_count},
                                       {"open_devices", open_devices},
                                       {"device_info", device_info},
                                       {"synchronize", synchronize},
                                       {"memory_stats", memory_stats},
                                       {"reset_peak_memory", reset_peak_memory},
                                       {"empty_cache", empty_cache},
                                       {"set_memory_limit", set_memory_limit},
                                       {"tf32", tf32},
                                       {"deterministic", deterministic},
                                       {"threads", threads},
                                       {NULL, NULL}});
}
