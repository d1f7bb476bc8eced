/* The messages of onnx.proto as Lua tables, both ways. protobuf-c does the decoding and encoding. */
#include "io.h"

#ifdef TY_HAVE_PROTOBUF

#include "onnx.pb-c.h"

#include <stdlib.h>
#include <string.h>

#define HOLDER_KEY "tycho.protobuf"

/* What decoding may allocate in small pieces: two bytes of a file can stand for a struct of hundreds. */
#define STRUCTURE_LIMIT ((size_t)256 << 20)
enum { LARGE = 1024 };

typedef struct {
    ProtobufCMessage *message;
    size_t small_bytes;
    bool exhausted;
} holder;

static const ProtobufCMessageDescriptor *check_descriptor(lua_State *L, int index)
{
    static const char *const names[] = {"Model", "Graph", "Tensor", "Type", "Sequence", "Maybe", NULL};
    static const ProtobufCMessageDescriptor *const descriptors[] = {
        &tyonnx__model__descriptor, &tyonnx__graph__descriptor,    &tyonnx__tensor__descriptor,
        &tyonnx__type__descriptor,  &tyonnx__sequence__descriptor, &tyonnx__maybe__descriptor};
    return descriptors[luaL_checkoption(L, index, NULL, names)];
}

static size_t item_size(ProtobufCType type)
{
    return type == PROTOBUF_C_TYPE_BYTES                                    ? sizeof(ProtobufCBinaryData)
           : type == PROTOBUF_C_TYPE_MESSAGE                                ? sizeof(ProtobufCMessage *)
           : type == PROTOBUF_C_TYPE_INT32 || type == PROTOBUF_C_TYPE_FLOAT ? 4
                                                                            : 8;
}

/* ---- Decoding ---- */

static void *allocate(void *context, size_t bytes)
{
    holder *held = context;
    void *memory = NULL;
    if (bytes >= LARGE)
        memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
    else if ((held->small_bytes += bytes + 16) <= STRUCTURE_LIMIT)
        memory = malloc(bytes);
    held->exhausted = held->exhausted || !memory;
    return memory;
}

static void deallocate(void *context, void *memory)
{
    (void)context;
    free(memory);
}

static int release_holder(lua_State *L)
{
    holder *held = luaL_checkudata(L, 1, HOLDER_KEY);
    if (held->message)
        protobuf_c_message_free_unpacked(held->message, &(ProtobufCAllocator){allocate, deallocate, held});
    held->message = NULL;
    return 0;
}

/* The tensor takes the elements over from the message. */
static void push_elements(lua_State *L, void *pointer, size_t *count, ty_dtype dtype)
{
    void *data = NULL;
    memcpy(&data, pointer, sizeof data);
    memset(pointer, 0, sizeof data);
    ty_view view = {.dtype = dtype, .rank = 1, .size = {(int64_t)*count}, .stride = {1}};
    size_t bytes = *count * ty_dtype_size(dtype);
    *count = 0;
    tyl_call call = tyl_enter(L);
    view.storage = ty_storage_wrap(ty_cpu(), data, bytes, free, data);
    ty_tensor *x = ty_from_view(&view);
    ty_storage_release(view.storage);
    tyl_return(L, &call, ty_tensor_value(x));
}

static void push_message(lua_State *L, ProtobufCMessage *message);

static void push_item(lua_State *L, ProtobufCType type, void *item)
{
    const ProtobufCBinaryData *bytes = item;
    if (type == PROTOBUF_C_TYPE_MESSAGE)
        push_message(L, *(ProtobufCMessage **)item);
    else if (type == PROTOBUF_C_TYPE_BYTES)
        lua_pushlstring(L, bytes->len ? (const char *)bytes->data : "", bytes->len);
    else if (type == PROTOBUF_C_TYPE_FLOAT)
        tyl_push_number(L, ty_real_value(*(float *)item));
    else
        tyl_push_number(
            L, ty_integer_value(type == PROTOBUF_C_TYPE_INT32 ? *(int32_t *)item : *(int64_t *)item));
}

/* A repeated field is always a list. Other absent fields, and tensors of no elements, are nil. */
static void push_field(lua_State *L, char *message, const ProtobufCFieldDescriptor *field)
{
    void *member = message + field->offset, *quantifier = message + field->quantifier_offset;
    const char *suffix = strrchr(field->name, '_');
    bool is_tensor = suffix && strcmp(suffix, "_data") == 0;
    ProtobufCType type = field->type;
    ProtobufCBinaryData *bytes = member;
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        bool present = type == PROTOBUF_C_TYPE_MESSAGE ? *(void **)member != NULL : *(int *)quantifier;
        if (!present || (is_tensor && !bytes->len))
            lua_pushnil(L);
        else if (is_tensor)
            push_elements(L, &bytes->data, &bytes->len, TY_UINT8);
        else
            push_item(L, type, member);
        return;
    }
    size_t *count = quantifier;
    if (is_tensor && !*count) {
        lua_pushnil(L);
    } else if (is_tensor) {
        push_elements(L, member, count,
                      type == PROTOBUF_C_TYPE_FLOAT    ? TY_FLOAT32
                      : type == PROTOBUF_C_TYPE_DOUBLE ? TY_FLOAT64
                      : type == PROTOBUF_C_TYPE_INT32  ? TY_INT32
                                                       : TY_INT64);
    } else {
        lua_newtable(L);
        for (size_t i = 0; i < *count; i++) {
            push_item(L, type, *(char **)member + i * item_size(type));
            lua_rawseti(L, -2, (int)i + 1);
        }
    }
}

static void push_message(lua_State *L, ProtobufCMessage *message)
{
    luaL_checkstack(L, LUA_MINSTACK, "messages");
    lua_newtable(L);
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        push_field(L, (char *)message, &message->descriptor->fields[i]);
        lua_setfield(L, -2, message->descriptor->fields[i].name);
    }
}

/* decode_onnx(kind, bytes) gives a table, or nil and whether memory was what it lacked. */
static int decode(lua_State *L)
{
    const ProtobufCMessageDescriptor *descriptor = check_descriptor(L, 1);
    size_t length = 0;
    const uint8_t *bytes = tyl_check_bytes(L, 2, &length);
    holder *held = lua_newuserdata(L, sizeof *held);
    *held = (holder){0};
    luaL_getmetatable(L, HOLDER_KEY);
    lua_setmetatable(L, -2);
    lua_replace(L, 1);
    ProtobufCAllocator allocator = {allocate, deallocate, held};
    held->message = protobuf_c_message_unpack(descriptor, &allocator, length, bytes);
    if (held->message)
        push_message(L, held->message);
    else
        lua_pushnil(L);
    lua_pushboolean(L, held->exhausted);
    release_holder(L);
    return 2;
}

/* ---- Encoding ---- */

enum { SCRAPS = 3 }; /* where on the stack the table is that keeps the structs alive */

static void *scrap(lua_State *L, size_t bytes)
{
    void *memory = lua_newuserdata(L, bytes);
    lua_pushboolean(L, true);
    lua_rawset(L, SCRAPS);
    return memory;
}

static ProtobufCMessage *read_message(lua_State *L, const ProtobufCMessageDescriptor *descriptor);

/* Reads the value on top of the stack. */
static void read_item(lua_State *L, const ProtobufCFieldDescriptor *field, void *item)
{
    ty_value number = TY_DEFAULT;
    ProtobufCBinaryData *bytes = item;
    if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        *(ProtobufCMessage **)item = read_message(L, field->descriptor);
    else if (field->type == PROTOBUF_C_TYPE_BYTES)
        bytes->data = (uint8_t *)tyl_check_bytes(L, lua_gettop(L), &bytes->len);
    else if (!tyl_to_number(L, -1, &number) || number.kind == TY_COMPLEX)
        tyl_error(L, "the field %s takes numbers", field->name);
    else
        ty_store_element(item,
                         field->type == PROTOBUF_C_TYPE_FLOAT    ? TY_FLOAT32
                         : field->type == PROTOBUF_C_TYPE_DOUBLE ? TY_FLOAT64
                         : field->type == PROTOBUF_C_TYPE_INT32  ? TY_INT32
                                                                 : TY_INT64,
                         number);
}

static void read_field(lua_State *L, char *message, const ProtobufCFieldDescriptor *field)
{
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        read_item(L, field, message + field->offset);
        if (field->type != PROTOBUF_C_TYPE_MESSAGE)
            *(protobuf_c_boolean *)(message + field->quantifier_offset) = true;
        return;
    }
    luaL_checktype(L, -1, LUA_TTABLE);
    size_t count = lua_objlen(L, -1);
    char *items = scrap(L, count * item_size(field->type));
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(L, -1, (int)i + 1);
        read_item(L, field, items + i * item_size(field->type));
        lua_pop(L, 1);
    }
    *(char **)(message + field->offset) = items;
    *(size_t *)(message + field->quantifier_offset) = count;
}

static ProtobufCMessage *read_message(lua_State *L, const ProtobufCMessageDescriptor *descriptor)
{
    luaL_checktype(L, -1, LUA_TTABLE);
    luaL_checkstack(L, LUA_MINSTACK, "messages");
    ProtobufCMessage *message = scrap(L, descriptor->sizeof_message);
    protobuf_c_message_init(descriptor, message);
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        lua_pushstring(L, descriptor->fields[i].name);
        lua_rawget(L, -2);
        if (!lua_isnil(L, -1))
            read_field(L, (char *)message, &descriptor->fields[i]);
        lua_pop(L, 1);
    }
    return message;
}

/* encode_onnx(kind, table) gives the bytes as a tensor. `bytes` fields take strings or tensors. */
static int encode(lua_State *L)
{
    const ProtobufCMessageDescriptor *descriptor = check_descriptor(L, 1);
    lua_settop(L, 2);
    lua_newtable(L);
    lua_pushvalue(L, 2);
    const ProtobufCMessage *message = read_message(L, descriptor);
    int64_t size = (int64_t)protobuf_c_message_get_packed_size(message);
    tyl_call call = tyl_enter(L);
    ty_tensor *bytes = ty_empty(ty_cpu(), TY_UINT8, &size, 1);
    if (!ty_failure() && bytes->storage->data)
        protobuf_c_message_pack(message, bytes->storage->data);
    return tyl_return(L, &call, ty_tensor_value(bytes));
}

void tyl_open_protobuf(lua_State *L)
{
    tyl_register_type(L, HOLDER_KEY, (const luaL_Reg[]){{"__gc", release_holder}, {NULL, NULL}});
    tyl_register(L, (const luaL_Reg[]){{"decode_onnx", decode}, {"encode_onnx", encode}, {NULL, NULL}});
}

#else

static int refuse(lua_State *L)
{
    return tyl_error(L,
                     "ONNX needs protobuf-c, and Tycho was built without it; install libprotobuf-c-dev and "
                     "protobuf-c-compiler, then build again");
}

void tyl_open_protobuf(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"decode_onnx", refuse}, {"encode_onnx", refuse}, {NULL, NULL}});
}

#endif
