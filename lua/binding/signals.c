/* Putting off Ctrl-C and SIGTERM until a training loop is at a place where it can save. */
#include "binding.h"

#include "base/log.h"

#include <pthread.h>
#include <signal.h>

static const int deferred[] = {SIGINT, SIGTERM};
static struct sigaction earlier[TY_COUNT(deferred)];
static pthread_mutex_t depth_lock = PTHREAD_MUTEX_INITIALIZER;
static int depth;
static _Atomic double asked_at; /* 0 until a signal comes */

/* `timeout` and job runners send one signal to both the process and its group, so a quick repeat is no second
 * request. */
static void on_signal(int number)
{
    const double echo_seconds = 0.5;
    if (asked_at == 0) {
        asked_at = ty_now();
    } else if (ty_now() - asked_at > echo_seconds) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
}

/* defer_interrupts(true) and defer_interrupts(false) come in pairs, which may nest. */
static int defer_interrupts(lua_State *L)
{
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    bool entering = lua_toboolean(L, 1);
    pthread_mutex_lock(&depth_lock);
    if (entering ? depth++ == 0 : --depth == 0) {
        for (int i = 0; i < TY_COUNT(deferred); i++)
            sigaction(deferred[i], entering ? &action : &earlier[i], entering ? &earlier[i] : NULL);
        if (!entering)
            asked_at = 0;
    }
    pthread_mutex_unlock(&depth_lock);
    return 0;
}

static int interrupted(lua_State *L)
{
    lua_pushboolean(L, asked_at != 0);
    return 1;
}

void tyl_open_signals(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"defer_interrupts", defer_interrupts}, {"interrupted", interrupted}, {NULL, NULL}};
    tyl_register(L, functions);
}
