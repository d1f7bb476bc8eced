#include "io/new_file.h"

#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static void name_temporary(ty_new_file *file)
{
    static atomic_int made;
    (void)snprintf(file->temporary, sizeof file->temporary, "%s.%ld-%d.partial", file->target, (long)getpid(),
                   atomic_fetch_add(&made, 1));
    unlink(file->temporary); /* a killed process of the same number may have left one */
}

static int open_folder_of(const char *path, int flags)
{
    char copy[PATH_MAX];
    (void)snprintf(copy, sizeof copy, "%s", path);
    return open(dirname(copy), flags | O_CLOEXEC, 0666);
}

/* Where the system allows, the file has no name until it is whole, so that a kill leaves nothing behind. */
static int open_replacement(ty_new_file *file)
{
    if (!realpath(file->path, file->target))
        (void)snprintf(file->target, sizeof file->target, "%s", file->path);
    int descriptor = access("/proc/self/fd", F_OK) ? -1 : open_folder_of(file->target, O_TMPFILE | O_WRONLY);
    if (descriptor >= 0)
        return descriptor;
    name_temporary(file);
    return open(file->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
}

ty_status ty_new_file_open(ty_new_file *file, const char *path)
{
    *file = (ty_new_file){.path = path};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && errno != ENOENT)
        return ty_fail_on_file("write", path);
    int descriptor =
        exists && !S_ISREG(old.st_mode) ? open(path, O_WRONLY | O_CLOEXEC) : open_replacement(file);
    if (descriptor < 0)
        return ty_fail_on_file("write", path);
    if (exists && S_ISREG(old.st_mode))
        fchmod(descriptor, old.st_mode & 0777);
    file->stream = fdopen(descriptor, "wb");
    if (file->stream)
        return TY_OK;
    ty_status status = ty_fail_on_file("write", path);
    close(descriptor);
    ty_new_file_discard(file);
    return status;
}

ty_status ty_new_file_write(ty_new_file *file, const void *bytes, size_t length)
{
    if (length && fwrite(bytes, 1, length, file->stream) != length)
        return ty_fail_on_file("write", file->path);
    return TY_OK;
}

static bool replace_target(ty_new_file *file)
{
    if (fsync(fileno(file->stream)))
        return false;
    if (!file->temporary[0]) {
        char unnamed[64];
        (void)snprintf(unnamed, sizeof unnamed, "/proc/self/fd/%d", fileno(file->stream));
        if (linkat(AT_FDCWD, unnamed, AT_FDCWD, file->target, AT_SYMLINK_FOLLOW)) { /* as a file is there */
            name_temporary(file);
            if (linkat(AT_FDCWD, unnamed, AT_FDCWD, file->temporary, AT_SYMLINK_FOLLOW))
                return false;
        }
    }
    if (file->temporary[0] && rename(file->temporary, file->target))
        return false;
    file->temporary[0] = '\0';
    int folder = open_folder_of(file->target, O_RDONLY);
    if (folder >= 0) {
        fsync(folder); /* some file systems cannot, and the file is in place either way */
        close(folder);
    }
    return true;
}

ty_status ty_new_file_commit(ty_new_file *file)
{
    bool done = fflush(file->stream) == 0 && (!file->target[0] || replace_target(file));
    ty_status status = done ? TY_OK : ty_fail_on_file("write", file->path);
    ty_new_file_discard(file);
    return status;
}

void ty_new_file_discard(ty_new_file *file)
{
    if (file->stream)
        (void)fclose(file->stream);
    if (file->temporary[0])
        unlink(file->temporary);
    file->stream = NULL;
    file->temporary[0] = '\0';
}
