/* libFuzzer's entry to the parsers of the core. TYCHO_FUZZ_TARGET names one. */
#include "backend/parser.h"
#include "cuda/cache.h"
#include "cuda/search_path.c" /* NOLINT(bugprone-suspicious-include): its own functions search only once */
#include "dispatch/common.h"
#include "io/codec.h"
#include "io/csv.h"
#include "io/deflate.h"
#include "io/numerals.h"
#include "text/libraries.h"
#include "text/model_json.h"
#include "text/unicode.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern const ty_operator ty_einsum_operators[];

static void require(bool holds)
{
    if (!holds)
        abort();
}

static const char *as_text(const uint8_t *bytes, size_t length)
{
    char *text = ty_pool_calloc(length + 1, 1);
    return length ? memcpy(text, bytes, length) : text;
}

static ty_box lower_right(const void *context, int64_t height, int64_t width)
{
    (void)context;
    return (ty_box){height / 3, width / 2, height - height / 3, width - width / 2};
}

/* The length chooses the settings, so that valid files serve as seeds. */
static void image(const uint8_t *bytes, size_t length)
{
    ty_image_request request = {"input", (int)(length % 5), length % 2 ? TY_UINT8 : TY_FLOAT32,
                                length % 3 ? NULL : lower_right};
    const ty_tensor *x = ty_decode_image(&request, bytes, length);
    require(ty_failure() || (x->rank == 3 && (!request.channels || x->size[0] == request.channels)));
}

static void exif(const uint8_t *bytes, size_t length)
{
    int orientation = ty_exif_orientation(bytes, length);
    require(orientation >= 1 && orientation <= 8);
}

static void csv(const uint8_t *bytes, size_t length)
{
    int file = memfd_create("input", 0);
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    require(write(file, bytes, length) == (ssize_t)length);
    ty_csv reader;
    if (!ty_csv_open(&reader, path, NULL) &&
        !ty_csv_seek(&reader, 1 + (length % 7 == 0), ",;\t "[length % 4], length % 5 ? '"' : 0))
        while (ty_csv_next(&reader))
            for (int i = 0; i < reader.count; i++) {
                ty_csv_trim(&reader.cells[i]);
                ty_classify_numeral(reader.cells[i].text, reader.cells[i].length);
                ty_utf8_prefix(reader.cells[i].text, reader.cells[i].length);
            }
    ty_csv_close(&reader);
    close(file);
}

/* Whatever both Tycho and the C library read as a number must be the same number. */
static void numeral(const uint8_t *bytes, size_t length)
{
    const char *text = as_text(bytes, length);
    double ours = 0;
    ty_classify_numeral((const char *)bytes, length);
    ty_read_numeral((const char *)bytes, length, ',', &ours);
    char *end = NULL;
    double theirs = strtod(text, &end);
    if (ty_read_numeral((const char *)bytes, length, '.', &ours) && end == text + length)
        require(ours == theirs || (ours != ours && theirs != theirs));
}

static void inflate(const uint8_t *bytes, size_t length)
{
    uint32_t size = 0;
    if (length >= sizeof size)
        memcpy(&size, bytes + length - sizeof size, sizeof size);
    ty_inflate("input", bytes, length, length > 0 && bytes[0] == 31, size);
}

static void einsum(const uint8_t *bytes, size_t length)
{
    const char *equation = as_text(bytes, length);
    ty_tensor *operands[4];
    int count = 1;
    for (const char *c = equation; *c && count < TY_COUNT(operands); c++)
        count += *c == ',';
    for (int i = 0; i < count; i++)
        operands[i] = ty_full(ty_cpu(), TY_FLOAT32, (int64_t[]){2, 2, 1 + length % 2}, (int)(length >> i) % 4,
                              TY_VALUE(1));
    ty_einsum_operators[1].run(
        (ty_value[TY_MAX_ARGS]){ty_text_value(equation), ty_tensors_value(operands, count)});
}

static void formula(const uint8_t *bytes, size_t length)
{
    ty_scope scope = {.builder = ty_new_builder(), .real = TY_FLOAT32};
    ty_bind(&scope, "x", 1, ty_emit_load(scope.builder, TY_FLOAT32, 0), -1);
    ty_bind(&scope, "n", 1, ty_emit_load(scope.builder, TY_INT64, 1), -1);
    ty_bind(&scope, "y", 1, -1, 0);
    ty_parse(&scope, as_text(bytes, length), TY_FLOAT32);
}

/* An entry is written, and then overwritten in part or cut. It must read as it was written, or be a miss. */
static void cache(const uint8_t *bytes, size_t length)
{
    if (length < 2)
        return;
    ty_gpu gpu = {.model = "model"};
    ty_device device = {.state = &gpu};
    ty_cache_key key = {&device, "kernels", "key", 3};
    ty_cache_write(&key, "contents", 8);
    ty_folders entries = {0};
    add_matches(&entries, ty_cache_folder(), "kernels/*-????????????????");
    require(entries.count == 1);
    int file = open(entries.folder[0], O_WRONLY);
    require(pwrite(file, bytes + 2, length - 2, bytes[0] % 64) == (ssize_t)length - 2);
    require(bytes[1] >= 128 || ftruncate(file, bytes[1]) == 0);
    close(file);
    free(entries.folder[0]);
    free(entries.folder);
    size_t size = 0;
    char *data = ty_cache_read(&key, &size);
    require(!data || (size == 8 && strcmp(data, "contents") == 0));
    free(data);
}

/* The lists of folders in the environment. */
static void search_path(const uint8_t *bytes, size_t length)
{
    const char *text = as_text(bytes, length);
    ty_folders found = {0};
    char *setting = ty_pool_calloc(length + 32, 1); /* setenv would keep every value for good */
    (void)snprintf(setting, length + 32, "TYCHO_FUZZ_FOLDERS=%s", text);
    putenv(setting);
    for_each_in("TYCHO_FUZZ_FOLDERS", &found, add_folder);
    for_each_in("TYCHO_FUZZ_FOLDERS", &found, add_wheels_of_python);
    add_wheels(&found, text);
    unsetenv("TYCHO_FUZZ_FOLDERS");
    for (int i = 0; i < found.count; i++)
        free(found.folder[i]);
    free(found.folder);
}

/* The length chooses the kind of model. */
static void vocabulary(const uint8_t *bytes, size_t length)
{
    static const char text[] = "abcab a\xC3\xA9\xF0\x9F\x8E\x89\r\naaaa";
    ty_string file = {(const char *)bytes, length}, word = {text, sizeof text - 1};
    ty_model_json json = ty_find_model_json(file);
    ty_token_model model = {.kind = (ty_model_kind)(length % 4),
                            .unknown = TY_NOT_FOUND,
                            .drop_unknown = true,
                            .max_word_characters = 100};
    ty_model_scratch scratch = {0};
    ty_buffer out = {0};
    if (json.vocab.data && !ty_read_vocabulary_json(&model.vocabulary, json.vocab) &&
        !ty_vocabulary_index(&model.vocabulary) &&
        !(json.merges.data && ty_read_merges_json(&model, json.merges)) && !ty_model_prepare(&model)) {
        model.unknown = ty_vocabulary_token(&model.vocabulary, 0) ? 0 : TY_NOT_FOUND;
        ty_model_encode(&model, word, &scratch, &out);
    }
    if (!ty_open_utf8proc() && !ty_check_character_map(file))
        ty_map_characters(word, file, 1000, &out);
    ty_model_free(&model);
    ty_model_scratch_free(&scratch);
    free(out.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    static const struct {
        const char *name;
        void (*run)(const uint8_t *, size_t);
    } targets[] = {{"image", image},          {"exif", exif},       {"csv", csv},
                   {"numeral", numeral},      {"inflate", inflate}, {"einsum", einsum},
                   {"formula", formula},      {"cache", cache},     {"search_path", search_path},
                   {"vocabulary", vocabulary}};
    const char *wanted = getenv("TYCHO_FUZZ_TARGET");
    int chosen = 0;
    while (chosen < TY_COUNT(targets) && strcmp(targets[chosen].name, wanted ? wanted : "") != 0)
        chosen++;
    require(chosen < TY_COUNT(targets));
    ty_set_memory_limit(ty_cpu(), (size_t)64 << 20);
    int mark = ty_pool_mark();
    targets[chosen].run(bytes, length);
    ty_pool_drain(mark);
    ty_clear_failure();
    return 0;
}
