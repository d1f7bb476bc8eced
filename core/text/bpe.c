/* Byte-pair encoding: the best-ranked pair of neighbours is joined, again and again. A word is cut wherever
 * no merge could join two neighbours, so the work stays in cache even when the word is a whole text. */
#include "text/model.h"

typedef struct {
    int32_t id; /* TY_NOT_FOUND once it is joined to the one before */
    int32_t before, after;
} symbol;

enum { ENDS_CHAIN = -1, TAKEN = -2 };

/* Two neighbours that a merge could join, by the place of the left one. */
typedef struct {
    int32_t rank, place, next;
} pair;

/* Pairs of one rank, from left to right. */
typedef struct {
    uint64_t order; /* the first one's rank, then its place */
    int32_t first;
} chain;

/* A heap of chains rather than of pairs: a long run of one letter makes only a few, and so takes linear time.
 */
typedef struct {
    pair *pairs;
    chain *heap;
    int32_t *last_pairs; /* where a chain of each rank may end */
    int32_t pair_count;
    size_t chain_count;
} queue;

typedef struct {
    const ty_token_model *model;
    ty_model_scratch *scratch; /* whose nodes are the symbols */
    ty_buffer *ids;
    uint8_t last_byte; /* of the last symbol's token */
} merger;

bool ty_split_merge(ty_string merge, ty_string *left, ty_string *right)
{
    const char *space = memchr(merge.data, ' ', merge.length);
    if (space) {
        *left = ty_substring(merge, 0, (size_t)(space - merge.data));
        *right = ty_substring(merge, left->length + 1, merge.length);
    }
    return space != NULL;
}

ty_status ty_model_add_merge(ty_token_model *model, ty_string left, ty_string right)
{
    const ty_vocabulary *vocabulary = &model->vocabulary;
    ty_merge merge = {ty_vocabulary_id(vocabulary, left), ty_vocabulary_id(vocabulary, right), TY_NOT_FOUND};
    size_t skipped = model->prefix.length;
    if (merge.left != TY_NOT_FOUND && merge.right != TY_NOT_FOUND && left.length && right.length > skipped) {
        char joined[2 * TY_MAX_TOKEN_BYTES];
        memcpy(joined, left.data, left.length);
        memcpy(joined + left.length, right.data + skipped, right.length - skipped);
        merge.joined =
            ty_vocabulary_id(vocabulary, (ty_string){joined, left.length + right.length - skipped});
    }
    if (merge.joined == TY_NOT_FOUND)
        return ty_fail(TY_ERR_ARGUMENT,
                       "the merge of \"%.*s\" and \"%.*s\" needs a token that the vocabulary lacks",
                       (int)TY_MIN(left.length, 60), left.data, (int)TY_MIN(right.length, 60), right.data);
    uint8_t last = (uint8_t)left.data[left.length - 1], first = (uint8_t)right.data[0];
    model->joinable[last][first / 8] |= 1 << first % 8;
    if (model->merges.length == TY_MAX_TOKEN_IDS * sizeof merge)
        return ty_fail(TY_ERR_ARGUMENT, "there are more than %d merges", TY_MAX_TOKEN_IDS);
    return ty_buffer_add(&model->merges, &merge, sizeof merge);
}

/* The table's address seeds the hash, so that a file cannot choose pairs that collide. */
static ty_ranked_pair *slot_of(const ty_token_model *model, int32_t left, int32_t right)
{
    for (size_t at = ty_mix(((uint64_t)left << 32 | (uint32_t)right) ^ (uintptr_t)model->ranks);; at++) {
        ty_ranked_pair *slot = &model->ranks[at & model->rank_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

ty_status ty_rank_merges(ty_token_model *model)
{
    const ty_merge *merges = (const ty_merge *)model->merges.data;
    size_t count = model->merges.length / sizeof *merges;
    while (model->rank_mask < 2 * count)
        model->rank_mask = 2 * model->rank_mask + 1;
    model->ranks = ty_calloc(model->rank_mask + 1, sizeof *model->ranks);
    if (!model->ranks)
        return TY_ERR_MEMORY;
    for (size_t i = 0; i < count; i++)
        *slot_of(model, merges[i].left, merges[i].right) =
            (ty_ranked_pair){merges[i].left, merges[i].right, (int32_t)i + 1};
    return TY_OK;
}

static chain chain_from(const queue *q, int32_t first)
{
    return (chain){(uint64_t)q->pairs[first].rank << 32 | (uint32_t)q->pairs[first].place, first};
}

static void offer(queue *q, const ty_token_model *model, const symbol *symbols, int32_t place)
{
    if (place < 0 || symbols[place].after < 0)
        return;
    int32_t rank = slot_of(model, symbols[place].id, symbols[symbols[place].after].id)->rank;
    if (!rank)
        return;
    int32_t added = q->pair_count++, *last = &q->last_pairs[rank & 0xFF], before = *last;
    q->pairs[added] = (pair){rank, place, ENDS_CHAIN};
    *last = added;
    if (before < added && q->pairs[before].next == ENDS_CHAIN && q->pairs[before].rank == rank &&
        q->pairs[before].place < place) {
        q->pairs[before].next = added;
        return;
    }
    chain fresh = chain_from(q, added);
    size_t at = q->chain_count++;
    for (; at > 0 && q->heap[(at - 1) / 2].order > fresh.order; at = (at - 1) / 2)
        q->heap[at] = q->heap[(at - 1) / 2];
    q->heap[at] = fresh;
}

/* The pair of the best rank, and of those the leftmost. */
static pair take_best(queue *q)
{
    pair best = q->pairs[q->heap[0].first];
    q->pairs[q->heap[0].first].next = TAKEN;
    chain moved = best.next == ENDS_CHAIN ? q->heap[--q->chain_count] : chain_from(q, best.next);
    size_t at = 0;
    for (size_t child = 1; child < q->chain_count; at = child, child = 2 * at + 1) {
        child += child + 1 < q->chain_count && q->heap[child + 1].order < q->heap[child].order;
        if (q->heap[child].order >= moved.order)
            break;
        q->heap[at] = q->heap[child];
    }
    q->heap[at] = moved;
    return best;
}

/* Merges the symbols so far, and moves them to the ids. */
static ty_status flush(merger *m)
{
    ty_model_scratch *scratch = m->scratch;
    symbol *symbols = (symbol *)scratch->nodes.data;
    size_t count = scratch->nodes.length / sizeof *symbols;
    if (!count)
        return TY_OK;
    /* A merge takes one pair and adds two. */
    TY_TRY(ty_buffer_reserve(&scratch->pairs, 3 * count * sizeof(pair)));
    TY_TRY(ty_buffer_reserve(&scratch->heap, 2 * count * sizeof(chain)));
    queue q = {(pair *)scratch->pairs.data, (chain *)scratch->heap.data, scratch->last_pairs};
    symbols[count - 1].after = -1;
    for (size_t place = 0; place < count; place++)
        offer(&q, m->model, symbols, (int32_t)place);
    while (q.chain_count) {
        pair best = take_best(&q);
        const ty_merge *merge = (const ty_merge *)m->model->merges.data + best.rank - 1;
        symbol *left = &symbols[best.place];
        if (left->id != merge->left || left->after < 0 || symbols[left->after].id != merge->right)
            continue; /* one of the two has been joined to another since */
        symbols[left->after].id = TY_NOT_FOUND;
        left->id = merge->joined;
        left->after = symbols[left->after].after;
        if (left->after >= 0)
            symbols[left->after].before = best.place;
        offer(&q, m->model, symbols, left->before);
        offer(&q, m->model, symbols, best.place);
    }
    for (int32_t place = 0; place >= 0; place = symbols[place].after)
        TY_TRY(ty_buffer_add_id(m->ids, symbols[place].id));
    scratch->nodes.length = 0;
    return TY_OK;
}

static ty_status add_symbol(merger *m, int32_t id, ty_string token)
{
    uint8_t first = token.length ? (uint8_t)token.data[0] : 0;
    if (!(m->model->joinable[m->last_byte][first / 8] >> first % 8 & 1))
        TY_TRY(flush(m));
    m->last_byte = token.length ? (uint8_t)token.data[token.length - 1] : 0;
    if (m->scratch->nodes.length > TY_MAX_TEXT_BYTES * sizeof(symbol))
        return ty_fail(TY_ERR_ARGUMENT, "a word is too long");
    int32_t place = (int32_t)(m->scratch->nodes.length / sizeof(symbol));
    return ty_buffer_add(&m->scratch->nodes, &(symbol){id, place - 1, place + 1}, sizeof(symbol));
}

static ty_status add_by_id(merger *m, int32_t id)
{
    const ty_vocabulary *vocabulary = &m->model->vocabulary;
    return add_symbol(m, id, ty_token_text(vocabulary, ty_vocabulary_token(vocabulary, id)));
}

/* The character at `start`, with the affixes that its place in the word asks for. */
static ty_string spell(const ty_token_model *model, ty_string word, size_t start, size_t end, char *memory)
{
    size_t prefix = start > 0 ? model->prefix.length : 0,
           suffix = end == word.length ? model->suffix.length : 0;
    if (!prefix && !suffix)
        return ty_substring(word, start, end);
    memcpy(memory, model->prefix.text, prefix);
    memcpy(memory + prefix, word.data + start, end - start);
    memcpy(memory + prefix + end - start, model->suffix.text, suffix);
    return (ty_string){memory, prefix + end - start + suffix};
}

ty_status ty_encode_bpe(const ty_token_model *model, ty_string word, ty_model_scratch *scratch,
                        ty_buffer *ids)
{
    merger m = {model, scratch, ids};
    bool owes_unknown = false;
    scratch->nodes.length = 0;
    for (size_t at = 0, end = 0; at < word.length; at = end) {
        char memory[2 * TY_MAX_AFFIX_BYTES + 4];
        end = at + ty_character_length(word.data[at]);
        ty_string token = spell(model, word, at, end, memory);
        int32_t id = ty_vocabulary_id(&model->vocabulary, token);
        if (id == TY_NOT_FOUND && ty_falls_back_to_bytes(model, token)) {
            for (size_t i = 0; i < token.length; i++)
                TY_TRY(add_by_id(&m, model->byte_ids[(uint8_t)token.data[i]]));
            continue;
        }
        if (owes_unknown && (id != TY_NOT_FOUND || !model->fuse_unknown))
            TY_TRY(add_by_id(&m, model->unknown));
        owes_unknown = id == TY_NOT_FOUND && model->unknown != TY_NOT_FOUND;
        if (id != TY_NOT_FOUND)
            TY_TRY(add_symbol(&m, id, token));
        else if (!owes_unknown && !model->drop_unknown)
            return ty_refuse_unknown(token);
    }
    if (owes_unknown)
        TY_TRY(add_by_id(&m, model->unknown));
    return flush(&m);
}
