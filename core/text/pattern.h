/* Regular expressions in PCRE2's syntax, over UTF-8. */
#ifndef TY_TEXT_PATTERN_H
#define TY_TEXT_PATTERN_H

#include "text/buffer.h"

typedef struct ty_pattern ty_pattern;

/* NULL with a failure pending. */
ty_pattern *ty_pattern_new(ty_string source);
void ty_pattern_free(ty_pattern *pattern);

/* What one thread searches with. Starts zeroed. */
typedef struct {
    void *match, *context;
    const size_t *bounds;
} ty_searcher;

void ty_searcher_free(ty_searcher *searcher);

/* Goes through a text's matches. Starts zeroed. */
typedef struct {
    size_t start, end;
    bool has_matched;
} ty_match;

/* Moves `match` to the next one. False at the end, or with a failure pending. */
bool ty_next_match(ty_searcher *searcher, const ty_pattern *pattern, ty_string text, ty_match *match);

#endif
