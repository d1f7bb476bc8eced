#include "io/csv.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 1 << 18, LEAST_ROOM = 16 };

typedef enum { WHOLE, CUT, FAILED } outcome; /* CUT: the buffer ends inside it */

ty_status ty_csv_open(ty_csv *csv, const char *path, const char *encoding)
{
    *csv = (ty_csv){.delimiter = ',', .quote = '"', .next_line = 1};
    return ty_text_input_open(&csv->input, path, encoding);
}

void ty_csv_close(ty_csv *csv)
{
    ty_text_input_close(&csv->input);
    free(csv->buffer);
    free(csv->cells);
    *csv = (ty_csv){.input = csv->input};
}

static ty_status grow(ty_csv *csv)
{
    if (csv->capacity >= TY_MAX_CSV_ROW)
        return ty_fail(TY_ERR_FILE,
                       "%s: line %" PRId64
                       " is too large: the limit for a row is %d MiB; is a quote left open?",
                       csv->input.path, csv->next_line, TY_MAX_CSV_ROW >> 20);
    size_t capacity = TY_MAX(csv->capacity * 2, FIRST_CAPACITY);
    char *buffer = realloc(csv->buffer, capacity + 1);
    if (!buffer)
        return ty_fail(TY_ERR_MEMORY, "%s: out of memory for a row", csv->input.path);
    csv->buffer = buffer;
    csv->capacity = capacity;
    return TY_OK;
}

/* Keeps what has not been read, and fills the buffer. A line feed after the end stops every search. */
static ty_status refill(ty_csv *csv)
{
    if (csv->start > 0)
        memmove(csv->buffer, csv->buffer + csv->start, csv->end - csv->start);
    csv->end -= csv->start;
    csv->start = 0;
    if (csv->capacity - csv->end < LEAST_ROOM)
        TY_TRY(grow(csv));
    ty_status status = TY_OK;
    while (!status && !csv->is_drained && csv->capacity - csv->end >= LEAST_ROOM) {
        size_t length = 0;
        status = ty_text_input_read(&csv->input, csv->buffer + csv->end, csv->capacity - csv->end, &length);
        csv->end += status ? 0 : length;
        csv->is_drained = length == 0;
    }
    csv->buffer[csv->end] = '\n';
    return status;
}

static inline bool is_line_end(char c)
{
    return c == '\n' || c == '\r';
}

/* The length of the space, tab, no-break space or DOS end-of-file mark at `next`, or 0. */
static inline size_t space_at(const char *next, char delimiter)
{
    if (*next == ' ' || *next == '\x1a' || (*next == '\t' && delimiter != '\t'))
        return 1;
    return next[0] == '\xc2' && next[1] == '\xa0' ? 2 : 0;
}

static inline char *past_spaces(char *next, char delimiter)
{
    for (size_t length = space_at(next, delimiter); length; length = space_at(next, delimiter))
        next += length;
    return next;
}

static inline size_t trimmed_length(const char *text, size_t length)
{
    while (length > 0 && ((unsigned char)text[length - 1] <= ' ' || text[length - 1] == '\xa0')) {
        const char *last = text + length - 1;
        if (*last == '\xa0' && length > 1 && last[-1] == '\xc2')
            length -= 2;
        else if (*last == ' ' || *last == '\t' || *last == '\x1a')
            length--;
        else
            break;
    }
    return length;
}

void ty_csv_trim(ty_csv_cell *cell)
{
    size_t length = trimmed_length(cell->text, cell->length);
    char *first = length ? past_spaces(cell->text, 0) : cell->text;
    cell->length = length - (size_t)(first - cell->text);
    cell->text = first;
}

static outcome refuse_cell(const ty_csv *csv, int64_t line, const char *reason)
{
    ty_note_failure(TY_ERR_FILE,
                    "%s: line %" PRId64 ", column %d: %s; if quotes are plain text here, pass quote = false",
                    csv->input.path, line, csv->count + 1, reason);
    return FAILED;
}

/* Field by field: gcc clears a whole struct here with an instruction that takes longer than the cell does. */
static inline void start_cell(ty_csv_cell *cell, char *text, bool is_quoted)
{
    cell->text = text;
    cell->is_quoted = is_quoted;
    cell->has_inner_quotes = false;
}

/* Moves *at from the opening quote to the delimiter or line end that follows the closing one. */
static outcome scan_quoted(const ty_csv *csv, char **at, ty_csv_cell *cell, int64_t *line)
{
    const char *end = csv->buffer + csv->end;
    int64_t first_line = *line;
    char *next = *at + 1;
    start_cell(cell, next, true);
    for (; next < end && (*next != csv->quote || next[1] == csv->quote); next++) {
        *line += *next == '\n' || (*next == '\r' && next[1] != '\n');
        cell->has_inner_quotes |= *next == csv->quote;
        next += *next == csv->quote;
    }
    if (next == end)
        return csv->is_drained
                   ? refuse_cell(csv, first_line, "a quote is never closed, or the file is truncated")
                   : CUT;
    cell->length = (size_t)(next - cell->text);
    *at = past_spaces(next + 1, csv->delimiter);
    if (*at + 1 >= end && !csv->is_drained)
        return CUT;
    if (**at == csv->delimiter || is_line_end(**at) || (csv->delimiter == ' ' && *at > next + 1))
        return WHOLE;
    return refuse_cell(csv, *line, "text follows a closing quote (a quote inside quotes is written twice)");
}

static inline char *scan_plain(char *first, char delimiter, ty_csv_cell *cell)
{
    char *next = first;
    for (;; next++) {
        while (*next != delimiter && (unsigned char)*next >= ' ')
            next++;
        if (*next == delimiter || is_line_end(*next) || (delimiter == ' ' && *next == '\t'))
            break;
    }
    start_cell(cell, first, false);
    cell->length = trimmed_length(first, (size_t)(next - first));
    return delimiter == ' ' ? past_spaces(next, delimiter) : next;
}

static bool make_room_for_cell(ty_csv *csv)
{
    if (csv->count < TY_MAX_CSV_COLUMNS)
        return csv->count < csv->cell_capacity ||
               ty_grow(&csv->cells, csv->count, &csv->cell_capacity, sizeof *csv->cells);
    ty_note_failure(TY_ERR_FILE, "%s: line %" PRId64 " is too large: the limit is %d columns",
                    csv->input.path, csv->next_line, TY_MAX_CSV_COLUMNS);
    return false;
}

/* `next` is at the end of the row's last line. */
static outcome finish_row(ty_csv *csv, const char *next, int64_t last_line)
{
    size_t at = (size_t)(next - csv->buffer);
    if (at + 1 >= csv->end && !csv->is_drained)
        return CUT;
    csv->start = TY_MIN(at + (next[0] == '\r' && next[1] == '\n' ? 2 : 1), csv->end);
    csv->line = csv->next_line;
    csv->next_line = last_line + 1;
    return WHOLE;
}

static outcome scan_row(ty_csv *csv)
{
    const char delimiter = csv->delimiter;
    int64_t line = csv->next_line;
    csv->count = csv->filled = 0;
    for (char *next = csv->buffer + csv->start; make_room_for_cell(csv); next += delimiter != ' ') {
        ty_csv_cell *cell = &csv->cells[csv->count];
        outcome found = WHOLE;
        next = past_spaces(next, delimiter);
        if (*next == csv->quote)
            found = scan_quoted(csv, &next, cell, &line);
        else
            next = scan_plain(next, delimiter, cell);
        if (found != WHOLE)
            return found;
        csv->count++;
        csv->filled = cell->length ? csv->count : csv->filled;
        if (is_line_end(*next))
            return finish_row(csv, next, line);
    }
    return FAILED;
}

static outcome skip_line(ty_csv *csv)
{
    const char *next = csv->buffer + csv->start;
    while (!is_line_end(*next))
        next++;
    return finish_row(csv, next, csv->next_line);
}

static bool advance(ty_csv *csv, outcome (*scan)(ty_csv *))
{
    for (;;) {
        if (csv->start == csv->end && csv->is_drained)
            return false;
        outcome found = csv->start < csv->end ? scan(csv) : CUT;
        if (found != CUT)
            return found == WHOLE;
        if (refill(csv))
            return false;
    }
}

ty_status ty_csv_seek(ty_csv *csv, int64_t line, char delimiter, char quote)
{
    TY_TRY(ty_text_input_rewind(&csv->input));
    csv->delimiter = delimiter;
    csv->quote = quote;
    csv->start = csv->end = 0;
    csv->is_drained = false;
    csv->next_line = 1;
    while (csv->next_line < line && advance(csv, skip_line))
        continue;
    return ty_failure();
}

static void drop_doubled_quotes(ty_csv_cell *cell, char quote)
{
    size_t length = 0;
    for (size_t i = 0; i < cell->length; i += cell->text[i] == quote ? 2 : 1)
        cell->text[length++] = cell->text[i];
    cell->length = length;
}

/* Writers mark a row of empty cells that is meant as data by quoting the first. */
static bool is_blank(const ty_csv *csv)
{
    return csv->filled == 0 && !(csv->cells[0].is_quoted && (csv->count == 1 || !csv->cells[1].is_quoted));
}

bool ty_csv_next(ty_csv *csv)
{
    do {
        if (!advance(csv, scan_row))
            return false;
    } while (is_blank(csv));
    for (int i = 0; i < csv->filled; i++)
        if (csv->cells[i].has_inner_quotes)
            drop_doubled_quotes(&csv->cells[i], csv->quote);
    return true;
}
