/* A recorded list of tasks, and the storages that they pass data through. */
#ifndef TY_GRAPH_GRAPH_H
#define TY_GRAPH_GRAPH_H

#include "backend/task.h"
#include "base/index.h"

#include <limits.h>

#define TY_MAX_STEPS 200000
#define TY_BUFFER_ALIGNMENT 256 /* what a recording's kernels are chosen for */

typedef struct ty_buffer ty_buffer;

typedef struct ty_step {
    ty_task task;
    ty_buffer **buffer; /* for each operand; NULL where it is not memory */
    int *use_number;    /* at a buffer's first operand, the place of this step among its uses; else -1 */
    char *parts;        /* the names of the recorded tasks that it stands for */
    int position;       /* in the graph's order, or -1 once it is removed */
    int mark;           /* see ty_new_mark */
    int stream;
    bool waits; /* as in ty_execution */
    size_t scratch_bytes;
    uint64_t
        sources_seen; /* of a step in the opening: its inputs' versions when the last run ended, added up */
    struct ty_step *older; /* the graph's list of all that it owns */
} ty_step;

typedef struct {
    ty_step *step;
    int operand; /* the first that names the buffer */
    bool reads, writes;
} ty_use;

/* One storage. Dependences between steps are tracked by whole buffers. */
struct ty_buffer {
    ty_storage *storage; /* counted */
    bool planned;        /* made in the recording, so it holds nothing before its first write */
    bool kept;           /* read after the last step */
    bool is_result;      /* each run also needs memory outside the arena for it */
    bool lent;           /* planned, but each run is given its memory */
    bool is_carried;     /* each run leaves in it what the next one would begin by computing */
    ty_use *uses;        /* in no order */
    int use_count, use_capacity;
    int reader_count;
    ty_step **writers; /* in the graph's order */
    int writer_count, writer_capacity;
    int64_t offset; /* in its device's arena, or -1 */
};

/* Starts zeroed. */
typedef struct {
    ty_step **order; /* NULL where a step was removed */
    int count, capacity;
    int recorded; /* the number of steps before any pass ran */
    ty_buffer **buffers;
    int buffer_count, buffer_capacity;
    ty_index numbers; /* of the buffers, by storage */
    ty_step *newest;
    int last_mark;
    bool sizes_vary;      /* as in ty_execution */
    bool may_put_off;     /* all that a run leaves in the arena is gradients, whose readers will settle a debt
                             first */
    int opening, closing; /* steps at either end that most runs skip: see carry.c and debts.c */
} ty_graph;

void ty_free_graph(ty_graph *graph);

ty_buffer *ty_find_buffer(const ty_graph *graph, const ty_storage *storage); /* NULL if there is none */
ty_buffer *ty_buffer_of(ty_graph *graph, ty_storage *storage);               /* NULL on failure */
ty_buffer *ty_new_buffer(ty_graph *graph, ty_device *device, size_t bytes);  /* planned; NULL on failure */
/* Gives the buffer another storage, in which its elements lie `shift` bytes further on. */
ty_status ty_rehouse_buffer(ty_graph *graph, ty_buffer *buffer, ty_storage *storage, int64_t shift);
/* Moves the uses of `from`, from `position` on, to `to`, where the elements lie `shift` bytes further on. */
ty_status ty_redirect(ty_buffer *from, ty_buffer *to, int64_t shift, int position);

/* A step with a copy of the task that the graph owns but has not placed. It stands for `first` and `second`,
 * which may be NULL. NULL on failure. */
ty_step *ty_new_step(ty_graph *graph, const ty_task *task, const ty_step *first, const ty_step *second);
ty_status ty_append_task(ty_graph *graph, const ty_task *task);
/* Puts a new step in front of the one at `position`. Does nothing with NULL. */
void ty_insert_step(ty_graph *graph, ty_step *step, int position);
/* Puts a new step where `old` is. Does nothing with NULL. */
void ty_replace_step(ty_graph *graph, ty_step *old, ty_step *step);
/* As ty_insert_step, but moves earlier steps into a removed one's place if it can, which is seldom far. */
void ty_squeeze_in_step(ty_graph *graph, const ty_step *next, ty_step *step);
void ty_remove_step(ty_graph *graph, ty_step *step);
/* Closes the gaps in the order, and frees the steps that are not in it. */
void ty_compact_graph(ty_graph *graph);

/* Whether one step could do the work of both: `late` waits for nothing that waits for `early`. */
bool ty_can_join(ty_graph *graph, const ty_step *early, ty_step *late);
/* Puts `joined` in their place, moving other steps as little as it can. Does nothing with NULL. */
void ty_join(ty_graph *graph, ty_step *early, ty_step *late, ty_step *joined);

/* NULL if the step does not use the buffer. */
const ty_use *ty_use_by(const ty_buffer *buffer, const ty_step *step);
/* How many steps in front of `position` write the buffer. */
int ty_writers_before(const ty_buffer *buffer, int position);
/* The last step in front of `position` that writes the buffer, or NULL. */
ty_step *ty_writer_before(const ty_buffer *buffer, int position);
/* The step that alone writes a planned buffer, and does not read it; or NULL. */
ty_step *ty_only_writer(const ty_buffer *buffer);
/* Whether a step after `first` and in front of `last` writes the buffer. */
bool ty_written_between(const ty_buffer *buffer, int first, int last);
/* Whether the step's inputs hold what it found in them until just before `position`. */
bool ty_inputs_last_until(const ty_step *step, int position);
bool ty_is_written(const ty_buffer *buffer);
/* The position of the buffer's first use after `position`, or INT_MAX. */
int ty_next_use(const ty_buffer *buffer, int position);
/* Whether anything but these two steps can see what the buffer holds. */
bool ty_seen_elsewhere(const ty_buffer *buffer, const ty_step *a, const ty_step *b);

/* The positions of the first and last steps that use a buffer: INT_MAX and -1 if none does. */
typedef struct {
    int first, last;
} ty_lifetime;

ty_lifetime ty_lifetime_of(const ty_buffer *buffer);

/* A number that no step's `mark` has. */
static inline int ty_new_mark(ty_graph *graph)
{
    return ++graph->last_mark;
}

static inline int ty_operands_of(const ty_task *task)
{
    return task->input_count + task->output_count;
}

static inline bool ty_is_loop(const ty_step *step)
{
    return step && step->task.kernel == TY_KERNEL_LOOP;
}

/* Of a buffer that is written. */
static inline ty_step *ty_last_writer(const ty_buffer *buffer)
{
    return buffer->writers[buffer->writer_count - 1];
}

/* Whether only the graph's own steps see the buffer. */
static inline bool ty_is_temporary(const ty_buffer *buffer)
{
    return buffer->planned && !buffer->kept;
}

#endif
