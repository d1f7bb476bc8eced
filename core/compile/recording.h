/* A recorded function: its graph, and all that ties the graph to the tensors around it.
 *
 *     ty_start_recording(arguments -> proxies), the function runs, ty_stop_recording(its results),
 *     the host drops its temporaries, ty_finish_recording, ty_allocate_recording, ty_call_recording;
 *     then for each later call: ty_recording_fits, ty_call_recording. */
#ifndef TY_COMPILE_RECORDING_H
#define TY_COMPILE_RECORDING_H

#include "autograd/tape.h"
#include "graph/replay.h"

#define TY_MAX_RECORDED_TENSORS 4096 /* arguments, and results */

typedef struct ty_recording ty_recording;

/* Becomes the thread's recorder. The proxies, one for each argument, are in the pool. NULL on failure. */
ty_recording *ty_start_recording(ty_tensor *const *arguments, int count, ty_tensor **proxies);
/* Guards a tensor that the function can reach, as it is now. */
void ty_watch_tensor(ty_recording *recording, ty_tensor *x);
/* `will_replay` is false if the host knows that only the first call will be made. */
ty_status ty_stop_recording(ty_recording *recording, ty_tensor *const *results, int count, bool will_replay);
/* Whether the function's own results, with their history, are to be used and not those of the call. Such a
 * recording cannot be replayed. */
bool ty_recording_keeps_tape(const ty_recording *recording);
/* Other recordings of the function. They never run at the same time, and so take turns in one arena. */
typedef struct {
    ty_recording *const *all, *const *donors; /* the latter may give their compiled graphs away */
    int count, donor_count;
} ty_siblings;

/* Whatever the function made and is still alive now gets its values from the first call. If a donor recorded
 * the same tasks, its compiled graph is taken from it and its position is returned; else -1. */
int ty_finish_recording(ty_recording *recording, bool sizes_vary, const ty_siblings *siblings);
/* May be tried again, once there is more memory. */
ty_status ty_allocate_recording(ty_recording *recording);
void ty_free_recording(ty_recording *recording);

/* Whether a call with these arguments would record the same. If not, `why` (which may be NULL) says what
 * differs. */
bool ty_recording_fits(ty_recording *recording, ty_tensor *const *arguments, int count, ty_phrase *why);
/* Whether it holds memory that a tensor has since given up, and so cannot fit again. */
bool ty_recording_is_stale(const ty_recording *recording);
/* Whether its backward pass went into history from before the call, and so cannot be replayed. */
bool ty_recording_is_single_use(const ty_recording *recording);
/* A rough figure for the seconds of the host's time that a replay leaves to spare, against eager calls. */
double ty_recording_gain(const ty_recording *recording);
/* Whether kernels that are built for its very sizes would be faster. */
bool ty_recording_is_general(const ty_recording *recording);
/* Roughly the memory that it takes, apart from its arena. */
size_t ty_recording_bytes(const ty_recording *recording);
/* Those of the captured tensors, and their gradients, that it keeps alive and none of the others does. */
size_t ty_captured_bytes(const ty_recording *recording, ty_recording *const *others, int count);
/* Needs the same arguments as the last ty_recording_fits, or ty_start_recording. Returns a list, in the pool.
 */
ty_value ty_call_recording(ty_recording *recording, ty_tensor *const *arguments);
void ty_explain_recording(const ty_recording *recording, ty_text *text);

#endif
