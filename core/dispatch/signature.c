/* Reads a row's `args` and `saves`. */
#include "dispatch/table.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const type_names[TY_TAKES_WORD] = {
    "tensor", "tensors", "operand", "number", "real",     "int",       "bool",  "text",   "ints",     "reals",
    "shape",  "dim",     "newdim",  "dims",   "position", "positions", "dtype", "device", "generator"};

int ty_word_number(const char *words, const char *word)
{
    for (int number = 0;; number++) {
        size_t length = strcspn(words, "|");
        if (strncmp(words, word, length) == 0 && !word[length])
            return number;
        if (!words[length])
            return -1;
        words += length + 1;
    }
}

static ty_value read_default(const ty_parameter *parameter, const char *text)
{
    int word = parameter->type == TY_TAKES_WORD ? ty_word_number(parameter->words, text) : -1;
    if (word >= 0)
        return ty_integer_value(word);
    if (strcmp(text, "none") == 0)
        return TY_DEFAULT;
    if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0)
        return ty_boolean_value(*text == 't');
    char *end = NULL;
    long long integer = strtoll(text, &end, 10);
    if (!*end)
        return ty_integer_value(integer);
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0); /* the host's may use decimal commas */
    double real = strtod_l(text, &end, plain);
    freelocale(plain);
    return *end ? ty_text_value(text) : ty_real_value(real);
}

/* Cuts "type name=default" into its parts. */
static ty_status read_parameter(char *text, ty_parameter *parameter)
{
    char *name = strchr(text, ' ');
    if (!name)
        return ty_fail(TY_ERR_ARGUMENT, "\"%s\" needs a type and a name", text);
    *name++ = '\0';
    *parameter = (ty_parameter){.name = name, .words = text};
    while (parameter->type < TY_TAKES_WORD && strcmp(text, type_names[parameter->type]) != 0)
        parameter->type++;
    if (parameter->type == TY_TAKES_WORD && !strchr(text, '|'))
        return ty_fail(TY_ERR_ARGUMENT, "%s has the unknown type \"%s\"", name, text);
    char *fallback = strchr(name, '=');
    if (fallback) {
        *fallback++ = '\0';
        parameter->is_optional = true;
        parameter->fallback = read_default(parameter, fallback);
        if (parameter->type == TY_TAKES_WORD && parameter->fallback.kind == TY_TEXT)
            return ty_fail(TY_ERR_ARGUMENT, "%s has the unknown default \"%s\"", name, fallback);
    }
    return TY_OK;
}

static ty_status read_saves(ty_entry *entry)
{
    const char *name = entry->row->saves;
    for (size_t length = 0; name && *(name += strspn(name, " ,")); name += length) {
        length = strcspn(name, " ,");
        bool known = strncmp(name, "result", 6) == 0;
        if (known)
            entry->saved_results |= 1U << (length > 6 ? name[6] - '1' : 0);
        for (int i = 0; i < entry->count; i++)
            if (strncmp(entry->parameter[i].name, name, length) == 0 && !entry->parameter[i].name[length])
                known = entry->parameter[i].is_saved = true;
        if (!known)
            return ty_fail(TY_ERR_ARGUMENT, "it saves the unknown \"%.*s\"", (int)length, name);
    }
    return TY_OK;
}

static ty_status declare_formula(ty_entry *entry)
{
    const ty_operator *row = entry->row;
    ty_text inputs = {0};
    ty_text body = {0};
    for (int i = 0; i < entry->count; i++)
        ty_append(&inputs, "%s ", entry->parameter[i].name);
    bool sets_y = strncmp(row->value, "y = ", 4) == 0 || strchr(row->value, ';');
    ty_append(&body, "%s%s", sets_y ? "" : "y = ", row->value);
    entry->formula = (ty_formula){row->name, inputs.data, "y", body.data, row->grad};
    return ty_failure();
}

ty_status ty_parse_signature(ty_entry *entry)
{
    const char *args = entry->row->args ? entry->row->args : "";
    size_t limit = 1;
    for (const char *at = args; *at; at++)
        limit += *at == ',';
    entry->parameter = ty_calloc(1, limit * sizeof(ty_parameter) + strlen(args) + 1);
    if (!entry->parameter)
        return ty_failure();
    char *rest = memcpy(entry->parameter + limit, args, strlen(args) + 1);

    entry->positional = -1;
    for (char *text = NULL; rest && *rest;) {
        text = strsep(&rest, ",");
        text += strspn(text, " ");
        if (*text == '*')
            entry->positional = entry->count;
        else if (entry->count == TY_MAX_ARGS)
            return ty_fail(TY_ERR_ARGUMENT, "it has more than %d arguments", TY_MAX_ARGS);
        else
            TY_TRY(read_parameter(text, &entry->parameter[entry->count++]));
    }
    if (entry->positional < 0)
        entry->positional = entry->count;
    TY_TRY(read_saves(entry));
    return entry->row->value ? declare_formula(entry) : TY_OK;
}
