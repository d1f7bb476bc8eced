/* Checks a call's arguments against an operator's signature. */
#include "dispatch/common.h"
#include "dispatch/table.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const ty_entry *entry;
    const ty_arguments *given;
    ty_frame *frame;
    bool quiet;   /* only trying this overload */
    int progress; /* how far the attempt got; the furthest explains the failure */
} attempt;

enum { TYPES_MATCH = 1000 };

#define REJECT(a, status, ...) ((a)->quiet ? false : (ty_note_failure(status, __VA_ARGS__), false))

static ty_phrase describe_value(ty_value value)
{
    ty_phrase phrase = {"nil"};
    const char *simple[TY_COMPLEX + 1] = {[TY_INTEGERS] = "a list of integers",
                                          [TY_REALS] = "a list of numbers",
                                          [TY_TENSORS] = "a list of tensors",
                                          [TY_DTYPE] = "a dtype",
                                          [TY_DEVICE] = "a device",
                                          [TY_GENERATOR] = "a generator",
                                          [TY_COMPLEX] = "a complex number"};
    if (value.kind == TY_TENSOR)
        phrase = ty_describe(value.tensor);
    else if (value.kind == TY_BOOLEAN)
        snprintf(phrase.text, sizeof phrase.text, "%s", value.integer ? "true" : "false");
    else if (value.kind == TY_INTEGER || value.kind == TY_REAL)
        snprintf(phrase.text, sizeof phrase.text, "%.14g", ty_as_real(value));
    else if (value.kind == TY_TEXT)
        snprintf(phrase.text, sizeof phrase.text, "\"%.60s\"", value.text);
    else if (simple[value.kind])
        snprintf(phrase.text, sizeof phrase.text, "%s", simple[value.kind]);
    return phrase;
}

static bool wrong_type(attempt *a, const ty_parameter *parameter, ty_value value)
{
    static const char *const wanted[] = {"a tensor",
                                         "a list of tensors",
                                         "a tensor or a number",
                                         "a number",
                                         "a number",
                                         "an integer",
                                         "true or false",
                                         "a string",
                                         "an integer or a list of integers",
                                         "a number or a list of numbers",
                                         "a list of integers",
                                         "a dimension's number",
                                         "a dimension's number",
                                         "a dimension's number or a list of them",
                                         "an integer",
                                         "an integer or a list of integers",
                                         "a dtype such as \"float32\", \"bfloat16\" or \"int64\"",
                                         "a device such as \"cpu\" or \"cuda\"",
                                         "a generator",
                                         "one of "};
    bool is_list = value.kind == TY_INTEGERS || value.kind == TY_REALS;
    bool wants_tensor = parameter->type == TY_TAKES_TENSOR || parameter->type == TY_TAKES_OPERAND;
    bool may_be_device = parameter->type == TY_TAKES_DTYPE && strcmp(a->entry->name, "to") == 0;
    const char *hint =
        is_list && wants_tensor ? "; make one with ty.tensor(list)"
        : value.kind == TY_TENSOR && ty_numel(value.tensor) == 1 && parameter->type != TY_TAKES_TENSORS
            ? "; read a tensor's number with :item()"
        : may_be_device ? "; devices are \"cpu\", \"cuda\" and \"cuda:1\""
                        : "";
    return REJECT(a, TY_ERR_ARGUMENT, "%s must be %s%s, got %s%s", parameter->name, wanted[parameter->type],
                  parameter->type == TY_TAKES_WORD ? parameter->words : "", describe_value(value).text, hint);
}

static bool take_word(const ty_parameter *parameter, bool from_c, ty_value *value)
{
    int64_t count = 1;
    for (const char *at = parameter->words; *at; at++)
        count += *at == '|';
    if (value->kind == TY_TEXT)
        *value = ty_integer_value(ty_word_number(parameter->words, value->text));
    else if (!from_c)
        return false;
    return value->kind == TY_INTEGER && value->integer >= 0 && value->integer < count;
}

static bool take_integer(ty_value *value)
{
    *value = ty_unsigned_zero(*value);
    return value->kind == TY_INTEGER;
}

static bool take_reals(ty_value *value, ty_value *single)
{
    if (value->kind == TY_INTEGER || value->kind == TY_REAL) {
        single->real = ty_as_real(*value);
        *value = (ty_value){TY_REALS, 1, .reals = &single->real};
    } else if (value->kind == TY_INTEGERS) {
        double *reals = ty_pool_calloc((size_t)value->count, sizeof(double));
        for (int i = 0; reals && i < value->count; i++)
            reals[i] = (double)value->integers[i];
        *value = (ty_value){reals ? TY_REALS : TY_NONE, value->count, .reals = reals};
    }
    return value->kind == TY_REALS;
}

static bool take_dtype(bool from_c, ty_value *value)
{
    for (ty_dtype dtype = TY_NO_DTYPE + 1; dtype < TY_DTYPE_COUNT && value->kind != TY_DTYPE; dtype++)
        if (value->kind == TY_TEXT ? strcmp(value->text, ty_dtype_name(dtype)) == 0
                                   : from_c && value->kind == TY_INTEGER && value->integer == dtype)
            *value = ty_dtype_value(dtype);
    if (from_c && value->kind == TY_INTEGER && value->integer == TY_NO_DTYPE)
        *value = TY_DEFAULT;
    return value->kind == TY_NONE ||
           (value->kind == TY_DTYPE && (ty_is_dtype(value->dtype) || ty_is_quantized(value->dtype)));
}

/* Gives a value the kind that its parameter promises. Dimensions and devices are resolved later. */
static bool take(const ty_parameter *parameter, bool from_c, ty_value *value, ty_value *single)
{
    bool is_number = value->kind == TY_INTEGER || value->kind == TY_REAL || value->kind == TY_BOOLEAN ||
                     value->kind == TY_COMPLEX;
    switch (parameter->type) {
    case TY_TAKES_TENSOR: return value->kind == TY_TENSOR;
    case TY_TAKES_TENSORS:
        if (value->kind == TY_INTEGERS && value->count == 0)
            value->kind = TY_TENSORS;
        return value->kind == TY_TENSORS;
    case TY_TAKES_OPERAND: return is_number || value->kind == TY_TENSOR;
    case TY_TAKES_NUMBER: return is_number;
    case TY_TAKES_REAL:
        if (value->kind == TY_INTEGER)
            *value = ty_real_value((double)value->integer);
        return value->kind == TY_REAL;
    case TY_TAKES_BOOL:
        if (from_c && value->kind == TY_INTEGER)
            *value = ty_boolean_value(value->integer != 0);
        return value->kind == TY_BOOLEAN;
    case TY_TAKES_TEXT: return value->kind == TY_TEXT;
    case TY_TAKES_REALS: return take_reals(value, single);
    case TY_TAKES_INTS:
    case TY_TAKES_SHAPE:
    case TY_TAKES_DIMS:
    case TY_TAKES_POSITIONS:
        if (take_integer(value)) {
            single->integer = value->integer;
            *value = ty_integers_value(&single->integer, 1);
        }
        return value->kind == TY_INTEGERS;
    case TY_TAKES_DTYPE: return take_dtype(from_c, value);
    case TY_TAKES_DEVICE:
        return value->kind == TY_DEVICE || (value->kind == TY_TEXT && (strcmp(value->text, "cpu") == 0 ||
                                                                       strncmp(value->text, "cuda", 4) == 0));
    case TY_TAKES_GENERATOR: return value->kind == TY_GENERATOR;
    case TY_TAKES_WORD: return take_word(parameter, from_c, value);
    default: return take_integer(value);
    }
}

/* Whether {} in the parameter's place is an empty list, and not a table of no options. */
static bool takes_empty_list(const ty_parameter *parameter, bool is_last)
{
    ty_parameter_type type = parameter->type;
    if (parameter->is_optional)
        return is_last && type == TY_TAKES_DIMS;
    return type == TY_TAKES_SHAPE || type == TY_TAKES_DIMS || type == TY_TAKES_INTS ||
           type == TY_TAKES_TENSORS || type == TY_TAKES_POSITIONS;
}

/* Turns f(x, 2, 3) into f(x, {2, 3}). */
static bool gather_sizes(attempt *a, int first, int count)
{
    const ty_parameter *parameter = &a->entry->parameter[first];
    int64_t *sizes = ty_pool_calloc((size_t)(count - first), sizeof *sizes);
    for (int i = first; sizes && i < count; i++) {
        ty_value value = a->given->positional[i];
        if (!take_integer(&value))
            return wrong_type(a, parameter, value);
        sizes[i - first] = value.integer;
    }
    a->frame->arg[first] = ty_integers_value(sizes, count - first);
    return sizes != NULL;
}

/* Turns f(a, b) into f({a, b}). */
static bool gather_tensors(attempt *a, int count)
{
    ty_tensor **tensors = ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    for (int i = 0; tensors && i < count; i++) {
        if (a->given->positional[i].kind != TY_TENSOR)
            return wrong_type(a, a->entry->parameter, a->given->positional[i]);
        tensors[i] = a->given->positional[i].tensor;
    }
    a->frame->arg[0] = ty_tensors_value(tensors, count);
    return tensors != NULL;
}

static bool place_positional(attempt *a)
{
    const ty_entry *entry = a->entry;
    const ty_arguments *given = a->given;
    int count = given->count;
    int limit = given->from_lua ? entry->positional : entry->count;
    const ty_value *last = count ? &given->positional[count - 1] : NULL;
    if (given->from_lua && last && last->kind == TY_INTEGERS && last->count == 0 && !given->named_count &&
        (count > limit || !takes_empty_list(&entry->parameter[count - 1], count == limit)))
        count--; /* {} stood for no options */
    for (int i = 0; i < entry->count; i++)
        a->frame->arg[i] = i < count && i < limit ? given->positional[i] : TY_DEFAULT;
    if (given->from_lua && limit == 1 && entry->parameter->type == TY_TAKES_TENSORS &&
        a->frame->arg[0].kind == TY_TENSOR)
        return gather_tensors(a, count);
    if (count <= limit)
        return true;
    const ty_parameter *tail = limit ? &entry->parameter[limit - 1] : NULL;
    if (given->from_lua && tail && given->positional[limit - 1].kind != TY_INTEGERS &&
        (tail->type == TY_TAKES_SHAPE || (tail->type == TY_TAKES_DIMS && !tail->is_optional)))
        return gather_sizes(a, limit - 1, count);
    return REJECT(a, TY_ERR_ARGUMENT, "takes at most %d argument%s%s, got %d", limit, limit == 1 ? "" : "s",
                  limit < entry->count ? " before its table of options" : "", count);
}

static bool unknown_option(attempt *a, const char *name)
{
    const char *nearest = NULL;
    for (const ty_entry *entry = a->quiet ? NULL : ty_find_entry(a->entry->name); entry;
         entry = entry->overload)
        for (int i = 0; i < entry->count; i++) {
            const char *known = entry->parameter[i].name;
            bool is_option = entry->parameter[i].is_optional || i >= entry->positional;
            if (is_option && (!nearest || ty_edit_distance(name, known) < ty_edit_distance(name, nearest)))
                nearest = known;
        }
    if (!nearest)
        return REJECT(a, TY_ERR_ARGUMENT, "unknown option \"%.60s\"; it takes none", name);
    if (strcmp(name, nearest) == 0)
        return REJECT(a, TY_ERR_ARGUMENT, "the option \"%s\" does not go with these arguments", name);
    return REJECT(a, TY_ERR_ARGUMENT, "unknown option \"%.60s\"; did you mean \"%s\"?", name, nearest);
}

static bool place_named(attempt *a)
{
    for (int k = 0; k < a->given->named_count; k++) {
        const char *name = a->given->names[k];
        int i = 0;
        while (i < a->entry->count && strcmp(a->entry->parameter[i].name, name) != 0)
            i++;
        if (i == a->entry->count)
            return unknown_option(a, name);
        if (a->frame->arg[i].kind != TY_NONE)
            return REJECT(a, TY_ERR_ARGUMENT, "%s is given both by position and by name", name);
        a->frame->arg[i] = a->given->named[k];
    }
    return true;
}

static const ty_tensor *first_tensor(const attempt *a)
{
    for (int i = 0; i < a->entry->count; i++) {
        ty_value value = a->frame->arg[i];
        if (value.kind == TY_TENSOR || (value.kind == TY_TENSORS && value.count > 0))
            return value.kind == TY_TENSOR ? value.tensor : value.tensors[0];
    }
    return NULL;
}

/* Counts a dimension or position from 0. `origin` is what the caller counted from. */
static bool resolve_number(attempt *a, const ty_parameter *parameter, int origin, int64_t *number)
{
    if (origin == 1 && *number == 0)
        return REJECT(a, TY_ERR_INDEX, "%s cannot be 0: counting starts at 1, and -1 is the last",
                      parameter->name);
    int64_t given = *number;
    *number -= given > 0 ? origin : 0;
    const ty_tensor *x = first_tensor(a);
    if (parameter->type == TY_TAKES_POSITION || parameter->type == TY_TAKES_POSITIONS || !x)
        return true;
    int rank = TY_MAX(x->rank + (parameter->type == TY_TAKES_NEWDIM), 1);
    if (*number >= rank || *number < -rank)
        return REJECT(a, TY_ERR_INDEX, "%s has no dimension %lld", ty_describe(x).text,
                      (long long)(given < 0 ? given : given - origin + ty_origin()));
    *number += *number < 0 ? rank : 0;
    return true;
}

static bool resolve_list(attempt *a, const ty_parameter *parameter, int origin, ty_value *value)
{
    int64_t *numbers = ty_pool_calloc((size_t)value->count, sizeof *numbers);
    ty_dims seen = 0;
    for (int i = 0; numbers && i < value->count; i++) {
        numbers[i] = value->integers[i];
        if (!resolve_number(a, parameter, origin, &numbers[i]))
            return false;
        ty_dims bit = parameter->type == TY_TAKES_DIMS ? 1U << (numbers[i] & 31) : 0;
        if (seen & bit)
            return REJECT(a, TY_ERR_ARGUMENT, "dimension %d is named twice", (int)numbers[i] + ty_origin());
        seen |= bit;
    }
    value->integers = numbers;
    return numbers != NULL;
}

static bool resolve(attempt *a, const ty_parameter *parameter, int origin, ty_value *value)
{
    switch (value->kind ? parameter->type : TY_TAKES_TENSOR) {
    case TY_TAKES_DIM:
    case TY_TAKES_NEWDIM:
    case TY_TAKES_POSITION: return resolve_number(a, parameter, origin, &value->integer);
    case TY_TAKES_DIMS:
    case TY_TAKES_POSITIONS: return resolve_list(a, parameter, origin, value);
    case TY_TAKES_DEVICE:
        if (value->kind == TY_TEXT && !ty_find_device(value->text, &value->device))
            value->kind = TY_DEVICE;
        return value->kind == TY_DEVICE;
    default: return true;
    }
}

static bool try_overload(attempt *a)
{
    const ty_entry *entry = a->entry;
    if (!place_positional(a))
        return false;
    a->progress++;
    if (!place_named(a))
        return false;
    unsigned defaults = 0;
    bool has_unresolved = false;
    for (int i = 0; i < entry->count; i++) {
        const ty_parameter *parameter = &entry->parameter[i];
        ty_value *value = &a->frame->arg[i];
        a->progress += 2;
        if (value->kind == TY_NONE) {
            if (!parameter->is_optional)
                return REJECT(a, TY_ERR_ARGUMENT, "%s is missing", parameter->name);
            *value = parameter->fallback;
            defaults |= 1U << i;
        }
        ty_value original = *value;
        bool is_taken = !value->kind || (defaults >> i & 1 && parameter->type == TY_TAKES_WORD);
        if (!is_taken && !take(parameter, !a->given->from_lua, value, &a->frame->single[i]))
            return a->progress++, wrong_type(a, parameter, original);
        has_unresolved |= parameter->type >= TY_TAKES_DIM;
    }
    a->progress = TYPES_MATCH;
    a->quiet = false;
    for (int i = 0; has_unresolved && i < entry->count; i++)
        if (!resolve(a, &entry->parameter[i], a->given->from_lua && !(defaults >> i & 1), &a->frame->arg[i]))
            return false;
    return true;
}

ty_entry *ty_bind_arguments(ty_entry *entry, const ty_arguments *given, ty_frame *frame)
{
    attempt best = {.progress = -1};
    for (; entry; entry = entry->overload) {
        attempt a = {entry, given, frame, true};
        if (try_overload(&a))
            return entry;
        if (a.progress == TYPES_MATCH)
            return NULL;
        if (a.progress > best.progress)
            best = a;
    }
    best.quiet = false;
    if (best.entry)
        try_overload(&best);
    return NULL;
}
