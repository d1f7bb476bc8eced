#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char *const level_names[] = {"debug", "info", "warning", "error"};

static ty_log_level threshold(void)
{
    const char *wanted = getenv("TYCHO_LOG");
    for (int level = 0; wanted && level < TY_COUNT(level_names); level++)
        if (strcmp(wanted, level_names[level]) == 0)
            return (ty_log_level)level;
    return TY_LOG_WARNING;
}

void ty_log(ty_log_level level, const char *format, ...)
{
    if (level < threshold())
        return;
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "tycho %s: %s\n", level_names[level], message);
}

double ty_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
