/* Scalar programs: straight-line code that a loop runs at every position of a shape. */
#ifndef TY_BACKEND_PROGRAM_H
#define TY_BACKEND_PROGRAM_H

#include "backend/primitives.h"
#include "tensor/dtype.h"

#define TY_MAX_INSTRUCTIONS 512
#define TY_MAX_LOOP_OPERANDS 32 /* inputs and outputs together */

typedef struct {
    uint8_t opcode;  /* a ty_opcode */
    uint8_t type;    /* TY_FLOAT32, TY_FLOAT64 or TY_INT64 */
    uint8_t index;   /* an input, output, dtype or fault, by opcode */
    uint8_t stage;   /* how many reductions in a row must finish before this value exists */
    int16_t a, b, c; /* earlier instructions, or -1 */
    int16_t unused;
    uint32_t inputs; /* bit i: depends on input i other than through a reduction */
    union {
        double real;
        int64_t integer;
    };
} ty_instruction;

/* Immutable and interned: equal programs have one address and live as long as the process, so the address
 * can key a cache. There is no dead or repeated code. An input may go unread; each output is written once. */
typedef struct {
    int count, input_count, output_count;
    int stages;                                 /* the largest `stage`: 0 if nothing is reduced */
    uint32_t read_inputs;                       /* bit i: input i is loaded */
    uint32_t indirect_inputs, indirect_outputs; /* bit i: reached by TY_LOAD_AT, or by a put */
    uint32_t summed_outputs;                    /* bit i: written by TY_STORE_SUM */
    bool checks;
    ty_instruction code[];
} ty_program;

static inline bool ty_is_reduction(int opcode)
{
    return opcode >= TY_REDUCE_SUM && opcode <= TY_REDUCE_MIN;
}

static inline bool ty_is_write(int opcode)
{
    return opcode >= TY_STORE;
}

static inline bool ty_is_put(int opcode)
{
    return opcode >= TY_PUT && opcode <= TY_PUT_MIN;
}

const char *ty_opcode_name(int opcode);

/* What a failed TY_CHECK means. */
typedef enum {
    TY_FAULT_NONE,
    TY_FAULT_POSITION,
    TY_FAULT_LABEL,
    TY_FAULT_ID,
    TY_FAULT_DIVISION,
    TY_FAULT_WEIGHTS,     /* sampling weights that are NaN, infinite or negative */
    TY_FAULT_TOO_FEW,     /* `value` positive weights for `limit` draws */
    TY_FAULT_PROBABILITY, /* outside [0, 1] */
    TY_FAULT_LENGTH,      /* a sequence length outside 1..limit */
    TY_FAULT_NEGATIVE,
    TY_FAULT_MISMATCH, /* `value` places for `limit` values */
    TY_FAULT_GROUP_END,
    TY_FAULT_DERIVATIVE, /* one that is not known was needed */
    TY_FAULT_COUNT,      /* a length outside 0..limit */
    TY_FAULT_OFFSET,     /* the start of a run that is out of order, or not one of `limit` positions */
    TY_FAULT_VARIANCE,   /* a negative one */
    TY_FAULT_ASSERTION,  /* `value` is from ty_assertion */
    /* In these, `limit` is the matrix's place in its flattened batch, or -1. */
    TY_FAULT_SINGULAR,   /* pivot `value`, counted from 1, is zero */
    TY_FAULT_INDEFINITE, /* in its first `value` rows and columns */
    TY_FAULT_NOT_FINITE,
    TY_FAULT_UNCONVERGED,
    TY_FAULT_PIVOT, /* `value` is not from a factorisation */
    TY_FAULT_GAP,   /* no window covers the sample `value` */
    TY_FAULT_PHASE, /* a loss depends on the phase of a complex eigenvector or singular vector */
} ty_fault;

/* The number that stands for a message, in every process alike. */
int64_t ty_assertion(const char *message);
/* Records the failure that a check's fault, value and limit describe. */
ty_status ty_report_fault(ty_fault fault, int64_t value, int64_t limit);

#endif
