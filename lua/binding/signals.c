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
static atomic_int unanswered;   /* that signal, until the program has asked about it */

/* `timeout` and job runners send one signal to both the process and its group, so a quick repeat is no second
 * request. */
static void on_signal(int number)
{
    const double echo_seconds = 0.5;
    if (asked_at == 0) {
        unanswered = number;
        asked_at = ty_now();
    } else if (ty_now() - asked_at > echo_seconds) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
}

#define DEFERRAL_KEY "tycho.Deferral"

/* Signals are put off while any deferral is open. */
static int defer_interrupts(lua_State *L)
{
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    *(bool *)lua_newuserdata(L, sizeof(bool)) = true;
    luaL_setmetatable(L, DEFERRAL_KEY);
    pthread_mutex_lock(&depth_lock);
    for (int i = 0; depth == 0 && i < TY_COUNT(deferred); i++)
        sigaction(deferred[i], &action, &earlier[i]);
    depth++;
    pthread_mutex_unlock(&depth_lock);
    return 1;
}

/* Returns the signal that came, if there was one and this was the last deferral. */
static int end_deferral(lua_State *L)
{
    bool *is_open = luaL_checkudata(L, 1, DEFERRAL_KEY);
    int number = 0;
    pthread_mutex_lock(&depth_lock);
    if (*is_open && --depth == 0) {
        for (int i = 0; i < TY_COUNT(deferred); i++)
            sigaction(deferred[i], &earlier[i], NULL);
        number = atomic_exchange(&unanswered, 0);
        asked_at = 0;
    }
    *is_open = false;
    pthread_mutex_unlock(&depth_lock);
    return number;
}

static int close_deferral(lua_State *L)
{
    end_deferral(L);
    return 0;
}

/* Its coroutine was dropped, and so will never act on a signal that it has not seen. */
static int abandon_deferral(lua_State *L)
{
    int number = end_deferral(L);
    if (number)
        (void)raise(number);
    return 0;
}

static int interrupted(lua_State *L)
{
    bool was_asked = asked_at != 0;
    if (was_asked)
        unanswered = 0;
    lua_pushboolean(L, was_asked);
    return 1;
}

void tyl_open_signals(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"defer_interrupts", defer_interrupts}, {"interrupted", interrupted}, {NULL, NULL}};
    tyl_register(L, functions);
    tyl_register_type(
        L, DEFERRAL_KEY,
        (const luaL_Reg[]){{"close", close_deferral}, {"__gc", abandon_deferral}, {NULL, NULL}});
}
