/* The two long members of a tokenizer.json, read straight into a model. As values of a scripting language
 * they take five times as long and ten times the memory. The rest of the file is left to a JSON library. */
#ifndef TY_TEXT_MODEL_JSON_H
#define TY_TEXT_MODEL_JSON_H

#include "text/model.h"

typedef struct {
    ty_string vocab, merges; /* with no data if absent */
} ty_model_json;

/* Finds them in the file's "model". Nothing is checked, and a damaged file may seem to have neither. */
ty_model_json ty_find_model_json(ty_string file);

/* An object of ids by token, or a list of [token, score]. */
ty_status ty_read_vocabulary_json(ty_vocabulary *vocabulary, ty_string json);
/* A list of "left right", or of ["left", "right"]. */
ty_status ty_read_merges_json(ty_token_model *model, ty_string json);

#endif
