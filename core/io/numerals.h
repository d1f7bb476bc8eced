/* Numbers as people and spreadsheets write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, -1e-3, inf. */
#ifndef TY_IO_NUMERALS_H
#define TY_IO_NUMERALS_H

#include "base/status.h"

typedef enum {
    TY_NO_NUMERAL,
    TY_PLAIN_NUMERAL,  /* 1234: the same with either decimal mark */
    TY_POINT_NUMERAL,  /* 1.5 or 1,234.5: a number only if the mark is a point */
    TY_COMMA_NUMERAL,  /* 1,5 or 1.234,5 */
    TY_DOUBTFUL_POINT, /* 1.234: a different number with each */
    TY_DOUBTFUL_COMMA, /* 1,234 */
    TY_CODE_NUMERAL,   /* 007, or a whole number beyond 2^53: a double would lose some of it */
    TY_NUMERAL_KINDS
} ty_numeral_kind;

ty_numeral_kind ty_classify_numeral(const char *text, size_t length);
/* The nearest double, given the decimal mark, '.' or ','. False if the text is no number. */
bool ty_read_numeral(const char *text, size_t length, char mark, double *value);

#endif
