/* The tokens whose scores have the largest sum, by Viterbi's algorithm. */
#include "text/model.h"

/* The best path to a place in the word. */
typedef struct {
    double score;
    int32_t id, length; /* of its last token; the length is 0 while no path is known */
} path;

static void consider(path *paths, size_t start, size_t end, int32_t id, double score)
{
    score += paths[start].score;
    if (!paths[end].length || score > paths[end].score)
        paths[end] = (path){score, id, (int32_t)(end - start)};
}

static void find_paths(const ty_token_model *model, ty_string word, path *paths)
{
    for (size_t start = 0, next = 0; start < word.length; start = next) {
        next = start + ty_character_length(word.data[start]);
        bool is_known = false;
        const ty_trie_node *node = ty_trie_root(&model->trie);
        for (size_t end = start + 1; node && end <= word.length; end++) {
            node = ty_trie_child(&model->trie, node, word.data[end - 1]);
            if (node && node->value != TY_NOT_FOUND) {
                consider(paths, start, end, node->value,
                         ty_vocabulary_token(&model->vocabulary, node->value)->score);
                is_known |= end == next;
            }
        }
        if (!is_known)
            consider(paths, start, next, model->unknown, model->unknown_score);
    }
}

/* In reverse, as the path is read. */
static ty_status add_unknown_run(const ty_token_model *model, ty_string run, ty_buffer *ids)
{
    int32_t id = ty_vocabulary_id(&model->vocabulary, run);
    if (id != TY_NOT_FOUND)
        return ty_buffer_add_id(ids, id);
    if (!ty_falls_back_to_bytes(model, run))
        return model->unknown == TY_NOT_FOUND ? ty_refuse_unknown(run)
                                              : ty_buffer_add_id(ids, model->unknown);
    for (size_t i = run.length; i > 0; i--)
        TY_TRY(ty_buffer_add_id(ids, model->byte_ids[(uint8_t)run.data[i - 1]]));
    return TY_OK;
}

ty_status ty_encode_unigram(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                            ty_buffer *ids)
{
    size_t size = (word.length + 1) * sizeof(path), before = ids->length;
    TY_TRY(ty_buffer_reserve(&scratch->nodes, size));
    path *paths = memset(scratch->nodes.data, 0, size);
    find_paths(model, word, paths);
    for (size_t end = word.length, start = end; end > 0; end = start) {
        while (start > 0 && paths[start].id == model->unknown)
            start -= (size_t)paths[start].length;
        if (start < end) {
            TY_TRY(add_unknown_run(model, ty_substring(word, start, end), ids));
        } else {
            TY_TRY(ty_buffer_add_id(ids, paths[end].id));
            start -= (size_t)paths[end].length;
        }
    }
    int32_t *first = (int32_t *)(ids->data + before), *last = (int32_t *)(ids->data + ids->length) - 1;
    for (; first < last; first++, last--) {
        int32_t moved = *first;
        *first = *last;
        *last = moved;
    }
    return TY_OK;
}
