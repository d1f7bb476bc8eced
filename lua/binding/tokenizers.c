/* Token models and text pipelines. lua/tycho/tokenizers reads the files and checks the kinds of their values.
 * Ids count from 0 in a vocabulary, as files have them, and from 1 everywhere else. */
#include "binding.h"

#include "text/model_json.h"
#include "text/pipeline.h"

#include <math.h>
#include <stdlib.h>

#define MODEL "tycho.TokenModel"
#define PIPELINE "tycho.TextPipeline"

/* Its data is NULL for anything but a string. */
static ty_string to_string(lua_State *L, int index)
{
    ty_string text = {0};
    if (lua_type(L, index) == LUA_TSTRING)
        text.data = lua_tolstring(L, index, &text.length);
    return text;
}

static ty_string check_string(lua_State *L, int index)
{
    luaL_checktype(L, index, LUA_TSTRING);
    return to_string(L, index);
}

/* -1 for anything but a whole number that could be an id. */
static int64_t to_natural(lua_State *L, int index)
{
    double number = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : -1;
    return number >= 0 && number <= INT32_MAX && number == floor(number) ? (int64_t)number : -1;
}

/* These read the table at `index`, which keeps the strings alive. */
static ty_string text_field(lua_State *L, int index, const char *name)
{
    lua_getfield(L, index, name);
    ty_string text = to_string(L, -1);
    lua_pop(L, 1);
    return text;
}

static int64_t natural_field(lua_State *L, int index, const char *name)
{
    lua_getfield(L, index, name);
    int64_t number = to_natural(L, -1);
    lua_pop(L, 1);
    return number;
}

static bool flag_field(lua_State *L, int index, const char *name)
{
    lua_getfield(L, index, name);
    bool flag = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return flag;
}

static int choice_field(lua_State *L, int index, const char *name, const char *const *choices)
{
    lua_getfield(L, index, name);
    int choice = luaL_checkoption(L, -1, choices[0], choices);
    lua_pop(L, 1);
    return choice;
}

/* Raises the failure of a call that needs nothing of tyl_enter: these touch no tensor and no pool. */
static void raise_if(lua_State *L, ty_status status)
{
    if (!status)
        return;
    ty_clear_failure();
    tyl_error(L, "%s", ty_this_thread()->message);
}

/* Both kinds never change once they are made, so the Lua states of a loader's workers can share one. A
 * userdata holds a reference to an empty storage, whose owner is the object. */
static void free_model(void *model)
{
    ty_model_free(model);
    free(model);
}

static void free_pipeline(void *object)
{
    ty_pipeline *pipeline = object;
    for (int i = 0; i < pipeline->count; i++)
        ty_step_free(&pipeline->steps[i]);
    free(pipeline);
}

static ty_storage **new_handle(lua_State *L, void (*release)(void *))
{
    ty_storage **handle = lua_newuserdata(L, sizeof(ty_storage *));
    *handle = NULL;
    luaL_getmetatable(L, release == free_model ? MODEL : PIPELINE);
    lua_setmetatable(L, -2);
    return handle;
}

static void *new_object(lua_State *L, size_t size, void (*release)(void *))
{
    ty_storage **handle = new_handle(L, release);
    ty_clear_failure();
    void *object = ty_calloc(1, size);
    *handle = object ? ty_storage_wrap(ty_cpu(), NULL, 0, release, object) : NULL;
    raise_if(L, ty_failure());
    return object;
}

static void *check_object(lua_State *L, int index, const char *type)
{
    const ty_storage *storage = *(ty_storage **)luaL_checkudata(L, index, type);
    if (!storage) /* a finalizer can reach a value after its own has run */
        tyl_error(L, "the tokenizer has been collected");
    return storage ? storage->owner : NULL;
}

/* NULL for any other value. */
static ty_storage **to_handle(lua_State *L, int index)
{
    ty_storage **handle = luaL_testudata(L, index, MODEL);
    return handle ? handle : luaL_testudata(L, index, PIPELINE);
}

static int collect(lua_State *L)
{
    ty_storage **handle = to_handle(L, 1);
    if (handle && *handle) {
        ty_storage_release(*handle);
        *handle = NULL;
    }
    return 0;
}

/* share(value) gives a tensor that carries a model or pipeline to another Lua state, or else nothing. */
static int share(lua_State *L)
{
    ty_storage **handle = to_handle(L, 1);
    if (!handle || !*handle)
        return 0;
    tyl_call call = tyl_enter(L);
    ty_view view = {.storage = *handle, .dtype = TY_UINT8, .rank = 1, .stride = {1}};
    return tyl_return(L, &call, ty_tensor_value(ty_from_view(&view)));
}

/* from_shared(tensor) undoes that. */
static int from_shared(lua_State *L)
{
    ty_storage *storage = tyl_check_tensor(L, 1)->storage;
    luaL_argcheck(L, storage->release == free_model || storage->release == free_pipeline, 1,
                  "it carries nothing");
    ty_storage **handle = new_handle(L, storage->release);
    *handle = ty_storage_retain(storage);
    return 1;
}

/* From the table on top: ids by token, or a list of tokens or of { token, score }. */
static void read_vocabulary(lua_State *L, ty_vocabulary *vocabulary)
{
    int table = lua_gettop(L), count = (int)lua_objlen(L, table);
    for (int i = 0; i < count; i++, lua_settop(L, table)) {
        lua_rawgeti(L, table, i + 1);
        if (lua_istable(L, -1)) {
            lua_rawgeti(L, table + 1, 1);
            lua_rawgeti(L, table + 1, 2);
        } else {
            lua_pushnumber(L, 0);
        }
        if (lua_type(L, -2) != LUA_TSTRING || lua_type(L, -1) != LUA_TNUMBER ||
            !isfinite(lua_tonumber(L, -1)))
            tyl_error(L, "entry %d of the vocabulary must be a token and its score", i + 1);
        raise_if(L, ty_vocabulary_add(vocabulary, to_string(L, -2), i, lua_tonumber(L, -1)));
    }
    for (lua_pushnil(L); !count && lua_next(L, table); lua_pop(L, 1)) {
        if (lua_type(L, -2) != LUA_TSTRING)
            tyl_error(L, "the tokens of the vocabulary must be text");
        raise_if(L, ty_vocabulary_add(vocabulary, to_string(L, -2), (double)to_natural(L, -1), 0));
    }
    lua_settop(L, table);
}

/* From the list on top: "left right", or { left, right }. */
static void read_merges(lua_State *L, ty_token_model *model)
{
    int table = lua_gettop(L), count = (int)lua_objlen(L, table);
    for (int i = 1; i <= count; i++, lua_settop(L, table)) {
        lua_rawgeti(L, table, i);
        ty_string whole = to_string(L, -1), left = {0}, right = {0};
        if (whole.data) {
            ty_split_merge(whole, &left, &right);
        } else if (lua_istable(L, -1) && lua_objlen(L, -1) == 2) {
            lua_rawgeti(L, table + 1, 1);
            lua_rawgeti(L, table + 1, 2);
            left = to_string(L, -2);
            right = to_string(L, -1);
        }
        if (!left.data || !right.data)
            tyl_error(L, "entry %d of the merges must be two tokens", i);
        raise_if(L, ty_model_add_merge(model, left, right));
    }
}

static void read_affix(lua_State *L, const char *name, ty_affix *affix)
{
    ty_string text = text_field(L, 1, name);
    if (text.length > sizeof affix->text)
        tyl_error(L, "%s has more than %d bytes", name, TY_MAX_AFFIX_BYTES);
    if (text.length) {
        raise_if(L, ty_check_token(text));
        memcpy(affix->text, text.data, affix->length = text.length);
    }
}

/* token_model(settings, vocab, merges), with the names of tokenizer.json's "model". The last two are tables
 * or JSON. */
static int token_model(lua_State *L)
{
    static const char *const kinds[] = {"BPE", "WordPiece", "Unigram", "WordLevel", NULL};
    for (int i = 1; i <= 3; i++)
        luaL_checktype(L, i, i > 1 && lua_type(L, i) == LUA_TSTRING ? LUA_TSTRING : LUA_TTABLE);
    ty_token_model *model = new_object(L, sizeof *model, free_model);
    int result = lua_gettop(L);
    model->kind = (ty_model_kind)choice_field(L, 1, "type", kinds);
    lua_pushvalue(L, 2);
    if (lua_istable(L, 2))
        read_vocabulary(L, &model->vocabulary);
    else
        raise_if(L, ty_read_vocabulary_json(&model->vocabulary, to_string(L, 2)));
    raise_if(L, ty_vocabulary_index(&model->vocabulary));
    ty_string unknown = text_field(L, 1, "unk_token");
    int64_t id = unknown.data ? ty_vocabulary_id(&model->vocabulary, unknown) : natural_field(L, 1, "unk_id");
    if (id >= 0 && !ty_vocabulary_token(&model->vocabulary, id))
        tyl_error(L, "unk_id is not in the vocabulary");
    model->unknown = (int32_t)id;
    model->drop_unknown = !unknown.data;
    model->fuse_unknown = flag_field(L, 1, "fuse_unk");
    model->byte_fallback = flag_field(L, 1, "byte_fallback");
    model->ignore_merges = flag_field(L, 1, "ignore_merges");
    model->max_word_characters = (size_t)natural_field(L, 1, "max_input_chars_per_word");
    read_affix(L, "continuing_subword_prefix", &model->prefix);
    read_affix(L, "end_of_word_suffix", &model->suffix);
    lua_pushvalue(L, 3);
    if (lua_istable(L, 3))
        read_merges(L, model);
    else
        raise_if(L, ty_read_merges_json(model, to_string(L, 3)));
    raise_if(L, ty_model_prepare(model));
    lua_settop(L, result);
    return 1;
}

/* find_model_json(text) gives a table with the first and last byte of "vocab" and of "merges". */
static int find_model_json(lua_State *L)
{
    ty_string file = check_string(L, 1);
    ty_model_json found = ty_find_model_json(file);
    lua_newtable(L);
    for (int i = 0; i < 2; i++) {
        ty_string member = i ? found.merges : found.vocab;
        if (!member.data)
            continue;
        lua_createtable(L, 2, 0);
        lua_pushinteger(L, member.data - file.data + 1);
        lua_rawseti(L, -2, 1);
        lua_pushinteger(L, member.data + member.length - file.data);
        lua_rawseti(L, -2, 2);
        lua_setfield(L, -2, i ? "merges" : "vocab");
    }
    return 1;
}

static const ty_token_model *check_model(lua_State *L, int index)
{
    return check_object(L, index, MODEL);
}

static void push_token(lua_State *L, const ty_vocabulary *vocabulary, const ty_token *token)
{
    ty_string text = ty_token_text(vocabulary, token);
    lua_pushlstring(L, text.data, text.length);
}

/* model:id(token), or nothing. */
static int id_of(lua_State *L)
{
    int32_t id = ty_vocabulary_id(&check_model(L, 1)->vocabulary, check_string(L, 2));
    lua_pushinteger(L, id + 1);
    return id != TY_NOT_FOUND;
}

/* model:token(id) gives the token and its score, or nothing. */
static int token_of(lua_State *L)
{
    const ty_vocabulary *vocabulary = &check_model(L, 1)->vocabulary;
    const ty_token *token = ty_vocabulary_token(vocabulary, to_natural(L, 2) - 1);
    if (!token)
        return 0;
    push_token(L, vocabulary, token);
    lua_pushnumber(L, token->score);
    return 2;
}

/* model:sizes() gives the largest id, the number of different tokens, and the number of merges. */
static int sizes(lua_State *L)
{
    const ty_token_model *model = check_model(L, 1);
    lua_pushinteger(L, model->vocabulary.id_count);
    lua_pushinteger(L, model->vocabulary.distinct);
    lua_pushinteger(L, (lua_Integer)(model->merges.length / sizeof(ty_merge)));
    return 3;
}

/* model:merge(rank) gives the two tokens. */
static int merge_of(lua_State *L)
{
    const ty_token_model *model = check_model(L, 1);
    size_t rank = (size_t)to_natural(L, 2) - 1;
    luaL_argcheck(L, rank < model->merges.length / sizeof(ty_merge), 2, "no such merge");
    const ty_merge *merge = (const ty_merge *)model->merges.data + rank;
    push_token(L, &model->vocabulary, ty_vocabulary_token(&model->vocabulary, merge->left));
    push_token(L, &model->vocabulary, ty_vocabulary_token(&model->vocabulary, merge->right));
    return 2;
}

/* From the list on top: { text, id, single_word, lstrip, rstrip }. */
static void read_added_tokens(lua_State *L, ty_text_step *step)
{
    for (int i = 1, count = lua_istable(L, -1) ? (int)lua_objlen(L, -1) : 0; i <= count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, i);
        ty_added_token token = {(int32_t)natural_field(L, -1, "id") - 1, flag_field(L, -1, "single_word"),
                                flag_field(L, -1, "lstrip"), flag_field(L, -1, "rstrip")};
        raise_if(L, ty_step_add_token(step, text_field(L, -1, "text"), token));
    }
}

/* From the table on top, whose fields are named as the struct's. */
static void read_step(lua_State *L, ty_text_step *step)
{
    static const char *const kinds[] = {"added_tokens", "split",     "replace", "surround",    "prepend",
                                        "normalize",    "lowercase", "map",     "spell_bytes", NULL};
    static const char *const behaviors[] = {"Removed",        "Isolated",   "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    step->kind = (ty_step_kind)choice_field(L, -1, "kind", kinds);
    step->behavior = (ty_split_behavior)choice_field(L, -1, "behavior", behaviors);
    step->invert = flag_field(L, -1, "invert");
    step->unless_present = flag_field(L, -1, "unless_present");
    step->only_first = flag_field(L, -1, "only_first");
    step->compose = flag_field(L, -1, "compose");
    step->compatible = flag_field(L, -1, "compatible");
    ty_string pattern = text_field(L, -1, "pattern"), text = text_field(L, -1, "text");
    if (pattern.data && !(step->pattern = ty_pattern_new(pattern)))
        raise_if(L, ty_failure());
    raise_if(L, ty_buffer_add(&step->text, text.data, text.length));
    lua_getfield(L, -1, "tokens");
    read_added_tokens(L, step);
    lua_pop(L, 1);
    raise_if(L, ty_step_prepare(step));
}

/* text_pipeline(steps) */
static int text_pipeline(lua_State *L)
{
    luaL_checktype(L, 1, LUA_TTABLE);
    size_t count = lua_objlen(L, 1);
    if (count > TY_MAX_TEXT_STEPS)
        tyl_error(L, "it has %zu steps, and the limit is %d", count, TY_MAX_TEXT_STEPS);
    ty_pipeline *pipeline = new_object(L, sizeof *pipeline + count * sizeof(ty_text_step), free_pipeline);
    for (; pipeline->count < (int)count; lua_pop(L, 1)) {
        lua_rawgeti(L, 1, ++pipeline->count);
        read_step(L, &pipeline->steps[pipeline->count - 1]);
    }
    return 1;
}

static int push_ids(lua_State *L)
{
    const ty_buffer *ids = lua_touserdata(L, 1);
    int count = (int)(ids->length / sizeof(int32_t));
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, ((const int32_t *)ids->data)[i] + 1);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static int push_text(lua_State *L)
{
    const ty_buffer *text = lua_touserdata(L, 1);
    lua_pushlstring(L, text->length ? text->data : "", text->length);
    return 1;
}

/* pipeline:run(text, model) gives the list of ids, and pipeline:run(text) the rewritten text. */
static int run(lua_State *L)
{
    const ty_pipeline *pipeline = check_object(L, 1, PIPELINE);
    ty_string text = check_string(L, 2);
    const ty_token_model *model = lua_isnoneornil(L, 3) ? NULL : check_model(L, 3);
    lua_pushcfunction(L, model ? push_ids : push_text);
    ty_buffer out = {0};
    lua_pushlightuserdata(L, &out);
    ty_clear_failure();
    ty_status status = ty_pipeline_run(pipeline, model, text, &out);
    bool raised = !status && lua_pcall(L, 1, 1, 0);
    free(out.data);
    raise_if(L, status);
    return raised ? lua_error(L) : 1;
}

void tyl_open_tokenizers(lua_State *L)
{
    tyl_register_type(L, MODEL,
                      (const luaL_Reg[]){{"id", id_of},
                                         {"token", token_of},
                                         {"sizes", sizes},
                                         {"merge", merge_of},
                                         {"__gc", collect},
                                         {NULL, NULL}});
    tyl_register_type(L, PIPELINE, (const luaL_Reg[]){{"run", run}, {"__gc", collect}, {NULL, NULL}});
    tyl_register(L, (const luaL_Reg[]){{"find_model_json", find_model_json},
                                       {"share", share},
                                       {"from_shared", from_shared},
                                       {"token_model", token_model},
                                       {"text_pipeline", text_pipeline},
                                       {NULL, NULL}});
}
