#include "io/text_input.h"

#include "io/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { PIECE = 1 << 16 };

/* The length of the character of several bytes at `next`, or 0 if there is no valid one. */
static size_t character_length(const uint8_t *next, size_t left)
{
    size_t length = next[0] < 0xc2 || next[0] > 0xf4 ? 0 : next[0] < 0xe0 ? 2 : next[0] < 0xf0 ? 3 : 4;
    if (length == 0 || length > left)
        return 0;
    /* These ranges leave out overlong forms, surrogates and what lies beyond Unicode. */
    uint8_t low = next[0] == 0xe0 ? 0xa0 : next[0] == 0xf0 ? 0x90 : 0x80;
    uint8_t high = next[0] == 0xed ? 0x9f : next[0] == 0xf4 ? 0x8f : 0xbf;
    bool valid = next[1] >= low && next[1] <= high;
    for (size_t i = 2; i < length; i++)
        valid &= next[i] >> 6 == 2;
    return valid ? length : 0;
}

static size_t ascii_prefix(const char *text, size_t length)
{
    size_t done = 0;
    for (uint64_t eight = 0; done + sizeof eight <= length; done += sizeof eight) {
        memcpy(&eight, text + done, sizeof eight);
        if (eight & UINT64_C(0x8080808080808080))
            break;
    }
    while (done < length && (uint8_t)text[done] < 0x80)
        done++;
    return done;
}

size_t ty_utf8_prefix(const char *text, size_t length)
{
    size_t done = 0;
    for (size_t step = 1; step; done += step) {
        done += ascii_prefix(text + done, length - done);
        step = done < length ? character_length((const uint8_t *)text + done, length - done) : 0;
    }
    return done;
}

static ty_status read_at(const ty_text_input *input, int64_t offset, char *to, size_t room, size_t *length)
{
    *length = (size_t)TY_MIN((int64_t)room, input->size - offset);
    return ty_file_read(input->file, offset, (int64_t)*length, to);
}

static ty_status refuse_byte(const ty_text_input *input, const char *encoding, int64_t offset)
{
    return ty_fail(TY_ERR_FILE,
                   "%s: byte %" PRId64 " is not %s: the file is cut short, is not text, or needs the option "
                   "`encoding`",
                   input->path, offset + 1, encoding);
}

/* A file that has UTF-8 characters before its first invalid byte is neither encoding. */
static ty_status tell_utf8_from_windows(const ty_text_input *input, char *piece, const char **encoding)
{
    bool is_ascii = true;
    for (int64_t offset = 0; offset < input->size;) {
        size_t length = 0;
        TY_TRY(read_at(input, offset, piece, PIECE, &length));
        size_t valid = ty_utf8_prefix(piece, length);
        if (valid == 0) {
            *encoding = "WINDOWS-1252";
            return is_ascii ? TY_OK : refuse_byte(input, "UTF-8", offset);
        }
        is_ascii = is_ascii && ascii_prefix(piece, valid) == valid;
        offset += (int64_t)valid;
    }
    *encoding = "UTF-8";
    return TY_OK;
}

static ty_status find_encoding(const ty_text_input *input, const char **encoding)
{
    char piece[PIECE];
    size_t length = 0;
    TY_TRY(read_at(input, 0, piece, 2, &length));
    if (length == 2 && (!memcmp(piece, "\xff\xfe", 2) || !piece[1]))
        *encoding = "UTF-16LE";
    else if (length == 2 && (!memcmp(piece, "\xfe\xff", 2) || !piece[0]))
        *encoding = "UTF-16BE";
    else
        return tell_utf8_from_windows(input, piece, encoding);
    return TY_OK;
}

ty_status ty_text_input_open(ty_text_input *input, const char *path, const char *encoding)
{
    *input = (ty_text_input){.path = path};
    TY_TRY(ty_file_open(path, TY_FILE_READ, &input->file));
    ty_file_facts facts = {0};
    ty_file_describe(input->file, &facts);
    input->size = facts.size;
    bool is_given = encoding;
    ty_status status = is_given ? TY_OK : find_encoding(input, &encoding);
    if (!status && (is_given || strcmp(encoding, "UTF-8") != 0)) {
        input->converter = iconv_open("UTF-8", encoding);
        input->converts = (intptr_t)input->converter != -1;
        if (!input->converts)
            status = ty_fail(TY_ERR_ARGUMENT, "%s: there is no encoding \"%.40s\"; `iconv -l` lists them",
                             path, encoding);
    }
    if (status)
        ty_text_input_close(input);
    else
        (void)snprintf(input->encoding, sizeof input->encoding, "%s", encoding);
    return status;
}

static ty_status read_converted(ty_text_input *input, char *to, size_t room, size_t *length)
{
    char piece[PIECE], *from = piece, *next = to;
    size_t left = 0;
    TY_TRY(read_at(input, input->offset, piece, sizeof piece, &left));
    iconv(input->converter, &from, &left, &next, &room);
    input->offset += from - piece;
    *length = (size_t)(next - to);
    return left && next == to ? refuse_byte(input, input->encoding, input->offset) : TY_OK;
}

ty_status ty_text_input_read(ty_text_input *input, char *to, size_t room, size_t *length)
{
    static const char mark[] = "\xef\xbb\xbf";
    bool is_first = input->offset == 0;
    if (input->converts) {
        TY_TRY(read_converted(input, to, room, length));
    } else {
        TY_TRY(read_at(input, input->offset, to, room, length));
        input->offset += (int64_t)*length;
    }
    if (memchr(to, 0, *length))
        return ty_fail(TY_ERR_FILE, "%s: not a text file: it has zero bytes", input->path);
    if (is_first && *length >= sizeof mark - 1 && !memcmp(to, mark, sizeof mark - 1)) {
        *length -= sizeof mark - 1;
        memmove(to, to + sizeof mark - 1, *length);
    }
    return TY_OK;
}

void ty_text_input_rewind(ty_text_input *input)
{
    input->offset = 0;
    if (input->converts)
        iconv(input->converter, NULL, NULL, NULL, NULL);
}

void ty_text_input_close(ty_text_input *input)
{
    if (input->converts)
        iconv_close(input->converter);
    ty_file_close(input->file);
    input->converts = false;
    input->file = NULL;
}
