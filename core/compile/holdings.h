#ifndef TY_COMPILE_HOLDINGS_H
#define TY_COMPILE_HOLDINGS_H

#include "compile/recording.h"

/* Calls `visit` once for each reference that the recording holds to an argument, a guarded tensor or the
 * owner of a gradient. A host's collector needs this to see cycles that run through a recording. */
void ty_each_held_tensor(const ty_recording *recording, void (*visit)(void *context, ty_tensor *),
                         void *context);

#endif
