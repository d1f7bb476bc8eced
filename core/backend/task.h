/* A task is one kernel call: the unit that backends run and that ty.compile records. */
#ifndef TY_BACKEND_TASK_H
#define TY_BACKEND_TASK_H

#include "backend/kernels.h"
#include "tensor/tensor.h"

typedef enum {
    TY_ABSENT,
    TY_MEMORY,
    TY_NUMBER,   /* loops only: `real` if the dtype is float64, `integer` if int64; its strides are 0 */
    TY_POSITION, /* loops only: the int64 value is the element's offset itself, and there is no storage */
} ty_operand_kind;

typedef struct {
    TY_VIEW;
    ty_operand_kind kind;
    union {
        double real;
        int64_t integer;
    };
} ty_operand;

/* A kernel touches no memory but its operands and scratch, and overwrites every element of each output.
 * An output that is also read must be listed as an input too; puts are the exception. */
typedef struct {
    ty_kernel kernel;
    ty_device *device;
    const char *name; /* static; for messages and profiles */
    int input_count, output_count;
    ty_operand *operand; /* inputs, then outputs */
    ty_parameters as;
} ty_task;

/* Where and how a task runs. */
typedef struct {
    ty_device *device;
    ty_stream *stream;
    /* Build plans, tune, note which kernels need compiling and ask for scratch, but queue nothing and touch
     * no operand: addresses have their final alignment and nothing more. Only devices that can capture are
     * warmed up, and the run that follows, under capture, must not allocate or wait. */
    bool warm_up;
    bool replayed; /* the task is part of a graph that will run often */
    /* Other graphs will do the same work at other sizes, so nothing should be compiled or timed for these
     * alone. */
    bool sizes_vary;
    char *scratch;
    size_t scratch_capacity, scratch_used;
    ty_block *borrowed;
    bool waits; /* set by a warm-up: the run will wait for the device after all, and must not be captured */
} ty_execution;

/* Whether it pays to build kernels for the task's very shapes and numbers. */
static inline bool ty_specialises(const ty_execution *execution)
{
    return execution->replayed && !execution->sizes_vary;
}

typedef struct ty_backend {
    ty_status (*run[TY_KERNEL_COUNT])(const ty_task *, ty_execution *);
    /* Whether run[kernel] takes this task; NULL if it takes all that kernels.h allows. Looks at no data. */
    bool (*supports[TY_KERNEL_COUNT])(const ty_task *);
    /* Compiles, in parallel, what warm-ups on this thread found missing. May be NULL. */
    ty_status (*finish_warm_up)(ty_device *);
    /* Rewrites of a graph that pay only on this backend, up to one without `run`. May be NULL. */
    const struct ty_pass *passes;
    /* The columns of zeros that b should gain for a faster [m, k] x [k, n] and its gradients. May be NULL. */
    int64_t (*matmul_padding)(ty_dtype, int64_t m, int64_t k, int64_t n);
} ty_backend;

struct ty_entry;
struct ty_node;
typedef ty_value (*ty_operator_run)(ty_thread *, struct ty_entry *, ty_value *arg);

/* What operators remember, while a step is recorded, of how its values came about. */
typedef struct ty_lineage {
    void (*copied)(struct ty_lineage *, ty_tensor *from, ty_tensor *to);
    /* Frees it, when the function has returned these results or has failed. */
    void (*close)(struct ty_lineage *, ty_tensor *const *results, int count, bool will_replay);
} ty_lineage;

/* Takes the place of execution while a step is being recorded. */
typedef struct ty_recorder {
    ty_status (*record)(struct ty_recorder *, const ty_task *);
    /* The int64 tensor that will hold the generator's state, and the draws made since it was taken. */
    ty_tensor *(*random_state)(struct ty_recorder *, ty_generator *, ty_device *, uint64_t *drawn);
    /* A tensor's gradient is about to be read, or was replaced. */
    void (*grad_used)(struct ty_recorder *, ty_tensor *, bool replaced);
    /* A tensor is an argument of an operator. */
    void (*tensor_used)(struct ty_recorder *, ty_tensor *);
    /* If set, is told of each node that a backward pass will visit. */
    void (*node_used)(struct ty_recorder *, const struct ty_node *);
    /* If set, is told that a node has saved a tensor's values. */
    void (*tensor_saved)(struct ty_recorder *, struct ty_node *, int index);
    /* If set, gives the byte of an argument's storage at which that of its proxy begins; 0 for any other. */
    int64_t (*start_used)(struct ty_recorder *, const ty_storage *);
    /* If set, this makes each operator call, through `run`, and so sees its arguments and result. */
    ty_value (*around_operator)(struct ty_recorder *, struct ty_entry *, ty_value *arg, ty_operator_run run);
    ty_lineage *lineage; /* operators set it when they first need it */
} ty_recorder;

/* Hears of each task before it runs or is recorded. */
typedef struct ty_task_log {
    ty_status (*log)(struct ty_task_log *, const ty_task *);
} ty_task_log;

/* TY_ABSENT for NULL. */
ty_operand ty_operand_of(const ty_tensor *x);

static inline void *ty_operand_data(const ty_operand *operand)
{
    return operand->kind == TY_MEMORY ? ty_view_data(&operand->view) : NULL;
}

/* What to add to x's offset to get the one that the user knows: a proxy's storage is a part of the true one.
 */
static inline int64_t ty_hidden_offset(const ty_tensor *x)
{
    ty_recorder *recorder = ty_this_thread()->recorder;
    int64_t start = recorder && recorder->start_used ? recorder->start_used(recorder, x->storage) : 0;
    return start / (int64_t)ty_dtype_size(x->dtype);
}

bool ty_supports(const ty_task *task);
/* Runs or records the task and raises its outputs' versions. Does nothing after a failure, or when every
 * output is empty. Loops are brought to their canonical form, in place. */
ty_status ty_run(ty_task *task);
/* Runs a task as it stands, then gives back the scratch it borrowed. */
ty_status ty_execute(const ty_task *task, ty_execution *execution);
/* Device memory, 256-byte aligned on a GPU and uninitialised, that lasts until the task has run. Call it
 * from the task's own thread, outside parallel loops. */
ty_status ty_scratch(ty_execution *execution, size_t bytes, void **out);

/* Drops dimensions of size 1, orders the rest from outermost in memory to innermost, and merges
 * neighbours. At least one dimension stays, and a program that reduces keeps a reduced one. */
void ty_simplify_loop(ty_task *task);

#endif
