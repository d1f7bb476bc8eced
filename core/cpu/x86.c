#include "cpu/x86.h"

#include "cpu/parallel.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* rdi has the values, rsi the count, rdx the row's length, rax the position, and rbx where its loop ends. r8
 * and rcx are for one instruction's address, r9 has the row, and the rest keep the addresses of the first few
 * arrays. */
enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R16 = 16, NO_INDEX = RSP, CODE = -1 };
/* Vector registers: one for the moment, then those that values take in turn, then those that keep numbers. */
enum { SPARE, FIRST_SHARED, FEWEST_SHARED = 8 };

#define MOST_BYTES_A_NODE 600 /* with ragged rows, the body appears three times */

/* Before the code lie the integers 0 to 15, the order that undoes SHUFFLE's, and 8 bytes for each node. */
enum { LANE_NUMBERS = 0, UNSHUFFLING = 64, CONSTANTS = 128 };

typedef struct {
    int last_use; /* 0 if it is dead */
    int vector;   /* the register that holds it, or 0 */
    int slot;     /* on the stack, counted from 1 */
    int base;     /* the register with its array's address, or 0 */
} place;

typedef struct {
    const ty_vector_node *nodes;
    place *places;
    uint8_t *start, *next;
    bool is_wide; /* AVX-512 */
    bool is_double;
    ty_row_kind rows;
    int holder[32], end_of_shared, slots, most_slots;
} assembler;

/* ---- Encoding ---- */

/* A vector register, or else the memory at base + index * 2^scale + offset. */
typedef struct {
    bool is_memory;
    int base, index, scale;
    int32_t offset;
} operand;

static operand in_register(int vector)
{
    return (operand){false, vector};
}

static operand in_memory(int base, int index, int scale, size_t offset)
{
    return (operand){true, base, index, scale, (int32_t)offset};
}

static void put_bytes(assembler *a, const void *bytes, size_t count)
{
    a->next = (uint8_t *)memcpy(a->next, bytes, count) + count;
}

#define PUT(a, text) put_bytes(a, text, sizeof(text) - 1)

static void put(assembler *a, int byte)
{
    *a->next++ = (uint8_t)byte;
}

static void put_word(assembler *a, ptrdiff_t word)
{
    put_bytes(a, &(int32_t){(int32_t)word}, 4);
}

static void put_operands(assembler *a, int reg, operand x)
{
    if (!x.is_memory) {
        put(a, 0xc0 | (reg & 7) << 3 | (x.base & 7));
    } else if (x.base == CODE) {
        put(a, (reg & 7) << 3 | 5);
        put_word(a, a->start + x.offset - (a->next + 4));
    } else {
        bool has_offset = x.offset || (x.base & 7) == RBP;
        put(a, has_offset << 7 | (reg & 7) << 3 | 4);
        put(a, x.scale << 6 | (x.index & 7) << 3 | (x.base & 7));
        if (has_offset)
            put_word(a, x.offset);
    }
}

enum {
    COMPARE = TY_X86(0, 1, 0xc2),
    SHUFFLE = TY_X86(0, 1, 0xc6),
    PACK_TO_BYTES = TY_X86(1, 1, 0x67),
    SHIFT = TY_X86(1, 1, 0x72),
    STORE_8_BYTES = TY_X86(1, 1, 0xd6),
    PACK_TO_SHORTS = TY_X86(1, 2, 0x2b),
    BLEND_BY_MASK = TY_X86(1, 2, 0x65),
    UPPER_HALF = TY_X86(1, 3, 0x39),
    BLEND_BY_VECTOR = TY_X86(1, 3, 0x4a),
};

enum { MASKED = 1 << 12, SHORT = 1 << 13 }; /* added to an instruction: under k1; on 128 bits, with AVX2 */

static void emit(assembler *a, int instruction, int reg, int second, operand x)
{
    /* The twins for float64 have the prefix 66, and the next opcode or the W bit or both. */
    bool is_fused = instruction >= TY_X86_MUL_ADD && instruction <= TY_X86_SUB_MUL + 0x10;
    int w = a->is_double && (a->is_wide || is_fused);
    instruction += a->is_double && (instruction == TY_X86_BROADCAST || instruction == TY_X86_ROUND ||
                                    instruction == BLEND_BY_VECTOR || instruction == SHIFT);
    int prefix = a->is_double ? 1 : instruction >> 10 & 3, map = instruction >> 8 & 3,
        base = TY_MAX(x.base, 0);
    int extensions =
        (reg >> 3 & 1) << 7 | (x.is_memory ? x.index >> 3 : base >> 4) << 6 | (base >> 3 & 1) << 5;
    if (a->is_wide) {
        put(a, 0x62);
        put(a, (~(extensions | (reg & 16)) & 0xf0) | map);
        put(a, w << 7 | (~second & 15) << 3 | 4 | prefix);
        put(a, 0x40 | (~second & 16) >> 1 | !!(instruction & MASKED));
    } else {
        put(a, 0xc4);
        put(a, (~extensions & 0xe0) | map);
        put(a, w << 7 | (~second & 15) << 3 | (instruction & SHORT ? 0 : 4) | prefix);
    }
    put(a, instruction);
    put_operands(a, reg, x);
}

enum { ADD = 0x03, MOVE = 0x8b };

/* Adds or moves a field of one of the values to a register. */
static void read_field(assembler *a, int opcode, int to, uint64_t value, size_t field)
{
    put(a, 0x48 | to >> 3 << 2);
    put(a, opcode);
    put_operands(a, to, in_memory(RDI, NO_INDEX, 0, value * sizeof(ty_strips) + field));
}

/* ---- Memory ---- */

static bool is_invariant(const ty_vector_node *node)
{
    return node->kind == TY_VECTOR_CONSTANT || node->kind == TY_VECTOR_RECIPROCAL ||
           node->kind == TY_VECTOR_NUMBER;
}

static bool crosses_gaps(const assembler *a, const ty_vector_node *node)
{
    return a->rows != TY_SHORT_ROWS && (node->kind == TY_VECTOR_LOAD || node->kind == TY_VECTOR_STORE);
}

static operand address_of(assembler *a, int i)
{
    const ty_vector_node *node = &a->nodes[i];
    if (node->kind == TY_VECTOR_CONSTANT)
        return in_memory(CODE, NO_INDEX, 0, CONSTANTS + 8 * (size_t)i);
    if (node->kind == TY_VECTOR_RECIPROCAL)
        return in_memory(RDX, NO_INDEX, 0, offsetof(ty_row_length, reciprocal));
    int base = a->places[i].base, code = node->instruction;
    if (!base && crosses_gaps(a, node)) {
        read_field(a, MOVE, base = R8, node->number, offsetof(ty_strips, gap));
        PUT(a, "\x4d\x0f\xaf\xc1"); /* imul r8, r9 */
        read_field(a, ADD, R8, node->number, offsetof(ty_strips, data));
    } else if (!base) {
        read_field(a, MOVE, base = R8, node->number, offsetof(ty_strips, data));
    }
    if (node->kind == TY_VECTOR_REPEATED) {
        read_field(a, MOVE, RCX, node->number, offsetof(ty_strips, mask));
        PUT(a, "\x48\x21\xc1"); /* and rcx, rax */
    }
    if (node->kind == TY_VECTOR_EVERY_OTHER)
        return in_memory(base, RAX, 3, 0);
    static const int indices[] = {[TY_VECTOR_NUMBER] = NO_INDEX,
                                  [TY_VECTOR_OF_ROW] = R9,
                                  [TY_VECTOR_REPEATED] = RCX,
                                  [TY_VECTOR_LOAD] = RAX,
                                  [TY_VECTOR_STORE] = RAX};
    bool has_floats = !code || code == TY_X86_LOAD || code == TY_X86_STORE;
    return in_memory(base, indices[node->kind],
                     has_floats ? 2 + a->is_double : code != TY_X86_FROM_BYTES && code != TY_X86_TO_BYTES, 0);
}

static void load(assembler *a, int i, int vector)
{
    operand from = address_of(a, i);
    emit(a, a->nodes[i].instruction ? a->nodes[i].instruction : TY_X86_BROADCAST, vector, 0, from);
    if (a->nodes[i].kind != TY_VECTOR_EVERY_OTHER)
        return;
    from.offset = a->is_wide ? 64 : 32;
    emit(a, SHUFFLE, vector, vector,
         from); /* in each 128 bits, the even lanes of one and then of the other */
    put(a, 0x88);
    emit(a, TY_X86_LOAD, SPARE, 0, in_memory(CODE, NO_INDEX, 0, UNSHUFFLING));
    emit(a, TY_X86_PERMUTE, vector, SPARE, in_register(vector));
}

static void store(assembler *a, int i, int vector)
{
    operand to = address_of(a, i);
    int code = a->nodes[i].instruction;
    if (!a->is_wide && (code == TY_X86_TO_SHORTS || code == TY_X86_TO_BYTES)) {
        emit(a, UPPER_HALF, vector, 0, in_register(SPARE));
        put(a, 1);
        emit(a, PACK_TO_SHORTS | SHORT, SPARE, vector, in_register(SPARE));
        if (code == TY_X86_TO_BYTES)
            emit(a, PACK_TO_BYTES | SHORT, SPARE, SPARE, in_register(SPARE));
        code = (code == TY_X86_TO_BYTES ? STORE_8_BYTES : TY_X86_STORE) | SHORT, vector = SPARE;
    }
    emit(a, code, vector, 0, to);
    if (code == TY_X86_TO_HALVES)
        put(a, 0);
}

/* ---- Registers ---- */

static operand slot_of(const assembler *a, int i)
{
    return in_memory(RSP, NO_INDEX, 0, 64 * ((size_t)a->places[i].slot - 1));
}

static bool uses(const ty_vector_node *node, int i)
{
    return node->operand[0] == i || node->operand[1] == i || node->operand[2] == i || node->operand[3] == i;
}

/* Gives node i a register that holds no operand of `user`. The value needed for longest makes room. */
static int take_register(assembler *a, int i, int user)
{
    int best = 0, latest = -1;
    for (int vector = FIRST_SHARED; vector < a->end_of_shared && latest < INT32_MAX; vector++) {
        int held = a->holder[vector];
        int until = a->places[held].last_use < user ? INT32_MAX
                    : uses(&a->nodes[user], held)   ? -1
                                                    : a->places[held].last_use;
        if (until > latest)
            best = vector, latest = until;
    }
    int evicted = a->holder[best];
    if (latest < INT32_MAX && !is_invariant(&a->nodes[evicted]) && !a->places[evicted].slot) {
        a->places[evicted].slot = ++a->slots;
        emit(a, TY_X86_STORE, best, 0, slot_of(a, evicted));
    }
    a->places[evicted].vector = 0;
    a->holder[best] = i;
    return a->places[i].vector = best;
}

static int register_of(assembler *a, int i, int user)
{
    if (!i || a->places[i].vector)
        return a->places[i].vector;
    int vector = take_register(a, i, user);
    if (a->places[i].slot)
        emit(a, TY_X86_LOAD, vector, 0, slot_of(a, i));
    else
        load(a, i, vector);
    return vector;
}

/* ---- Nodes ---- */

/* The instruction overwrites its first operand, or in another form its third. */
static void fuse(assembler *a, int i, const int *x)
{
    const ty_vector_node *node = &a->nodes[i];
    for (int k = 0; k < 3; k++)
        if (a->places[node->operand[k]].last_use == i && x[k] < a->end_of_shared) {
            a->holder[x[k]] = i, a->places[i].vector = x[k];
            emit(a, node->instruction + (k == 2 ? 0x10 : 0), x[k], x[k == 0], in_register(x[k == 2 ? 1 : 2]));
            return;
        }
    int to = take_register(a, i, i);
    emit(a, TY_X86_LOAD, to, 0, in_register(x[0]));
    emit(a, node->instruction, to, x[1], in_register(x[2]));
}

static void put_node(assembler *a, int i)
{
    const ty_vector_node *node = &a->nodes[i];
    int x[4], code = node->instruction;
    for (int k = 0; k < 4; k++)
        x[k] = register_of(a, node->operand[k], i);
    int to = node->kind == TY_VECTOR_STORE || node->kind == TY_VECTOR_FUSED ? 0 : take_register(a, i, i);
    switch (node->kind) {
    case TY_VECTOR_STORE: store(a, i, x[0]); break;
    case TY_VECTOR_POSITIONS:
        PUT(a, "\xc5\xf9\x6e\xc0"); /* vmovd xmm0, eax */
        emit(a, TY_X86_BROADCAST, to, 0, in_register(SPARE));
        emit(a, TY_X86_ADD_INTEGERS, to, to, in_memory(CODE, NO_INDEX, 0, LANE_NUMBERS));
        break;
    case TY_VECTOR_FUSED: fuse(a, i, x); break;
    case TY_VECTOR_BINARY: emit(a, code, to, x[0], in_register(x[1])); break;
    case TY_VECTOR_UNARY:
        emit(a, code, code == TY_X86_TO_HALVES ? x[0] : to, 0,
             in_register(code == TY_X86_TO_HALVES ? to : x[0]));
        if (code == TY_X86_TO_HALVES || code == TY_X86_ROUND)
            put(a, (int)node->number);
        break;
    case TY_VECTOR_SHIFT:
        emit(a, SHIFT, code, to, in_register(x[0]));
        put(a, (int)node->number);
        break;
    case TY_VECTOR_SELECT:
        emit(a, COMPARE, a->is_wide ? 1 : SPARE, x[0], in_register(x[1]));
        put(a, (int)node->number);
        emit(a, a->is_wide ? BLEND_BY_MASK | MASKED : BLEND_BY_VECTOR, to, x[3], in_register(x[2]));
        if (!a->is_wide)
            put(a, SPARE << 4);
        break;
    default: load(a, i, to); break;
    }
}

/* Loads what the loop keeps in registers. Returns whether it needs to know its row. */
static bool put_preparations(assembler *a, int count)
{
    bool has_rows = false;
    for (int i = 1, base = R10; i <= count; i++) {
        const ty_vector_node *node = &a->nodes[i];
        if (!a->places[i].last_use || node->kind > TY_VECTOR_STORE)
            continue;
        has_rows |= node->kind == TY_VECTOR_OF_ROW;
        memcpy(a->start + CONSTANTS + 8 * (size_t)i, &node->number, 8);
        if (is_invariant(node) && a->end_of_shared > FIRST_SHARED + FEWEST_SHARED)
            load(a, i, a->places[i].vector = --a->end_of_shared);
        else if (!is_invariant(node) && base < R16)
            read_field(a, MOVE, a->places[i].base = base++, node->number, offsetof(ty_strips, data));
    }
    return has_rows;
}

/* The work on one vector. If it `holds_back`, what it would store goes to the first slots. */
static void put_body(assembler *a, int count, bool holds_back)
{
    a->slots = 0;
    memset(a->holder, 0, sizeof a->holder);
    for (int i = 1; i <= count; i++) {
        a->places[i].vector = a->places[i].vector < a->end_of_shared ? 0 : a->places[i].vector;
        a->places[i].slot = a->nodes[i].kind == TY_VECTOR_STORE ? ++a->slots : 0;
    }
    for (int i = 1; i <= count; i++)
        if (holds_back && a->nodes[i].kind == TY_VECTOR_STORE)
            emit(a, TY_X86_STORE, register_of(a, a->nodes[i].operand[0], i), 0, slot_of(a, i));
        else if (a->places[i].last_use && !is_invariant(&a->nodes[i]))
            put_node(a, i);
    a->most_slots = TY_MAX(a->most_slots, a->slots);
}

/* `text` ends with an instruction that takes a byte, which is so many vectors. */
#define PUT_WITH_VECTORS(a, text, vectors) \
    (PUT(a, text), put(a, (vectors) * ((a)->is_wide ? 16 : 8) >> (a)->is_double))

static void put_jump_back(assembler *a, const uint8_t *target)
{
    PUT(a, "\x0f\x8c"); /* jl */
    put_word(a, target - (a->next + 4));
}

/* A row's last vector overlaps the one before. A result may overwrite an operand, so both are read before
 * either is stored. */
static void put_last_two_vectors(assembler *a, int count)
{
    PUT_WITH_VECTORS(a, "\x48\x89\x45\xd0\x48\x8d\x43", 1); /* mov [rbp - 48], rax; lea rax, [rbx + ...] */
    put_body(a, count, true);
    PUT(a, "\x48\x8b\x45\xd0"); /* mov rax, [rbp - 48] */
    put_body(a, count, false);
    PUT_WITH_VECTORS(a, "\x48\x8d\x43", 1); /* lea rax, [rbx + ...] */
    for (int i = 1; i <= count; i++)
        if (a->nodes[i].kind == TY_VECTOR_STORE) {
            emit(a, TY_X86_LOAD, FIRST_SHARED, 0, slot_of(a, i));
            store(a, i, FIRST_SHARED);
        }
    PUT_WITH_VECTORS(a, "\x48\x83\xc0", 1); /* add rax, ... */
}

/* Over the vectors that begin before rbx. */
static void put_loop(assembler *a, int count, bool finds_row)
{
    PUT(a, "\x48\x39\xd8\x0f\x8d"); /* cmp rax, rbx; jge ... */
    uint8_t *top = a->next += 4;
    if (finds_row)
        PUT(a, "\x49\x89\xc1\x4c\x0f\xaf\x4a\x08\x49\xc1\xe9\x20"); /* mov r9, rax; imul r9, [rdx + 8]; shr
                                                                       r9, 32 */
    put_body(a, count, false);
    PUT_WITH_VECTORS(a, "\x48\x83\xc0", 1); /* add rax, ... */
    PUT(a, "\x48\x39\xd8");                 /* cmp rax, rbx */
    put_jump_back(a, top);
    memcpy(top - 4, &(int32_t){(int32_t)(a->next - top)}, 4);
}

static void put_rows(assembler *a, int count)
{
    PUT(a, "\x45\x31\xc9\x48\x8b\x1a"); /* xor r9d, r9d; mov rbx, [rdx] */
    if (a->rows == TY_RAGGED_ROWS)
        PUT_WITH_VECTORS(a, "\x48\x83\xeb", 2); /* sub rbx, ... */
    const uint8_t *top = a->next;
    put_loop(a, count, false);
    if (a->rows == TY_RAGGED_ROWS)
        put_last_two_vectors(a, count);
    for (int i = 1; i <= count; i++)
        if (a->places[i].base && crosses_gaps(a, &a->nodes[i]))
            read_field(a, ADD, a->places[i].base, a->nodes[i].number, offsetof(ty_strips, gap));
    PUT(a, "\x49\xff\xc1\x48\x03\x1a\x48\x39\xf0"); /* inc r9; add rbx, [rdx]; cmp rax, rsi */
    put_jump_back(a, top);
}

static void put_function(assembler *a, int count)
{
    PUT(a, "\xf3\x0f\x1e\xfa\x55\x48\x89\xe5");         /* endbr64; push rbp; mov rbp, rsp */
    PUT(a, "\x41\x54\x41\x55\x41\x56\x41\x57\x53\x50"); /* push r12 to r15, rbx, and a spare word */
    PUT(a, "\x48\x83\xe4\xc0\x48\x81\xec");             /* and rsp, -64; sub rsp, ... */
    uint8_t *frame_size = a->next;
    put_word(a, 0);
    bool has_rows = put_preparations(a, count);
    PUT(a, "\x31\xc0\x48\x89\xf3"); /* xor eax, eax; mov rbx, rsi */
    if (a->rows == TY_SHORT_ROWS)
        put_loop(a, count, has_rows);
    else
        put_rows(a, count);
    PUT(a, "\xc5\xf8\x77\x48\x8d\x65\xd8\x5b");         /* vzeroupper; lea rsp, [rbp - 40]; pop rbx */
    PUT(a, "\x41\x5f\x41\x5e\x41\x5d\x41\x5c\x5d\xc3"); /* pop r15 to r12, and rbp; ret */
    memcpy(frame_size, &(int32_t){64 * a->most_slots}, 4);
}

ty_chain *ty_assemble(const ty_vector_node *nodes, int count, bool is_double, ty_row_kind rows)
{
    size_t constants = CONSTANTS + (size_t)ty_round_up(8L * (count + 1), 64),
           bytes = constants + MOST_BYTES_A_NODE * ((size_t)count + 1);
    bool is_wide = ty_cpu_isa() == TY_ISA_AVX512;
    assembler a = {
        nodes,        calloc((size_t)count + 1, sizeof(place)), .is_wide = is_wide, .is_double = is_double,
        .rows = rows, .end_of_shared = is_wide ? 32 : 16};
    a.start =
        a.places ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    for (int i = count; i > 0 && a.start != MAP_FAILED; i--) {
        a.places[i].last_use = nodes[i].kind == TY_VECTOR_STORE ? i : a.places[i].last_use;
        for (int k = 0; k < 4 && nodes[i].operand[k] && a.places[i].last_use; k++)
            a.places[nodes[i].operand[k]].last_use = TY_MAX(a.places[nodes[i].operand[k]].last_use, i);
    }
    ty_chain *chain = NULL;
    if (a.start != MAP_FAILED) {
        a.next = a.start;
        for (int lane = 0; lane < 16; lane++)
            put_word(&a, lane);
        for (int lane = 0, half = is_wide ? 8 : 4; lane < 16; lane++)
            put_word(&a, lane % half / 2 * 4 + lane / half * 2 + lane % 2);
        uint8_t *entry = a.next = a.start + constants;
        put_function(&a, count);
        if (mprotect(a.start, bytes, PROT_READ | PROT_EXEC) == 0) /* never writable and executable at once */
            memcpy((void *)&chain, (void *)&entry, sizeof chain);
        else
            munmap(a.start, bytes);
    }
    free(a.places);
    return chain;
}
