/* Running a finished graph again and again: in a flat loop, or as one captured launch. */
#ifndef TY_GRAPH_REPLAY_H
#define TY_GRAPH_REPLAY_H

#include "graph/arena.h"
#include "graph/graph.h"

#define TY_STREAMS 4 /* streams that a capture spreads independent steps over */

/* Starts zeroed, but for the graph. */
typedef struct {
    ty_graph graph;
    ty_device *capturer;                /* the device that replays a capture, or NULL for the flat loop */
    ty_arena *arena;                    /* counted */
    size_t arena_bytes[TY_MAX_DEVICES]; /* on the capturer, each stream's scratch comes last */
    char *base[TY_MAX_DEVICES];         /* where the arena lay when the buffers were pointed into it */
    size_t scratch_start[TY_STREAMS + 1];
    /* For each step and stream, the last step of that stream that it must wait for; or -1. */
    int (*awaited)[TY_STREAMS];
    size_t bytes_without_recomputing; /* 0 if nothing is computed twice */
    double recomputed_share;          /* of the work, by a rough estimate */
    /* A capture for each run of steps between those that wait for the device. Most graphs are one run. */
    ty_captured_work **captures;
    int capture_count;
    bool is_captured; /* the captures have the present addresses */
    uint64_t turn;    /* the arena's, when it was last this replay's */
    bool has_carried; /* the carried buffers are as the last run left them */
    ty_debt *debt;    /* counted: the closing, which each run leaves due; or NULL */
} ty_replay;

/* The device that would capture the graph, or NULL. */
ty_device *ty_capturer_of(const ty_graph *graph);
/* Builds the kernels, and plans memory and streams. The replay has its arena, which may be in use. */
ty_status ty_prepare_replay(ty_replay *replay);
/* Gives memory in the arena to every planned buffer that is not lent. Call it before each run, since another
 * replay may have moved the arena. After a failure it can be tried again. */
ty_status ty_allocate_replay(ty_replay *replay);
/* Queues the steps. A capture holds the addresses that buffers had when it was made. */
ty_status ty_run_replay(ty_replay *replay);
/* Call it after a run that did not fail, once the versions of what it wrote have been raised. */
void ty_end_run(ty_replay *replay);
void ty_forget_capture(ty_replay *replay);
void ty_free_replay(ty_replay *replay);
/* A line for the whole, and one for each kernel. */
void ty_explain_replay(const ty_replay *replay, ty_text *text);

/* ---- Parts of the preparation ---- */

typedef enum {
    TY_TIGHT,
    TY_LOOSE, /* small buffers keep their memory for longer, so that steps side by side seldom wait for each
                 other's */
    TY_FORECAST, /* not to be run: about what TY_TIGHT will be once loops overwrite their inputs */
} ty_packing;

/* Repeats steps until the device's planned buffers fit into `room` bytes, or nothing more helps. */
void ty_recompute_to_fit(ty_replay *replay, ty_device *device, size_t room);
/* The position at which the most bytes of the device's planned buffers are live. */
int ty_fullest_moment(const ty_graph *graph, const ty_device *device, ty_packing packing, int64_t *bytes);
/* Makes the graph's closing. */
void ty_put_off_gradients(ty_graph *graph);
ty_debt *ty_debt_of_closing(const ty_graph *graph); /* not yet due; NULL on failure */
/* Returns whether it was due, and none of it paid. */
bool ty_set_debt_due(ty_debt *debt, bool is_due);
/* Makes the graph's opening. */
void ty_carry_copies(ty_graph *graph, ty_device *device);
/* Lets loops write over inputs that nothing reads again. */
void ty_overwrite_in_place(ty_graph *graph, bool concurrent);
/* Sets the offsets of one device's planned buffers, and returns the size of their arena. */
size_t ty_plan_memory(ty_graph *graph, const ty_device *device, ty_packing packing);
/* Sets each step's stream, and what it waits for. Memory is planned already. */
ty_status ty_assign_streams(ty_replay *replay);

#endif
