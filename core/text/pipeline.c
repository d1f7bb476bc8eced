#include "text/pipeline.h"

#include "io/text_input.h"
#include "text/libraries.h"
#include "text/unicode.h"

#include <stdlib.h>

/* Steps that lengthen text can multiply. All together may be handed this much. */
enum { BASE_WORK = 1 << 16, WORK_PER_BYTE = 256 };

typedef struct {
    const ty_pipeline *pipeline;
    const ty_token_model *model;
    ty_buffer *out;
    size_t work_left;
    ty_searcher searcher;
    ty_model_scratch scratch;
    ty_buffer rewritten[TY_MAX_TEXT_STEPS];
} encoding;

typedef struct {
    ty_string text;
    bool is_first; /* it starts where the whole text does */
    int step;      /* the one that it goes through next */
} piece;

ty_status ty_step_prepare(ty_text_step *step)
{
    if (step->kind == TY_STEP_ADDED_TOKENS)
        TY_TRY(ty_vocabulary_trie(&step->added_texts, &step->trie));
    if (step->kind == TY_STEP_MAP)
        TY_TRY(ty_check_character_map(ty_buffer_string(&step->text)));
    else if (step->text.length)
        TY_TRY(ty_check_token(ty_buffer_string(&step->text)));
    if (step->kind <= TY_STEP_SURROUND && !step->pattern)
        return ty_fail(TY_ERR_ARGUMENT, "a step has no pattern");
    return step->kind >= TY_STEP_NORMALIZE && step->kind <= TY_STEP_MAP ? ty_open_utf8proc() : TY_OK;
}

ty_status ty_step_add_token(ty_text_step *step, ty_string text, ty_added_token token)
{
    TY_TRY(ty_vocabulary_add(&step->added_texts, text, step->added_texts.count, 0));
    return ty_buffer_add(&step->added, &token, sizeof token);
}

void ty_step_free(ty_text_step *step)
{
    ty_pattern_free(step->pattern);
    ty_vocabulary_free(&step->added_texts);
    free(step->trie.data);
    free(step->text.data);
    free(step->added.data);
}

static ty_status process(encoding *e, piece whole);

static ty_status pass_on(encoding *e, piece whole, size_t start, size_t end)
{
    if (start >= end)
        return TY_OK;
    return process(e,
                   (piece){ty_substring(whole.text, start, end), whole.is_first && !start, whole.step + 1});
}

static bool is_space(const char *character)
{
    int32_t code = ty_code_point(character);
    return (code >= '\t' && code <= '\r') || code == ' ' || code == 0x85 || code == 0xA0 || code == 0x1680 ||
           (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F ||
           code == 0x205F || code == 0x3000;
}

static bool is_in_word(encoding *e, const ty_text_step *step, const char *character)
{
    ty_string text = {character, ty_character_length(*character)};
    return ty_next_match(&e->searcher, step->pattern, text, &(ty_match){0});
}

/* The leftmost token each time, and of those the longest. */
static ty_status take_added_tokens(encoding *e, const ty_text_step *step, piece whole)
{
    ty_string text = whole.text;
    size_t done = 0, stripped = 0; /* the second is where the last white space that was taken ends */
    for (size_t at = 0, length = 1; at < text.length; at += length) {
        length = 1;
        int32_t place = ty_trie_longest(&step->trie, ty_trie_root(&step->trie),
                                        ty_substring(text, at, text.length), &length);
        if (place == TY_NOT_FOUND)
            continue;
        const ty_added_token *token = (const ty_added_token *)step->added.data + place;
        size_t start = at, end = token->rstrip ? TY_MAX(at + length, stripped) : at + length;
        if (token->id < 0)
            continue;
        if (token->single_word &&
            ((at > 0 && is_in_word(e, step, text.data + ty_character_before(text, at))) ||
             (at + length < text.length && is_in_word(e, step, text.data + at + length))))
            continue;
        while (token->lstrip && start > done && is_space(text.data + ty_character_before(text, start)))
            start = ty_character_before(text, start);
        while (token->rstrip && end < text.length && is_space(text.data + end))
            end += ty_character_length(text.data[end]);
        stripped = TY_MAX(stripped, end);
        if (token->lstrip && end <= done)
            continue;
        TY_TRY(pass_on(e, whole, done, start));
        TY_TRY(ty_buffer_add_id(e->out, token->id));
        done = end;
    }
    return pass_on(e, whole, done, text.length);
}

static bool stay_together(ty_split_behavior behavior, bool left_matches, bool right_matches)
{
    return (behavior == TY_MERGED_WITH_PREVIOUS && !left_matches && right_matches) ||
           (behavior == TY_MERGED_WITH_NEXT && left_matches && !right_matches) ||
           (behavior == TY_CONTIGUOUS && left_matches == right_matches);
}

/* The part of a split text that is not yet passed on, and whether it ends in a match. */
typedef struct {
    size_t start, end;
    bool matches;
} open_part;

static ty_status extend(encoding *e, const ty_text_step *step, piece whole, open_part *part, size_t end,
                        bool matches)
{
    if (!stay_together(step->behavior, part->matches, matches)) {
        TY_TRY(pass_on(e, whole, part->start, part->end));
        part->start = step->behavior == TY_REMOVED && matches ? end : part->end;
    }
    part->end = end;
    part->matches = matches;
    return TY_OK;
}

static ty_status split(encoding *e, const ty_text_step *step, piece whole)
{
    open_part part = {0};
    for (ty_match match = {0}; ty_next_match(&e->searcher, step->pattern, whole.text, &match);) {
        if (match.start > part.end)
            TY_TRY(extend(e, step, whole, &part, match.start, step->invert));
        TY_TRY(extend(e, step, whole, &part, match.end, !step->invert));
        if (match.end == whole.text.length && match.start < match.end && step->behavior == TY_ISOLATED)
            break;
    }
    TY_TRY(ty_failure());
    if (part.end < whole.text.length)
        TY_TRY(extend(e, step, whole, &part, whole.text.length, step->invert));
    return pass_on(e, whole, part.start, part.end);
}

static ty_status replace(encoding *e, const ty_text_step *step, piece *whole, ty_buffer *out)
{
    ty_string text = whole->text;
    ty_match match = {0};
    size_t done = 0;
    for (; out->length <= e->work_left && ty_next_match(&e->searcher, step->pattern, text, &match);
         done = match.end) {
        TY_TRY(ty_buffer_add(out, text.data + done, match.start - done));
        TY_TRY(ty_buffer_add(out, step->text.data, step->text.length));
        if (step->kind == TY_STEP_SURROUND) {
            TY_TRY(ty_buffer_add(out, text.data + match.start, match.end - match.start));
            TY_TRY(ty_buffer_add(out, step->text.data, step->text.length));
        }
        whole->is_first &= out->length > 0 || match.end == 0;
    }
    TY_TRY(ty_failure());
    return ty_buffer_add(out, text.data + done, text.length - done);
}

static ty_status prepend(const ty_text_step *step, piece whole, ty_buffer *out)
{
    const ty_buffer *prefix = &step->text;
    bool is_present = !prefix->length || (whole.text.length >= prefix->length &&
                                          memcmp(whole.text.data, prefix->data, prefix->length) == 0);
    if (!(step->unless_present && is_present) && (whole.is_first || !step->only_first))
        TY_TRY(ty_buffer_add(out, prefix->data, prefix->length));
    return ty_buffer_add(out, whole.text.data, whole.text.length);
}

/* A visible byte stands for itself, and the others, in order, for the characters from U+0100. */
static ty_status spell_bytes(ty_string text, ty_buffer *out)
{
    for (size_t i = 0; i < text.length; i++) {
        int32_t byte = (uint8_t)text.data[i];
        int32_t code = byte <= 32                   ? 256 + byte
                       : byte >= 127 && byte <= 160 ? 162 + byte
                       : byte == 173                ? 323
                                                    : byte;
        TY_TRY(ty_buffer_add_character(out, code));
    }
    return TY_OK;
}

static ty_status rewrite(encoding *e, const ty_text_step *step, piece *whole, ty_buffer *out)
{
    switch (step->kind) {
    case TY_STEP_PREPEND: return prepend(step, *whole, out);
    case TY_STEP_NORMALIZE: return ty_normalize(whole->text, step->compose, step->compatible, out);
    case TY_STEP_LOWERCASE: return ty_lowercase(whole->text, out);
    case TY_STEP_MAP: return ty_map_characters(whole->text, ty_buffer_string(&step->text), e->work_left, out);
    case TY_STEP_SPELL_BYTES: return spell_bytes(whole->text, out);
    default: return replace(e, step, whole, out);
    }
}

static ty_status process(encoding *e, piece whole)
{
    if (whole.text.length > TY_MIN(e->work_left, INT32_MAX))
        return ty_fail(TY_ERR_ARGUMENT, "the tokenizer's steps make the text too long");
    e->work_left -= whole.text.length;
    if (whole.step == e->pipeline->count)
        return e->model ? ty_model_encode(e->model, whole.text, &e->scratch, e->out)
                        : ty_buffer_add(e->out, whole.text.data, whole.text.length);
    const ty_text_step *step = &e->pipeline->steps[whole.step];
    if (step->kind == TY_STEP_ADDED_TOKENS)
        return take_added_tokens(e, step, whole);
    if (step->kind == TY_STEP_SPLIT)
        return split(e, step, whole);
    ty_buffer *out = &e->rewritten[whole.step];
    out->length = 0;
    TY_TRY(rewrite(e, step, &whole, out));
    whole.text = ty_buffer_string(out);
    return pass_on(e, whole, 0, out->length);
}

ty_status ty_pipeline_run(const ty_pipeline *pipeline, const ty_token_model *model, ty_string text,
                          ty_buffer *out)
{
    if (text.length > TY_MAX_TEXT_BYTES)
        return ty_fail(TY_ERR_ARGUMENT, "the text has more than %d MiB; encode it in parts",
                       TY_MAX_TEXT_BYTES >> 20);
    size_t valid = ty_utf8_prefix(text.data, text.length);
    if (valid < text.length)
        return ty_fail(TY_ERR_ARGUMENT, "the text is not UTF-8 at byte %zu; convert it first, as iconv does",
                       valid + 1);
    encoding e = {pipeline, model, out, BASE_WORK + WORK_PER_BYTE * text.length};
    ty_status status = pass_on(&e, (piece){text, true, -1}, 0, text.length);
    ty_searcher_free(&e.searcher);
    ty_model_scratch_free(&e.scratch);
    for (int i = 0; i < pipeline->count; i++)
        free(e.rewritten[i].data);
    return status;
}
