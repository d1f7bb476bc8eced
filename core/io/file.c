#include "io/file.h"

#include "base/log.h"
#include "io/deflate.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

struct ty_file {
    int descriptor; /* -1 past the process's share of descriptors: each use then opens the file again */
    ty_file_mode mode;
    dev_t device;
    ino_t inode;
    char *real_path; /* only without a descriptor */
    char path[];
};

static atomic_int held_descriptors;

ty_status ty_fail_on_file(const char *verb, const char *path)
{
    return ty_fail(TY_ERR_FILE, "cannot %s %s: %s", verb, path, strerror(errno));
}

static ty_status fail_on(const ty_file *file)
{
    return ty_fail_on_file(file->mode == TY_FILE_READ ? "read" : "write", file->path);
}

/* ---- Descriptors ---- */

/* Without O_NONBLOCK, opening a named pipe to read would wait for a writer. */
static int open_flags(ty_file_mode mode)
{
    return O_CLOEXEC | (mode == TY_FILE_READ ? O_RDONLY | O_NONBLOCK : O_WRONLY | O_APPEND);
}

void ty_collect_if_doubled(const atomic_int *held, int *after_collection)
{
    enum { ALLOWANCE = 16 };
    *after_collection = TY_MIN(*after_collection, *held);
    ty_collector collector = ty_this_thread()->collector;
    if (*held >= 2 * *after_collection + ALLOWANCE && collector.collect) {
        collector.collect(collector.context, false);
        *after_collection = *held;
    }
}

/* A data set may have more shards than a process has descriptors, and the program needs some too. */
static bool may_hold_descriptor(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) || (rlim_t)held_descriptors < limit.rlim_cur / 4;
}

static ty_status identify(ty_file *file)
{
    struct stat facts = {0};
    if (file->descriptor < 0 || fstat(file->descriptor, &facts))
        return fail_on(file);
    if (file->mode == TY_FILE_READ && !S_ISREG(facts.st_mode))
        return ty_fail(TY_ERR_FILE, "cannot read %s: it is %s, not a file", file->path,
                       S_ISDIR(facts.st_mode) ? "a folder" : "a pipe or device");
    file->device = facts.st_dev;
    file->inode = facts.st_ino;
    file->real_path = S_ISREG(facts.st_mode) && !may_hold_descriptor() ? realpath(file->path, NULL) : NULL;
    if (file->real_path) {
        close(file->descriptor);
        file->descriptor = -1;
        held_descriptors--;
    }
    return TY_OK;
}

ty_status ty_file_open(const char *path, ty_file_mode mode, ty_file **out)
{
    static _Thread_local int after_collection;
    ty_collect_if_doubled(&held_descriptors, &after_collection);
    size_t length = strlen(path) + 1;
    ty_file *file = *out = ty_calloc(1, sizeof *file + length);
    if (!file)
        return TY_ERR_MEMORY;
    memcpy(file->path, path, length);
    file->mode = mode;
    file->descriptor = open(path, open_flags(mode) | (mode == TY_FILE_APPEND ? O_CREAT : 0), 0666);
    held_descriptors += file->descriptor >= 0;
    ty_status status = identify(file);
    if (status) {
        ty_file_close(file);
        *out = NULL;
    }
    return status;
}

void ty_file_close(ty_file *file)
{
    if (!file)
        return;
    if (file->descriptor >= 0) {
        close(file->descriptor);
        held_descriptors--;
    }
    free(file->real_path);
    free(file);
}

static ty_status begin_use(const ty_file *file, int *descriptor)
{
    *descriptor = file->real_path ? open(file->real_path, open_flags(file->mode)) : file->descriptor;
    if (*descriptor < 0)
        return fail_on(file);
    struct stat facts;
    if (!file->real_path ||
        (!fstat(*descriptor, &facts) && facts.st_dev == file->device && facts.st_ino == file->inode))
        return TY_OK;
    close(*descriptor);
    return ty_fail(TY_ERR_FILE, "%s: another file has taken its place since it was opened", file->path);
}

/* Fails with `error`, a value of errno, unless that is 0. */
static ty_status end_use(const ty_file *file, int descriptor, int error)
{
    if (file->real_path)
        close(descriptor);
    if (error == ENODATA)
        return ty_fail(TY_ERR_FILE, "%s: truncated since it was opened", file->path);
    errno = error;
    return error ? fail_on(file) : TY_OK;
}

ty_status ty_file_describe(const ty_file *file, ty_file_facts *facts)
{
    int descriptor = -1;
    TY_TRY(begin_use(file, &descriptor));
    struct stat now = {0};
    int error = fstat(descriptor, &now) ? errno : 0;
    *facts = (ty_file_facts){now.st_size, now.st_mtim.tv_sec % INT32_MAX * 1000000000 + now.st_mtim.tv_nsec};
    return end_use(file, descriptor, error);
}

ty_status ty_file_check_unchanged(const ty_file *file, const ty_file_facts *facts)
{
    ty_file_facts now;
    TY_TRY(ty_file_describe(file, &now));
    if (now.size != facts->size || now.modified != facts->modified)
        return ty_fail(TY_ERR_FILE, "%s: another program changed it while it was being read", file->path);
    return TY_OK;
}

/* ---- Reading ---- */

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, SMALL_PIECE = 128 << 10 };

#ifndef MADV_POPULATE_WRITE /* a package built with old headers may still run on a new kernel */
#define MADV_POPULATE_WRITE 23
#endif

#define NANOSECONDS_A_BYTE 0.3

typedef struct {
    int descriptor;
    int64_t offset, length;
    char *to;
    int64_t piece, lead; /* pieces start `lead` bytes before `to`, so that no two threads share a page */
    uint32_t *crcs;      /* of each piece */
    atomic_int error;
} reading;

static void read_fully(reading *job, char *to, int64_t first, int64_t end)
{
    while (first < end && !job->error) {
        ssize_t got = pread(job->descriptor, to, (size_t)(end - first), job->offset + first);
        if (got > 0)
            to += got, first += got;
        else if (got == 0 || errno != EINTR)
            job->error = got ? errno : ENODATA;
    }
}

/* One call for the pages of new memory costs much less than a fault on each, which the read would take. */
static void populate(char *first, int64_t length)
{
    int64_t lead = (int64_t)((uintptr_t)first % (uintptr_t)sysconf(_SC_PAGESIZE)); /* Arm's may be larger */
    if (length >= 16 * PAGE)
        madvise(first - lead, (size_t)(lead + length), MADV_POPULATE_WRITE);
}

static void read_pieces(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    reading *job = context;
    for (int64_t i = first; i < end; i++) {
        int64_t start = TY_MAX(i * job->piece - job->lead, 0);
        int64_t stop = TY_MIN((i + 1) * job->piece - job->lead, job->length);
        populate(job->to + start, stop - start);
        read_fully(job, job->to + start, start, stop);
    }
}

ty_status ty_file_read(const ty_file *file, int64_t offset, int64_t length, void *to)
{
    reading job = {.offset = offset, .length = length, .to = to};
    TY_TRY(begin_use(file, &job.descriptor));
    job.piece = length >= HUGE_PAGE ? HUGE_PAGE : SMALL_PIECE;
    job.lead = (int64_t)((uintptr_t)to % (length >= HUGE_PAGE ? HUGE_PAGE : PAGE));
    ty_parallel_for((job.lead + length + job.piece - 1) / job.piece, (double)job.piece * NANOSECONDS_A_BYTE,
                    read_pieces, &job);
    return end_use(file, job.descriptor, job.error);
}

static void check_pieces(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    reading *job = context;
    char buffer[32 << 10];
    for (int64_t i = first; i < end; i++) {
        int64_t stop = TY_MIN((i + 1) * job->piece, job->length);
        for (int64_t at = i * job->piece; at < stop && !job->error; at += (int64_t)sizeof buffer) {
            int64_t count = TY_MIN(stop - at, (int64_t)sizeof buffer);
            read_fully(job, buffer, at, at + count);
            job->crcs[i] = ty_crc32(job->crcs[i], buffer, job->error ? 0 : (size_t)count);
        }
    }
}

ty_status ty_file_crc32(const ty_file *file, int64_t offset, int64_t length, uint32_t *crc)
{
    enum { MAX_PIECES = 256 };
    uint32_t crcs[MAX_PIECES] = {0};
    reading job = {.offset = offset, .length = length, .crcs = crcs};
    TY_TRY(begin_use(file, &job.descriptor));
    job.piece = TY_MAX(length / MAX_PIECES + 1, SMALL_PIECE);
    int64_t count = (length + job.piece - 1) / job.piece;
    ty_parallel_for(count, (double)job.piece * NANOSECONDS_A_BYTE, check_pieces, &job);
    for (int64_t i = 0; i < count; i++)
        *crc = ty_join_crc32(*crc, crcs[i], TY_MIN(job.piece, length - i * job.piece));
    return end_use(file, job.descriptor, job.error);
}

ty_tensor *ty_read_file(const char *path, int64_t limit)
{
    ty_file *file = NULL;
    ty_file_facts before = {0};
    if (!ty_file_open(path, TY_FILE_READ, &file) && !ty_file_describe(file, &before) && before.size > limit)
        ty_note_failure(TY_ERR_FILE, "%s: too large: it has %s, and the limit is %s", path,
                        ty_format_bytes((size_t)before.size).text, ty_format_bytes((size_t)limit).text);
    ty_tensor *bytes = ty_empty(ty_cpu(), TY_UINT8, &before.size, 1);
    if (!ty_failure() && !ty_file_read(file, 0, before.size, ty_view_data(&bytes->view)))
        ty_file_check_unchanged(file, &before);
    ty_file_close(file);
    return ty_failure() ? ty_placeholder() : bytes;
}

/* ---- Appending ---- */

ty_status ty_file_append(const ty_file *file, const void *bytes, size_t length)
{
    int descriptor = -1;
    TY_TRY(begin_use(file, &descriptor));
    return end_use(file, descriptor, ty_append_whole(descriptor, bytes, length));
}

ty_status ty_file_sync(const ty_file *file)
{
    int descriptor = -1;
    TY_TRY(begin_use(file, &descriptor));
    struct stat facts;
    bool is_gone = !fstat(descriptor, &facts) && S_ISREG(facts.st_mode) && facts.st_nlink == 0;
    /* EINVAL is from a pipe or terminal, which has no disk. */
    TY_TRY(end_use(file, descriptor, fsync(descriptor) && errno != EINVAL ? errno : 0));
    return is_gone ? ty_fail(TY_ERR_FILE, "%s: removed or replaced while it was being written", file->path)
                   : TY_OK;
}

/* ---- Tensors over what something else owns ---- */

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

static void close_handle(void *file)
{
    ty_file_close(file);
}

ty_tensor *ty_file_handle(const char *path, ty_file_mode mode)
{
    ty_file *file = NULL;
    if (ty_file_open(path, mode, &file))
        return ty_placeholder();
    return tensor_over(ty_storage_wrap(ty_cpu(), file, 0, close_handle, file), TY_UINT8, &(int64_t){0}, 1);
}

const ty_file *ty_file_of(const ty_tensor *x)
{
    return x->storage->release == close_handle ? x->storage->owner : NULL;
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

ty_tensor *ty_map_file(const ty_file *file)
{
    ty_file_facts facts;
    int descriptor = -1;
    mapping *map = ty_calloc(1, sizeof *map);
    if (map && !ty_file_describe(file, &facts) && !begin_use(file, &descriptor)) {
        map->bytes = (size_t)facts.size;
        map->data =
            mmap(NULL, map->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
        if (!end_use(file, descriptor, map->data == MAP_FAILED ? errno : 0))
            return tensor_over(ty_storage_wrap(ty_cpu(), map->data, map->bytes, unmap, map), TY_UINT8,
                               &facts.size, 1);
    }
    free(map);
    return ty_placeholder();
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
