#include "cuda/cache.h"

#include "base/hash.h"
#include "base/log.h"

#include <fts.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT "tycho cache 1\n"
#define MOST_BYTES (INT64_C(1) << 30)
#define WRITES_BETWEEN_PRUNINGS 1024

/* A file is this header, the data, and the key in full, so that a clash of names is only a miss. */
typedef struct {
    char format[16];
    uint64_t data_size, key_size, checksum;
} header;

static char folder[PATH_MAX - 256];

static void find_folder(void)
{
    static const char *const places[][2] = {
        {"TYCHO_CACHE", ""}, {"XDG_CACHE_HOME", "/tycho"}, {"HOME", "/.cache/tycho"}};
    for (int i = 0; i < TY_COUNT(places) && !*folder; i++) {
        const char *base = getenv(places[i][0]);
        if (base && *base &&
            snprintf(folder, sizeof folder, "%s%s", base, places[i][1]) >= (int)sizeof folder)
            *folder = '\0';
    }
}

const char *ty_cache_folder(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_folder);
    return *folder ? folder : NULL;
}

static bool path_of(const ty_cache_key *key, char path[PATH_MAX])
{
    if (!ty_cache_folder())
        return false;
    const char *model = ty_gpu_of(key->device)->model;
    snprintf(path, PATH_MAX, "%s/%s/%08" PRIx32 "-%016" PRIx64, folder, key->kind,
             (uint32_t)ty_hash(model, strlen(model), 0), ty_hash(key->bytes, key->length, 0));
    return true;
}

static char *read_entry(FILE *file, const ty_cache_key *key, size_t *size)
{
    header head;
    struct stat facts;
    if (fstat(fileno(file), &facts) || fread(&head, sizeof head, 1, file) != 1)
        return NULL;
    size_t rest = (size_t)facts.st_size - sizeof head;
    if (strncmp(head.format, FORMAT, sizeof head.format) != 0 || head.key_size != key->length ||
        rest < key->length || head.data_size != rest - key->length)
        return NULL;
    char *data = malloc(rest + 1);
    if (data && fread(data, 1, rest, file) == rest &&
        memcmp(data + head.data_size, key->bytes, key->length) == 0 &&
        ty_hash(data, head.data_size, 0) == head.checksum) {
        data[head.data_size] = '\0';
        *size = head.data_size;
        return data;
    }
    free(data);
    return NULL;
}

void *ty_cache_read(const ty_cache_key *key, size_t *size)
{
    char path[PATH_MAX];
    FILE *file = path_of(key, path) ? fopen(path, "rbe") : NULL;
    if (!file)
        return NULL;
    char *data = read_entry(file, key, size);
    fclose(file);
    return data;
}

bool ty_write_atomically(const char *path, const struct iovec *parts, int count)
{
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    for (char *slash = strchr(draft + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(draft, 0700);
        *slash = '/';
    }
    int file = mkstemp(draft);
    if (file < 0)
        return false;
    size_t total = 0;
    for (int i = 0; i < count; i++)
        total += parts[i].iov_len;
    bool whole = writev(file, parts, count) == (ssize_t)total;
    bool done = close(file) == 0 && whole && rename(draft, path) == 0;
    if (!done)
        unlink(draft);
    return done;
}

/* ---- Pruning ---- */

typedef struct {
    char *path;
    int64_t bytes;
    time_t used;
} listed;

/* The folder may be one that the user keeps other things in: only entries and their drafts are ours. */
static bool is_entry(const FTSENT *file)
{
    static const char digits[] = "0123456789abcdef";
    const char *name = file->fts_name;
    return file->fts_info == FTS_F && file->fts_level == 2 && strspn(name, digits) == 8 && name[8] == '-' &&
           strspn(name + 9, digits) == 16 && (!name[25] || (name[25] == '.' && strlen(name + 26) == 6));
}

static int oldest_first(const void *a, const void *b)
{
    time_t first = ((const listed *)a)->used, second = ((const listed *)b)->used;
    return (first > second) - (first < second);
}

static int list_entries(listed **entries)
{
    int count = 0, capacity = 0;
    FTS *walk = fts_open((char *[]){folder, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    for (FTSENT *file; walk && (file = fts_read(walk));) {
        const struct stat *facts = file->fts_statp;
        if (file->fts_info == FTS_D && file->fts_level == 2)
            fts_set(walk, file, FTS_SKIP);
        else if (is_entry(file) && ty_grow((void *)entries, count, &capacity, sizeof **entries))
            (*entries)[count++] =
                (listed){strdup(file->fts_path), facts->st_size, TY_MAX(facts->st_atime, facts->st_mtime)};
    }
    if (walk)
        fts_close(walk);
    return count;
}

/* Past the limit, removes the entries that have gone unread the longest until a quarter of it is free. */
static void prune(void)
{
    ty_status pending = ty_failure();
    listed *entries = NULL;
    int count = list_entries(&entries);
    int64_t total = 0;
    for (int i = 0; i < count; i++)
        total += entries[i].bytes;
    int64_t excess = total > MOST_BYTES ? total - MOST_BYTES / 4 * 3 : 0;
    if (excess)
        qsort(entries, (size_t)count, sizeof *entries, oldest_first);
    for (int i = 0; i < count; i++) {
        if (excess > 0 && entries[i].path && unlink(entries[i].path) == 0)
            excess -= entries[i].bytes;
        free(entries[i].path);
    }
    free(entries);
    ty_this_thread()->status = pending;
}

void ty_cache_write(const ty_cache_key *key, const void *data, size_t size)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    static atomic_uint writes;
    if (ty_cache_folder() && writes++ % WRITES_BETWEEN_PRUNINGS == 0)
        prune();
    char path[PATH_MAX];
    header head = {FORMAT, size, key->length, ty_hash(data, size, 0)};
    struct iovec parts[] = {{&head, sizeof head}, {(void *)data, size}, {(void *)key->bytes, key->length}};
    if (path_of(key, path) && !ty_write_atomically(path, parts, TY_COUNT(parts)) &&
        !atomic_flag_test_and_set(&warned))
        ty_log(
            TY_LOG_WARNING,
            "cannot write to %s, so GPU kernels will be compiled again in every run; name another folder in "
            "TYCHO_CACHE",
            folder);
}
