#include "io/numerals.h"

#include <locale.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_LENGTH = 400, EXACT_DIGITS = 15 };

/* A numeral, respelled for strtod: a sign, no groups, and a point for the mark. */
typedef struct {
    const char *next, *end;
    char text[MAX_LENGTH + 2];
    int length, whole, fraction;  /* digits before the mark, and after it or -1 if there is none */
    bool has_other_mark, is_bare; /* between its groups; with no exponent, and not a word */
} numeral;

static inline bool take(numeral *number, const char *text)
{
    size_t length = strlen(text);
    bool found = (size_t)(number->end - number->next) >= length && !memcmp(number->next, text, length);
    number->next += found ? length : 0;
    return found;
}

static inline void copy_sign(numeral *number)
{
    bool is_negative = !take(number, "+") && (take(number, "-") || take(number, "\u2212"));
    number->text[number->length++] = is_negative ? '-' : '+';
}

static inline int copy_digits(numeral *number)
{
    const char *first = number->next, *next = first;
    while (next < number->end && (unsigned char)(*next - '0') < 10)
        next++;
    memcpy(number->text + number->length, first, (size_t)(next - first));
    number->length += (int)(next - first);
    number->next = next;
    return (int)(next - first);
}

/* Groups of three digits, each after the same separator. */
static bool copy_groups(numeral *number, char mark)
{
    const char *const separators[] = {mark == '.' ? "," : ".", " ", "'", "\u00a0", "\u202f", "\u2019"};
    for (int i = 0; i < TY_COUNT(separators) && number->whole <= 3; i++) {
        for (; take(number, separators[i]); number->whole += 3) {
            number->has_other_mark = i == 0;
            if (copy_digits(number) != 3)
                return false;
        }
    }
    return true;
}

static bool copy_word(numeral *number)
{
    size_t left = (size_t)(number->end - number->next);
    if (!(left == 3 && !strncasecmp(number->next, "nan", left)) &&
        !((left == 3 || left == 8) && !strncasecmp(number->next, "infinity", left)))
        return false;
    memcpy(number->text + number->length, number->next, left);
    number->text[number->length + (int)left] = '\0';
    return true;
}

static bool respell(const char *text, size_t length, char mark, numeral *number)
{
    if (length >= MAX_LENGTH)
        return false;
    number->next = text, number->end = text + length;
    number->length = 0, number->fraction = -1, number->has_other_mark = number->is_bare = false;
    copy_sign(number);
    number->whole = copy_digits(number);
    bool goes_on = number->next < number->end && *number->next != mark;
    if (goes_on && number->whole >= 1 && number->whole <= 3 && number->text[1] != '0' &&
        !copy_groups(number, mark))
        return false;
    if (take(number, mark == '.' ? "." : ",")) {
        number->text[number->length++] = '.';
        number->fraction = copy_digits(number);
    }
    if (number->whole == 0 && number->fraction <= 0)
        return number->fraction < 0 && copy_word(number);
    number->is_bare = !take(number, "e") && !take(number, "E");
    if (!number->is_bare) {
        number->text[number->length++] = 'e';
        copy_sign(number);
    }
    bool is_complete = number->is_bare || copy_digits(number);
    number->text[number->length] = '\0';
    return is_complete && number->next == number->end;
}

/* Most cells are a minus, a few digits and perhaps a mark. Their digits and power of ten are exact doubles,
 * so one division rounds as strtod does. That takes 16 ns for a cell of bench/csv.lua, and strtod_l 93. */
typedef struct {
    int64_t digits;      /* negative if the text is not of that form */
    int whole, fraction; /* as in a numeral */
} simple_numeral;

static inline simple_numeral scan_simple(const char *text, size_t length, char mark)
{
    const simple_numeral other = {.digits = -1};
    if (length == 0 || length > EXACT_DIGITS)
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

ty_numeral_kind ty_classify_numeral(const char *text, size_t length)
{
    simple_numeral simple = scan_simple(text, length, '.');
    if (simple.digits >= 0 && simple.fraction < 0)
        return length > 1 && *text == '0' ? TY_CODE_NUMERAL : TY_PLAIN_NUMERAL;
    if (simple.digits >= 0 && (simple.fraction != 3 || simple.whole > 3))
        return TY_POINT_NUMERAL;
    numeral number;
    if (!respell(text, length, '.', &number))
        return respell(text, length, ',', &number) ? TY_COMMA_NUMERAL : TY_NO_NUMERAL;
    bool is_whole = number.is_bare && number.fraction < 0;
    if (is_whole && (*text == '0' || strtoull(number.text + 1, NULL, 10) > UINT64_C(1) << 53))
        return TY_CODE_NUMERAL;
    if (number.fraction < 0 && !number.has_other_mark)
        return TY_PLAIN_NUMERAL;
    ty_numeral_kind doubtful = number.has_other_mark ? TY_DOUBTFUL_COMMA : TY_DOUBTFUL_POINT;
    bool may_be_grouped = number.is_bare && number.length <= 8;
    return may_be_grouped && respell(text, length, ',', &number) ? doubtful : TY_POINT_NUMERAL;
}

static locale_t c_locale;

static void make_c_locale(void)
{
    c_locale = newlocale(LC_ALL_MASK, "C", NULL);
}

bool ty_read_numeral(const char *text, size_t length, char mark, double *value)
{
    static const double powers[EXACT_DIGITS] = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6, 1e7,
                                                1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    simple_numeral simple = scan_simple(text, length, mark);
    if (simple.digits >= 0) {
        *value = (double)simple.digits / powers[TY_MAX(simple.fraction, 0)] * (*text == '-' ? -1 : 1);
        return true;
    }
    numeral number;
    if (!respell(text, length, mark, &number))
        return false;
    pthread_once(&once, make_c_locale);
    *value = strtod_l(number.text, NULL, c_locale);
    return true;
}
