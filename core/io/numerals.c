#include "io/numerals.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_LENGTH = 400, MAX_DIGITS = 19, MAX_EXPONENT = 100000 };

#define EXACT_LIMIT (UINT64_C(1) << 53)

/* The value is `digits` times 10 to the `exponent`, unless there are more than MAX_DIGITS that count. */
typedef struct {
    const char *next, *end;
    const char *first, *last; /* of the digits before any exponent */
    uint64_t digits;
    int significant, exponent;
    bool negative, is_whole, has_point, has_comma;
    double special; /* infinity or NaN; otherwise 0 */
} numeral;

static inline bool at_digit(const numeral *number)
{
    return number->next < number->end && (unsigned char)(*number->next - '0') < 10;
}

static inline bool take(numeral *number, const char *text)
{
    size_t length = strlen(text);
    bool found = (size_t)(number->end - number->next) >= length && !memcmp(number->next, text, length);
    number->next += found ? length : 0;
    return found;
}

static inline bool take_sign(numeral *number)
{
    return !take(number, "+") && (take(number, "-") || take(number, "\u2212"));
}

static inline int take_digits(numeral *number)
{
    const char *first = number->next;
    uint64_t digits = number->digits;
    int significant = number->significant;
    for (; at_digit(number); number->next++) {
        digits = digits * 10 + (uint64_t)(*number->next - '0');
        significant += significant || digits;
    }
    number->digits = digits;
    number->significant = significant;
    return (int)(number->next - first);
}

static inline bool take_mark(numeral *number, char mark)
{
    if (number->next == number->end || *number->next != mark)
        return false;
    number->next++;
    number->has_point |= mark == '.';
    number->has_comma |= mark == ',';
    return true;
}

/* Groups of three digits, each after the same separator. */
static bool take_groups(numeral *number, char mark)
{
    static const char *const separators[] = {" ", "'", "\u00a0", "\u202f", "\u2019"};
    bool grouped = false;
    for (char other = mark == '.' ? ',' : '.'; take_mark(number, other); grouped = true)
        if (take_digits(number) != 3)
            return false;
    for (int i = 0; i < TY_COUNT(separators) && !grouped; i++)
        for (; take(number, separators[i]); grouped = true)
            if (take_digits(number) != 3)
                return false;
    return true;
}

static bool take_exponent(numeral *number)
{
    bool negative = take_sign(number), has_digits = at_digit(number);
    int exponent = 0;
    for (; at_digit(number); number->next++)
        exponent = TY_MIN(exponent * 10 + (*number->next - '0'), MAX_EXPONENT);
    number->exponent += negative ? -exponent : exponent;
    number->is_whole = false;
    return has_digits;
}

static bool is_special(numeral *number)
{
    size_t left = (size_t)(number->end - number->next);
    if ((left == 3 || left == 8) && !strncasecmp(number->next, "infinity", left))
        number->special = INFINITY;
    else if (left == 3 && !strncasecmp(number->next, "nan", left))
        number->special = NAN;
    return number->special != 0;
}

static inline bool scan(const char *text, size_t length, char mark, numeral *number)
{
    *number = (numeral){.next = text, .end = text + length, .is_whole = true};
    if (length > MAX_LENGTH)
        return false;
    number->negative = take_sign(number);
    number->first = number->next;
    int count = take_digits(number);
    bool may_be_grouped = count >= 1 && count <= 3 && *number->first != '0';
    if (may_be_grouped && number->next < number->end && *number->next != mark && !take_groups(number, mark))
        return false;
    if (take_mark(number, mark)) {
        number->exponent = -take_digits(number);
        number->is_whole = false;
        count -= number->exponent;
    }
    if (count == 0)
        return number->is_whole && is_special(number);
    number->last = number->next;
    if ((take(number, "e") || take(number, "E")) && !take_exponent(number))
        return false;
    return number->next == number->end;
}

/* Most cells are a minus, a few digits and perhaps a mark, and skip the general scan. */
typedef struct {
    int64_t digits;      /* negative if the text is not of that form */
    int whole, fraction; /* digits before and after the mark; -1 after it if there is none */
} simple_numeral;

static inline simple_numeral scan_simple(const char *text, size_t length, char mark)
{
    enum { MAX_SIMPLE_LENGTH = 15 };
    const simple_numeral other = {.digits = -1};
    if (length == 0 || length > MAX_SIMPLE_LENGTH)
        return other;
    int first = *text == '-', end = (int)length, mark_at = end;
    int64_t digits = 0;
    for (int i = first; i < end; i++) {
        if ((unsigned char)(text[i] - '0') < 10)
            digits = digits * 10 + (text[i] - '0');
        else if (text[i] == mark && mark_at == end)
            mark_at = i;
        else
            return other;
    }
    return mark_at == first ? other : (simple_numeral){digits, mark_at - first, end - mark_at - 1};
}

static bool is_too_long(const numeral *number)
{
    return number->is_whole && (number->significant > MAX_DIGITS || number->digits > EXACT_LIMIT);
}

ty_numeral_kind ty_classify_numeral(const char *text, size_t length)
{
    simple_numeral simple = scan_simple(text, length, '.');
    if (simple.digits >= 0 && (simple.fraction != 3 || simple.whole > 3))
        return simple.fraction < 0 ? TY_PLAIN_NUMERAL : TY_POINT_NUMERAL;
    numeral number;
    if (!scan(text, length, '.', &number))
        return scan(text, length, ',', &number) ? TY_COMMA_NUMERAL : TY_NO_NUMERAL;
    if (is_too_long(&number))
        return TY_NUMERAL_TOO_LONG;
    if (!number.has_point && !number.has_comma)
        return TY_PLAIN_NUMERAL;
    ty_numeral_kind doubtful = number.has_point ? TY_DOUBTFUL_POINT : TY_DOUBTFUL_COMMA;
    bool may_be_grouped =
        *number.first != '0' && number.last - number.first <= 7 && number.last == number.end;
    return may_be_grouped && scan(text, length, ',', &number) ? doubtful : TY_POINT_NUMERAL;
}

/* With no decimal mark in what it reads, strtod does not depend on the locale. */
static double convert_slowly(const numeral *number)
{
    char plain[MAX_LENGTH + 16];
    size_t length = 0;
    for (const char *next = number->first; next < number->last; next++)
        if (*next >= '0' && *next <= '9')
            plain[length++] = *next;
    plain[length++] = 'e';
    plain[length++] = number->exponent < 0 ? '-' : '+';
    for (int place = MAX_EXPONENT; place; place /= 10)
        plain[length++] = (char)('0' + abs(number->exponent) / place % 10);
    plain[length] = '\0';
    return strtod(plain, NULL);
}

bool ty_read_numeral(const char *text, size_t length, char mark, double *value)
{
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    simple_numeral simple = scan_simple(text, length, mark);
    if (simple.digits >= 0) {
        *value = (double)simple.digits / powers[TY_MAX(simple.fraction, 0)] * (*text == '-' ? -1 : 1);
        return true;
    }
    numeral number;
    if (!scan(text, length, mark, &number))
        return false;
    int scale = abs(number.exponent);
    if (number.special != 0)
        *value = number.special;
    else if (number.significant > MAX_DIGITS || number.digits > EXACT_LIMIT || scale >= TY_COUNT(powers))
        *value = convert_slowly(&number);
    else /* both operands are exact, so there is one rounding */
        *value = number.exponent < 0 ? (double)number.digits / powers[scale]
                                     : (double)number.digits * powers[scale];
    *value = number.negative && !isnan(*value) ? -*value : *value;
    return true;
}
