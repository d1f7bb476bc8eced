/* The module tycho.native. */
#include "binding.h"

/* Each part has tyl_open_PART, which adds its functions to the module on top of the stack. */
// clang-format off
#define PARTS(X) \
    X(call) \
    X(modes) \
    X(tensor) \
    X(numbers) \
    X(indexing) \
    X(operators) \
    X(autograd) \
    X(devices) \
    X(generators) \
    X(recordings) \
    X(logging) \
    X(terminal) \
    X(observing) \
    X(reports) \
    X(files) \
    X(csv) \
    X(tokenizers) \
    X(images) \
    X(protobuf) \
    X(tracing) \
    X(exchange) \
    X(loading) \
    X(workers) \
    X(signals) \
    X(dist) \
    X(on_demand) \
    X(user_kernels) \
    X(transforms) \
    /* one part a line */
// clang-format on

#define DECLARE(part) void tyl_open_##part(lua_State *L);
#define OPEN(part) tyl_open_##part(L);
PARTS(DECLARE)

/* These move data between tensors and the outside, which a recording has none of and could not repeat. */
static const char *const need_values[] = {
    "read_file",    "append_to_file", "decode_file", "read_tensor",      "tensor_in_bytes",
    "inflate",      "write_file",     "open_csv",    "load_transformed", "decode_image",
    "encode_image", "start_upload",   "upload_rows", "decode_onnx"};

static int call_unless_recording(lua_State *L)
{
    if (ty_this_thread()->recorder)
        return tyl_error(
            L, "cannot load or save inside a compiled function; do that outside, and pass the tensors");
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    return lua_gettop(L);
}

int luaopen_tycho_native(lua_State *L)
{
    lua_newtable(L);
    PARTS(OPEN)
    for (int i = 0; i < TY_COUNT(need_values); i++) {
        lua_getfield(L, -1, need_values[i]);
        if (!lua_isnil(L, -1))
            lua_pushcclosure(L, call_unless_recording, 1);
        lua_setfield(L, -2, need_values[i]);
    }
    lua_pushliteral(L, TY_VERSION);
    lua_setfield(L, -2, "version");
    return 1;
}
