#include "cpu/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static bool find(void *handle, const char *name, void *function)
{
    void *address = dlsym(handle, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

bool ty_open_cpu_library(ty_cpu_library *library, const char *const *names)
{
    for (; *names && !library->handle; names++)
        library->handle = dlopen(*names, RTLD_LAZY);
    if (!library->handle)
        (void)snprintf(library->problem, sizeof library->problem, "%s", dlerror());
    else if (find(library->handle, "omp_get_max_threads", &library->get_threads))
        find(library->handle, "omp_set_num_threads", &library->set_threads);
    return library->handle != NULL;
}

bool ty_find_cpu_function(ty_cpu_library *library, const char *name, void *function)
{
    if (library->handle && !find(library->handle, name, function) && !*library->problem)
        (void)snprintf(library->problem, sizeof library->problem, "it has no %s", name);
    return !*library->problem;
}
