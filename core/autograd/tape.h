/* The tape: nodes that remember how tensors were made. */
#ifndef TY_AUTOGRAD_TAPE_H
#define TY_AUTOGRAD_TAPE_H

#include "autograd/values.h"

typedef struct ty_node ty_node;

/* One output of a node; no node means no gradient. */
typedef struct {
    ty_node *node;
    int output;
} ty_edge;

typedef struct ty_hook {
    /* Sees a gradient once it is complete. Returns a replacement, or NULL. */
    ty_tensor *(*run)(struct ty_hook *, ty_tensor *grad);
    void (*release)(struct ty_hook *);
    bool
        after_accumulation; /* sees the tensor's `grad` once backward has added to it, and replaces nothing */
    uint64_t number;        /* given by ty_add_hook */
    bool is_removed;
    struct ty_hook *next;
} ty_hook;

typedef struct {
    ty_view view; /* no storage */
    ty_device *device;
    ty_tensor *keeper; /* uncounted: the live tensor whose `grad` collects this output's gradient */
    ty_hook *hooks;
    uint64_t since;   /* of a leaf: the nodes up to this sequence may have seen it with other data */
    ty_levels levels; /* of vmap */
    bool is_observed; /* its gradient has been asked for, or given a hook */
    bool is_partial;  /* some of its gradient arises inside a compiled function, and never comes here */
} ty_slot;

/* Holds no tensor, so a node and its outputs never form a cycle. */
typedef struct {
    ty_view view;    /* has storage if kept: of a sample, the memory of them all */
    ty_batch *batch; /* owned; where the samples lie in that */
    ty_device *device;
    uint64_t version;
    ty_edge edge; /* counted unless it points to the saving node */
    bool is_positions, kept;
    int buffer;               /* its number in `region` */
    struct ty_region *region; /* counted; set while the storage waits to be recomputed */
} ty_saved;

typedef struct {
    /* Sets d[i], in the pool, where needs[i]; NULL is zero. Of several grads, some may be NULL. */
    void (*backward)(ty_node *, ty_tensor *const *grad, const bool *needs, ty_tensor **d);
    void (*release)(ty_node *); /* of the payload; may be NULL */
} ty_node_type;

struct ty_node {
    atomic_int references;
    const ty_node_type *type; /* NULL for a leaf's node */
    const char *name, *site;  /* the site is as from ty_site */
    uint64_t sequence;        /* larger than that of every node it reads; 0 for a leaf's */
    int origin;
    bool is_view;             /* the slots of its input and its output describe the same memory */
    bool is_in_last_pass;     /* a backward pass is running it, and will then free what it saved */
    atomic_int hooks_running; /* a hook may start a backward pass of its own, which must not free it */
    int input_count, output_count, saved_count;
    ty_edge *input;
    ty_slot *output;
    ty_saved *saved;
    void *payload;
    ty_node *next_dead;
};

typedef struct ty_history {
    ty_tensor *owner;
    ty_edge edge;
    ty_tensor *grad;
    ty_tensor *base;        /* of a view: writes through the view rewrite the base's history */
    uint64_t base_sequence; /* the base's node when `edge` was last right */
    struct ty_history *next_dead;
} ty_history;

static inline bool ty_requires_grad(const ty_tensor *x)
{
    return x->requires_grad || (x->history && x->history->base && x->history->base->requires_grad);
}

/* Whether the tape would record an operator that reads x. Accepts NULL. */
static inline bool ty_needs_grad(const ty_tensor *x)
{
    return x && ty_requires_grad(x) && ty_this_thread()->modes.grad;
}

/* The tensor whose history a write into x rewrites. */
static inline ty_tensor *ty_root_of(const ty_tensor *x)
{
    return x->history && x->history->base ? x->history->base : (ty_tensor *)x;
}

static inline uint64_t ty_sequence_of(const ty_tensor *x)
{
    return x->history && x->history->edge.node ? x->history->edge.node->sequence : 0;
}

uint64_t ty_last_sequence(void); /* that of the newest node */
bool ty_is_leaf(const ty_tensor *x);
ty_history *ty_history_of(ty_tensor *x); /* made on first use; NULL on failure */
ty_edge ty_edge_of(ty_tensor *x);        /* uncounted */
ty_edge ty_retain_edge(ty_edge edge);
void ty_release_node(ty_node *node);
void ty_release_pooled_node(void *node); /* the same, as a callback */

/* A zeroed node that the pool owns, or NULL after a failure. Connect inputs, then outputs, then save. */
ty_node *ty_new_node(const ty_node_type *type, const char *name, int inputs, int outputs, int saved,
                     size_t payload_bytes);
void ty_connect_input(ty_node *node, int index, ty_tensor *x); /* accepts NULL */
void ty_connect_output(ty_node *node, int index, ty_tensor *y);
/* A node from x to y. */
ty_node *ty_connect(const ty_node_type *type, const char *name, ty_tensor *x, ty_tensor *y,
                    size_t payload_bytes);

/* Without `keep`, only x's outline is saved. */
void ty_save(ty_node *node, int index, ty_tensor *x, bool keep);
/* Fails if the tensor has been written to since, or an earlier backward pass freed it. */
ty_tensor *ty_unpack(ty_node *node, int index);
void ty_free_saved(ty_node *node);
void ty_free_hooks(ty_node *node);

/* ---- What users do to a tensor's gradient ---- */

ty_status ty_set_requires_grad(ty_tensor *x, bool required);
ty_tensor *ty_grad_of(ty_tensor *x); /* uncounted; NULL if none */
ty_status ty_set_grad(ty_tensor *x, ty_tensor *grad);
ty_status ty_retain_grad(ty_tensor *x);
/* The edge at which all of x's gradient arrives, for one who wants to see it; or none, and a failure. */
ty_edge ty_observed_edge(ty_tensor *x);
/* The tape owns the hook from here on, even on failure. Returns its number, or 0. */
uint64_t ty_add_hook(ty_tensor *x, ty_hook *hook);
/* Takes the number that ty_add_hook gave. Does nothing if x has had another history since. */
void ty_remove_hook(ty_tensor *x, uint64_t number);
/* Points x at `data`'s elements. A gradient of another shape, dtype or device is dropped. */
ty_status ty_set_data(ty_tensor *x, const ty_tensor *data);

/* ---- The backward pass ---- */

typedef struct {
    ty_tensor *const *outputs;
    ty_tensor *const *output_grads; /* NULL, or NULL entries, for ones */
    int output_count;
    /* With inputs, their gradients go to `results` (in the pool; NULL if unused) and no `grad` changes. */
    ty_tensor *const *inputs;
    ty_tensor **results;
    int input_count;
    bool retain_graph, create_graph;
} ty_backward_request;

/* Whether nothing else can see a gradient's memory, so that it may be taken over or written. */
bool ty_is_private(const ty_tensor *grad);

/* For a `backward` whose gradient for this input is mostly zeros: the input's gradient so far, to add to in
 * place of setting d[input]; or NULL. It may be a view of the gradient of the input's base. */
ty_tensor *ty_open_total(int input);
/* For one that takes or clears a part of its gradient, and passes the rest on to this input: whether to work
 * on the part alone, and not on a copy of the whole. */
bool ty_works_on_part(int input);

ty_status ty_run_backward(const ty_backward_request *request);

#endif
