#include "io/text_input.h"
#include "text/libraries.h"
#include "text/unicode.h"

enum { UNIT = sizeof(uint32_t), HAS_LEAF = 1 << 8, IS_FAR = 1 << 9 };
enum { LONGEST_WHOLE_GRAPHEME = 5 }; /* in bytes; the tokenizers library maps longer ones by character */

static uint32_t read_unit(const char *bytes)
{
    uint32_t unit = 0;
    memcpy(&unit, bytes, UNIT);
    return unit;
}

static ty_string replacements(ty_string map)
{
    return ty_substring(map, UNIT + read_unit(map.data), map.length);
}

ty_status ty_check_character_map(ty_string map)
{
    if (map.length > UNIT && read_unit(map.data) < map.length - UNIT && !map.data[map.length - 1]) {
        ty_string texts = replacements(map);
        if (ty_utf8_prefix(texts.data, texts.length) == texts.length)
            return TY_OK;
    }
    return ty_fail(TY_ERR_ARGUMENT, "the precompiled_charsmap is damaged");
}

/* Zero past the end of the trie, which no byte matches. */
static uint32_t unit_at(ty_string map, uint32_t node)
{
    return node < read_unit(map.data) / UNIT ? read_unit(map.data + UNIT + (size_t)node * UNIT) : 0;
}

static uint32_t children(uint32_t unit)
{
    return (unit >> 10) << (unit & IS_FAR ? 8 : 0);
}

/* What the shortest known start of `key` maps to, or NULL. */
static const char *look_up(ty_string map, ty_string key)
{
    uint32_t node = children(unit_at(map, 0));
    for (size_t i = 0; i < key.length && key.data[i]; i++) {
        node ^= (uint8_t)key.data[i];
        uint32_t unit = unit_at(map, node);
        if ((unit & 0x800000FF) != (uint8_t)key.data[i])
            break;
        node ^= children(unit);
        if (unit & HAS_LEAF) {
            ty_string texts = replacements(map);
            size_t place = unit_at(map, node) & 0x7FFFFFFF;
            return place < texts.length && !ty_is_continuation(texts.data[place]) ? texts.data + place : NULL;
        }
    }
    return NULL;
}

static size_t grapheme_end(ty_string text, size_t start)
{
    int32_t state = 0, before = ty_code_point(text.data + start);
    size_t end = start + ty_character_length(text.data[start]);
    for (; end < text.length; end += ty_character_length(text.data[end])) {
        int32_t code = ty_code_point(text.data + end);
        if ((before | code) < 0x80 ? before != '\r' || code != '\n'
                                   : ty_utf8proc.grapheme_break_stateful(before, code, &state))
            break;
        before = code;
    }
    return end;
}

ty_status ty_map_characters(ty_string text, ty_string map, size_t limit, ty_buffer *out)
{
    for (size_t at = 0, grapheme = 0, end = 0; at < text.length && out->length <= limit; at = end) {
        const char *mapped = NULL;
        size_t next = at + ty_character_length(text.data[at]);
        if (at == grapheme) {
            end = grapheme = grapheme_end(text, at);
            if (end > next && end - at <= LONGEST_WHOLE_GRAPHEME)
                mapped = look_up(map, ty_substring(text, at, end));
        }
        if (!mapped) {
            end = next;
            mapped = look_up(map, ty_substring(text, at, end));
        }
        TY_TRY(mapped ? ty_buffer_add(out, mapped, strlen(mapped))
                      : ty_buffer_add(out, text.data + at, end - at));
    }
    return TY_OK;
}
