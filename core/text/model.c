#include "text/model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { UNKNOWN_PENALTY = 10, MAX_SHOWN = 60 };

ty_status ty_model_prepare(ty_token_model *model)
{
    const ty_vocabulary *vocabulary = &model->vocabulary;
    for (int byte = 0; byte < TY_COUNT(model->byte_ids); byte++) {
        char name[16];
        ty_string token = {name, (size_t)snprintf(name, sizeof name, "<0x%02X>", byte)};
        model->byte_ids[byte] = ty_vocabulary_id(vocabulary, token);
    }
    if (model->kind == TY_BPE)
        return ty_rank_merges(model);
    double lowest = INFINITY;
    for (int i = 0; i < vocabulary->count; i++)
        lowest = TY_MIN(lowest, vocabulary->tokens[i].score);
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    return ty_vocabulary_trie(vocabulary, &model->trie);
}

void ty_model_free(ty_token_model *model)
{
    ty_vocabulary_free(&model->vocabulary);
    free(model->trie.data);
    free(model->merges.data);
    free(model->ranks);
}

void ty_model_scratch_free(ty_model_scratch *scratch)
{
    free(scratch->nodes.data);
    free(scratch->pairs.data);
    free(scratch->heap.data);
}

bool ty_falls_back_to_bytes(const ty_token_model *model, ty_string text)
{
    for (size_t i = 0; model->byte_fallback && i < text.length; i++)
        if (model->byte_ids[(uint8_t)text.data[i]] == TY_NOT_FOUND)
            return false;
    return model->byte_fallback;
}

ty_status ty_refuse_unknown(ty_string text)
{
    return ty_fail(TY_ERR_ARGUMENT, "the vocabulary has neither \"%.*s\" nor a token for unknown text",
                   (int)TY_MIN(text.length, MAX_SHOWN), text.data);
}

static ty_status add_unknown(const ty_token_model *model, ty_string word, ty_buffer *ids)
{
    return model->unknown == TY_NOT_FOUND ? ty_refuse_unknown(word) : ty_buffer_add_id(ids, model->unknown);
}

/* The longest token at each place. A word that cannot be spelt so is unknown as a whole. */
static ty_status encode_word_piece(const ty_token_model *model, ty_string word, ty_buffer *ids)
{
    size_t characters = 0, before = ids->length;
    for (size_t i = 0; i < word.length; i++)
        characters += !ty_is_continuation(word.data[i]);
    if (characters > model->max_word_characters)
        return add_unknown(model, word, ids);
    for (size_t at = 0, length = 0; at < word.length; at += length) {
        const ty_trie_node *node = ty_trie_root(&model->trie);
        for (size_t i = 0; at > 0 && i < model->prefix.length && node; i++)
            node = ty_trie_child(&model->trie, node, model->prefix.text[i]);
        int32_t id = ty_trie_longest(&model->trie, node, ty_substring(word, at, word.length), &length);
        if (id == TY_NOT_FOUND) {
            ids->length = before;
            return add_unknown(model, word, ids);
        }
        TY_TRY(ty_buffer_add_id(ids, id));
    }
    return TY_OK;
}

ty_status ty_model_encode(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                          ty_buffer *ids)
{
    if (model->kind == TY_WORD_PIECE)
        return encode_word_piece(model, word, ids);
    if (model->kind == TY_UNIGRAM)
        return ty_encode_unigram(model, word, scratch, ids);
    if (model->kind == TY_WORD_LEVEL || model->ignore_merges) {
        int32_t id = ty_vocabulary_id(&model->vocabulary, word);
        if (id != TY_NOT_FOUND)
            return ty_buffer_add_id(ids, id);
    }
    return model->kind == TY_BPE ? ty_encode_bpe(model, word, scratch, ids) : add_unknown(model, word, ids);
}
