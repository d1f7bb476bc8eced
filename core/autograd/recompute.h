/* Gradient checkpointing. While a region is open it logs the thread's tasks. When it closes, the tape lets go
 * of the saved tensors that those tasks made, and the first that backward asks for has them all made again
 * from the log.
 *
 * The user's code runs once. So random numbers, modes and all other state are those of that run, and its side
 * effects are not repeated: what it wrote in place is read again from a copy of the old values. */
#ifndef TY_AUTOGRAD_RECOMPUTE_H
#define TY_AUTOGRAD_RECOMPUTE_H

#include "autograd/tape.h"
#include "backend/task.h"

/* A region, counted, inside the thread's present one. It logs while it is the thread's `task_log`. NULL on
 * failure. */
ty_task_log *ty_open_region(void);
/* Frees the saved tensors that can be made again. The region must not be logging any more. */
void ty_close_region(ty_task_log *log);
void ty_release_region(ty_task_log *log);

/* ---- For the tape ---- */

void ty_note_saved(ty_node *node, int index);
/* Gives storage back to a saved tensor that has a `region`. */
ty_status ty_recompute(ty_saved *saved);
/* Such a tensor is no longer needed. */
void ty_leave_region(ty_saved *saved);

#endif
