#include "text/pattern.h"

#include "text/libraries.h"

enum { MULTILINE = 0x400, UCP = 0x20000, UTF = 0x80000, NEVER_BACKSLASH_C = 0x100000, JIT_COMPLETE = 1 };
enum { NO_JIT = 0x2000, NO_UTF_CHECK = 0x40000000 };
enum { NO_MATCH = -1, JIT_STACK_FULL = -46 };

/* A search may backtrack over its text a few times, but not without end. */
enum { BASE_STEPS = 100000, STEPS_PER_BYTE = 32, MAX_HEAP_KIB = 1 << 19 };

ty_pattern *ty_pattern_new(ty_string source)
{
    if (ty_open_pcre2())
        return NULL;
    int error = 0;
    size_t place = 0;
    void *code = ty_pcre2.compile(source.data, source.length, UTF | UCP | MULTILINE | NEVER_BACKSLASH_C,
                                  &error, &place, NULL);
    if (code) {
        ty_pcre2.jit_compile(code, JIT_COMPLETE); /* where that is not allowed, PCRE2 interprets it */
        return code;
    }
    char reason[128];
    ty_pcre2.get_error_message(error, reason, sizeof reason);
    ty_note_failure(TY_ERR_ARGUMENT, "cannot read the pattern %.80s: %s", source.data, reason);
    return NULL;
}

void ty_pattern_free(ty_pattern *pattern)
{
    if (pattern)
        ty_pcre2.code_free(pattern);
}

void ty_searcher_free(ty_searcher *searcher)
{
    if (searcher->match)
        ty_pcre2.match_data_free(searcher->match);
    if (searcher->context)
        ty_pcre2.match_context_free(searcher->context);
}

static ty_status prepare(ty_searcher *searcher)
{
    searcher->match = ty_pcre2.match_data_create(1, NULL);
    searcher->context = ty_pcre2.match_context_create(NULL);
    if (!searcher->match || !searcher->context)
        return ty_fail(TY_ERR_MEMORY, "out of host memory for a search");
    searcher->bounds = ty_pcre2.get_ovector_pointer(searcher->match);
    ty_pcre2.set_heap_limit(searcher->context, MAX_HEAP_KIB);
    return TY_OK;
}

static bool search(ty_searcher *searcher, const ty_pattern *pattern, ty_string text, size_t from)
{
    if (!searcher->bounds && prepare(searcher))
        return false;
    size_t steps = BASE_STEPS + STEPS_PER_BYTE * (text.length - from);
    ty_pcre2.set_match_limit(searcher->context, (uint32_t)TY_MIN(steps, UINT32_MAX));
    int result = JIT_STACK_FULL;
    for (uint32_t options = NO_UTF_CHECK; result == JIT_STACK_FULL; options |= NO_JIT)
        result = ty_pcre2.match(pattern, text.data, text.length, from, options, searcher->match,
                                searcher->context);
    if (result >= 0)
        return from <= searcher->bounds[0] && searcher->bounds[0] <= searcher->bounds[1];
    if (result != NO_MATCH) {
        char reason[128];
        ty_pcre2.get_error_message(result, reason, sizeof reason);
        ty_note_failure(TY_ERR_ARGUMENT, "a pattern of the tokenizer is too costly on this text: %s", reason);
    }
    return false;
}

bool ty_next_match(ty_searcher *searcher, const ty_pattern *pattern, ty_string text, ty_match *match)
{
    for (size_t from = match->end; search(searcher, pattern, text, from);) {
        /* An empty match where the last one ended does not count. */
        if (!match->has_matched || searcher->bounds[1] > match->end) {
            *match = (ty_match){searcher->bounds[0], searcher->bounds[1], true};
            return true;
        }
        if (from == text.length)
            break;
        from += ty_character_length(text.data[from]);
    }
    return false;
}
