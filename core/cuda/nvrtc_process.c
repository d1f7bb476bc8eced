#include "cuda/nvrtc_process.h"

#include "base/plugins.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct child {
    pid_t process;
    int socket;
    struct child *next;
} child;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static child *idle;

/* NULL if it cannot be started. */
static child *start(const char *library, const char *builtins)
{
    char path[PATH_MAX];
    posix_spawn_file_actions_t actions;
    int ends[2];
    ty_path_beside_core("tycho-nvrtc", path, sizeof path);
    if (path[0] != '/' || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return NULL;
    child *started = calloc(1, sizeof *started);
    bool is_running = false;
    if (started && !posix_spawn_file_actions_init(&actions)) {
        const char *arguments[] = {"tycho-nvrtc", library, builtins, NULL};
        is_running = !posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO) &&
                     !posix_spawn(&started->process, path, &actions, NULL, (char *const *)arguments, environ);
        posix_spawn_file_actions_destroy(&actions);
    }
    close(ends[1]);
    if (is_running) {
        started->socket = ends[0];
        return started;
    }
    close(ends[0]);
    free(started);
    return NULL;
}

/* Their statuses are not read, since a host may collect every child itself. */
static void dismiss(child *first)
{
    for (child *c = first; c; c = c->next)
        shutdown(c->socket, SHUT_RDWR);
    for (child *c = first, *next = NULL; c; c = next) {
        next = c->next;
        close(c->socket);
        while (waitpid(c->process, NULL, 0) < 0 && errno == EINTR)
            continue;
        free(c);
    }
}

char *ty_compile_in_child(const char *library, const char *builtins, const char **words, size_t *size)
{
    pthread_mutex_lock(&lock);
    child *c = idle;
    idle = c ? c->next : NULL;
    pthread_mutex_unlock(&lock);
    c = c ? c : start(library, builtins);
    if (!c)
        return NULL;
    bool is_sent = true;
    for (; is_sent && *words; words++)
        is_sent = ty_send_message(c->socket, *words, strlen(*words));
    char *cubin = is_sent && ty_send_message(c->socket, "", 0) ? ty_receive_message(c->socket, size) : NULL;
    if (cubin) {
        pthread_mutex_lock(&lock);
        c->next = idle;
        idle = c;
        pthread_mutex_unlock(&lock);
    } else {
        c->next = NULL;
        dismiss(c);
    }
    return cubin;
}

void ty_dismiss_idle_children(void)
{
    pthread_mutex_lock(&lock);
    child *all = idle;
    idle = NULL;
    pthread_mutex_unlock(&lock);
    dismiss(all);
}
