/* What data.Loader needs: seeding by sample, and uploads. */
#include "io.h"

#include "io/staging.h"

#include <string.h>

typedef struct {
    ty_generator generator;
    int max_threads;
} sampling_state;

/* Returns what leave_sampling restores. Samples are made on one core, so that sums round as in a worker. */
static int enter_sampling(lua_State *L)
{
    ty_thread *thread = ty_this_thread();
    sampling_state outer = {thread->generator, thread->max_threads};
    lua_pushlstring(L, (const char *)&outer, sizeof outer);
    thread->max_threads = 1;
    return 1;
}

static int leave_sampling(lua_State *L)
{
    size_t length = 0;
    const char *saved = luaL_checklstring(L, 1, &length);
    sampling_state outer;
    luaL_argcheck(L, length == sizeof outer, 1, "not from enter_sampling");
    memcpy(&outer, saved, sizeof outer);
    ty_this_thread()->generator = outer.generator;
    ty_this_thread()->max_threads = outer.max_threads;
    return 0;
}

/* seed_sample(seed, epoch, place) seeds the default generator, and returns a seed for math.random. */
static int seed_sample(lua_State *L)
{
    uint64_t seed =
        ty_sample_seed((uint64_t)tyl_check_whole(L, 1), tyl_check_whole(L, 2), tyl_check_whole(L, 3));
    ty_this_thread()->generator = (ty_generator){.seed = seed};
    lua_pushnumber(L, (lua_Number)(ty_mix(~seed) >> 11));
    return 1;
}

ty_tensor *tyl_send(ty_tensor *x, ty_device *device)
{
    if (!device || x->device == device)
        return x;
    return ty_is_cpu(x->device) ? ty_start_upload(x, device) : TY_OP("to", x, device);
}

static int start_upload(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    ty_device *device = tyl_check_device(L, 2, NULL);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(tyl_send(x, device)));
}

static int finish_uploads(lua_State *L)
{
    ty_device *device = tyl_check_device(L, 1, ty_cpu());
    tyl_call call = tyl_enter(L);
    if (!ty_is_cpu(device))
        ty_finish_uploads(device);
    tyl_leave(L, &call);
    return 0;
}

/* upload_rows(x, positions, first, count, device?): the rows of x at `count` positions from the `first`. */
static int upload_rows(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    size_t length = 0;
    const int64_t *positions = (const void *)tyl_check_bytes(L, 2, &length);
    int64_t first = tyl_check_whole(L, 3) - 1, count = tyl_check_whole(L, 4);
    luaL_argcheck(L, first >= 0 && count >= 0 && first + count <= (int64_t)(length / 8), 4, "too many");
    ty_device *device = tyl_check_device(L, 5, ty_cpu());
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call,
                      ty_tensor_value(tyl_send(ty_stage_rows(x, positions + first, count, device), device)));
}

void tyl_open_loading(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"enter_sampling", enter_sampling},
        {"leave_sampling", leave_sampling},
        {"seed_sample", seed_sample},
        {"start_upload", start_upload},
        {"finish_uploads", finish_uploads},
        {"upload_rows", upload_rows},
        {NULL, NULL},
    };
    tyl_register(L, functions);
}
