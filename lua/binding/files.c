/* Files and folders as bytes and names. The formats themselves are read and written in lua/tycho/files. */
#include "io.h"

#include "io/deflate.h"
#include "io/file.h"
#include "io/text_input.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

const char *tyl_check_path(lua_State *L, int index)
{
    size_t length = 0;
    const char *path = lua_type(L, index) == LUA_TSTRING ? lua_tolstring(L, index, &length) : NULL;
    if (!path)
        tyl_error(L, "a path must be a string, got %s", luaL_typename(L, index));
    else if (length == 0 || strlen(path) != length)
        tyl_error(L, "the path \"%s\" %s", path, length ? "goes on after a zero byte" : "is empty");
    return path;
}

const uint8_t *tyl_check_bytes(lua_State *L, int index, size_t *length)
{
    if (lua_type(L, index) == LUA_TSTRING)
        return (const uint8_t *)lua_tolstring(L, index, length);
    ty_tensor *x = tyl_check_tensor(L, index);
    *length = (size_t)ty_numel(x) * ty_dtype_size(x->dtype);
    if (!ty_is_cpu(x->device) || !ty_is_contiguous(&x->view) || (*length && !x->storage->data))
        tyl_error(L, "%s on %s is not contiguous host memory", ty_describe(x).text, x->device->name);
    return ty_view_data(&x->view);
}

/* Raises errno's reason unless `ok`. */
static int check_system(lua_State *L, bool ok, const char *verb, const char *path)
{
    return ok ? 0 : tyl_error(L, "cannot %s %s: %s", verb, path, strerror(errno));
}

static int map_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_map_file(path)));
}

/* tensor_in_bytes(bytes, offset, dtype, shape) */
static int tensor_in_bytes(lua_State *L)
{
    ty_tensor *bytes = tyl_check_tensor(L, 1);
    int64_t offset = tyl_check_whole(L, 2), size[TY_MAX_RANK];
    ty_dtype dtype = tyl_check_dtype(L, 3, TY_UINT8);
    int rank = tyl_check_sizes(L, 4, size);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_tensor_in_bytes(bytes, offset, dtype, size, rank)));
}

/* inflate(name, packed, is_gzip, size) */
static int inflate_bytes(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    size_t length = 0;
    const uint8_t *packed = tyl_check_bytes(L, 2, &length);
    bool gzip = lua_toboolean(L, 3);
    int64_t size = tyl_check_whole(L, 4);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_inflate(name, packed, length, gzip, size)));
}

/* crc32(bytes, so_far?) */
static int checksum(lua_State *L)
{
    size_t length = 0;
    const uint8_t *bytes = tyl_check_bytes(L, 1, &length);
    lua_pushnumber(L, ty_crc32((uint32_t)luaL_optnumber(L, 2, 0), bytes, length));
    return 1;
}

/* find_bytes(bytes, text, from) gives the offset of the first `text` at or after `from`, or nothing. */
static int find_bytes(lua_State *L)
{
    size_t length = 0, wanted = 0, from = (size_t)tyl_check_whole(L, 3);
    const uint8_t *bytes = tyl_check_bytes(L, 1, &length);
    const char *text = luaL_checklstring(L, 2, &wanted);
    const uint8_t *found = from < length ? memmem(bytes + from, length - from, text, wanted) : NULL;
    if (found)
        lua_pushnumber(L, (lua_Number)(found - bytes));
    return found != NULL;
}

static int is_utf8(lua_State *L)
{
    size_t length = 0;
    const char *text = luaL_checklstring(L, 1, &length);
    lua_pushboolean(L, ty_utf8_prefix(text, length) == length);
    return 1;
}

/* Runs under pcall, with the function that gives the pieces and the file. */
static int write_pieces(lua_State *L)
{
    ty_new_file *file = lua_touserdata(L, 2);
    for (;; lua_pop(L, 1)) {
        lua_pushvalue(L, 1);
        lua_call(L, 0, 1);
        if (lua_isnil(L, -1))
            return 0;
        size_t length = 0;
        const uint8_t *bytes = tyl_check_bytes(L, lua_gettop(L), &length);
        tyl_call call = tyl_enter(L);
        ty_new_file_write(file, bytes, length);
        tyl_leave(L, &call);
    }
}

/* write_file(path, next_piece): atomic and synced. A piece is a string or a tensor, and nil ends them. */
static int write_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    lua_newtable(L);
    tyl_register(L, (const luaL_Reg[]){{"write", write_pieces}, {NULL, NULL}});
    lua_getfield(L, -1, "write");
    lua_pushvalue(L, 2);
    ty_new_file *file = lua_newuserdata(L, sizeof *file);
    lua_pushvalue(L, -1);
    lua_replace(L, 2); /* keeps the file's memory once the call has taken its arguments */

    tyl_call call = tyl_enter(L);
    ty_new_file_open(file, path);
    tyl_leave(L, &call);
    if (lua_pcall(L, 2, 0, 0)) {
        ty_new_file_discard(file);
        return lua_error(L);
    }
    call = tyl_enter(L);
    ty_new_file_commit(file);
    tyl_leave(L, &call);
    return 0;
}

/* "file", "folder" or "other" with links followed, then the size and what identifies it; or nil. */
static int describe_path(lua_State *L)
{
    struct stat facts;
    if (stat(tyl_check_path(L, 1), &facts))
        return 0;
    lua_pushstring(L, S_ISREG(facts.st_mode) ? "file" : S_ISDIR(facts.st_mode) ? "folder" : "other");
    lua_pushnumber(L, (lua_Number)facts.st_size);
    const uint64_t identity[] = {facts.st_dev, facts.st_ino};
    lua_pushlstring(L, (const char *)identity, sizeof identity);
    return 3;
}

/* The names in a folder that do not start with a dot, in no order. */
static int list_folder(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    DIR *folder = opendir(path);
    if (!folder)
        return check_system(L, false, "list", path);
    lua_newtable(L);
    int count = 0;
    for (struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        if (entry->d_name[0] != '.') {
            lua_pushstring(L, entry->d_name);
            lua_rawseti(L, -2, ++count);
        }
    }
    closedir(folder);
    return 1;
}

static int make_folder(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    return check_system(L, mkdir(path, 0777) == 0 || errno == EEXIST, "make the folder", path);
}

static int truncate_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    return check_system(L, truncate(path, (off_t)luaL_checknumber(L, 2)) == 0, "write", path);
}

static int sync_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    int descriptor = open(path, O_WRONLY | O_CLOEXEC);
    bool synced = descriptor >= 0 && fsync(descriptor) == 0;
    if (descriptor >= 0)
        close(descriptor);
    return check_system(L, synced, "write", path);
}

void tyl_open_files(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"map_file", map_file},
        {"tensor_in_bytes", tensor_in_bytes},
        {"inflate", inflate_bytes},
        {"crc32", checksum},
        {"find_bytes", find_bytes},
        {"is_utf8", is_utf8},
        {"write_file", write_file},
        {"describe_path", describe_path},
        {"list_folder", list_folder},
        {"make_folder", make_folder},
        {"truncate_file", truncate_file},
        {"sync_file", sync_file},
        {NULL, NULL},
    };
    tyl_register(L, functions);
}
