#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void ty_append(ty_text *text, const char *format, ...)
{
    for (;;) {
        size_t room = text->capacity - text->length;
        va_list args;
        va_start(args, format);
        int written = vsnprintf(text->data ? text->data + text->length : NULL, room, format, args);
        va_end(args);
        size_t needed = written > 0 ? (size_t)written : 0;
        if (needed < room) {
            text->length += needed;
            return;
        }
        size_t capacity = 2 * (text->length + needed) + 256;
        char *data = realloc(text->data, capacity);
        if (!data) {
            ty_note_failure(TY_ERR_MEMORY, "out of host memory for %zu bytes of text", capacity);
            return;
        }
        text->data = data;
        text->capacity = capacity;
    }
}

ty_phrase ty_format_bytes(size_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    ty_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.*f %s", unit > 0, amount, units[unit]);
    return phrase;
}

ty_phrase ty_format_shape(const int64_t *sizes, int count)
{
    ty_phrase phrase = {"["};
    size_t used = 1;
    int shown = 0;
    for (; shown < count && used + 32 < sizeof phrase.text; shown++)
        used += (size_t)snprintf(phrase.text + used, 24, "%s%" PRId64, shown ? ", " : "", sizes[shown]);
    snprintf(phrase.text + used, 8, "%s]", shown < count ? ", ..." : "");
    return phrase;
}

/* As "lr" is of "learning_rate". */
static bool is_initials(const char *letters, const char *words)
{
    for (const char *word = words; *letters && *letters == *word; letters++) {
        word = strchr(word, '_');
        if (!word++)
            return !letters[1] && strchr(words, '_');
    }
    return false;
}

int ty_edit_distance(const char *a, const char *b)
{
    if (is_initials(b, a))
        return 1;
    enum { LONGEST = 48 };
    int m = (int)strnlen(a, LONGEST);
    int n = (int)strnlen(b, LONGEST);
    int cost[LONGEST + 1][LONGEST + 1] = {{0}};
    for (int i = 0; i <= m; i++)
        for (int j = 0; j <= n; j++) {
            int best = i + j;
            if (i && j) {
                best = TY_MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = TY_MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = TY_MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    return cost[m][n];
}
