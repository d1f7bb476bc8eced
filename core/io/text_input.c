#include "io/text_input.h"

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

/* iconv's UTF-16 and UTF-32 take the byte order from the mark. */
static const char *declared_encoding(const char start[4])
{
    if (!memcmp(start, "\xff\xfe\0\0", 4) || !memcmp(start, "\0\0\xfe\xff", 4))
        return "UTF-32";
    return !memcmp(start, "\xff\xfe", 2) || !memcmp(start, "\xfe\xff", 2) ? "UTF-16" : "UTF-8";
}

static ty_status open_converter(ty_text_input *input)
{
    input->converter = iconv_open("UTF-8", input->encoding);
    if ((intptr_t)input->converter != -1)
        return TY_OK;
    input->converter = NULL;
    return ty_fail(TY_ERR_ARGUMENT, "%s: there is no encoding \"%s\"; `iconv -l` lists them", input->path,
                   input->encoding);
}

ty_status ty_text_input_open(ty_text_input *input, const char *path, const char *encoding)
{
    *input = (ty_text_input){.path = path};
    char start[4] = {1, 1, 1, 1};
    TY_TRY(ty_file_open(path, TY_FILE_READ, &input->file));
    TY_TRY(ty_file_describe(input->file, &input->facts));
    TY_TRY(ty_file_read(input->file, 0, TY_MIN(input->facts.size, 4), start));
    (void)snprintf(input->encoding, sizeof input->encoding, "%s",
                   encoding ? encoding : declared_encoding(start));
    return open_converter(input);
}

ty_status ty_text_input_read(ty_text_input *input, char *to, size_t room, size_t *length)
{
    static const char mark[] = "\xef\xbb\xbf";
    char piece[PIECE], *from = piece, *next = to;
    size_t left = (size_t)TY_MIN(input->facts.size - input->offset, PIECE);
    bool is_first = input->offset == 0;
    TY_TRY(ty_file_read(input->file, input->offset, (int64_t)left, piece));
    /* ASCII is UTF-8 already, and a CSV file takes a third longer if that too goes through iconv. */
    size_t ascii = strcmp(input->encoding, "UTF-8") ? 0 : ascii_prefix(piece, TY_MIN(left, room));
    memcpy(to, piece, ascii);
    from += ascii, next += ascii, left -= ascii, room -= ascii;
    bool is_at_end = input->offset == input->facts.size; /* when iconv gives what it has held back */
    iconv(input->converter, is_at_end ? NULL : &from, &left, &next, &room);
    input->offset += from - piece;
    *length = (size_t)(next - to);
    if (!input->may_have_zeros && memchr(to, 0, *length))
        return ty_fail(TY_ERR_FILE,
                       "%s: it has zero bytes: it is not a text file, or needs the option `encoding`",
                       input->path);
    if (left && from == piece)
        return ty_fail(TY_ERR_FILE,
                       "%s: byte %" PRId64 " is not %s: the file needs the option `encoding`, such as "
                       "\"windows-1252\", or is cut short, or is not a text file",
                       input->path, input->offset + 1, input->encoding);
    if (is_first && *length >= sizeof mark - 1 && !memcmp(to, mark, sizeof mark - 1)) {
        *length -= sizeof mark - 1;
        memmove(to, to + sizeof mark - 1, *length);
    }
    if (*length == 0 && from > piece) /* only a mark */
        return ty_text_input_read(input, to, room + (size_t)(next - to), length);
    return *length ? TY_OK : ty_file_check_unchanged(input->file, &input->facts);
}

/* With a new converter, since not every one that is reset reads a byte-order mark again. */
ty_status ty_text_input_rewind(ty_text_input *input)
{
    input->offset = 0;
    iconv_close(input->converter);
    return open_converter(input);
}

void ty_text_input_close(ty_text_input *input)
{
    if (input->converter)
        iconv_close(input->converter);
    ty_file_close(input->file);
    input->converter = NULL;
    input->file = NULL;
}

ty_tensor *ty_read_text(const char *path, const char *encoding)
{
    enum { LEAST_ROOM = 16 };
    ty_text_input input;
    ty_text_input_open(&input, path, encoding);
    input.may_have_zeros = encoding;
    int64_t capacity = 0, size = 0;
    ty_tensor *text = NULL;
    for (size_t length = 1; length && !ty_failure(); size += (int64_t)length) {
        if (capacity - size < LEAST_ROOM) { /* small at first, to refuse a large foreign file cheaply */
            capacity = capacity ? TY_MAX(2 * capacity, input.facts.size + LEAST_ROOM) : PIECE;
            ty_tensor *larger = ty_empty(ty_cpu(), TY_UINT8, &capacity, 1);
            if (ty_failure())
                break;
            if (text)
                memcpy(ty_view_data(&larger->view), ty_view_data(&text->view), (size_t)size);
            text = larger;
        }
        ty_text_input_read(&input, (char *)ty_view_data(&text->view) + size, (size_t)(capacity - size),
                           &length);
    }
    ty_text_input_close(&input);
    return ty_failure() ? ty_placeholder() : ty_tensor_in_bytes(text, 0, TY_UINT8, &size, 1);
}
