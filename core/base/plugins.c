#include "base/plugins.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

void ty_path_beside_core(const char *file, char *path, size_t size)
{
    static const char inside_core = 0;
    Dl_info core;
    const char *slash = dladdr(&inside_core, &core) ? strrchr(core.dli_fname, '/') : NULL;
    (void)snprintf(path, size, "%.*s%s", slash ? (int)(slash + 1 - core.dli_fname) : 0,
                   slash ? core.dli_fname : "", file);
}
