/* The rows of a CSV file, one at a time, in memory that does not grow with the file. libcsv gives no line
 * numbers and knows no runs of spaces as a delimiter, and our two passes at its 350 MB/s would alone take
 * three quarters of the time of all of read_csv, which reads the numbers of bench/csv.lua at 130 MB/s. */
#ifndef TY_IO_CSV_H
#define TY_IO_CSV_H

#include "io/text_input.h"

enum { TY_MAX_CSV_ROW = 1 << 26, TY_MAX_CSV_COLUMNS = 1 << 18 };

/* Without its quotes, or else without the spaces around it. It lasts until the next row is read. */
typedef struct {
    char *text;
    size_t length;
    bool is_quoted, has_inner_quotes;
} ty_csv_cell;

typedef struct {
    ty_text_input input;
    char delimiter; /* ' ' stands for any run of spaces and tabs */
    char quote;     /* 0 if quotes are ordinary characters */
    char *buffer;
    size_t start, end, capacity;
    bool is_drained;
    int64_t line, next_line; /* where the current row and the next begin, from 1 */
    ty_csv_cell *cells;
    int count, cell_capacity;
    int filled; /* cells up to the last that is not empty */
} ty_csv;

/* ty_csv_close must follow, even after a failure. */
ty_status ty_csv_open(ty_csv *csv, const char *path, const char *encoding);
/* Goes to the start of a line of the file, to read from there with this delimiter and quote. */
ty_status ty_csv_seek(ty_csv *csv, int64_t line, char delimiter, char quote);
/* Reads the next row that is not blank. False at the end, or with a failure pending. */
bool ty_csv_next(ty_csv *csv);
void ty_csv_close(ty_csv *csv);

/* Takes off the spaces around a cell's text that are inside its quotes. */
void ty_csv_trim(ty_csv_cell *cell);

#endif
