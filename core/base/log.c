#include "base/log.h"

#include "base/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CORE_CHANNEL "tycho"
#define APPEND_FLAGS (O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC)

const char *const ty_log_level_names[] = {"debug", "info", "warning", "error", "off", NULL};

typedef struct log_channel {
    struct log_channel *next;
    const char *name;
    bool has_threshold, has_stderr, has_file;
    ty_log_level threshold;
    bool to_stderr;
    char *path; /* absolute. It is opened for each line, so that no channel holds a descriptor */
    bool is_failing;
} log_channel;

static log_channel defaults = {.name = "", .to_stderr = true};
TY_STATIC_LOCK(lock);

/* The defaults, for a channel with no settings of its own. */
static log_channel *find(const char *name)
{
    for (log_channel *channel = defaults.next; channel; channel = channel->next)
        if (strcmp(channel->name, name) == 0)
            return channel;
    return &defaults;
}

/* Takes the lock, unless it returns NULL. */
static log_channel *begin_change(const char *name)
{
    pthread_mutex_lock(&lock);
    log_channel *channel = find(name);
    if (channel != &defaults || !*name)
        return channel;
    size_t length = strlen(name) + 1;
    channel = ty_calloc(1, sizeof *channel + length);
    if (!channel) {
        pthread_mutex_unlock(&lock);
        return NULL;
    }
    channel->name = memcpy(channel + 1, name, length);
    channel->next = defaults.next;
    defaults.next = channel;
    return channel;
}

static ty_log_level threshold_of(const char *name)
{
    const log_channel *channel = find(name);
    if (channel->has_threshold || defaults.has_threshold)
        return (channel->has_threshold ? channel : &defaults)->threshold;
    const char *wanted = getenv("TYCHO_LOG");
    for (int level = 0; wanted && ty_log_level_names[level]; level++)
        if (strcmp(wanted, ty_log_level_names[level]) == 0)
            return (ty_log_level)level;
    return strcmp(name, CORE_CHANNEL) == 0 ? TY_LOG_WARNING : TY_LOG_INFO;
}

bool ty_log_enabled(const char *channel, ty_log_level level)
{
    pthread_mutex_lock(&lock);
    bool enabled = level >= threshold_of(channel);
    pthread_mutex_unlock(&lock);
    return enabled;
}

/* Returns a value of errno, or 0. A line that fits only in part is taken back. */
static int append_line(const char *path, const char *channel, ty_log_level level, const char *message)
{
    char date[32], *line = NULL;
    struct tm parts;
    time_t now = time(NULL);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));
    int length = asprintf(&line, "%s %s %s: %s\n", date, channel, ty_log_level_names[level], message);
    if (length < 0)
        return ENOMEM;
    int descriptor = open(path, APPEND_FLAGS, 0666);
    int error = descriptor < 0 ? errno : ty_append_whole(descriptor, line, (size_t)length);
    if (descriptor >= 0 && close(descriptor) && !error)
        error = errno;
    free(line);
    return error;
}

void ty_log_write(const char *channel, ty_log_level level, const char *message)
{
    pthread_mutex_lock(&lock);
    if (level >= threshold_of(channel)) {
        log_channel *own = find(channel), *filed = own->has_file ? own : &defaults;
        int error = filed->path ? append_line(filed->path, channel, level, message) : 0;
        if (error && !filed->is_failing)
            fprintf(stderr, "tycho error: cannot write the log file %s: %s; its lines come here meanwhile\n",
                    filed->path, strerror(error));
        filed->is_failing = error;
        if (error || (own->has_stderr ? own : &defaults)->to_stderr)
            fprintf(stderr, "%s %s: %s\n", channel, ty_log_level_names[level], message);
    }
    pthread_mutex_unlock(&lock);
}

int ty_append_whole(int descriptor, const void *bytes, size_t length)
{
    int error = 0;
    size_t done = 0;
    while (done < length && !error) {
        ssize_t count = write(descriptor, (const char *)bytes + done, length - done);
        done += (size_t)TY_MAX(count, 0);
        error = count < 0 && errno != EINTR ? errno : 0;
    }
    off_t end = error && done ? lseek(descriptor, 0, SEEK_CUR) : -1;
    return end >= 0 && ftruncate(descriptor, end - (off_t)done) ? errno : error;
}

void ty_log(ty_log_level level, const char *format, ...)
{
    if (!ty_log_enabled(CORE_CHANNEL, level))
        return;
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    ty_log_write(CORE_CHANNEL, level, message);
}

ty_status ty_log_set_threshold(const char *channel, ty_log_level level)
{
    log_channel *own = begin_change(channel);
    if (!own)
        return TY_ERR_MEMORY;
    own->has_threshold = true;
    own->threshold = level;
    pthread_mutex_unlock(&lock);
    return TY_OK;
}

ty_status ty_log_set_stderr(const char *channel, bool wanted)
{
    log_channel *own = begin_change(channel);
    if (!own)
        return TY_ERR_MEMORY;
    own->has_stderr = true;
    own->to_stderr = wanted;
    pthread_mutex_unlock(&lock);
    return TY_OK;
}

/* Makes the file, and gives a path to it that outlasts a change of folder. NULL on failure. */
static char *prepare_file(const char *path)
{
    char folder[PATH_MAX] = "", *absolute = NULL;
    int descriptor = open(path, APPEND_FLAGS, 0666);
    if (descriptor < 0 || close(descriptor) || (*path != '/' && !getcwd(folder, sizeof folder)) ||
        asprintf(&absolute, "%s%s%s", folder, *folder ? "/" : "", path) < 0) {
        ty_note_failure(TY_ERR_FILE, "cannot open the log file %s: %s", path, strerror(errno));
        return NULL;
    }
    return absolute;
}

ty_status ty_log_set_file(const char *channel, const char *path)
{
    char *absolute = path ? prepare_file(path) : NULL;
    log_channel *own = absolute || !path ? begin_change(channel) : NULL;
    if (!own) {
        free(absolute);
        return ty_failure();
    }
    free(own->path);
    own->has_file = true;
    own->path = absolute;
    own->is_failing = false;
    pthread_mutex_unlock(&lock);
    return TY_OK;
}

double ty_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
