/* Rewritings of UTF-8 by Unicode's tables. Each adds its result to `out`, and needs ty_open_utf8proc. */
#ifndef TY_TEXT_UNICODE_H
#define TY_TEXT_UNICODE_H

#include "text/buffer.h"

/* NFD, or with `compose` NFC; with `compatible`, NFKD or NFKC. */
ty_status ty_normalize(ty_string text, bool compose, bool compatible, ty_buffer *out);
/* Each character on its own, so a final sigma is not told apart. */
ty_status ty_lowercase(ty_string text, ty_buffer *out);

/* SentencePiece's precompiled character map: the size of a double-array trie, the trie, and the texts that
 * it points to, each ended by a zero. */
ty_status ty_check_character_map(ty_string map);
/* Stops early once `out` is longer than `limit`. */
ty_status ty_map_characters(ty_string text, ty_string map, size_t limit, ty_buffer *out);

#endif
