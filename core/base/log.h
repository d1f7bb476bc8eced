/* The core's messages, and its clock. */
#ifndef TY_BASE_LOG_H
#define TY_BASE_LOG_H

#include "base/status.h"

typedef enum { TY_LOG_DEBUG, TY_LOG_INFO, TY_LOG_WARNING, TY_LOG_ERROR } ty_log_level;

/* Warnings and errors go to standard error; TYCHO_LOG=debug or info lowers the threshold. */
void ty_log(ty_log_level level, const char *format, ...) TY_PRINTF(2, 3);

/* Seconds on a monotonic clock. */
double ty_now(void);

#endif
