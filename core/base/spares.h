/* Small pieces of memory that a thread keeps for reuse. A collector frees tensors by the thousand, which
 * overflows malloc's own short lists. Pieces are 64-byte aligned, and any thread may give one back. */
#ifndef TY_BASE_SPARES_H
#define TY_BASE_SPARES_H

#include "base/thread.h"

#include <stdlib.h>

#define TY_SPARE_LINE 64
#define TY_SPARE_LINKS 4 /* a piece names so many of those after it, and the furthest is prefetched */
#ifdef __SANITIZE_ADDRESS__
#define TY_MOST_SPARE_BYTES 0 /* reuse would hide mistakes */
#else
#define TY_MOST_SPARE_BYTES (16 << 20)
#endif

static inline size_t ty_spare_lines(size_t bytes)
{
    return (bytes + TY_SPARE_LINE - 1) / TY_SPARE_LINE;
}

/* From 1 to TY_SPARE_SIZES - 1 lines. NULL when memory has run out. */
static inline void *ty_take_spare(size_t lines)
{
    ty_thread *thread = ty_this_thread();
    void **piece = thread->spares[lines];
    if (!piece)
        return aligned_alloc(TY_SPARE_LINE, lines * TY_SPARE_LINE);
    thread->spares[lines] = *piece;
    thread->spare_bytes -= lines * TY_SPARE_LINE;
    const char *later = piece[TY_SPARE_LINKS - 1];
    for (size_t line = 0; later && line < lines; line++)
        __builtin_prefetch(later + line * TY_SPARE_LINE, 1);
    return piece;
}

static inline void ty_give_spare(void *piece, size_t lines)
{
    ty_thread *thread = ty_thread_state;
    if (!thread || thread->spare_bytes + lines * TY_SPARE_LINE > TY_MOST_SPARE_BYTES) {
        free(piece);
        return;
    }
    void **links = piece, **next = thread->spares[lines];
    links[0] = next;
    for (int i = 1; i < TY_SPARE_LINKS; i++)
        links[i] = next ? next[i - 1] : NULL;
    thread->spares[lines] = piece;
    thread->spare_bytes += lines * TY_SPARE_LINE;
}

#endif
