/* A plan turns a scalar program into steps over tiles of rows and columns, for one pattern of broadcasting.
 * A value is held only along the axes on which it varies, and made again only when one of those has moved. */
#ifndef TY_CPU_LOOP_PLAN_H
#define TY_CPU_LOOP_PLAN_H

#include "cpu/tile_kernels.h"

/* What a value varies with. The first two alone give its shape within a tile. */
enum {
    TY_COLUMNS = 1,
    TY_ROWS = 2,
    TY_OTHER_DIMS = 4,
    TY_GROUPS = 8, /* it comes from a reduction */
    TY_EVERYTHING = 15,
};

/* Chains take short rows as one run, and others one at a time, which lets those lie apart. */
typedef enum {
    TY_SHORT_ROWS,
    TY_WHOLE_ROWS,  /* of whole strips, in every tile */
    TY_RAGGED_ROWS, /* of at least one strip */
} ty_row_kind;

/* All that a plan depends on. Compared as bytes. */
typedef struct {
    const ty_program *program;
    /* The axes along which each operand varies, plus TY_NOTE times: for an input, 1 + the number of the
     * output that overwrites it; for an output, 1 if it is written once a group. */
    uint8_t operand[TY_MAX_LOOP_OPERANDS];
    uint8_t dtype[TY_MAX_LOOP_OPERANDS]; /* of each operand; none for most numbers */
    uint8_t axes;                        /* that the loop has */
    uint8_t shape;                       /* of a tile: TY_COLUMNS, with TY_ROWS if it has several */
    uint8_t reduced;                     /* axes */
    bool swept;    /* a group spans several tiles, so each stage takes a sweep of its own */
    uint8_t lanes; /* a narrow dtype in which to try integer arithmetic, or none */
    uint8_t scale; /* a tile has up to TY_TILE << scale positions */
    uint8_t rows;  /* a ty_row_kind */
    bool is_wide;  /* a tile has more than TY_TILE columns */
} ty_plan_key;

#define TY_NOTE 8

/* What a key has in place of a dtype, where that allows more. */
enum {
    TY_SMALL_POSITION = TY_DTYPE_COUNT, /* always less than 2^24 in size, and so exact in float32 */
    TY_SMALL_NUMBER,                    /* an integer that the lanes hold */
    TY_ONE,                             /* the integer 1 */
};

static inline bool ty_lanes_hold(ty_dtype lanes, int64_t number)
{
    int64_t largest = (int64_t)ty_traits_of(lanes)->largest;
    return lanes && number <= largest && number >= (ty_traits_of(lanes)->is_signed ? -largest - 1 : 0);
}

typedef enum {
    TY_STEP_ARITHMETIC,
    TY_STEP_CONSTANT,
    TY_STEP_LOAD,
    TY_STEP_LOAD_AT, /* at the offsets `a`, and those of each row `b` if that is another step */
    TY_STEP_WIDEN,   /* a row or a column, repeated to fill the tile */
    TY_STEP_CONVERT,
    TY_STEP_NARROW,
    TY_STEP_CHECK,
    TY_STEP_PLACE, /* all of position(), label() or id(), whose fault is its instruction's `index` */
    TY_STEP_RUNS,  /* of neighbours among offsets that every row shares; `c` of a gather or a put */
    TY_STEP_REDUCE,
    TY_STEP_STORE,
    TY_STEP_PUT,
} ty_step_kind;

/* The length of a row, and two ways to divide a position in a tile by it. */
typedef struct {
    int64_t columns;
    uint64_t factor; /* for the quotient times 2^32 */
    float reciprocal;
} ty_row_length;

/* With short rows, `count` is in whole strips. See chain.h. */
typedef void ty_chain(const ty_strips *values, size_t count, const ty_row_length *row);

typedef struct {
    ty_arithmetic *kernel;
    const ty_instruction *instruction;
    int a, b, c; /* earlier steps; `a` again where there are fewer */
    int home;    /* where its value is kept, in bytes from the start of the workspace */
    int totals;  /* likewise, a reduction's running totals */
    ty_chain *chain;
    int links; /* the length of the chain that it begins, or 0 */
    uint8_t kind, type, shape;
    uint8_t operation; /* of arithmetic */
    bool is_inner;     /* only its own chain reads it, so it needs no home */
    uint8_t rerun;     /* the axes whose movement makes it run */
    bool must_copy;    /* a load that may not point into its operand */
    bool has_gaps;     /* all its readers take rows that lie apart, and no last strip is padded for them */
    bool multiplies;   /* a sum of the products of a and b */
    int8_t output;     /* an output that it may write at once, sparing the store, or -1 */
} ty_tile_step;

/* Pass 0 makes the values that never change. If groups are swept, a pass follows for each stage, and a last
 * one writes each group's outputs; if not, pass 1 does everything. */
typedef struct {
    ty_plan_key key;
    ty_tile_step *steps;
    int *pass_start; /* and the end of the last */
    int passes;
    int column_steps; /* that compute for each column, and the same in every row */
    int tile_bytes;   /* that steps keep for each position, if operands are used where they lie */
    uint64_t copied;  /* the operands, as bits, whose rows must adjoin to be used there */
    bool widens_rows; /* some value of each row is repeated along it */
    size_t values_at, workspace_bytes; /* the workspace ends with a ty_strips for each step */
    double nanoseconds;                /* a position, roughly */
    ty_instruction code[];             /* see loop_code.h */
} ty_tile_plan;

/* Plans live as long as the process. NULL on failure. */
const ty_tile_plan *ty_plan_for(const ty_plan_key *key);

#endif
