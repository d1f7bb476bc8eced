#include "text/vocabulary.h"

#include "base/hash.h"
#include "io/text_input.h"

#include <stdlib.h>

ty_status ty_check_token(ty_string text)
{
    if (text.length > TY_MAX_TOKEN_BYTES)
        return ty_fail(TY_ERR_ARGUMENT, "a token has %zu bytes, and the limit is %d", text.length,
                       TY_MAX_TOKEN_BYTES);
    if (ty_utf8_prefix(text.data, text.length) != text.length)
        return ty_fail(TY_ERR_ARGUMENT, "a token is not UTF-8");
    return TY_OK;
}

ty_status ty_vocabulary_add(ty_vocabulary *vocabulary, ty_string text, double id, double score)
{
    TY_TRY(ty_check_token(text));
    if (!(id >= 0 && id < TY_MAX_TOKEN_IDS) || id != (int32_t)id)
        return ty_fail(TY_ERR_ARGUMENT, "the id of the token \"%.*s\" must be an integer from 0 to %d",
                       (int)text.length, text.data, TY_MAX_TOKEN_IDS - 1);
    if (vocabulary->count == TY_MAX_TOKEN_IDS || vocabulary->text.length > TY_MAX_VOCABULARY_BYTES)
        return ty_fail(TY_ERR_ARGUMENT, "the vocabulary is too large: the limits are %d tokens and %d MiB",
                       TY_MAX_TOKEN_IDS, TY_MAX_VOCABULARY_BYTES >> 20);
    if (!ty_grow(&vocabulary->tokens, vocabulary->count, &vocabulary->capacity, sizeof(ty_token)))
        return TY_ERR_MEMORY;
    ty_token token = {(uint32_t)vocabulary->text.length, (uint32_t)text.length, (int32_t)id, score};
    TY_TRY(ty_buffer_add(&vocabulary->text, text.data, text.length));
    vocabulary->tokens[vocabulary->count++] = token;
    vocabulary->id_count = TY_MAX(vocabulary->id_count, token.id + 1);
    return TY_OK;
}

static uint32_t *slot_of(const ty_vocabulary *vocabulary, ty_string text)
{
    for (size_t at = ty_hash(text.data, text.length, (uintptr_t)vocabulary->by_text);; at++) {
        uint32_t *slot = &vocabulary->by_text[at & vocabulary->mask];
        if (!*slot)
            return slot;
        ty_string held = ty_token_text(vocabulary, &vocabulary->tokens[*slot - 1]);
        if (held.length == text.length && memcmp(held.data, text.data, text.length) == 0)
            return slot;
    }
}

ty_status ty_vocabulary_index(ty_vocabulary *vocabulary)
{
    while (vocabulary->mask < 2 * (size_t)vocabulary->count)
        vocabulary->mask = 2 * vocabulary->mask + 1;
    vocabulary->by_text = ty_calloc(vocabulary->mask + 1, sizeof(uint32_t));
    vocabulary->by_id = ty_calloc((size_t)vocabulary->id_count + 1, sizeof(uint32_t));
    if (!vocabulary->by_text || !vocabulary->by_id)
        return TY_ERR_MEMORY;
    for (int i = 0; i < vocabulary->count; i++) {
        const ty_token *token = &vocabulary->tokens[i];
        uint32_t *slot = slot_of(vocabulary, ty_token_text(vocabulary, token));
        vocabulary->distinct += !*slot;
        *slot = vocabulary->by_id[token->id] = (uint32_t)i + 1;
    }
    return TY_OK;
}

ty_status ty_vocabulary_trie(const ty_vocabulary *vocabulary, ty_trie *trie)
{
    ty_trie_key *keys = ty_calloc((size_t)vocabulary->count + 1, sizeof *keys);
    if (!keys)
        return TY_ERR_MEMORY;
    for (int i = 0; i < vocabulary->count; i++) {
        const ty_token *token = &vocabulary->tokens[i];
        keys[i] = (ty_trie_key){vocabulary->text.data + token->start, token->length, token->id};
    }
    ty_status status = ty_trie_build(trie, keys, (size_t)vocabulary->count);
    free(keys);
    return status;
}

void ty_vocabulary_free(ty_vocabulary *vocabulary)
{
    free(vocabulary->text.data);
    free(vocabulary->tokens);
    free(vocabulary->by_text);
    free(vocabulary->by_id);
}

int32_t ty_vocabulary_id(const ty_vocabulary *vocabulary, ty_string text)
{
    uint32_t place = *slot_of(vocabulary, text);
    return place ? vocabulary->tokens[place - 1].id : TY_NOT_FOUND;
}

const ty_token *ty_vocabulary_token(const ty_vocabulary *vocabulary, int64_t id)
{
    uint32_t place = id >= 0 && id < vocabulary->id_count ? vocabulary->by_id[id] : 0;
    return place ? &vocabulary->tokens[place - 1] : NULL;
}
