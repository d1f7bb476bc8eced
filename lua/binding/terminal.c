/* The terminal, the clock and Ctrl-C, for the REPL, timers and progress bars. */
#include "binding.h"

#include "base/log.h"

#include <lualib.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int now(lua_State *L)
{
    lua_pushnumber(L, ty_now());
    return 1;
}

/* The columns and rows of a file that is a terminal, or nothing. */
static int terminal_size(lua_State *L)
{
    FILE *file = *(FILE **)luaL_checkudata(L, 1, LUA_FILEHANDLE);
    struct winsize size;
    if (!file || ioctl(fileno(file), TIOCGWINSZ, &size) != 0)
        return 0;
    lua_pushinteger(L, size.ws_col ? size.ws_col : 80);
    lua_pushinteger(L, size.ws_row ? size.ws_row : 24);
    return 2;
}

static int input_waiting(lua_State *L)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    lua_pushboolean(L, poll(&input, 1, 0) > 0);
    return 1;
}

static lua_State *interruptible;
static volatile sig_atomic_t unanswered;

static void stop(lua_State *L, lua_Debug *frame)
{
    (void)frame;
    lua_sethook(L, NULL, 0, 0);
    unanswered = 0;
    if (isatty(STDERR_FILENO))
        fputc('\n', stderr); /* after the terminal's own ^C */
    tyl_error(L, "interrupted");
}

/* Compiled loops ignore hooks until they call into C, which some never do: so a third Ctrl-C ends all. */
static void on_interrupt(int number)
{
    static const char note[] = "\nStill running. Press Ctrl-C once more to quit.\n";
    if (unanswered++ == 0)
        lua_sethook(interruptible, stop, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    else if (write(STDERR_FILENO, note, sizeof note - 1) != 0)
        signal(number, SIG_DFL);
}

/* While on, Ctrl-C raises an error in the running Lua code. While off, it does nothing. */
static int catch_interrupts(lua_State *L)
{
    bool wanted = lua_toboolean(L, 1);
    struct sigaction action = {.sa_handler = wanted ? on_interrupt : SIG_IGN};
    interruptible = L;
    sigaction(SIGINT, &action, NULL);
    if (unanswered)
        lua_sethook(L, NULL, 0, 0);
    unanswered = 0;
    return 0;
}

void tyl_open_terminal(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"now", now},
        {"terminal_size", terminal_size},
        {"input_waiting", input_waiting},
        {"catch_interrupts", catch_interrupts},
        {NULL, NULL},
    };
    tyl_register(L, functions);
}
