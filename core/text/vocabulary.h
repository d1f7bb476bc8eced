/* Tokens and their ids, found by either. */
#ifndef TY_TEXT_VOCABULARY_H
#define TY_TEXT_VOCABULARY_H

#include "text/trie.h"

enum { TY_MAX_TOKEN_IDS = 1 << 22, TY_MAX_TOKEN_BYTES = 1 << 12, TY_MAX_VOCABULARY_BYTES = 1 << 24 };

typedef struct {
    uint32_t start, length; /* in the vocabulary's text */
    int32_t id;
    double score;
} ty_token;

/* Starts zeroed. Tokens are added, then indexed once, and then looked up. */
typedef struct {
    ty_buffer text;
    ty_token *tokens;
    int count, capacity;
    int distinct;              /* tokens that differ in their text */
    int id_count;              /* one more than the largest id */
    uint32_t *by_text, *by_id; /* places in `tokens` plus one; the first is a hash table */
    size_t mask;
} ty_vocabulary;

/* The id is as a file gives it, and is checked. */
ty_status ty_vocabulary_add(ty_vocabulary *vocabulary, ty_string text, double id, double score);
/* Of tokens with one text, the last is the one that is found. */
ty_status ty_vocabulary_index(ty_vocabulary *vocabulary);
void ty_vocabulary_free(ty_vocabulary *vocabulary);

/* TY_NOT_FOUND if there is no such token. */
int32_t ty_vocabulary_id(const ty_vocabulary *vocabulary, ty_string text);
/* NULL if no token has the id. */
const ty_token *ty_vocabulary_token(const ty_vocabulary *vocabulary, int64_t id);

static inline ty_string ty_token_text(const ty_vocabulary *vocabulary, const ty_token *token)
{
    return (ty_string){vocabulary->text.data + token->start, token->length};
}

/* Builds a trie from the tokens' texts to their ids. */
ty_status ty_vocabulary_trie(const ty_vocabulary *vocabulary, ty_trie *trie);

/* Refuses a token that is too long, or not UTF-8. */
ty_status ty_check_token(ty_string text);

#endif
