/* A C program with a model written in Lua: it embeds LuaJIT, and passes the model arrays of its own.
 *
 *     cc host.c $(pkg-config --cflags --libs luajit) -lm -o host && ./host --help */
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* A script returns a table of two functions. Each takes two arrays of floats and their length. */
static const char built_in_script[] =
    "local ffi, ty = require('ffi'), require('tycho')\n"
    "local nn, device = ty.nn, ty.best_device()\n"
    "ty.manual_seed(1)\n"
    "local model = nn.Sequential(\n"
    "  nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)\n"
    "):to(device)\n"
    "\n"
    "local function column(floats, count)\n"
    "  local x = ty.empty(count, 1)\n"
    "  ffi.copy(x:data_ptr(), floats, 4 * count)\n"
    "  return x:to(device)\n"
    "end\n"
    "\n"
    "local function fit(inputs, targets, count)\n"
    "  local x, y = column(inputs, count), column(targets, count)\n"
    "  local optimizer = ty.optim.Adam(model:parameters())\n"
    "  for step = 0, 999 do\n"
    "    optimizer.lr = 0.01 * (1 - step / 1000)\n"
    "    optimizer:zero_grad()\n"
    "    nn.functional.mse_loss(model(x), y):backward()\n"
    "    optimizer:step()\n"
    "  end\n"
    "end\n"
    "\n"
    "local function predict(inputs, outputs, count)\n"
    "  local y = ty.no_grad(model, column(inputs, count)):to('cpu'):contiguous()\n"
    "  ffi.copy(outputs, y:data_ptr(), 4 * count)\n"
    "end\n"
    "\n"
    "return { fit = fit, predict = predict }\n";

/* Calls a function of the table on top of the stack. After a failure, the message is on top instead. */
static bool call_model(lua_State *L, const char *name, float *x, float *y, int count)
{
    lua_getfield(L, -1, name);
    lua_pushlightuserdata(L, x);
    lua_pushlightuserdata(L, y);
    lua_pushinteger(L, count);
    return lua_pcall(L, 3, 0, 0) == 0;
}

static bool load_model(lua_State *L, const char *path)
{
    int status = path ? luaL_loadfile(L, path)
                      : luaL_loadbuffer(L, built_in_script, strlen(built_in_script), "=model");
    if (status || lua_pcall(L, 0, 1, 0))
        return false;
    if (lua_istable(L, -1))
        return true;
    lua_pushliteral(L, "the script must return a table with the functions fit and predict");
    return false;
}

static bool learn_sine(lua_State *L)
{
    enum { SAMPLES = 100, QUESTIONS = 5 };
    float x[SAMPLES], y[SAMPLES], questions[QUESTIONS] = {-2.5F, -1, 0.25F, 1.5F, 2.75F},
                                  answers[QUESTIONS] = {0};
    for (int i = 0; i < SAMPLES; i++) {
        x[i] = 6.0F * (float)i / (SAMPLES - 1) - 3;
        y[i] = sinf(x[i]);
    }
    if (!call_model(L, "fit", x, y, SAMPLES) || !call_model(L, "predict", questions, answers, QUESTIONS))
        return false;
    for (int i = 0; i < QUESTIONS; i++)
        printf("sin(%5.2f) is %6.3f; the model says %6.3f\n", questions[i], sinf(questions[i]), answers[i]);
    return true;
}

int main(int argc, char **argv)
{
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        puts("Usage: host [SCRIPT]\n\nHas a Lua model learn the sine: the script's, or else a built-in one.");
        return strcmp(argv[1], "--help") != 0 && strcmp(argv[1], "-h") != 0;
    }
    lua_State *L = luaL_newstate();
    if (!L)
        return 1;
    luaL_openlibs(L);
    bool ok = load_model(L, argv[1]) && learn_sine(L);
    if (!ok)
        fprintf(stderr, "%s\n", lua_isstring(L, -1) ? lua_tostring(L, -1) : "the script failed");
    lua_close(L);
    return !ok;
}
