/* What the passes ask about loops, and making one loop out of two. */
#ifndef TY_GRAPH_LOOPS_H
#define TY_GRAPH_LOOPS_H

#include "graph/graph.h"

/* Positions that one block, or one core's cache, handles at once. Their arithmetic is free beside a launch.
 */
#define TY_SMALL_LOOP 4096
/* The bytes that could be moved in the time it takes to start a kernel. */
#define TY_LAUNCH_BYTES (1 << 20)

/* A loop that holds its own operands. */
typedef struct {
    ty_task task;
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
} ty_loop;

/* Sets of a loop's outputs. */
typedef uint32_t ty_outputs;
#define TY_ALL_OUTPUTS UINT32_MAX

void ty_copy_loop(ty_loop *to, const ty_task *from);
/* The same loop with just these outputs. False on failure. */
bool ty_trim_loop(const ty_task *task, ty_outputs kept, ty_loop *out);
/* The same, but it loads the `known` outputs, which have an element for each position, instead of finding
 * them. */
bool ty_resume_loop(const ty_task *task, ty_outputs kept, ty_outputs known, ty_loop *out);
/* The set of operands which that loop would read. */
uint32_t ty_operands_to_resume(const ty_task *task, ty_outputs kept, ty_outputs known);

/* The group of an EACH task that has this operand. */
void ty_group_with(const ty_task *task, int operand, ty_loop *out);
/* Makes two steps of an EACH task. False if it has only one group. */
bool ty_halve_groups(ty_graph *graph, ty_step *step);

typedef struct {
    const ty_task *early, *late;
    int early_link, late_link; /* operands that name the same elements, and so line the loops up */
    ty_outputs early_kept;     /* the outputs of `early` that something else reads */
    /* `early` also runs where it is. `late` gets a copy of its arithmetic, and none of its writes. It
     * may read just a part of what `early` writes. */
    bool repeats;
    bool side_by_side; /* the links start at different elements, and only step alike */
} ty_merger;

/* One loop that does what the two do in turn. False if there is none. */
bool ty_merge_loops(const ty_merger *merger, ty_loop *out);
/* The loop at just the positions where `link`, which repeats no element, names one that the operand of `part`
 * does. False if those are no box, or cut through a group. */
bool ty_restrict_loop(const ty_task *task, int link, const ty_task *part, int part_link, ty_loop *out);

/* Whether a step is a loop whose values another could compute for itself. */
bool ty_can_repeat(const ty_step *step);
/* Whether a program's arithmetic hides behind a loop's loads. */
bool ty_is_cheap(const ty_task *loop);

/* The first input from `first` on, or the first output, that names the storage; or -1. */
int ty_find_input(const ty_task *task, int first, const ty_storage *storage);
int ty_find_output(const ty_task *task, const ty_storage *storage);

int64_t ty_loop_positions(const ty_task *task);
/* The positions in each group; 1 for a loop that reduces nothing. */
int64_t ty_loop_group_size(const ty_task *task);
/* Whether two operands of a loop name the same element at each position. */
bool ty_same_elements(const ty_task *task, const ty_operand *a, const ty_operand *b);
/* Whether operands of two loops may name one element. */
bool ty_may_meet(const ty_task *a, int a_operand, const ty_task *b, int b_operand);
/* Whether an operand is reached by offsets that the program computes. */
bool ty_is_scattered(const ty_task *task, int operand);
/* The bytes that a loop touches through one operand. */
int64_t ty_operand_bytes(const ty_task *task, int operand);
/* The bytes that a task of any kind reads and writes. */
int64_t ty_traffic(const ty_task *task);
/* Whether an operand takes each element of its storage once. */
bool ty_covers_storage(const ty_task *task, int operand);
/* Of a loop that goes through whole storages in step, the one instruction between its loads and its store:
 * TY_LOAD if there is none. -1 for any other task. */
int ty_flat_opcode(const ty_task *task);

static inline const ty_program *ty_program_of(const ty_task *task)
{
    return task->as.loop.program;
}

static inline bool ty_reduces_rows(const ty_task *loop)
{
    return loop->as.loop.reduced >> (loop->as.loop.rank - 1) & 1;
}

static inline bool ty_loop_reduces(const ty_task *task)
{
    return task->as.loop.reduced || ty_program_of(task)->stages;
}

#endif
