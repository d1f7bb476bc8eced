/* Random generators. Where one is expected, nil is the thread's default. */
#include "binding.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GENERATOR_KEY "tycho.Generator"
#define STATE_PREFIX "tycho-random-1:"

ty_generator *tyl_to_generator(lua_State *L, int index)
{
    return luaL_testudata(L, index, GENERATOR_KEY);
}

static ty_generator *check_generator(lua_State *L)
{
    ty_generator *generator = lua_isnoneornil(L, 1) ? &ty_this_thread()->generator : tyl_to_generator(L, 1);
    if (!generator)
        tyl_error(L, "expected a generator, got %s", luaL_typename(L, 1));
    return generator;
}

static int new_generator(lua_State *L)
{
    ty_generator *generator = lua_newuserdata(L, sizeof *generator);
    *generator = (ty_generator){0};
    luaL_setmetatable(L, GENERATOR_KEY);
    return 1;
}

static int seed(lua_State *L)
{
    ty_generator *generator = check_generator(L);
    ty_value number = TY_DEFAULT;
    if (lua_gettop(L) > 1) {
        bool is_number = tyl_to_number(L, 2, &number);
        number = ty_unsigned_zero(number);
        if (!is_number || number.kind != TY_INTEGER)
            return tyl_error(L, "a seed must be an integer, got %s",
                             lua_isstring(L, 2) ? lua_tostring(L, 2) : luaL_typename(L, 2));
        *generator = (ty_generator){.seed = (uint64_t)number.integer};
    }
    tyl_push_number(L, ty_integer_value((int64_t)generator->seed));
    return 1;
}

static int get_state(lua_State *L)
{
    const ty_generator *generator = check_generator(L);
    char text[64];
    snprintf(text, sizeof text, STATE_PREFIX "%016" PRIx64 ":%016" PRIx64, generator->seed,
             generator->counter);
    lua_pushstring(L, text);
    return 1;
}

static int set_state(lua_State *L)
{
    static const char digits[] = "0123456789abcdef";
    ty_generator *generator = check_generator(L);
    const char *text = lua_type(L, 2) == LUA_TSTRING ? lua_tostring(L, 2) : "";
    const char *numbers =
        strncmp(text, STATE_PREFIX, strlen(STATE_PREFIX)) == 0 ? text + strlen(STATE_PREFIX) : "";
    if (strlen(numbers) != 33 || strspn(numbers, digits) != 16 || numbers[16] != ':' ||
        strspn(numbers + 17, digits) != 16)
        return tyl_error(L, "this is not a generator's state, as get_state gives it");
    *generator = (ty_generator){strtoull(numbers, NULL, 16), strtoull(numbers + 17, NULL, 16)};
    return 0;
}

void tyl_open_generators(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"new_generator", new_generator},
                                       {"seed", seed},
                                       {"get_random_state", get_state},
                                       {"set_random_state", set_state},
                                       {NULL, NULL}});
    luaL_newmetatable(L, GENERATOR_KEY);
    lua_pushliteral(L, GENERATOR_KEY);
    lua_setfield(L, -2, "__metatable");
    lua_setfield(L, -2, "generator_metatable");
}
