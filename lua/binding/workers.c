/* Worker threads, for data.Loader and ty.Worker. */
#include "io.h"

#include "device/collector.h"
#include "io/staging.h"
#include "io/workers.h"

#include <dlfcn.h>
#include <lualib.h>
#include <string.h>

#define WORKERS "tycho.Workers"

int luaopen_tycho_native(lua_State *L);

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

/* serve(errand, start) runs the job with the function that `start`, threads.set_up, makes of the setup. */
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

/* An answer that starts with a zero byte holds the address of a C function. */
typedef struct {
    char zero;
    lua_CFunction function;
} c_answer;

/* Gives what threads.find_module gave in the state that started this worker. */
static int ask_owner(lua_State *L)
{
    const ty_payload *answer = ty_worker_ask(luaL_checkstring(L, 1));
    if (!answer)
        return luaL_error(L, "the worker is stopping");
    if (answer->bytes[0])
        return push_payload(L, answer);
    c_answer found;
    memcpy(&found, answer->bytes, sizeof found);
    lua_pushcfunction(L, found.function);
    return 1;
}

/* A new state searches as its owner does: the setup begins with that one's paths and the names in its
 * package.preload. For those names, and what is not on the paths, it asks. This may be how it finds Tycho. */
static const char bootstrap[] =
    "local errand, setup, ask_owner, open_native = ...\n"
    "if setup then\n"
    "  local function search_owner(name)\n"
    "    local found, tensors = ask_owner(name)\n"
    "    if tensors then found = assert(loadstring(found))(tensors) end\n"
    "    return found\n"
    "  end\n"
    "  local preloaded\n"
    "  package.path, package.cpath, preloaded = setup:match('^(%Z*)%z(%Z*)%z(%Z*)')\n"
    "  package.preload['tycho.native'] = open_native\n"
    "  for name in preloaded:gmatch('[^\\n]+') do\n"
    "    package.preload[name] = package.preload[name] or function() return search_owner(name)(name) end\n"
    "  end\n"
    "  table.insert(package.loaders, search_owner)\n"
    "end\n"
    "return require('tycho.native').serve(errand, require('tycho.workers.threads').set_up)";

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
    if (is_new) {
        lua_pushlstring(L, asked->setup->bytes, asked->setup->length);
        lua_pushcfunction(L, ask_owner);
        lua_pushcfunction(L, luaopen_tycho_native);
    }
    lua_call(L, is_new ? 4 : 1, 0);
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
    luaL_argcheck(L, !ty_workers_are_parents(handle->workers), 1, "the workers are the parent process's");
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

/* start_lua_workers(count, uses_all_cores, bytes, tensors) */
static int start_lua_workers(lua_State *L)
{
    static const ty_worker_kind kinds[] = {{work_in_lua, close_state}, {work_in_lua, close_state, true}};
    return tyl_start_workers(L, &kinds[lua_toboolean(L, 2)], luaL_checkint(L, 1), 3);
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

/* The state that opened a C module unloads it as it closes, perhaps before its workers have ended. */
static void keep_loaded(lua_CFunction function)
{
    Dl_info library;
    if (dladdr((void *)(uintptr_t)function, &library))
        dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

static void answer_question(lua_State *L, ty_workers *workers, const char *name)
{
    lua_settop(L, 2);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "tycho.workers.threads");
    lua_call(L, 1, 1);
    lua_getfield(L, 3, "find_module");
    lua_pushstring(L, name);
    lua_call(L, 1, 2);
    c_answer found = {0, lua_tocfunction(L, 4)};
    if (found.function)
        keep_loaded(found.function);
    contents given = found.function ? (contents){(const char *)&found, sizeof found} : check_contents(L, 4);
    ty_payload answer = {0};
    tyl_call call = tyl_enter(L);
    fill_payload(&answer, given, NULL);
    if (!ty_failure())
        ty_workers_answer(workers, &answer);
    ty_payload_clear(&answer);
    tyl_leave(L, &call);
}

/* workers:wait(seconds) gives whether the oldest job is done. It returns early once it has answered a worker.
 */
static int wait_for_job(lua_State *L)
{
    ty_workers *workers = check_pool(L)->workers;
    bool is_done = ty_workers_wait(workers, luaL_checknumber(L, 2));
    const char *question = ty_workers_question(workers);
    if (question)
        answer_question(L, workers, question);
    lua_pushboolean(L, is_done);
    return 1;
}

/* workers:take(device?) gives the bytes and tensors of the oldest job, which must be done. */
static int take(lua_State *L)
{
    pool *handle = check_pool(L);
    ty_device *device = tyl_check_device(L, 2, NULL);
    luaL_argcheck(L, ty_workers_wait(handle->workers, 0), 1, "no job is done");
    ty_payload result = {0};
    ty_payload_clear(&handle->taken);
    tyl_call call = tyl_enter(L);
    if (!ty_workers_take(handle->workers, &result))
        ty_payload_set_bytes(&handle->taken, result.bytes ? result.bytes : "", result.length);
    for (int i = 0; i < result.count; i++) {
        ty_collect_on_receipt(result.tensors[i]->device, result.tensors[i]->storage->bytes);
        ty_payload_add(&handle->taken, tyl_send(result.tensors[i], device));
    }
    ty_payload_clear(&result);
    tyl_leave(L, &call);
    int pushed = push_payload(L, &handle->taken);
    ty_payload_clear(&handle->taken);
    return pushed;
}

static int is_parents(lua_State *L)
{
    const pool *handle = luaL_checkudata(L, 1, WORKERS);
    lua_pushboolean(L, handle->workers && ty_workers_are_parents(handle->workers));
    return 1;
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

void tyl_open_workers(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"serve", serve},
        {"worker_is_stopping", worker_is_stopping},
        {"start_lua_workers", start_lua_workers},
        {NULL, NULL},
    };
    static const luaL_Reg methods[] = {
        {"submit", submit}, {"wait", wait_for_job}, {"take", take}, {"is_parents", is_parents},
        {"stop", stop},     {"__gc", stop},         {NULL, NULL}};
    tyl_register(L, functions);
    tyl_register_type(L, WORKERS, methods);
}
