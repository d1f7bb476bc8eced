/* What data.Loader needs: seeding by sample, uploads, and worker threads. */
#include "io.h"

#include "device/collector.h"
#include "io/staging.h"
#include "io/workers.h"

#include <lualib.h>
#include <string.h>

#define WORKERS "tycho.Workers"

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

/* x on its way to `device`, or as it is for NULL. */
static ty_tensor *send(ty_tensor *x, ty_device *device)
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
    return tyl_return(L, &call, ty_tensor_value(send(x, device)));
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
                      ty_tensor_value(send(ty_stage_rows(x, positions + first, count, device), device)));
}

/* ---- Payloads: a string and a list of tensors ---- */

/* Reading these can raise an error, so it comes before the stay in the core that fills a payload. */
typedef struct {
    const char *bytes;
    size_t length;
    ty_tensor **tensors;
    int count;
} contents;

static contents check_contents(lua_State *L, int index)
{
    contents given = {0};
    given.bytes = luaL_checklstring(L, index, &given.length);
    if (lua_istable(L, index + 1))
        given.tensors = tyl_check_tensors(L, index + 1, &given.count);
    return given;
}

/* Each tensor crosses as a view of its own, which nothing else changes, staged for `device` if there is one.
 */
static void fill_payload(ty_payload *payload, contents given, ty_device *device)
{
    ty_payload_set_bytes(payload, given.bytes, given.length);
    for (int i = 0; i < given.count; i++) {
        ty_tensor *own = ty_detach(given.tensors[i]);
        ty_payload_add(payload, device ? ty_stage(own, device) : own);
    }
}

static int push_payload(lua_State *L, const ty_payload *payload)
{
    lua_pushlstring(L, payload->bytes, payload->length);
    lua_createtable(L, payload->count, 0);
    for (int i = 0; i < payload->count; i++) {
        tyl_push_tensor(L, payload->tensors[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 2;
}

/* ---- Workers that run Lua ---- */

typedef struct {
    const ty_payload *setup, *job;
    ty_payload *result;
} errand;

/* serve(errand, start) runs the job with the function that `start`, tycho.data.worker, makes of the setup. */
static int serve(lua_State *L)
{
    const errand *asked = lua_touserdata(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, WORKERS ".run");
    if (lua_isnil(L, 3)) {
        lua_pushvalue(L, 2);
        lua_call(L, push_payload(L, asked->setup), 1);
        lua_pushvalue(L, -1);
        lua_setfield(L, LUA_REGISTRYINDEX, WORKERS ".run");
    }
    lua_call(L, push_payload(L, asked->job), 3);
    ty_device *device = tyl_check_device(L, lua_gettop(L), ty_cpu());

    contents made = check_contents(L, lua_gettop(L) - 2);
    tyl_call call = tyl_enter(L);
    fill_payload(asked->result, made, device);
    tyl_leave(L, &call);
    return 0;
}

/* A setup begins with the module paths of the state that sent it, each ended by a zero byte. */
static const char bootstrap[] =
    "local errand, setup = ...\n"
    "if setup then package.path, package.cpath = setup:match('^(%Z*)%z(%Z*)') end\n"
    "return require('tycho.native').serve(errand, require('tycho.data.worker'))";

static int run_errand(lua_State *L)
{
    const errand *asked = lua_touserdata(L, 1);
    lua_getglobal(L, "package");
    bool is_new = lua_isnil(L, -1);
    if (is_new)
        luaL_openlibs(L);
    if (luaL_loadbuffer(L, bootstrap, sizeof bootstrap - 1, "=worker"))
        return lua_error(L);
    lua_pushvalue(L, 1);
    if (is_new)
        lua_pushlstring(L, asked->setup->bytes, asked->setup->length);
    lua_call(L, 1 + is_new, 0);
    return 0;
}

static ty_status work_in_lua(const ty_payload *setup, void **own, const ty_payload *job, ty_payload *result)
{
    if (!*own)
        *own = luaL_newstate();
    lua_State *L = *own;
    if (!L)
        return ty_fail(TY_ERR_MEMORY, "out of memory for a worker's Lua state");
    if (!lua_cpcall(L, run_errand, &(errand){setup, job, result}))
        return TY_OK;
    ty_clear_failure();
    const char *message = lua_tostring(L, -1);
    ty_status status = ty_fail(TY_ERR_ARGUMENT, "%s", message ? message : "a worker failed");
    lua_settop(L, 0);
    return status;
}

static void close_state(void *L)
{
    lua_close(L);
}

static int worker_is_stopping(lua_State *L)
{
    lua_pushboolean(L, ty_worker_is_stopping());
    return 1;
}

/* ---- The handle of a pool ---- */

typedef struct {
    ty_workers *workers;
    ty_payload taken; /* held here while it is pushed, which can fail */
} pool;

static pool *check_pool(lua_State *L)
{
    pool *handle = luaL_checkudata(L, 1, WORKERS);
    luaL_argcheck(L, handle->workers, 1, "the workers have stopped");
    return handle;
}

int tyl_start_workers(lua_State *L, const ty_worker_kind *kind, int count, int setup_index)
{
    contents given = check_contents(L, setup_index);
    pool *handle = lua_newuserdata(L, sizeof *handle);
    *handle = (pool){0};
    luaL_getmetatable(L, WORKERS);
    lua_setmetatable(L, -2);

    ty_payload setup = {0};
    tyl_call call = tyl_enter(L);
    fill_payload(&setup, given, NULL);
    if (!ty_failure())
        ty_workers_start(kind, &setup, count, &handle->workers);
    ty_payload_clear(&setup);
    tyl_leave(L, &call);
    return 1;
}

/* start_lua_workers(count, bytes, tensors) */
static int start_lua_workers(lua_State *L)
{
    static const ty_worker_kind kind = {work_in_lua, close_state};
    return tyl_start_workers(L, &kind, luaL_checkint(L, 1), 2);
}

/* workers:submit(bytes, tensors?) */
static int submit(lua_State *L)
{
    pool *handle = check_pool(L);
    contents given = check_contents(L, 2);
    ty_payload job = {0};
    tyl_call call = tyl_enter(L);
    fill_payload(&job, given, NULL);
    if (!ty_failure())
        ty_workers_submit(handle->workers, &job);
    ty_payload_clear(&job);
    tyl_leave(L, &call);
    return 0;
}

/* workers:take(seconds, device?) gives the oldest job's bytes and tensors, or nothing if it is not done yet.
 */
static int take(lua_State *L)
{
    pool *handle = check_pool(L);
    ty_device *device = tyl_check_device(L, 3, NULL);
    if (!ty_workers_wait(handle->workers, luaL_checknumber(L, 2)))
        return 0;
    ty_payload result = {0};
    ty_payload_clear(&handle->taken);
    tyl_call call = tyl_enter(L);
    if (!ty_workers_take(handle->workers, &result))
        ty_payload_set_bytes(&handle->taken, result.bytes ? result.bytes : "", result.length);
    for (int i = 0; i < result.count; i++) {
        ty_collect_on_receipt(result.tensors[i]->device, result.tensors[i]->storage->bytes);
        ty_payload_add(&handle->taken, send(result.tensors[i], device));
    }
    ty_payload_clear(&result);
    tyl_leave(L, &call);
    int pushed = push_payload(L, &handle->taken);
    ty_payload_clear(&handle->taken);
    return pushed;
}

static int stop(lua_State *L)
{
    pool *handle = luaL_checkudata(L, 1, WORKERS);
    if (handle->workers)
        ty_workers_stop(handle->workers);
    handle->workers = NULL;
    ty_payload_clear(&handle->taken);
    return 0;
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
        {"serve", serve},
        {"worker_is_stopping", worker_is_stopping},
        {"start_lua_workers", start_lua_workers},
        {NULL, NULL},
    };
    static const luaL_Reg methods[] = {
        {"submit", submit}, {"take", take}, {"stop", stop}, {"__gc", stop}, {NULL, NULL}};
    tyl_register(L, functions);
    tyl_register_type(L, WORKERS, methods);
}
