/* Numerical libraries that are opened on first use. They run on one thread at a time, inside our shares, so
 * that no second pool competes with ours. */
#ifndef TY_CPU_LIBRARY_H
#define TY_CPU_LIBRARY_H

#include <stdbool.h>

typedef struct {
    void *handle;
    int (*get_threads)(void); /* of its OpenMP runtime, if it has one */
    void (*set_threads)(int);
    char problem[256]; /* why it cannot be used; empty if it can */
} ty_cpu_library;

/* Opens the first of `names`, which end in NULL, that loads. */
bool ty_open_cpu_library(ty_cpu_library *library, const char *const *names);
/* Sets the function pointer at `function`. A missing function becomes the library's problem. */
bool ty_find_cpu_function(ty_cpu_library *library, const char *name, void *function);

/* Calls of the library go between these two. The result of the first is for the second. */
static inline int ty_enter_cpu_library(const ty_cpu_library *library)
{
    if (!library->set_threads)
        return 0;
    int threads = library->get_threads();
    library->set_threads(1);
    return threads;
}

static inline void ty_leave_cpu_library(const ty_cpu_library *library, int threads)
{
    if (threads)
        library->set_threads(threads);
}

#endif
