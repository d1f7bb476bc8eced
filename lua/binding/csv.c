/* The passes over a CSV file. lua/tycho/data/csv decides what its rows and columns mean. */
#include "io.h"

#include "io/csv.h"
#include "io/numerals.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define READER "tycho.CsvReader"

enum { MAX_SHOWN = 60 };
/* Besides its kind, a cell may have no quotes, or quotes that a number with a comma or space would need. */
enum { MISSING_WORD = TY_NUMERAL_KINDS, UNQUOTED, NEEDS_QUOTES, KINDS };

static const char *const kind_names[KINDS] = {
    [TY_NO_NUMERAL] = "text",
    [TY_PLAIN_NUMERAL] = "plain",
    [TY_POINT_NUMERAL] = "point",
    [TY_COMMA_NUMERAL] = "comma",
    [TY_DOUBTFUL_POINT] = "doubtful_point",
    [TY_DOUBTFUL_COMMA] = "doubtful_comma",
    [TY_CODE_NUMERAL] = "code",
    [MISSING_WORD] = "missing",
    [UNQUOTED] = "unquoted",
    [NEEDS_QUOTES] = "needs_quotes",
};

typedef struct {
    ty_csv csv;
    char path[];
} reader;

static ty_csv *check_reader(lua_State *L)
{
    return &((reader *)luaL_checkudata(L, 1, READER))->csv;
}

/* open_csv(path, encoding?) */
static int open_csv(lua_State *L)
{
    const char *path = tyl_check_path(L, 1), *encoding = luaL_optstring(L, 2, NULL);
    size_t length = strlen(path) + 1;
    reader *opened = lua_newuserdata(L, sizeof *opened + length);
    memcpy(opened->path, path, length);
    luaL_getmetatable(L, READER);
    tyl_call call = tyl_enter(L);
    ty_csv_open(&opened->csv, opened->path, encoding);
    lua_setmetatable(L, -2);
    tyl_leave(L, &call);
    return 1;
}

static int close_reader(lua_State *L)
{
    ty_csv_close(check_reader(L));
    return 0;
}

/* reader:seek(line, delimiter, quote), with "" for no quote. */
static int seek(lua_State *L)
{
    ty_csv *csv = check_reader(L);
    int64_t line = tyl_check_whole(L, 2);
    char delimiter = *luaL_checkstring(L, 3), quote = *luaL_checkstring(L, 4);
    tyl_call call = tyl_enter(L);
    ty_csv_seek(csv, line, delimiter, quote);
    tyl_leave(L, &call);
    return 0;
}

static bool next_row(lua_State *L, ty_csv *csv)
{
    tyl_call call = tyl_enter(L);
    bool found = ty_csv_next(csv);
    tyl_leave(L, &call);
    return found;
}

/* Without the apostrophe that keeps a spreadsheet from running the cell as a formula. */
static void push_text(lua_State *L, const ty_csv_cell *cell)
{
    size_t at = 0;
    while (at < cell->length && (cell->text[at] == '\'' || (at > 0 && cell->text[at] == ' ')))
        at++;
    bool is_guarded = at > 0 && at < cell->length && strchr("=+-@\t\r\n", cell->text[at]);
    lua_pushlstring(L, cell->text + is_guarded, cell->length - is_guarded);
}

static void set_number(lua_State *L, const char *field, int64_t value)
{
    lua_pushnumber(L, (lua_Number)value);
    lua_setfield(L, -2, field);
}

/* reader:row() gives the cells, with the fields line, next_line, filled, quoted and spaced; or nothing at the
 * end. */
static int row(lua_State *L)
{
    ty_csv *csv = check_reader(L);
    if (!next_row(L, csv))
        return 0;
    lua_createtable(L, csv->count, 3);
    int quoted = 0, spaced = 0;
    for (int i = 0; i < csv->count; i++) {
        push_text(L, &csv->cells[i]);
        lua_rawseti(L, -2, i + 1);
        quoted += csv->cells[i].is_quoted;
        spaced += i > 0 && csv->cells[i].text[-1] == ' ';
    }
    set_number(L, "quoted", quoted);
    set_number(L, "spaced", spaced);
    set_number(L, "line", csv->line);
    set_number(L, "next_line", csv->next_line);
    set_number(L, "filled", csv->filled);
    return 1;
}

/* A pass is called as reader:pass(layout, missing, ...). `missing` is the set of words for an empty cell. */
enum { LAYOUT = 2, MISSING = 3 };

typedef struct {
    int least, width; /* cells that a row must have, and may fill */
    bool pads, skips; /* what to do with other rows */
} layout;

static layout check_layout(lua_State *L)
{
    luaL_checktype(L, MISSING, LUA_TTABLE);
    lua_getfield(L, LAYOUT, "least");
    lua_getfield(L, LAYOUT, "width");
    lua_getfield(L, LAYOUT, "ragged");
    const char *ragged = luaL_checkstring(L, -1);
    layout rows = {luaL_checkint(L, -3), luaL_checkint(L, -2), !strcmp(ragged, "pad"),
                   !strcmp(ragged, "skip")};
    lua_pop(L, 3);
    return rows;
}

static bool next_data_row(lua_State *L, ty_csv *csv, const layout *rows)
{
    while (next_row(L, csv)) {
        bool is_short = csv->count < rows->least && !rows->pads, is_long = csv->filled > rows->width;
        if (!is_short && !is_long)
            return true;
        if (!rows->skips)
            tyl_error(L,
                      "%s: line %" PRId64 ", column %d: the row has %d %s, but the table has %d columns; %s",
                      csv->input.path, csv->line, is_short ? csv->count + 1 : rows->width + 1, csv->count,
                      csv->count == 1 ? "cell" : "cells", is_short ? rows->least : rows->width,
                      is_short ? "if the file is not truncated, pass ragged = \"pad\" or \"skip\""
                               : "check the options `delimiter` and `skip`, or pass ragged = \"skip\"");
    }
    return false;
}

static ty_csv_cell *trimmed(ty_csv_cell *cell)
{
    if (cell->is_quoted)
        ty_csv_trim(cell);
    return cell;
}

static bool is_missing(lua_State *L, const ty_csv_cell *cell)
{
    lua_pushlstring(L, cell->text, cell->length);
    lua_rawget(L, MISSING);
    bool found = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return found;
}

/* Sets found[column][kind] = { line =, text = }, where `found` is on top of the stack. */
static void note_first(lua_State *L, int column, int kind, int64_t line, const ty_csv_cell *cell)
{
    lua_rawgeti(L, -1, column + 1);
    lua_createtable(L, 0, 2);
    set_number(L, "line", line);
    lua_pushlstring(L, cell->text, ty_utf8_prefix(cell->text, TY_MIN(cell->length, MAX_SHOWN)));
    lua_setfield(L, -2, "text");
    lua_setfield(L, -2, kind_names[kind]);
    lua_pop(L, 1);
}

/* A bit for each. Once a column has text, only its quotes are of interest. */
static inline unsigned kinds_of(lua_State *L, const ty_csv_cell *cell, unsigned seen,
                                bool numbers_may_be_missing)
{
    unsigned quotes = cell->is_quoted ? 0 : 1U << UNQUOTED;
    if (seen >> TY_NO_NUMERAL & 1)
        return quotes;
    unsigned kind = ty_classify_numeral(cell->text, cell->length);
    if ((kind == TY_NO_NUMERAL || numbers_may_be_missing) && is_missing(L, cell))
        return 1U << MISSING_WORD;
    if (cell->is_quoted && (memchr(cell->text, ',', cell->length) || memchr(cell->text, ' ', cell->length)))
        quotes = 1U << NEEDS_QUOTES;
    return 1U << kind | quotes;
}

/* reader:survey(layout, missing, numbers_may_be_missing) gives the number of rows and, for each column, its
 * first cell of each kind. */
static int survey(lua_State *L)
{
    ty_csv *csv = check_reader(L);
    layout rows = check_layout(L);
    bool numbers_may_be_missing = lua_toboolean(L, 4);
    size_t bytes = (size_t)rows.width * sizeof(unsigned);
    unsigned *seen = memset(lua_newuserdata(L, bytes), 0, bytes);
    lua_createtable(L, rows.width, 0);
    for (int column = 0; column < rows.width; column++) {
        lua_newtable(L);
        lua_rawseti(L, -2, column + 1);
    }
    int64_t count = 0;
    for (; next_data_row(L, csv, &rows); count++) {
        for (int column = 0; column < csv->filled; column++) {
            const ty_csv_cell *cell = trimmed(&csv->cells[column]);
            unsigned kinds = cell->length ? kinds_of(L, cell, seen[column], numbers_may_be_missing) : 0;
            for (unsigned fresh = kinds & ~seen[column]; fresh; fresh &= fresh - 1)
                note_first(L, column, __builtin_ctz(fresh), csv->line, cell);
            seen[column] |= kinds;
        }
    }
    lua_pushnumber(L, (lua_Number)count);
    lua_insert(L, -2);
    return 2;
}

typedef struct {
    int column;
    char mark; /* 0 for text */
    double *numbers;
} target;

/* Reads the list of { column =, mark =, values = } at `index`, and pushes a list of the values. */
static target *check_targets(lua_State *L, int index, int64_t rows, int *count)
{
    *count = (int)lua_objlen(L, index);
    target *targets = lua_newuserdata(L, (size_t)*count * sizeof *targets);
    lua_createtable(L, *count, 0);
    for (int i = 0; i < *count; i++) {
        lua_rawgeti(L, index, i + 1);
        lua_getfield(L, -1, "column");
        lua_getfield(L, -2, "mark");
        lua_getfield(L, -3, "values");
        targets[i] = (target){luaL_checkint(L, -3) - 1, *luaL_optstring(L, -2, "")};
        size_t bytes = 0;
        if (targets[i].mark)
            targets[i].numbers = (double *)tyl_check_bytes(L, lua_gettop(L), &bytes);
        luaL_argcheck(L, targets[i].mark ? bytes == (size_t)rows * sizeof(double) : lua_istable(L, -1), index,
                      "no room for the values");
        lua_rawseti(L, -5, i + 1);
        lua_pop(L, 3);
    }
    return targets;
}

static double number_in(lua_State *L, const ty_csv *csv, const ty_csv_cell *cell, const target *to,
                        bool look_first)
{
    double value = NAN;
    if (cell->length == 0 || (look_first && is_missing(L, cell)))
        return value;
    if (!ty_read_numeral(cell->text, cell->length, to->mark, &value) && !is_missing(L, cell))
        tyl_error(L,
                  "%s: line %" PRId64
                  ", column %d: \"%.*s\" is not a number; see the options `decimal`, `missing` and `types`",
                  csv->input.path, csv->line, to->column + 1, (int)TY_MIN(cell->length, MAX_SHOWN),
                  cell->text);
    return value;
}

/* reader:fill(layout, missing, numbers_may_be_missing, rows, targets) */
static int fill(lua_State *L)
{
    ty_csv *csv = check_reader(L);
    layout rows = check_layout(L);
    bool numbers_may_be_missing = lua_toboolean(L, 4);
    int64_t total = tyl_check_whole(L, 5), done = 0;
    int count = 0;
    ty_csv_cell absent = {.text = ""};
    const target *targets = check_targets(L, 6, total, &count);
    for (; done < total && next_data_row(L, csv, &rows); done++) {
        for (int i = 0; i < count; i++) {
            int column = targets[i].column;
            ty_csv_cell *cell = column < csv->count ? &csv->cells[column] : &absent;
            if (targets[i].mark) {
                targets[i].numbers[done] =
                    number_in(L, csv, trimmed(cell), &targets[i], numbers_may_be_missing);
            } else {
                lua_rawgeti(L, -1, i + 1);
                push_text(L, cell);
                lua_rawseti(L, -2, (int)done + 1);
                lua_pop(L, 1);
            }
        }
    }
    tyl_call call = tyl_enter(L);
    if (!ty_file_check_unchanged(csv->input.file, &csv->input.facts) && done < total)
        ty_note_failure(TY_ERR_FILE, "%s: it changed while it was being read", csv->input.path);
    tyl_leave(L, &call);
    return 0;
}

/* numeral_kind(text) */
static int numeral_kind(lua_State *L)
{
    size_t length = 0;
    const char *text = luaL_checklstring(L, 1, &length);
    lua_pushstring(L, kind_names[ty_classify_numeral(text, length)]);
    return 1;
}

void tyl_open_csv(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"open_csv", open_csv}, {"numeral_kind", numeral_kind}, {NULL, NULL}};
    static const luaL_Reg methods[] = {
        {"seek", seek},          {"row", row},           {"survey", survey}, {"fill", fill},
        {"close", close_reader}, {"__gc", close_reader}, {NULL, NULL},
    };
    tyl_register(L, functions);
    tyl_register_type(L, READER, methods);
}
