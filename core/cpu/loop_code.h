/* A program's code in the form that the CPU runs. */
#ifndef TY_CPU_LOOP_CODE_H
#define TY_CPU_LOOP_CODE_H

#include "cpu/loop_plan.h"

/* An instruction may gain conversions: four of its value, and two of its operands. */
#define TY_MOST_REWRITTEN(count) (7 * (count))

/* Writes the key's program to `code`, and returns its length. There:
 * - A common formula is one instruction, whose `index` is an operation of tile_kernels.h.
 * - The check of a position is one `where` of int64, whose `index` is the fault.
 * - A load has its operand's dtype, and so has the value of a store or a plain put. Conversions are
 *   instructions, and what is only moved needs none.
 * - Tests of small positions are made in floats.
 * - Integer arithmetic has the key's `lanes` as its type wherever that gives the same results. */
int ty_rewrite_code(const ty_plan_key *key, ty_instruction *code);

static inline bool ty_is_place(const ty_instruction *in)
{
    return in->opcode == TY_WHERE && in->type == TY_INT64 && in->index;
}

#endif
