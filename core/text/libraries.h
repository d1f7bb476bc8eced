/* PCRE2 and utf8proc, which are opened on first use. */
#ifndef TY_TEXT_LIBRARIES_H
#define TY_TEXT_LIBRARIES_H

#include "base/status.h"

/* Each member is the library's function of that name, between "pcre2_" and "_8". */
extern struct ty_pcre2 {
    void *(*compile)(const char *, size_t, uint32_t, int *, size_t *, void *);
    int (*jit_compile)(void *, uint32_t);
    void (*code_free)(void *);
    int (*get_error_message)(int, char *, size_t);
    void *(*match_data_create)(uint32_t, void *);
    void (*match_data_free)(void *);
    size_t *(*get_ovector_pointer)(void *);
    void *(*match_context_create)(void *);
    void (*match_context_free)(void *);
    int (*set_match_limit)(void *, uint32_t);
    int (*set_heap_limit)(void *, uint32_t);
    int (*match)(const void *, const char *, size_t, size_t, uint32_t, void *, void *);
} ty_pcre2;

/* How utf8proc_property_t starts. */
typedef struct {
    int16_t category, combining_class;
} ty_character_property;

extern struct ty_utf8proc {
    const ty_character_property *(*get_property)(int32_t);
    ptrdiff_t (*decompose_char)(int32_t, int32_t *, ptrdiff_t, int, int *);
    ptrdiff_t (*normalize_utf32)(int32_t *, ptrdiff_t, int);
    int32_t (*tolower)(int32_t);
    bool (*grapheme_break_stateful)(int32_t, int32_t, int32_t *);
} ty_utf8proc;

ty_status ty_open_pcre2(void);
ty_status ty_open_utf8proc(void);

#endif
