/* Images and their transforms. In Lua a list of steps is a "recipe": a string that holds the C array. */
#include "io.h"

#include "io/transforms.h"

static const ty_transform *check_recipe(lua_State *L, int index, int *count)
{
    size_t length = 0;
    const ty_transform *steps = (const void *)luaL_checklstring(L, index, &length);
    luaL_argcheck(L, length % sizeof *steps == 0, index, "not a recipe");
    *count = (int)(length / sizeof *steps);
    return steps;
}

/* image_recipe(name, numbers...) */
static int image_recipe(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    ty_transform step = {.count = lua_gettop(L) - 1};
    luaL_argcheck(L, step.count <= TY_MAX_TRANSFORM_ARGS, 2, "too many numbers");
    for (int i = 0; i < step.count; i++)
        step.arg[i] = luaL_checknumber(L, i + 2);
    tyl_call call = tyl_enter(L);
    ty_find_transform(name, &step);
    tyl_leave(L, &call);
    lua_pushlstring(L, (const char *)&step, sizeof step);
    return 1;
}

/* transform_images(x, recipe) */
static int transform_images(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    int count = 0;
    const ty_transform *steps = check_recipe(L, 2, &count);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_apply_transforms(x, steps, count)));
}

/* load_transformed(path, channels, recipe) */
static int load_transformed(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    int channels = luaL_checkint(L, 2), count = 0;
    const ty_transform *steps = check_recipe(L, 3, &count);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_load_transformed(path, channels, steps, count)));
}

/* decode_image(name, channels, dtype, bytes?) reads the file `name` if there are no bytes. */
static int decode_image(lua_State *L)
{
    ty_image_request request = {tyl_check_path(L, 1), luaL_checkint(L, 2), tyl_check_dtype(L, 3, TY_UINT8)};
    size_t length = 0;
    bool from_file = lua_isnoneornil(L, 4);
    const uint8_t *bytes = from_file ? NULL : tyl_check_bytes(L, 4, &length);
    tyl_call call = tyl_enter(L);
    ty_tensor *image = from_file ? ty_load_image(&request) : ty_decode_image(&request, bytes, length);
    return tyl_return(L, &call, ty_tensor_value(image));
}

/* encode_image(pixels, format, quality) */
static int encode_image(lua_State *L)
{
    size_t length = 0;
    tyl_check_bytes(L, 1, &length);
    const ty_tensor *pixels = tyl_check_tensor(L, 1);
    enum { PNG, JPEG, WEBP };
    int format = luaL_checkoption(L, 2, NULL, (const char *const[]){"png", "jpeg", "webp", NULL});
    int quality = luaL_checkint(L, 3);
    tyl_call call = tyl_enter(L);
    ty_tensor *file = format == WEBP   ? ty_encode_webp(pixels, quality)
                      : format == JPEG ? ty_encode_jpeg(pixels, quality)
                                       : ty_encode_png(pixels);
    return tyl_return(L, &call, ty_tensor_value(file));
}

/* start_image_workers(count, recipe, channels, seed, epoch, device?) */
static int start_image_workers(lua_State *L)
{
    ty_image_plan plan = {tyl_check_device(L, 6, ty_cpu()), (uint64_t)tyl_check_whole(L, 4),
                          tyl_check_whole(L, 5), luaL_checkint(L, 3)};
    check_recipe(L, 2, &plan.step_count);
    lua_pushlstring(L, (const char *)&plan, offsetof(ty_image_plan, steps));
    lua_pushvalue(L, 2);
    lua_concat(L, 2);
    return tyl_start_workers(L, &ty_image_worker, luaL_checkint(L, 1), lua_gettop(L));
}

void tyl_open_images(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"image_recipe", image_recipe},
        {"transform_images", transform_images},
        {"load_transformed", load_transformed},
        {"decode_image", decode_image},
        {"encode_image", encode_image},
        {"start_image_workers", start_image_workers},
        {NULL, NULL},
    };
    tyl_register(L, functions);
}
