#include "text/unicode.h"

#include "text/libraries.h"

#include <stdlib.h>

enum { STABLE = 1 << 1, COMPAT = 1 << 2, COMPOSE = 1 << 3, DECOMPOSE = 1 << 4 };
enum { LONGEST_DECOMPOSITION = 18, COMBINING_CLASSES = 256, FEW_MARKS = 16 };

static bool is_ascii(char byte)
{
    return (uint8_t)byte < 0x80;
}

static int combining_class(int32_t code)
{
    return ty_utf8proc.get_property(code)->combining_class;
}

/* A stable sort by class. utf8proc's own takes quadratic time on a long run of marks. */
static ty_status sort_marks(int32_t *marks, size_t count)
{
    if (count <= FEW_MARKS) {
        for (size_t i = 1; i < count; i++)
            for (size_t j = i; j > 0 && combining_class(marks[j - 1]) > combining_class(marks[j]); j--) {
                int32_t moved = marks[j];
                marks[j] = marks[j - 1];
                marks[j - 1] = moved;
            }
        return TY_OK;
    }
    int32_t *sorted = ty_calloc(count, sizeof *sorted);
    if (!sorted)
        return TY_ERR_MEMORY;
    size_t places[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        places[combining_class(marks[i]) + 1]++;
    for (int i = 0; i < COMBINING_CLASSES; i++)
        places[i + 1] += places[i];
    for (size_t i = 0; i < count; i++)
        sorted[places[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *marks);
    free(sorted);
    return TY_OK;
}

static ty_status normalize_run(ty_string run, int options, ty_buffer *scratch, ty_buffer *out)
{
    scratch->length = 0;
    for (size_t at = 0; at < run.length; at += ty_character_length(run.data[at])) {
        int32_t parts[LONGEST_DECOMPOSITION];
        ptrdiff_t count =
            ty_utf8proc.decompose_char(ty_code_point(run.data + at), parts, TY_COUNT(parts), options, NULL);
        TY_TRY(ty_buffer_add(scratch, parts, (size_t)count * sizeof *parts));
    }
    int32_t *codes = (int32_t *)scratch->data;
    size_t count = scratch->length / sizeof *codes;
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(codes[end]))
            end++;
        TY_TRY(sort_marks(codes + start, end - start));
    }
    if (options & COMPOSE)
        count = (size_t)ty_utf8proc.normalize_utf32(codes, (ptrdiff_t)count, options);
    for (size_t i = 0; i < count; i++)
        TY_TRY(ty_buffer_add_character(out, codes[i]));
    return TY_OK;
}

/* Before the next ASCII, or before the one jamo that some versions of utf8proc lose after a syllable. */
static size_t run_end(ty_string text, size_t start)
{
    enum { JUNGSEONG_O_YAE = 0x11A7 };
    size_t end = start;
    while (end < text.length && !is_ascii(text.data[end]) &&
           (end == start || ty_code_point(text.data + end) != JUNGSEONG_O_YAE))
        end += ty_character_length(text.data[end]);
    return end;
}

ty_status ty_normalize(ty_string text, bool compose, bool compatible, ty_buffer *out)
{
    int options = STABLE | (compose ? COMPOSE : DECOMPOSE) | (compatible ? COMPAT : 0);
    ty_buffer scratch = {0};
    ty_status status = TY_OK;
    for (size_t done = 0, end = 0; done < text.length && !status; done = end) {
        while (end < text.length && is_ascii(text.data[end]))
            end++;
        /* ASCII stays as it is, but for the last letter, which marks may follow. */
        size_t start = end > done && end < text.length ? end - 1 : end;
        end = run_end(text, end);
        status = ty_buffer_add(out, text.data + done, start - done);
        if (!status && start < end)
            status = normalize_run(ty_substring(text, start, end), options, &scratch, out);
    }
    free(scratch.data);
    return status;
}

ty_status ty_lowercase(ty_string text, ty_buffer *out)
{
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    for (size_t at = 0; at < text.length; at += ty_character_length(text.data[at])) {
        int32_t code = ty_code_point(text.data + at);
        int32_t lower = code >= 0x80                 ? ty_utf8proc.tolower(code)
                        : code >= 'A' && code <= 'Z' ? code + 32
                                                     : code;
        TY_TRY(ty_buffer_add_character(out, lower));
        if (code == DOTTED_CAPITAL_I)
            TY_TRY(ty_buffer_add_character(out, DOT_ABOVE));
    }
    return TY_OK;
}
