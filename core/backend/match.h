/* Recognising what a program computes. */
#ifndef TY_BACKEND_MATCH_H
#define TY_BACKEND_MATCH_H

#include "backend/program.h"

#define TY_MOST_MATCHED 8

/* Whether instruction `value` is the formula, operation for operation. `names`, as in "x weight", stand for
 * any values of its type; `found` gets their instructions, or -1 for a name that the formula does not use. */
bool ty_matches(const ty_program *program, int value, const char *names, const char *formula, int *found);
/* The same, where the names are those of the program's inputs, in order. */
bool ty_computes(const ty_program *program, int value, const char *names, const char *formula);
/* What a first reduction sums to give the value, or -1. Rounding the sum is left out. */
int ty_summand(const ty_program *program, int value);

#endif
