/* Prints a planned loop as CUDA source, which builds on kernels/loops.cuh.
 *
 * In that source v7 is the value of instruction 7, p2 is where operand 2 starts for this thread's group, o2
 * its offset for a slot, and x2 what was loaded there; u counts a trip's slots and e a slot's elements. */
#ifndef TY_CUDA_LOOP_GENERATOR_H
#define TY_CUDA_LOOP_GENERATOR_H

#include "base/text.h"
#include "cuda/loop/plan.h"

/* ---- What a kernel is told at its launch, in words of 8 bytes ---- */

typedef enum {
    TY_ARGUMENT_DATA,     /* an operand's address */
    TY_ARGUMENT_FAULTS,   /* the GPU's */
    TY_ARGUMENT_COUNTERS, /* these three serve split reductions */
    TY_ARGUMENT_PARTIAL,
    TY_ARGUMENT_CARRIED,
    TY_ARGUMENT_FIRST, /* a position's first value, by which alone the layers' dropouts differ */
    /* The rest are baked into a replayed kernel. */
    TY_ARGUMENT_NUMBER, /* `detail` is the type it is loaded as */
    TY_ARGUMENT_STRIDE, /* `detail` is the plan's dimension, here and for the next two */
    TY_ARGUMENT_SIZE,
    TY_ARGUMENT_DIVISOR,
    TY_ARGUMENT_GROUPS,
    TY_ARGUMENT_SLOTS,
} ty_argument_kind;

typedef struct {
    uint8_t kind, operand, detail;
} ty_kernel_argument;

#define TY_MAX_ARGUMENTS (TY_MAX_LOOP_OPERANDS * (TY_MAX_RANK + 1) + 2 * TY_MAX_RANK + 8)

typedef struct {
    int count;
    ty_kernel_argument item[TY_MAX_ARGUMENTS];
} ty_arguments;

typedef struct {
    unsigned *counters;
    void *partial, *carried;
} ty_split_memory;

void ty_pack_arguments(const ty_arguments *arguments, const ty_kernel_plan *plan,
                       const ty_split_memory *memory, uint64_t *words);

/* ---- What is known of each value ---- */

typedef struct {
    bool used;
    bool uniform; /* made of numbers alone */
    bool moving;  /* differs between the slots of a group */
    bool wide;    /* differs within a slot */
    bool fast;    /* its last bits cannot show */
    bool rounded; /* must not be fused into a multiply-add */
} ty_trait;

void ty_find_traits(const ty_schedule *schedule, ty_trait *traits);

/* ---- Printing ---- */

typedef struct {
    const ty_kernel_plan *plan;
    const ty_schedule *schedule;
    const ty_instruction *code;
    int count;
    bool baked;    /* numbers and sizes are written out */
    bool ragged;   /* a trip may reach past the group's end, or a block past the last group */
    bool backward; /* trips start at the group's end */
    uint32_t held; /* bit i: input i was loaded by an earlier pass */
    ty_text text;
    int depth;
    ty_arguments *arguments;
    ty_trait trait[TY_MAX_INSTRUCTIONS];
} ty_printer;

/* For ty_free_printer; NULL on failure. */
ty_printer *ty_new_printer(const ty_kernel_plan *plan, bool baked, ty_arguments *arguments);
void ty_free_printer(ty_printer *printer);
void ty_use_plan(ty_printer *printer, const ty_kernel_plan *plan);
/* One line, indented by the braces that are open. */
void ty_print(ty_printer *printer, const char *format, ...) TY_PRINTF(2, 3);
/* An expression for the argument, which the kernel will now be given unless it is baked in. */
ty_phrase ty_argument_text(ty_printer *printer, ty_argument_kind kind, int operand, int detail);
const char *ty_type_text(ty_dtype dtype);
ty_phrase ty_literal(ty_dtype type, ty_value number);
/* Makes a kernel of what was printed, as the body of a function, and starts afresh. `fields` follow the
 * arguments' words. NULL on failure. */
struct ty_cuda_kernel *ty_finish_kernel(ty_printer *printer, const char *fields);

/* values.c */
ty_phrase ty_value_text(const ty_printer *printer, int value);
/* Declares i0, i1, ... for the dimensions `from` to `to` - 1, which `index` counts together. */
void ty_print_coordinates(ty_printer *printer, const char *index, int from, int to);
/* Appends " + i0 * stride" for each of those along which the operand moves. */
void ty_append_offset(ty_printer *printer, ty_text *text, int operand, int from, int to);
/* The values of `stage` that are the same for a whole group; of those, the uniform ones or the others. */
void ty_print_group_values(ty_printer *printer, int stage, bool uniform);
void ty_print_group_writes(ty_printer *printer);
/* Sweeps the group once, adding to the reductions of stage `pass` + 1 and, if `writes`, writing. Needs
 * `live`, `lane`, `slots`, `split` and `splits`. */
void ty_print_pass(ty_printer *printer, int pass, bool writes);
/* Loads a whole group, which one trip covers, for all the passes. */
void ty_print_resident_loads(ty_printer *printer);

/* kernel.c */
/* What comes before a pass that reduces, and after it if one block holds the group. */
void ty_print_accumulators(ty_printer *printer, int pass);
void ty_print_totals(ty_printer *printer, int pass);

typedef struct {
    int launches;
    int partials, carried; /* values in a split reduction's scratch */
    struct ty_cuda_kernel *kernel[TY_MAX_SPLIT_PASSES];
    ty_arguments arguments;
} ty_loop_kernels;

ty_status ty_generate_loop(const ty_kernel_plan *plan, bool baked, ty_loop_kernels *out);

#endif
