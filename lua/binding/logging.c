/* The core's log channels, for tycho.logging. Each function takes the channel's name first. */
#include "binding.h"

#include "base/log.h"

static ty_log_level check_level(lua_State *L)
{
    return (ty_log_level)luaL_checkoption(L, 2, NULL, ty_log_level_names);
}

static int log_enabled(lua_State *L)
{
    lua_pushboolean(L, ty_log_enabled(luaL_checkstring(L, 1), check_level(L)));
    return 1;
}

static int log_write(lua_State *L)
{
    ty_log_write(luaL_checkstring(L, 1), check_level(L), luaL_checkstring(L, 3));
    return 0;
}

/* channel, level, stderr, file: nil leaves a setting as it is, and a file of false is none. */
static int log_configure(lua_State *L)
{
    const char *channel = luaL_checkstring(L, 1);
    lua_settop(L, 4);
    ty_log_level level = lua_isnil(L, 2) ? TY_LOG_OFF : check_level(L);
    const char *path = lua_tostring(L, 4);
    tyl_call call = tyl_enter(L);
    if (!lua_isnil(L, 4))
        ty_log_set_file(channel, path);
    if (!lua_isnil(L, 3) && !ty_failure())
        ty_log_set_stderr(channel, lua_toboolean(L, 3));
    if (!lua_isnil(L, 2) && !ty_failure())
        ty_log_set_threshold(channel, level);
    tyl_leave(L, &call);
    return 0;
}

void tyl_open_logging(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"log_enabled", log_enabled},
        {"log_write", log_write},
        {"log_configure", log_configure},
        {NULL, NULL},
    };
    tyl_register(L, functions);
}
