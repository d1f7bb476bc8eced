/* Messages on named channels, and the clock. Any thread may call these. */
#ifndef TY_BASE_LOG_H
#define TY_BASE_LOG_H

#include "base/status.h"

typedef enum { TY_LOG_DEBUG, TY_LOG_INFO, TY_LOG_WARNING, TY_LOG_ERROR, TY_LOG_OFF } ty_log_level;

/* Indexed by level, and ended by NULL. */
extern const char *const ty_log_level_names[];

/* A message of the core, on the channel "tycho". */
void ty_log(ty_log_level level, const char *format, ...) TY_PRINTF(2, 3);

bool ty_log_enabled(const char *channel, ty_log_level level);
void ty_log_write(const char *channel, ty_log_level level, const char *message);

/* A channel follows the channel "" in whatever was not set for it. At first that means standard error, no
 * file, and the threshold in TYCHO_LOG; without one, warning for the core and info for other channels. */
ty_status ty_log_set_threshold(const char *channel, ty_log_level level);
ty_status ty_log_set_stderr(const char *channel, bool wanted);
/* Appends to `path`, or to no file if it is NULL. Lines that cannot be written go to standard error. */
ty_status ty_log_set_file(const char *channel, const char *path);

/* Appends all of the bytes to a file or, on a full disk, none. Returns a value of errno, or 0. */
int ty_append_whole(int descriptor, const void *bytes, size_t length);

/* Seconds on a monotonic clock. */
double ty_now(void);

#endif
