#include "cuda/nvrtc_process.h"

#include "base/plugins.h"

#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Its status is not read, since a host may collect every child itself. */
static void run(const char **arguments, int input, int output)
{
    char path[PATH_MAX];
    posix_spawn_file_actions_t actions;
    pid_t child;
    ty_path_beside_core("tycho-nvrtc", path, sizeof path);
    if (path[0] != '/' || posix_spawn_file_actions_init(&actions))
        return;
    arguments[0] = "tycho-nvrtc";
    bool is_started = !posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO) &&
                      !posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) &&
                      !posix_spawn(&child, path, &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    while (is_started && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
}

static char *read_cubin(int file, size_t *size)
{
    bool is_whole = pread(file, size, sizeof *size, 0) == sizeof *size &&
                    lseek(file, 0, SEEK_END) == (off_t)(sizeof *size + *size);
    char *cubin = is_whole ? malloc(*size) : NULL;
    if (cubin && pread(file, cubin, *size, sizeof *size) == (ssize_t)*size)
        return cubin;
    free(cubin);
    return NULL;
}

char *ty_compile_in_child(const char *source, const char **arguments, size_t *size)
{
    int input = memfd_create("source", MFD_CLOEXEC), output = memfd_create("cubin", MFD_CLOEXEC);
    size_t bytes = strlen(source) + 1;
    char *cubin = NULL;
    if (input >= 0 && output >= 0 && write(input, source, bytes) == (ssize_t)bytes) {
        run(arguments, input, output);
        cubin = read_cubin(output, size);
    }
    if (input >= 0)
        close(input);
    if (output >= 0)
        close(output);
    return cubin;
}
