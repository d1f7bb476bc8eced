/* How LuaJIT 2.1 lays out its objects, in a build with 64-bit references. None of this is its public
 * interface, so tyl_find_heap compares it with what that interface reports before anything relies on it. */
#ifndef TY_LUA_LUAJIT_HEAP_H
#define TY_LUA_LUAJIT_HEAP_H

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    TYL_UPVALUE = 5,
    TYL_THREAD = 6,
    TYL_FUNCTION = 8,
    TYL_TABLE = 11,
    TYL_USERDATA = 12
} tyl_type;

/* An object is white until the collector reaches it, gray while it waits on a list, and then black. */
enum { TYL_WHITE = 0x03, TYL_BLACK = 0x04, TYL_UNUSED_MARK = 0x80 };
enum { TYL_PAUSED, TYL_MARKING };
enum {
    TYL_PLAIN_USERDATA,
    TYL_FILE
}; /* the other kinds, such as string buffers, hold objects of their own */

/* A number, or a type's complement above a 47-bit address. */
typedef uint64_t tyl_slot;
#define TYL_NIL UINT64_MAX

typedef struct {
    tyl_slot value, key; /* the key may dangle if the value is nil */
    void *next;
} tyl_node;

typedef struct tyl_object tyl_object;
struct __attribute__((may_alias)) tyl_object {
    tyl_object *older; /* userdata have a list of their own */
    uint8_t marks, type;
    union {
        uint8_t absent_metamethods; /* of a table: a cache */
        uint8_t is_c_function;
        uint8_t userdata_kind;
    };
    union {
        uint8_t upvalue_count;
        uint8_t is_constant; /* of an upvalue: no code assigns to it */
    };
    union {
        struct {
            void *other;
            tyl_object *next_gray; /* of a table, a function or a thread */
        };
        struct {
            tyl_slot *array;
            void *next_gray;
            tyl_object *metatable;
            tyl_node *nodes;
            uint32_t array_length, last_node;
        } table;
        struct {
            tyl_object *environment;
            void *next_gray, *code;
            /* Upvalue objects; or the C function, and then slots. */
            union {
                tyl_object *object;
                tyl_slot slot;
            } upvalue[UINT8_MAX + 1];
        } function;
        struct {
            tyl_object *previous, *next; /* while it is open */
            tyl_slot *slot;
        } upvalue;
        struct {
            tyl_object *environment;
            uint32_t bytes;
            tyl_object *metatable;
            uint64_t padding, data;
        } userdata;
        struct {
            struct tyl_heap *heap;
            void *next_gray;
            tyl_slot *base, *top, *end, *stack;
            void *open_upvalues;
            tyl_object *environment;
        } thread;
    };
};

/* The start of what a state's threads share. */
typedef struct __attribute__((may_alias)) tyl_heap {
    lua_Alloc allocate;
    void *allocator;
    uint64_t bytes, threshold; /* the collector takes a step whenever the first has reached the second */
    uint8_t white, phase;
    void *objects, *sweeping;
    tyl_object *gray, *dirty, *weak, *finalizing; /* `dirty`: threads, and tables written to while black */
    uint64_t debt, estimate;                      /* the end of marking sets the estimate afresh */
    uint32_t step_size, pause;
} tyl_heap;

/* NULL if this LuaJIT is laid out otherwise. `open_upvalues` gets the head of their ring. */
tyl_heap *tyl_find_heap(lua_State *L, tyl_object **open_upvalues);
bool tyl_is_layout_known(lua_State *L);

static inline uint64_t tyl_type_in(tyl_slot slot)
{
    return ~slot >> 47;
}

static inline tyl_object *tyl_address_in(tyl_slot slot)
{
    return (tyl_object *)(uintptr_t)(slot & (((uint64_t)1 << 47) - 1));
}

static inline tyl_slot tyl_slot_for(const tyl_object *object)
{
    return ~(uint64_t)object->type << 47 | (uintptr_t)object;
}

static inline tyl_slot *tyl_top_slot(lua_State *L)
{
    return ((tyl_object *)L)->thread.top - 1;
}

#endif
