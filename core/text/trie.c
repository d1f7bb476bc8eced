#include "text/trie.h"

#include <stdlib.h>

ty_status ty_pair_table_reserve(ty_pair_table *table, size_t count)
{
    size_t size = table->mask + 1;
    if (table->slots && 2 * count <= size)
        return TY_OK;
    while (size <= 2 * count)
        size *= 2;
    ty_pair_table larger = {ty_calloc(size, sizeof *larger.slots), size - 1, table->count};
    if (!larger.slots)
        return TY_ERR_MEMORY;
    /* An address, which a file cannot know and so cannot choose colliding keys for. */
    larger.seed = table->slots ? table->seed : (uintptr_t)larger.slots;
    for (size_t i = 0; table->slots && i <= table->mask; i++)
        if (table->slots[i].value_after)
            *ty_pair_table_slot(&larger, table->slots[i].left, table->slots[i].right) = table->slots[i];
    free(table->slots);
    *table = larger;
    return TY_OK;
}

ty_status ty_pair_table_put(ty_pair_table *table, int32_t left, int32_t right, int32_t value)
{
    TY_TRY(ty_pair_table_reserve(table, table->count + 1));
    ty_pair_slot *slot = ty_pair_table_slot(table, left, right);
    table->count += !slot->value_after;
    *slot = (ty_pair_slot){left, right, value + 1};
    return TY_OK;
}

ty_status ty_trie_put(ty_trie *trie, ty_string key, int32_t value)
{
    int32_t node = 0;
    for (size_t i = 0; i < key.length; i++) {
        int32_t child = ty_trie_child(trie, node, key.data[i]);
        if (child == TY_NOT_FOUND) {
            TY_TRY(ty_buffer_add_id(&trie->values, TY_NOT_FOUND));
            child = (int32_t)(trie->values.length / sizeof(int32_t));
            TY_TRY(ty_pair_table_put(&trie->children, node, (uint8_t)key.data[i], child));
        }
        node = child;
    }
    if (node)
        ((int32_t *)trie->values.data)[node - 1] = value;
    return TY_OK;
}

void ty_trie_free(ty_trie *trie)
{
    free(trie->children.slots);
    free(trie->values.data);
}

int32_t ty_trie_longest(const ty_trie *trie, int32_t node, ty_string text, size_t *length)
{
    int32_t found = TY_NOT_FOUND;
    for (size_t i = 0; i < text.length && (node = ty_trie_child(trie, node, text.data[i])) > 0; i++)
        if (ty_trie_value(trie, node) != TY_NOT_FOUND) {
            found = ty_trie_value(trie, node);
            *length = i + 1;
        }
    return found;
}
