#include "cuda/search_path.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static ty_folders chosen, all;

static void add_folder(ty_folders *folders, const char *path)
{
    char *real = realpath(path, NULL);
    bool wanted = real != NULL;
    for (int i = 0; wanted && i < folders->count; i++)
        wanted = strcmp(folders->folder[i], real) != 0;
    if (wanted && ty_grow(&folders->folder, folders->count, &folders->capacity, sizeof real))
        folders->folder[folders->count++] = real;
    else
        free(real);
}

/* `prefix` is taken as it stands, and `pattern` may hold wildcards. */
static void add_matches(ty_folders *folders, const char *prefix, const char *pattern)
{
    char path[2 * PATH_MAX + 128];
    size_t length = 0;
    if (!prefix || !*prefix || strlen(prefix) >= PATH_MAX)
        return;
    for (; *prefix; prefix++) {
        if (strchr("*?[\\", *prefix))
            path[length++] = '\\';
        path[length++] = *prefix;
    }
    snprintf(path + length, sizeof path - length, "/%s", pattern);
    glob_t matches = {0};
    if (glob(path, 0, NULL, &matches) == 0)
        for (size_t i = 0; i < matches.gl_pathc; i++)
            add_folder(folders, matches.gl_pathv[i]);
    globfree(&matches);
}

static void for_each_in(const char *variable, ty_folders *folders, void (*visit)(ty_folders *, const char *))
{
    for (const char *list = getenv(variable); list && *list;) {
        char path[PATH_MAX];
        int length = (int)strcspn(list, ":");
        if (length > 0 && snprintf(path, sizeof path, "%.*s", length, list) < PATH_MAX)
            visit(folders, path);
        list += length + (list[length] == ':');
    }
}

static void add_wheels(ty_folders *folders, const char *prefix)
{
    add_matches(folders, prefix, "lib/python3*/*-packages/nvidia/*/lib");
    add_matches(folders, prefix, "local/lib/python3*/*-packages/nvidia/*/lib");
}

/* The wheels of the python3 in `bin`, and of each interpreter that it is a link to. */
static void add_wheels_of_python(ty_folders *folders, const char *bin)
{
    char python[2 * PATH_MAX], target[PATH_MAX], prefix[2 * PATH_MAX + 4];
    snprintf(python, sizeof python, "%s/python3", bin);
    for (int hop = 0; hop < 8 && access(python, X_OK) == 0; hop++) {
        int folder = (int)(strrchr(python, '/') - python);
        snprintf(prefix, sizeof prefix, "%.*s/..", folder, python);
        add_wheels(folders, prefix);
        ssize_t length = readlink(python, target, sizeof target - 1);
        if (length <= 0)
            return;
        target[length] = '\0';
        size_t kept = target[0] == '/' ? 0 : (size_t)folder + 1;
        snprintf(python + kept, sizeof python - kept, "%s", target);
    }
}

static void find_chosen(void)
{
    for_each_in("TYCHO_CUDA_PATH", &chosen, add_folder);
}

static void find_all(void)
{
    for_each_in("TYCHO_CUDA_PATH", &all, add_folder);
    add_wheels(&all, getenv("VIRTUAL_ENV"));
    for_each_in("PATH", &all, add_wheels_of_python);
    add_matches(&all, getenv("HOME"), ".local/lib/python3*/site-packages/nvidia/*/lib");
    add_matches(&all, getenv("CONDA_PREFIX"), "lib");
    add_matches(&all, getenv("CUDA_HOME"), "lib64");
    add_matches(&all, getenv("CUDA_PATH"), "lib64");
    add_folder(&all, "/usr/local/cuda/lib64");
    add_folder(&all, "/opt/cuda/lib64");
    for_each_in("LD_LIBRARY_PATH", &all, add_folder);
    add_matches(&all, "/usr/lib", "*-linux-gnu");
}

const ty_folders *ty_chosen_cuda_folders(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_chosen);
    return &chosen;
}

const ty_folders *ty_all_cuda_folders(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_all);
    return &all;
}
