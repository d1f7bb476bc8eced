/* Runs a script with the arguments 1 to 4, two at a time, each in a Lua state and a thread of its own, and
 * prints what it returns. */
#include <lauxlib.h>
#include <lualib.h>
#include <pthread.h>
#include <stdio.h>

typedef struct {
    const char *script;
    int number;
    char result[1024];
} job;

static void *run(void *argument)
{
    job *j = argument;
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    if (luaL_loadfile(L, j->script) == 0) {
        lua_pushinteger(L, j->number);
        lua_pcall(L, 1, 1, 0);
    }
    snprintf(j->result, sizeof j->result, "%s", lua_isstring(L, -1) ? lua_tostring(L, -1) : "no text");
    lua_close(L);
    return NULL;
}

int main(int count, char **arguments)
{
    for (int first = 1; count == 2 && first <= 3; first += 2) {
        job jobs[2] = {{arguments[1], first}, {arguments[1], first + 1}};
        pthread_t threads[2];
        for (int i = 0; i < 2; i++)
            if (pthread_create(&threads[i], NULL, run, &jobs[i]))
                return 1;
        for (int i = 0; i < 2; i++) {
            pthread_join(threads[i], NULL);
            puts(jobs[i].result);
        }
    }
    return count != 2;
}
