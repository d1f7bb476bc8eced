#include "cuda/library.h"

#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "cuda/search_path.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The driver comes with the system; copies elsewhere are stubs for linking. */
static const ty_folders *folders_for(const ty_cuda_library *library)
{
    return library->is_driver ? ty_chosen_cuda_folders() : ty_all_cuda_folders();
}

typedef struct {
    char path[PATH_MAX];
    bool in_folder; /* else it is a bare name, left to the system's loader */
    struct stat facts;
    int cuda;
} candidate;

/* Steps through the files to try, best first. `cursor` starts at 0. */
static bool next_candidate(const ty_cuda_library *library, int *cursor, candidate *out)
{
    const ty_folders *folders = folders_for(library);
    const int files = TY_COUNT(library->files);
    while (*cursor < (folders->count + 1) * files) {
        int folder = *cursor / files, file = *cursor % files;
        ++*cursor;
        if (!library->files[file].name)
            continue;
        out->cuda = library->files[file].cuda;
        out->in_folder = folder < folders->count;
        snprintf(out->path, sizeof out->path, "%s%s%s", out->in_folder ? folders->folder[folder] : "",
                 out->in_folder ? "/" : "", library->files[file].name);
        if (!out->in_folder || stat(out->path, &out->facts) == 0)
            return true;
    }
    return false;
}

/* With no driver at all, a library can still be asked its version or made to compile. */
static bool driver_supports(int cuda)
{
    return !ty_driver_library.loaded || cuda <= ty_driver_library.version.major;
}

static bool suits_driver(int cuda, const char *path, ty_text *refused)
{
    if (!driver_supports(cuda) && strchr(path, '/'))
        ty_append(refused, "; %s needs a driver for CUDA %d", path, cuda);
    return driver_supports(cuda);
}

static bool is_older(ty_cuda_version a, ty_cuda_version b)
{
    return a.major != b.major   ? a.major < b.major
           : a.minor != b.minor ? a.minor < b.minor
                                : a.patch < b.patch;
}

static bool bind_symbols(ty_cuda_library *library, void *handle, const char *path, ty_text *refused)
{
    char *slot = library->table;
    for (const char *names = library->symbols; *names; slot += sizeof(void *)) {
        char name[128];
        int length = (int)strcspn(names, " ");
        snprintf(name, sizeof name, "%.*s", length, names);
        names += length + 1;
        void *address = dlsym(handle, name);
        if (!address) {
            ty_append(refused, "; %s lacks %s", path, name);
            return false;
        }
        memcpy(slot, (const void *)&address, sizeof address);
    }
    return true;
}

static bool is_recent_enough(ty_cuda_library *library, const char *path, ty_text *refused)
{
    ty_cuda_version found = library->version = library->read_version();
    if (is_older(found, library->oldest))
        ty_append(refused, "; %s is version %d.%d.%d", path, found.major, found.minor, found.patch);
    return !is_older(found, library->oldest);
}

static bool try_file(ty_cuda_library *library, const candidate *file, ty_text *refused)
{
    if (!suits_driver(file->cuda, file->path, refused))
        return false;
    void *handle = dlopen(file->path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) {
        if (file->in_folder)
            ty_append(refused, "; %s", dlerror());
        return false;
    }
    struct link_map *map = NULL;
    const char *path = dlinfo(handle, RTLD_DI_LINKMAP, (void *)&map) == 0 ? map->l_name : file->path;
    if ((library->read_cuda && !suits_driver(library->read_cuda(path), path, refused)) ||
        !bind_symbols(library, handle, path, refused) || !is_recent_enough(library, path, refused)) {
        dlclose(handle);
        return false;
    }
    library->path = strdup(path);
    ty_log(TY_LOG_INFO, "%s %d.%d.%d from %s", library->title, library->version.major, library->version.minor,
           library->version.patch, path);
    return true;
}

/* Names a folder of another major version's file too, since that is the usual surprise. */
static void note_other_versions(const ty_cuda_library *library, ty_text *found)
{
    const ty_folders *folders = folders_for(library);
    const char *name = library->files[0].name, *dot = strrchr(name, '.');
    int wanted = (int)strtol(dot + 1, NULL, 10);
    for (int i = 0; i < folders->count; i++)
        for (int major = TY_MAX(wanted - 3, 1); major <= wanted + 3; major++) {
            char path[PATH_MAX];
            struct stat facts;
            snprintf(path, sizeof path, "%s/%.*s.%d", folders->folder[i], (int)(dot - name), name, major);
            if (stat(path, &facts) == 0 && !(found->data && strstr(found->data, path)))
                ty_append(found, "; %s is another major version", path);
        }
}

static ty_status explain_absence(const ty_cuda_library *library, ty_text *refused)
{
    const ty_folders *folders = folders_for(library);
    const char *second = library->files[1].name;
    ty_text places = {0};
    note_other_versions(library, refused);
    for (int i = 0; i < folders->count; i++)
        ty_append(&places, "%s, ", folders->folder[i]);
    ty_note_failure(
        TY_ERR_LIBRARY,
        "cannot load %s: wanted %s%s%s, version %d.%d or later, and found %s. To fix it: %s, or name its "
        "folder in TYCHO_CUDA_PATH. Looked in %sthe system's library path",
        library->title, library->files[0].name, second ? " or " : "", second ? second : "",
        library->oldest.major, library->oldest.minor, refused->length ? refused->data + 2 : "none",
        library->remedy, places.length ? places.data : "");
    free(places.data);
    return TY_ERR_LIBRARY;
}

static ty_status search(ty_cuda_library *library)
{
    ty_text refused = {0};
    candidate file;
    bool found = false;
    for (int cursor = 0; !found && next_candidate(library, &cursor, &file);)
        found = try_file(library, &file, &refused);
    ty_status status = found ? TY_OK : explain_absence(library, &refused);
    free(refused.data);
    if (found && library->prepare)
        library->prepare(library);
    library->loaded = found;
    return status;
}

ty_status ty_cuda_load(ty_cuda_library *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (atomic_load_explicit(&library->loaded, memory_order_acquire))
        return TY_OK;
    pthread_mutex_lock(&lock);
    ty_status status = library->loaded ? TY_OK : search(library);
    pthread_mutex_unlock(&lock);
    return status;
}

uint64_t ty_cuda_library_stamp(const ty_cuda_library *library)
{
    candidate file;
    for (int cursor = 0; next_candidate(library, &cursor, &file);)
        if (file.in_folder && driver_supports(file.cuda))
            return ty_hash(file.path, strlen(file.path), (uint64_t)file.facts.st_size);
    return 0;
}
