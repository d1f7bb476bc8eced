/* A tokenizer's model, which turns one word into ids. */
#ifndef TY_TEXT_MODEL_H
#define TY_TEXT_MODEL_H

#include "text/vocabulary.h"

enum { TY_MAX_AFFIX_BYTES = 64, TY_MAX_TEXT_BYTES = 1 << 29 };

typedef enum { TY_BPE, TY_WORD_PIECE, TY_UNIGRAM, TY_WORD_LEVEL } ty_model_kind;

typedef struct {
    char text[TY_MAX_AFFIX_BYTES];
    size_t length;
} ty_affix;

typedef struct {
    int32_t left, right, joined;
} ty_merge;

typedef struct {
    int32_t left, right;
    int32_t rank; /* from 1; 0 for an empty slot */
} ty_ranked_pair;

/* Starts zeroed. The caller fills and indexes the vocabulary, sets the settings, adds any merges, and
 * prepares it. */
typedef struct {
    ty_model_kind kind;
    ty_vocabulary vocabulary;
    int32_t unknown;   /* an id, or TY_NOT_FOUND */
    bool drop_unknown; /* without that id: whether unknown text is left out, rather than refused */
    bool fuse_unknown, byte_fallback, ignore_merges;
    ty_affix prefix, suffix; /* of tokens that go on with a word, and of those that end one */
    size_t max_word_characters;

    int32_t byte_ids[256]; /* of "<0x00>" and so on */
    ty_trie trie;          /* from a token's text to its id */
    double unknown_score;
    ty_buffer merges;      /* a ty_merge for each rank */
    ty_ranked_pair *ranks; /* a hash table */
    size_t rank_mask;
    uint8_t joinable[256][256 / 8]; /* bits for the bytes that meet where some merge joins two tokens */
} ty_token_model;

/* Memory that one thread's words share. Starts zeroed. */
typedef struct {
    ty_buffer nodes, pairs, heap;
    int32_t last_pairs[256]; /* by a rank's last byte */
} ty_model_scratch;

void ty_model_scratch_free(ty_model_scratch *scratch);

/* Cuts "left right" at its space. False if it has none. */
bool ty_split_merge(ty_string merge, ty_string *left, ty_string *right);
ty_status ty_model_add_merge(ty_token_model *model, ty_string left, ty_string right);
ty_status ty_model_prepare(ty_token_model *model);
void ty_model_free(ty_token_model *model);

/* Adds an int32_t to `ids` for each token of a word that is not empty. */
ty_status ty_model_encode(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                          ty_buffer *ids);

/* Between the files of the models. */
ty_status ty_rank_merges(ty_token_model *model);
ty_status ty_encode_bpe(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                        ty_buffer *ids);
ty_status ty_encode_unigram(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                            ty_buffer *ids);
bool ty_falls_back_to_bytes(const ty_token_model *model, ty_string text);
ty_status ty_refuse_unknown(ty_string text);

#endif
