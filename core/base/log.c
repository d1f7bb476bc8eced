#include "base/log.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CORE_CHANNEL "tycho"

const char *const ty_log_level_names[] = {"debug", "info", "warning", "error", "off", NULL};

typedef struct log_channel {
    struct log_channel *next;
    const char *name;
    bool has_threshold, has_stderr, has_file;
    ty_log_level threshold;
    bool to_stderr;
    FILE *file;
} log_channel;

static log_channel defaults = {.name = "", .to_stderr = true};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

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

static void write_dated(FILE *file, const char *channel, ty_log_level level, const char *message)
{
    char date[32];
    struct tm parts;
    time_t now = time(NULL);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));
    fprintf(file, "%s %s %s: %s\n", date, channel, ty_log_level_names[level], message);
    fflush(file);
}

void ty_log_write(const char *channel, ty_log_level level, const char *message)
{
    pthread_mutex_lock(&lock);
    if (level >= threshold_of(channel)) {
        const log_channel *own = find(channel);
        FILE *file = (own->has_file ? own : &defaults)->file;
        if ((own->has_stderr ? own : &defaults)->to_stderr)
            fprintf(stderr, "%s %s: %s\n", channel, ty_log_level_names[level], message);
        if (file)
            write_dated(file, channel, level, message);
    }
    pthread_mutex_unlock(&lock);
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

ty_status ty_log_set_file(const char *channel, const char *path)
{
    log_channel *own = begin_change(channel);
    if (!own)
        return TY_ERR_MEMORY;
    ty_status status = TY_OK;
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (path && !file) {
        status = ty_fail(TY_ERR_FILE, "cannot open the log file %s: %s", path, strerror(errno));
    } else {
        if (own->file)
            fclose(own->file);
        own->has_file = true;
        own->file = file;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

double ty_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
