/* What a tokenizer does before its model. Each step turns a piece of text into pieces for the next, depth
 * first, so a step may also give ids of its own, and they fall in the right place. */
#ifndef TY_TEXT_PIPELINE_H
#define TY_TEXT_PIPELINE_H

#include "text/model.h"
#include "text/pattern.h"

enum { TY_MAX_TEXT_STEPS = 64 };

typedef enum {
    TY_STEP_ADDED_TOKENS, /* takes them out; `pattern` matches a character of a word */
    TY_STEP_SPLIT,        /* at `pattern` */
    TY_STEP_REPLACE,      /* `pattern` with `text` */
    TY_STEP_SURROUND,     /* `pattern` with `text` on both sides */
    TY_STEP_PREPEND,      /* `text` */
    TY_STEP_NORMALIZE,
    TY_STEP_LOWERCASE,
    TY_STEP_MAP,         /* by the precompiled map in `text` */
    TY_STEP_SPELL_BYTES, /* each as a visible character, as GPT-2 does */
} ty_step_kind;

/* What a split does with a match. */
typedef enum {
    TY_REMOVED,
    TY_ISOLATED,
    TY_MERGED_WITH_PREVIOUS,
    TY_MERGED_WITH_NEXT,
    TY_CONTIGUOUS
} ty_split_behavior;

typedef struct {
    int32_t id; /* negative for one that stays in the text */
    bool single_word, lstrip, rstrip;
} ty_added_token;

typedef struct {
    ty_step_kind kind;
    ty_pattern *pattern;
    ty_buffer text;
    ty_split_behavior behavior;
    bool invert;
    bool unless_present, only_first; /* of prepending: not twice, and only where the whole text starts */
    bool compose, compatible;
    ty_buffer added;           /* of ty_added_token */
    ty_vocabulary added_texts; /* whose ids are places in `added` */
    ty_trie trie;
} ty_text_step;

typedef struct {
    int count;
    ty_text_step steps[];
} ty_pipeline;

/* Checks a step whose fields are set and whose tokens are added, and opens the library that it needs. */
ty_status ty_step_prepare(ty_text_step *step);
ty_status ty_step_add_token(ty_text_step *step, ty_string text, ty_added_token token);
void ty_step_free(ty_text_step *step);

/* Adds to `out` the text's ids as int32_t, or without a model the pieces themselves. */
ty_status ty_pipeline_run(const ty_pipeline *pipeline, const ty_token_model *model, ty_string text,
                          ty_buffer *out);

#endif
