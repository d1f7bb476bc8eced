/* The module tycho.native. */
#include "binding.h"

/* Each part has tyl_open_PART, which adds its functions to the module on top of the stack. */
// clang-format off
#define PARTS(X) \
    X(call) \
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
    X(images) \
    X(protobuf) \
    X(tracing) \
    X(exchange) \
    X(loading) \
    X(signals) \
    X(dist) \
    /* one part a line */
// clang-format on

#define DECLARE(part) void tyl_open_##part(lua_State *L);
#define OPEN(part) tyl_open_##part(L);
PARTS(DECLARE)

int luaopen_tycho_native(lua_State *L)
{
    lua_newtable(L);
    PARTS(OPEN)
    lua_pushliteral(L, TY_VERSION);
    lua_setfield(L, -2, "version");
    return 1;
}
