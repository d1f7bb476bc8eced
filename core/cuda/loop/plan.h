/* How a loop's positions are dealt to a GPU's threads.
 *
 * Every loop is a set of groups, each of which is swept by `lanes` threads. The swept dimensions are those
 * that the program reduces; a loop that reduces nothing is usually one group. Neighbours along the innermost
 * dimension form a slot, which a thread handles as one vector, and neighbouring threads take neighbouring
 * slots: of one group if that dimension is swept (rows), else of neighbouring groups (columns). A thread
 * loads `unroll` slots before it computes, and such a trip is repeated until the group is done.
 *
 * A program passes over its groups once for each stage of reductions, and once more if it writes what depends
 * on the last. Between passes the inputs stay in registers if one trip covers the group, else in shared
 * memory if they fit. A group that is split over blocks takes a launch for each pass.
 *
 * Where columns are summed over the rows as well, a block takes many tiles in turn and each thread keeps its
 * own columns' sums. Another loop adds up those of all blocks. */
#ifndef TY_CUDA_LOOP_PLAN_H
#define TY_CUDA_LOOP_PLAN_H

#include "cuda/gpu.h"

#define TY_MAX_SPLIT_PASSES 8

/* An operand along the innermost dimension. */
typedef enum {
    TY_ACCESS_SCALAR,  /* one element serves the slot */
    TY_ACCESS_VECTOR,  /* stride 1, and aligned */
    TY_ACCESS_STRIDED, /* anything else */
} ty_access;

typedef struct {
    uint8_t kind, dtype, access;
    uint8_t moves;    /* bit d: its stride along the plan's dimension d is not 0 */
    uint8_t replaces; /* of an output, 1 + the input in its place, if a slot is stored only when it changes */
} ty_operand_class;

/* All that a kernel's text depends on, unless sizes are baked in. Its bytes key the cache of kernels. */
typedef struct {
    const ty_program *program;
    uint32_t stashed; /* bit i: input i waits in shared memory between passes */
    uint16_t threads, lanes;
    uint8_t device, rank, group_rank; /* the groups' dimensions come first */
    uint8_t width, unroll;            /* elements a slot, and slots a trip */
    uint8_t residents;                /* blocks that must fit on a multiprocessor, or 0 */
    bool columns, reduces, empty;
    bool looped, split; /* a thread makes several trips; a group has several blocks */
    bool long_index;    /* 32 bits are too few */
    ty_operand_class operand[TY_MAX_LOOP_OPERANDS];
} ty_schedule;

typedef struct {
    const ty_task *task;
    int dim[TY_MAX_RANK];      /* the task's dimension for each of the plan's */
    int64_t size[TY_MAX_RANK]; /* the innermost counts slots */
    int64_t groups, slots;     /* a slot's worth of columns counts as one group; slots of each group */
    int64_t tiles;             /* blocks side by side, each with threads / lanes groups */
    int64_t blocks;            /* that take the tiles: as many, unless columns are summed */
    int64_t splits;            /* blocks that share a tile */
    int64_t spread;            /* the same for a last launch that only writes */
    size_t shared_bytes;
    ty_schedule schedule;
} ty_kernel_plan;

ty_status ty_plan_loop(const ty_task *task, const ty_execution *execution, ty_kernel_plan *plan);
/* One group of rank 1, in slots of `width` elements. Operands are taken to be aligned. */
void ty_plan_run(const ty_task *task, int width, int unroll, int threads, ty_kernel_plan *plan);

/* The elements of a full slot, if the widest element that is streamed has so many bytes. */
static inline int ty_slot_width(size_t element_bytes)
{
    return element_bytes <= 2 ? 8 : 16 / (int)element_bytes;
}

static inline int ty_operand_count(const ty_program *program)
{
    return program->input_count + program->output_count;
}

/* The part of a schedule that is in use. */
static inline size_t ty_schedule_bytes(const ty_schedule *schedule)
{
    return offsetof(ty_schedule, operand) +
           (size_t)ty_operand_count(schedule->program) * sizeof(ty_operand_class);
}

static inline bool ty_is_indirect(const ty_program *program, int operand)
{
    int output = operand - program->input_count;
    return (output < 0 ? program->indirect_inputs >> operand : program->indirect_outputs >> output) & 1;
}

static inline int ty_innermost(const ty_schedule *schedule)
{
    return (schedule->columns ? schedule->group_rank : schedule->rank) - 1;
}

static inline bool ty_is_swept(const ty_schedule *schedule, int operand)
{
    return schedule->operand[operand].moves >> schedule->group_rank;
}

/* Whether a write happens once a group rather than at every position. */
static inline bool ty_is_group_write(const ty_schedule *schedule, const ty_instruction *write)
{
    return schedule->reduces && write->opcode == TY_STORE &&
           !ty_is_swept(schedule, schedule->program->input_count + write->index);
}

/* The number of passes over the groups. Writes to positions all happen in the last. */
int ty_pass_count(const ty_schedule *schedule);

#endif
