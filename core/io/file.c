#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

ty_status ty_fail_on_file(const char *verb, const char *path)
{
    return ty_fail(TY_ERR_FILE, "cannot %s %s: %s", verb, path, strerror(errno));
}

ty_status ty_open_file(const char *path, int *descriptor, int64_t *size)
{
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int opened = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (opened < 0)
        return ty_fail_on_file("read", path);
    struct stat facts = {0};
    if (fstat(opened, &facts) || !S_ISREG(facts.st_mode)) {
        close(opened);
        return ty_fail(TY_ERR_FILE, "cannot read %s: it is %s, not a file", path,
                       S_ISDIR(facts.st_mode) ? "a folder" : "a pipe or device");
    }
    *descriptor = opened;
    *size = facts.st_size;
    return TY_OK;
}

/* Takes over the caller's reference to `storage`. */
static ty_tensor *tensor_over(ty_storage *storage, ty_dtype dtype, const int64_t *size, int rank)
{
    if (!storage)
        return ty_placeholder();
    ty_view view = {.storage = storage, .dtype = dtype, .rank = rank};
    memcpy(view.size, size, (size_t)rank * sizeof *size);
    ty_row_major_strides(size, rank, view.stride);
    ty_tensor *x = ty_from_view(&view);
    ty_storage_release(storage);
    return x;
}

typedef struct {
    void *data;
    size_t bytes;
} mapping;

static void unmap(void *owner)
{
    mapping *map = owner;
    munmap(map->data, map->bytes);
    free(map);
}

static ty_tensor *map_descriptor(const char *path, int descriptor, int64_t size)
{
    mapping *map = ty_calloc(1, sizeof *map);
    if (!map)
        return ty_placeholder();
    map->bytes = (size_t)size;
    map->data = mmap(NULL, map->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
    if (map->data == MAP_FAILED) {
        ty_fail_on_file("map", path);
        free(map);
        return ty_placeholder();
    }
    return tensor_over(ty_storage_wrap(ty_cpu(), map->data, map->bytes, unmap, map), TY_UINT8, &size, 1);
}

static ty_tensor *read_descriptor(const char *path, int descriptor, int64_t size)
{
    ty_tensor *bytes = ty_empty(ty_cpu(), TY_UINT8, &size, 1);
    for (int64_t done = 0; done < size && !ty_failure();) {
        ssize_t got = read(descriptor, (char *)ty_view_data(&bytes->view) + done, (size_t)(size - done));
        if (got > 0)
            done += got;
        else if (got == 0)
            ty_note_failure(TY_ERR_FILE, "%s: truncated while it was being read", path);
        else if (errno != EINTR)
            ty_fail_on_file("read", path);
    }
    return ty_failure() ? ty_placeholder() : bytes;
}

ty_tensor *ty_map_file(const char *path)
{
    /* Linux gives a process some 65,000 mappings, and a data set may have more small files than that. */
    enum { LARGEST_READ = 1 << 20 };
    int descriptor = -1;
    int64_t size = 0;
    if (ty_open_file(path, &descriptor, &size))
        return ty_placeholder();
    ty_tensor *bytes = (size > LARGEST_READ ? map_descriptor : read_descriptor)(path, descriptor, size);
    close(descriptor);
    return bytes;
}

ty_tensor *ty_read_file(const char *path, int64_t limit)
{
    int descriptor = -1;
    int64_t size = 0;
    if (ty_open_file(path, &descriptor, &size))
        return ty_placeholder();
    if (size > limit)
        ty_note_failure(TY_ERR_FILE, "%s: too large: it has %s, and the limit is %s", path,
                        ty_format_bytes((size_t)size).text, ty_format_bytes((size_t)limit).text);
    ty_tensor *bytes = read_descriptor(path, descriptor, size);
    close(descriptor);
    return bytes;
}

static void release_parent(void *storage)
{
    ty_storage_release(storage);
}

ty_tensor *ty_tensor_in_bytes(ty_tensor *bytes, int64_t offset, ty_dtype dtype, const int64_t *size, int rank)
{
    if (ty_failure() || ty_check_shape(size, rank))
        return ty_placeholder();
    int64_t count = ty_product(size, rank), width = (int64_t)ty_dtype_size(dtype), held = ty_numel(bytes);
    if (offset < 0 || offset > held || count > (held - offset) / width)
        return ty_refuse(TY_ERR_FILE, "%s%s at byte %" PRId64 " does not fit in %" PRId64 " bytes",
                         ty_dtype_name(dtype), ty_format_shape(size, rank).text, offset, held);
    if (count == 0)
        return ty_empty(ty_cpu(), dtype, size, rank);

    char *first = (char *)ty_view_data(&bytes->view) + offset;
    size_t length = (size_t)(count * width);
    if ((uintptr_t)first % (uintptr_t)width) {
        ty_tensor *copy = ty_empty(ty_cpu(), dtype, size, rank);
        if (!ty_failure())
            memcpy(ty_view_data(&copy->view), first, length);
        return copy;
    }
    ty_storage *parent = ty_storage_retain(bytes->storage);
    return tensor_over(ty_storage_wrap(ty_cpu(), first, length, release_parent, parent), dtype, size, rank);
}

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
        name_temporary(file);
        if (linkat(AT_FDCWD, unnamed, AT_FDCWD, file->temporary, AT_SYMLINK_FOLLOW))
            return false;
    }
    if (rename(file->temporary, file->target))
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
