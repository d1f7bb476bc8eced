/* Gradients through a compiled function.
 *
 * The tape that the function made while it was recorded is kept without its values, as a template. Each call
 * leaves one node on the caller's tape, which holds that call's values. Its backward records the template's,
 * as a compiled function of those values and of the results' gradients. */
#ifndef TY_COMPILE_BACKWARD_H
#define TY_COMPILE_BACKWARD_H

#include "compile/parts.h"

/* A storage that the template needs, and where a call finds it. */
typedef struct {
    int export, input;    /* or -1 */
    ty_storage *captured; /* counted */
    bool is_overwritten;  /* by the next call, so each call takes a copy */
    ty_dtype dtype;
} ty_saved_storage;

/* A saved tensor of the template. */
typedef struct {
    ty_saved *saved;
    int storage;
    int64_t offset;
} ty_saved_use;

/* Where a gradient leaves the template. */
typedef struct {
    ty_tensor *leaf; /* counted: what stands for it in the template */
    int argument;    /* or -1, and then it goes along `edge` */
    ty_edge edge;    /* counted */
} ty_tape_input;

typedef struct {
    ty_tensor *end; /* counted: has the result's history, and no storage */
    int result;
} ty_tape_output;

/* The backward pass for some outputs and inputs. */
typedef struct {
    ty_recording *recording;
    bool *pattern; /* the outputs that have gradients, the inputs that want them, and the inputs that get them
                    */
} ty_compiled_backward;

typedef struct ty_template {
    atomic_int references;
    TY_LIST(ty_saved_storage) storages;
    TY_LIST(ty_saved_use) uses;
    TY_LIST(ty_tape_input) inputs;
    TY_LIST(ty_tape_output) outputs;
    ty_compiled_backward compiled[4]; /* the most recently made comes first */
    ty_arena *arena;                  /* counted */
    bool sizes_vary;
} ty_template;

extern const ty_node_type ty_call_node; /* its payload is a counted template */

/* Sets the recording's `template`, or its `keeps_tape`, if gradients can pass through its results. */
void ty_keep_tape(ty_recording *recording, ty_tensor *const *results, bool will_replay);
void ty_release_template(ty_template *template);
/* The node of a call that has just run, with all but its outputs connected. NULL without a template. */
ty_node *ty_node_of_call(const ty_recording *recording, ty_tensor *const *arguments);

#endif
