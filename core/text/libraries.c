#include "text/libraries.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

struct ty_pcre2 ty_pcre2;
struct ty_utf8proc ty_utf8proc;

static bool has_pcre2, has_utf8proc;

static bool find(void *library, const char *name, void *function)
{
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static void load_pcre2(void)
{
    void *library = dlopen("libpcre2-8.so.0", RTLD_LAZY);
#define FIND(name) find(library, "pcre2_" #name "_8", &ty_pcre2.name)
    has_pcre2 = FIND(compile) && FIND(jit_compile) && FIND(code_free) && FIND(get_error_message) &&
                FIND(match_data_create) && FIND(match_data_free) && FIND(get_ovector_pointer) &&
                FIND(match_context_create) && FIND(match_context_free) && FIND(set_match_limit) &&
                FIND(set_heap_limit) && FIND(match);
#undef FIND
}

static void load_utf8proc(void)
{
    void *library = dlopen("libutf8proc.so.3", RTLD_LAZY);
    library = library ? library : dlopen("libutf8proc.so.2", RTLD_LAZY);
#define FIND(name) find(library, "utf8proc_" #name, &ty_utf8proc.name)
    has_utf8proc = FIND(get_property) && FIND(decompose_char) && FIND(normalize_utf32) && FIND(tolower) &&
                   FIND(grapheme_break_stateful);
#undef FIND
}

ty_status ty_open_pcre2(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_pcre2);
    return has_pcre2 ? TY_OK : ty_fail(TY_ERR_LIBRARY, "tokenizers need PCRE2; install libpcre2-8-0");
}

ty_status ty_open_utf8proc(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_utf8proc);
    return has_utf8proc ? TY_OK
                        : ty_fail(TY_ERR_LIBRARY, "this tokenizer needs utf8proc; install libutf8proc-dev");
}
