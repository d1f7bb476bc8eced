#include "text/model_json.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_NUMERAL = 64 };

typedef struct {
    const char *at, *end;
} cursor;

static bool is_text(ty_string text, const char *wanted)
{
    return text.length == strlen(wanted) && memcmp(text.data, wanted, text.length) == 0;
}

/* From after an opening quote to its closing one, or to the end. */
static ty_string skip_string(cursor *c)
{
    const char *start = c->at;
    while (c->at < c->end && *c->at != '"')
        c->at += *c->at == '\\' && c->at + 1 < c->end ? 2 : 1;
    return (ty_string){start, (size_t)(c->at - start)};
}

ty_model_json ty_find_model_json(ty_string file)
{
    ty_model_json found = {0};
    ty_string last = {0}, *member = NULL;
    const char *start = NULL;
    bool in_model = false;
    cursor c = {file.data, file.data + file.length};
    for (int64_t depth = 0; c.at < c.end;) {
        char byte = *c.at++;
        if (byte == '"') {
            last = skip_string(&c);
            c.at += c.at < c.end;
        } else if ((byte == '{' || byte == '[') && ++depth == 2) {
            in_model = byte == '{' && is_text(last, "model");
        } else if ((byte == '{' || byte == '[') && depth == 3 && in_model) {
            member = is_text(last, "vocab") ? &found.vocab : is_text(last, "merges") ? &found.merges : NULL;
            start = c.at - 1;
        } else if ((byte == '}' || byte == ']') && --depth == 2 && member) {
            *member = (ty_string){start, (size_t)(c.at - start)};
            member = NULL;
        }
    }
    return found;
}

static void skip_space(cursor *c)
{
    while (c->at < c->end && (*c->at == ' ' || *c->at == '\n' || *c->at == '\r' || *c->at == '\t'))
        c->at++;
}

static bool take(cursor *c, char wanted)
{
    skip_space(c);
    bool is_there = c->at < c->end && *c->at == wanted;
    c->at += is_there;
    return is_there;
}

/* After a backslash and a "u". Negative if no four hexadecimal digits follow. */
static int32_t take_code_unit(cursor *c)
{
    char digits[5] = {0};
    for (int i = 0; i < 4; i++) {
        if (c->at == c->end || !isxdigit((uint8_t)*c->at))
            return -1;
        digits[i] = *c->at++;
    }
    return (int32_t)strtol(digits, NULL, 16);
}

/* After a backslash. Half a surrogate pair is left to the check for UTF-8. */
static int32_t take_escape(cursor *c)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *known = memchr(letters, *c->at, sizeof letters - 1);
    if (*c->at++ != 'u')
        return known ? meanings[known - letters] : -1;
    int32_t high = take_code_unit(c);
    if (high < 0xD800 || high > 0xDBFF || c->end - c->at < 2 || c->at[0] != '\\' || c->at[1] != 'u')
        return high;
    c->at += 2;
    int32_t low = take_code_unit(c);
    return low >= 0xDC00 && low <= 0xDFFF ? 0x10000 + ((high - 0xD800) << 10) + low - 0xDC00 : -1;
}

/* The text lies in the file, or in `memory` if it has escapes. */
static bool take_string(cursor *c, ty_buffer *memory, ty_string *text)
{
    if (!take(c, '"'))
        return false;
    *text = skip_string(c);
    if (!take(c, '"'))
        return false;
    if (!memchr(text->data, '\\', text->length))
        return true;
    memory->length = 0;
    for (cursor inner = {text->data, text->data + text->length}; inner.at < inner.end;) {
        char byte = *inner.at++;
        int32_t code = byte == '\\' ? take_escape(&inner) : 0;
        if (code < 0 ||
            (byte == '\\' ? ty_buffer_add_character(memory, code) : ty_buffer_add(memory, &byte, 1)))
            return false;
    }
    *text = ty_buffer_string(memory);
    return true;
}

static bool take_number(cursor *c, locale_t plain, double *number)
{
    char numeral[MAX_NUMERAL + 1], *end = NULL;
    int length = 0;
    bool is_natural = true;
    *number = 0;
    for (skip_space(c); c->at < c->end && length < MAX_NUMERAL; c->at++) {
        bool is_digit = *c->at >= '0' && *c->at <= '9';
        if (!is_digit && (!*c->at || !strchr("+-.eE", *c->at)))
            break;
        is_natural &= is_digit;
        *number = *number * 10 + (*c->at - '0');
        numeral[length++] = *c->at;
    }
    if (is_natural)
        return length > 0;
    numeral[length] = 0;
    *number = strtod_l(numeral, &end, plain);
    return !*end && isfinite(*number);
}

static ty_status refuse_entry(const char *list, int count, const char *wanted)
{
    return ty_fail(TY_ERR_ARGUMENT, "entry %d of the %s must be %s", count, list, wanted);
}

static ty_status read_token(cursor *c, bool is_list, locale_t plain, ty_buffer *memory,
                            ty_vocabulary *vocabulary)
{
    ty_string text = {0};
    double number = 0;
    if ((is_list && !take(c, '[')) || !take_string(c, memory, &text) || !take(c, is_list ? ',' : ':') ||
        !take_number(c, plain, &number) || (is_list && !take(c, ']')))
        return refuse_entry("vocabulary", vocabulary->count + 1,
                            is_list ? "a token and its score" : "a token and its id");
    return is_list ? ty_vocabulary_add(vocabulary, text, vocabulary->count, number)
                   : ty_vocabulary_add(vocabulary, text, number, 0);
}

ty_status ty_read_vocabulary_json(ty_vocabulary *vocabulary, ty_string json)
{
    cursor c = {json.data, json.data + json.length};
    bool is_list = take(&c, '[');
    if (!is_list && !take(&c, '{'))
        return ty_fail(TY_ERR_ARGUMENT, "the vocabulary must be a list or an object");
    locale_t plain =
        newlocale(LC_ALL_MASK, "C", (locale_t)0); /* the host's may write decimals with a comma */
    if (!plain)
        return ty_fail(TY_ERR_MEMORY, "out of host memory for a locale");
    ty_buffer memory = {0};
    ty_status status = TY_OK;
    while (!status && !take(&c, is_list ? ']' : '}'))
        status = vocabulary->count && !take(&c, ',')
                     ? refuse_entry("vocabulary", vocabulary->count, "followed by a comma")
                     : read_token(&c, is_list, plain, &memory, vocabulary);
    free(memory.data);
    freelocale(plain);
    return status;
}

static ty_status read_merge(cursor *c, int count, ty_buffer *memory, ty_token_model *model)
{
    ty_string left = {0}, right = {0};
    if (count > 1 && !take(c, ','))
        return refuse_entry("merges", count - 1, "followed by a comma");
    bool is_read = take(c, '[') ? take_string(c, &memory[0], &left) && take(c, ',') &&
                                      take_string(c, &memory[1], &right) && take(c, ']')
                                : take_string(c, memory, &left) && ty_split_merge(left, &left, &right);
    return is_read ? ty_model_add_merge(model, left, right) : refuse_entry("merges", count, "two tokens");
}

ty_status ty_read_merges_json(ty_token_model *model, ty_string json)
{
    cursor c = {json.data, json.data + json.length};
    if (!take(&c, '[')) /* cjson writes an empty list as an object */
        return take(&c, '{') && take(&c, '}') ? TY_OK : ty_fail(TY_ERR_ARGUMENT, "the merges must be a list");
    ty_buffer memory[2] = {0};
    ty_status status = TY_OK;
    for (int count = 1; !status && !take(&c, ']'); count++)
        status = read_merge(&c, count, memory, model);
    free(memory[0].data);
    free(memory[1].data);
    return status;
}
