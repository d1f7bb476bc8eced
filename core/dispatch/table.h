/* The operator table as dispatch and the bindings use it. */
#ifndef TY_DISPATCH_TABLE_H
#define TY_DISPATCH_TABLE_H

#include "dispatch/operator.h"

typedef enum {
    TY_TAKES_TENSOR,
    TY_TAKES_TENSORS,
    TY_TAKES_OPERAND,
    TY_TAKES_NUMBER,
    TY_TAKES_REAL,
    TY_TAKES_INT,
    TY_TAKES_BOOL,
    TY_TAKES_TEXT,
    TY_TAKES_INTS,
    TY_TAKES_REALS,
    TY_TAKES_SHAPE,
    TY_TAKES_DIM,
    TY_TAKES_NEWDIM,
    TY_TAKES_DIMS,
    TY_TAKES_POSITION,
    TY_TAKES_POSITIONS,
    TY_TAKES_DTYPE,
    TY_TAKES_DEVICE,
    TY_TAKES_GENERATOR,
    TY_TAKES_WORD,
} ty_parameter_type;

typedef struct {
    ty_parameter_type type;
    const char *name;
    const char *words; /* of TY_TAKES_WORD, separated by | */
    bool is_optional, is_saved;
    ty_value fallback;
} ty_parameter;

typedef struct ty_entry {
    const ty_operator *row;
    const char *family;
    const char *name; /* with a trailing _ if in_place */
    bool in_place;
    int count, positional; /* of parameters; Lua may give the first `positional` by position */
    ty_parameter *parameter;
    unsigned saved_results;
    ty_formula formula; /* of an element-wise row */
    struct ty_entry *overload;
    const struct ty_complex_form *complex_form;
} ty_entry;

/* How rows that were written for real numbers take complex ones. */
typedef struct ty_complex_form {
    const char *names; /* of rows, separated by spaces */
    /* Runs instead of the row, as a composite, when an argument is complex. NULL if the row serves as it is.
     */
    ty_value (*run)(const ty_entry *entry, const ty_value *arg);
} ty_complex_form;

extern const ty_complex_form ty_complex_forms[];

/* Has `run` make a call for a recording, and may give attention's fused result in place of its own. */
ty_value ty_run_watching_for_attention(ty_entry *entry, ty_value *arg,
                                       ty_value (*run)(ty_entry *, ty_value *));
/* Says that x has just been made of one number, which written-out attention may then use as its filler. */
void ty_note_constant(ty_tensor *x, ty_value number);

/* Every row, and every in-place form made from one. */
ty_entry *ty_entries(int *count);
ty_entry *ty_find_entry(const char *name); /* NULL if there is none */
/* Fills in what a row's `args` and `saves` declare. The memory lasts as long as the process. */
ty_status ty_parse_signature(ty_entry *entry);
/* The place of `word` among a parameter's `words`, or -1. */
int ty_word_number(const char *words, const char *word);

/* Arguments as a caller gave them. */
typedef struct {
    const ty_value *positional;
    int count;
    const char *const *names;
    const ty_value *named;
    int named_count;
    bool from_lua; /* counts from 1, and follows the rules for Lua in operator.h */
} ty_arguments;

/* Arguments checked against a signature. */
typedef struct {
    ty_value arg[TY_MAX_ARGS];
    ty_value single[TY_MAX_ARGS]; /* backs lists of one */
} ty_frame;

/* The first overload that takes the arguments, or NULL with a failure pending. */
ty_entry *ty_bind_arguments(ty_entry *entry, const ty_arguments *given, ty_frame *frame);
/* The one path of every operator call. The result is in the pool. */
ty_value ty_dispatch(ty_entry *entry, const ty_arguments *given);

/* For a binding, and an entry that has a shortcut: tries a call that depends on no mode and runs no
 * collector, with one argument for each parameter. The caller owns the result. NULL, with nothing done, if it
 * needs more. */
bool ty_has_shortcut(const ty_entry *entry);
ty_tensor *ty_try_small_call(ty_entry *entry, const ty_value *arg);

/* The steps of dispatch. The shortcut returns NULL, having done nothing, for a call that is not simple. */
ty_tensor *ty_try_shortcut(ty_entry *entry, const ty_arguments *given);
ty_value ty_run_row(ty_entry *entry, const ty_value *arg);
ty_value ty_run_primitive(ty_entry *entry, const ty_value *arg);
/* `into` may be NULL. */
ty_tensor *ty_run_elementwise(ty_entry *entry, const ty_value *arg, ty_tensor *into);

#endif
