/* The inside of a recording. */
#ifndef TY_COMPILE_PARTS_H
#define TY_COMPILE_PARTS_H

#include "compile/recording.h"

#define TY_LIST(type) \
    struct { \
        type *at; \
        int count, capacity; \
    }
/* A new last item, uninitialised; or NULL with a failure pending. */
#define TY_ADD(list) \
    (ty_grow(&(list).at, (list).count, &(list).capacity, sizeof *(list).at) ? &(list).at[(list).count++] \
                                                                            : NULL)

/* Where a capture reads an input. */
typedef struct {
    ty_storage *staging; /* where a source that keeps moving is copied, so that the capture stays valid */
    bool staged;
    const void *last_address;
    int calls_in_place;
} ty_input_place;

/* Memory that each call supplies: that of arguments, of a gradient that the function finds in place, or of a
 * captured tensor where the graph was compiled for another. */
typedef struct {
    ty_buffer *buffer;
    bool written;
    ty_storage *source; /* this call's; uncounted */
    int64_t start;      /* where the buffer begins in the source, in bytes */
    /* Counted: the only source that fits. If an argument's source is captured too and one of the two is
     * written, the graph names it directly. */
    ty_storage *pinned;
    int64_t pinned_start;
    bool is_start_used; /* then only `pinned_start` fits, in whatever source */
    ty_input_place place;
    bool is_steady;    /* its source is expected to stay where it is */
    int sole_argument; /* or -1 */
} ty_input;

typedef struct {
    ty_view view; /* no storage; the offset counts from the input's start */
    ty_device *device;
    bool requires_grad, is_buffer;
    int first;           /* the first argument whose elements lie among its own */
    int twin;            /* the first argument that is the same tensor */
    int input;           /* -1 if the function is given the tensor itself */
    ty_tensor *tensor;   /* counted: that tensor; or until the recording is finished, the proxy */
    ty_node *node;       /* counted, while recording: leads from the proxy to the argument */
    ty_tensor *original; /* uncounted, while recording */
    bool gains_history;
    bool becomes_leaf; /* the function calls requires_grad_() on it */
} ty_argument;

/* A captured tensor, as the function found it. */
typedef struct {
    ty_tensor *tensor; /* counted */
    ty_view view;      /* its storage is counted */
    const void *data;
    bool required_grad, requires_grad_after;
    bool needed_grad;   /* itself, or as a view of a tensor that does */
    uint64_t sequence;  /* of the node that made its values */
    bool is_named;      /* the host can reach it by a name of its own */
    bool gains_history; /* the function writes into it values that a gradient could flow through */
} ty_guard;

/* A planned buffer whose values leave the graph. */
typedef struct {
    ty_buffer *buffer;
    bool is_result;
    bool stays;        /* in the arena after a call: a gradient, or a value that backward needs */
    ty_storage *shown; /* counted: the buffer's memory, as gradients and leftovers of the first call see it */
    int own_references; /* those of `shown` that the next call may disregard */
    ty_storage *fresh;  /* the memory of this call's results */
} ty_export;

/* How each call makes a result or a gradient. */
typedef struct {
    ty_view view; /* no storage */
    bool requires_grad, is_copied_view;
    int argument, input, export;    /* it is this argument, or a view of this input or export; else -1 */
    int twin;                       /* an earlier result that is the same tensor, or -1 */
    int base_argument, base_result; /* it is a differentiable view of that one; else -1 */
    ty_tensor *tensor;              /* counted: a captured tensor, or the gradient of the last call */
    bool is_pattern; /* `tensor` is a view that the function made and nothing else holds: each call makes its
                        like */
    bool feeds_others; /* the template leads from another result to this one */
} ty_outcome;

/* What the function does with one tensor's `grad`. */
typedef struct {
    ty_tensor *owner; /* counted; NULL for an argument */
    int argument;
    bool read, replaced; /* `read` means before any replacement */
    bool found, left;    /* whether there was one before, and after */
    ty_view before;      /* its storage is counted, until `input` takes its place */
    int input;
    ty_outcome after;
} ty_gradient_use;

typedef struct {
    ty_generator *generator; /* NULL for the thread's default */
    ty_tensor *state;        /* counted */
    uint64_t start, drawn;
} ty_random_use;

/* A tensor that a node has saved, and that is an argument or a view of one. */
typedef struct {
    ty_node *node; /* counted */
    int index, input;
} ty_saved_argument;

struct ty_recording {
    ty_recorder recorder; /* first, so that callbacks find the rest */
    ty_replay replay;
    ty_modes modes;
    bool tf32, deterministic;
    TY_LIST(ty_argument) arguments;
    TY_LIST(ty_input) inputs;
    TY_LIST(ty_guard) guards;
    TY_LIST(ty_gradient_use) gradients;
    TY_LIST(ty_random_use) randoms;
    TY_LIST(ty_export) exports;
    TY_LIST(ty_outcome) results; /* those returned, then the bases that several of them share */
    int returned_count;
    TY_LIST(ty_storage *) written;            /* captured storages that the graph writes; uncounted */
    ty_index guard_numbers, gradient_numbers; /* by tensor, while recording */
    ty_tensor *anchor;          /* counted: leads to every captured tensor that needs a gradient */
    TY_LIST(ty_storage *) held; /* counted: the first call's sources, which the function may drop */
    uint64_t first_sequence;    /* nodes up to this one are older than the function's */
    TY_LIST(ty_saved_argument) saved_arguments; /* while recording */
    struct ty_template *template;               /* counted */
    bool keeps_tape;                            /* its results keep the history that the function gave them */
    bool uses_older_history, is_single_use, writes_arguments;
    uint64_t signature[2];
    int64_t recorded_traffic; /* the bytes that the tasks would move one by one */
    bool is_finished, is_ready, was_called;
    struct ty_extent *extents; /* room to group one call's arguments */
};

/* The bytes that an argument spans, together with those that it overlaps. */
typedef struct ty_extent {
    int64_t start, end;
    int first, twin; /* as in ty_argument */
} ty_extent;

void ty_group_arguments(ty_tensor *const *arguments, int count, ty_extent *extents);
/* Whether the function must be given the tensor itself: an optimiser may hold it too. */
bool ty_is_passed_itself(const ty_tensor *x);
/* Whether the graph names an input's source too, and writes one of the two. */
bool ty_meets_captured(const ty_recording *recording, const ty_input *input);

int ty_proxy_number(const ty_recording *recording, const ty_tensor *x);      /* an argument's, or -1 */
int ty_input_number(const ty_recording *recording, const ty_buffer *buffer); /* or -1 */
int ty_export_number(ty_recording *recording, ty_buffer *buffer); /* added if need be; -1 on failure */
ty_outcome ty_outcome_of(ty_recording *recording, ty_tensor *x, bool is_gradient);
/* Exports the planned buffers that something outside the graph still holds. */
void ty_keep_leftovers(ty_recording *recording);

/* Points the inputs' buffers at this call's memory, or at copies of it. */
ty_status ty_bind_inputs(ty_recording *recording, ty_tensor *const *arguments);
/* Brings what the graph wrote back to the inputs' sources. */
ty_status ty_return_inputs(ty_recording *recording, ty_tensor *const *arguments);

/* Sets the gradients that the function replaces to nil, as when a failure has left them without values. */
void ty_drop_gradients(ty_recording *recording, bool only_unread);

/* Readies the arena for a run, after moving out what another recording left in it. */
ty_status ty_occupy_arena(ty_recording *recording);
/* Moves out of the arena the gradients that anything but the recording still holds. */
ty_status ty_vacate_arena(ty_recording *recording);
/* For a recording that is being freed: those gradients keep the memory that they are in. */
void ty_leave_arena(ty_recording *recording);

/* ---- history.c ---- */

extern const ty_node_type ty_passing_node; /* passes its gradient on as it is */
bool ty_is_view_of_leaf(const ty_tensor *argument);
/* Returns the node between the two, if the argument needs a gradient. */
ty_node *ty_link_proxy(ty_tensor *proxy, ty_tensor *argument);
/* Gives each argument the leaf's node that requires_grad_() gave its proxy. */
void ty_hand_over_leaves(ty_recording *recording);
/* Moves the hooks and `retain_grad` that the function left on proxies to the arguments. False if there were
 * none. */
bool ty_hand_over_hooks(const ty_recording *recording);
void ty_note_saved_tensor(ty_recorder *recorder, ty_node *node, int index);
/* Points what nodes saved of proxies at the arguments, whose later changes backward must see. */
void ty_redirect_saved_arguments(ty_recording *recording);
/* A backward pass inside the function has come to this node. */
void ty_note_node(ty_recorder *recorder, const ty_node *node);
/* A task writes memory that the function did not make. */
void ty_note_write(ty_recording *recording, const ty_storage *storage);
/* Fails if x lacks history that it would have been given, eagerly, through an alias. */
void ty_refuse_hidden_history(const ty_recording *recording, const ty_tensor *x);
void ty_make_anchor(ty_recording *recording);
/* Gives x a history in which backward fails. */
void ty_bar_backward(const ty_recording *recording, ty_tensor *x, ty_tensor *const *arguments);
/* The same for each argument and captured tensor that the function gives a history. */
void ty_bar_written(const ty_recording *recording, ty_tensor *const *arguments);

/* ---- reuse.c ---- */

void ty_sign_recording(ty_recording *recording); /* before any pass has run */
bool ty_can_take_over(const ty_recording *recording, const ty_recording *donor);
/* Leaves the donor fit only to be freed. */
ty_status ty_take_over(ty_recording *recording, ty_recording *donor);

void ty_release_storage(void *storage); /* ty_storage_release, as a callback */
/* Gives a storage without memory some that `owner` holds. */
void ty_lend_memory(ty_storage *storage, ty_storage *owner, void *data);
ty_status ty_copy_bytes(ty_device *device, void *to, const void *from, size_t bytes);

/* Whether the export is seen only in memory that each call allocates, and never in the arena. */
static inline bool ty_is_fresh(const ty_export *export)
{
    return export->is_result && !export->stays;
}

static inline ty_generator *ty_generator_of(const ty_random_use *use)
{
    return use->generator ? use->generator : &ty_this_thread()->generator;
}

static inline ty_tensor *ty_peek_grad(const ty_tensor *x)
{
    return x->history ? x->history->grad : NULL;
}

/* The gradient as the function has left it. Valid until the recording is finished. */
static inline ty_tensor *ty_gradient_left(const ty_recording *r, const ty_gradient_use *use)
{
    return ty_peek_grad(use->owner ? use->owner : r->arguments.at[use->argument].tensor);
}

#endif
