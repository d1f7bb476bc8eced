/* Files and folders as bytes and names. The formats themselves are read and written in lua/tycho/files. */
#include "io.h"

#include "io/deflate.h"
#include "io/file.h"
#include "io/new_file.h"
#include "io/staging.h"
#include "io/text_input.h"

#include <dirent.h>
#include <errno.h>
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
        tyl_error(L, "the path \"%s\" %s", path,
                  length ? "goes on after a zero byte; to read a file's content, use decode" : "is empty");
    return path;
}

const uint8_t *tyl_check_bytes(lua_State *L, int index, size_t *length)
{
    if (lua_type(L, index) == LUA_TSTRING)
        return (const uint8_t *)lua_tolstring(L, index, length);
    ty_tensor *x = tyl_check_tensor(L, index);
    *length = (size_t)ty_bytes_for(x->dtype, ty_numel(x));
    if (x->storage->batch)
        tyl_error(L, "under vmap a tensor stands for many samples; return it, and save it after the call");
    if (!ty_is_cpu(x->device) || !ty_is_contiguous(&x->view) || (*length && !x->storage->data))
        tyl_error(L, "%s on %s is not contiguous host memory", ty_describe(x).text, x->device->name);
    return ty_view_data(&x->view);
}

/* Raises errno's reason unless `ok`. */
static int check_system(lua_State *L, bool ok, const char *verb, const char *path)
{
    return ok ? 0 : tyl_error(L, "cannot %s %s: %s", verb, path, strerror(errno));
}

static int read_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    int64_t memory = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_read_file(path, memory)));
}

/* decode_file(path, encoding?) gives a byte tensor of UTF-8. */
static int decode_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1), *encoding = luaL_optstring(L, 2, NULL);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_read_text(path, encoding)));
}

/* open_file(path, to_append?) gives a handle, which `free` closes. */
static int open_file(lua_State *L)
{
    const char *path = tyl_check_path(L, 1);
    ty_file_mode mode = lua_toboolean(L, 2) ? TY_FILE_APPEND : TY_FILE_READ;
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_file_handle(path, mode)));
}

static const ty_file *check_file(lua_State *L, int index)
{
    const ty_file *file = ty_file_of(tyl_check_tensor(L, index));
    luaL_argcheck(L, file, index, "not an open file");
    return file;
}

static int map_file(lua_State *L)
{
    const ty_file *file = check_file(L, 1);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_tensor_value(ty_map_file(file)));
}

/* describe_file(handle) gives the size, and a string that changes when the file does. */
static int describe_file(lua_State *L)
{
    const ty_file *file = check_file(L, 1);
    ty_file_facts facts = {0};
    tyl_call call = tyl_enter(L);
    ty_file_describe(file, &facts);
    tyl_leave(L, &call);
    lua_pushnumber(L, (lua_Number)facts.size);
    lua_pushlstring(L, (const char *)&facts, sizeof facts);
    return 2;
}

/* read_tensor(handle, offset, dtype, shape, destination?): on the CPU, in memory that suits an upload. */
static int read_tensor(lua_State *L)
{
    const ty_file *file = check_file(L, 1);
    int64_t offset = tyl_check_whole(L, 2), size[TY_MAX_RANK], order[TY_MAX_RANK];
    ty_dtype dtype = tyl_check_dtype(L, 3, TY_UINT8);
    int rank = tyl_check_sizes(L, 4, size);
    ty_device *destination = tyl_check_device(L, 5, ty_cpu());
    for (int d = 0; d < rank; d++)
        order[d] = rank - d;
    tyl_call call = tyl_enter(L);
    ty_tensor *x = ty_staging_tensor(destination, dtype, size, rank, order);
    if (!ty_failure())
        ty_file_read(file, offset, ty_numel(x) * (int64_t)ty_dtype_size(dtype), ty_view_data(&x->view));
    return tyl_return(L, &call, ty_tensor_value(x));
}

/* read_bytes(handle, offset, length) gives a userdata, for the FFI to look into. */
static int read_bytes(lua_State *L)
{
    const ty_file *file = check_file(L, 1);
    int64_t offset = tyl_check_whole(L, 2), length = tyl_check_whole(L, 3);
    void *bytes = lua_newuserdata(L, (size_t)length);
    tyl_call call = tyl_enter(L);
    ty_file_read(file, offset, length, bytes);
    tyl_leave(L, &call);
    return 1;
}

/* append_to_file(handle, bytes) */
static int append_to_file(lua_State *L)
{
    const ty_file *file = check_file(L, 1);
    size_t length = 0;
    const uint8_t *bytes = tyl_check_bytes(L, 2, &length);
    tyl_call call = tyl_enter(L);
    ty_file_append(file, bytes, length);
    tyl_leave(L, &call);
    return 0;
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

/* crc32(bytes, so_far?, offset?, length?), where the bytes may be an open file. */
static int checksum(lua_State *L)
{
    const ty_tensor *x = tyl_to_tensor(L, 1);
    const ty_file *file = x ? ty_file_of(x) : NULL;
    size_t size = 0;
    const uint8_t *bytes = file ? NULL : tyl_check_bytes(L, 1, &size);
    uint32_t crc = (uint32_t)luaL_optnumber(L, 2, 0);
    size_t offset = (size_t)luaL_optnumber(L, 3, 0), length = (size_t)luaL_optnumber(L, 4, (double)size);
    if (file) {
        tyl_call call = tyl_enter(L);
        ty_file_crc32(file, (int64_t)offset, (int64_t)length, &crc);
        tyl_leave(L, &call);
    } else {
        luaL_argcheck(L, offset <= size && length <= size - offset, 4, "past the end");
        crc = length ? ty_crc32(crc, bytes + offset, length) : crc;
    }
    lua_pushnumber(L, crc);
    return 1;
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

/* sync_file(path or handle) */
static int sync_file(lua_State *L)
{
    const char *path = lua_type(L, 1) == LUA_TSTRING ? tyl_check_path(L, 1) : NULL;
    const ty_file *file = path ? NULL : check_file(L, 1);
    tyl_call call = tyl_enter(L);
    file = path ? ty_file_of(ty_file_handle(path, TY_FILE_APPEND)) : file;
    if (file)
        ty_file_sync(file);
    tyl_leave(L, &call);
    return 0;
}

void tyl_open_files(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"read_file", read_file},
        {"decode_file", decode_file},
        {"map_file", map_file},
        {"open_file", open_file},
        {"describe_file", describe_file},
        {"read_tensor", read_tensor},
        {"read_bytes", read_bytes},
        {"append_to_file", append_to_file},
        {"tensor_in_bytes", tensor_in_bytes},
        {"inflate", inflate_bytes},
        {"crc32", checksum},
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
