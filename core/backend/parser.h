/* Reads the text of formulas, which autograd/formula.h describes, into a builder. */
#ifndef TY_BACKEND_PARSER_H
#define TY_BACKEND_PARSER_H

#include "backend/builder.h"

/* A value, or a number that has not met a type yet. */
typedef struct {
    int value; /* -1 for a number */
    double number;
} ty_term;

typedef struct {
    const char *name;
    int length;
    ty_term term;
    int output; /* the output that `put` reaches by this name, or -1 */
} ty_binding;

typedef struct {
    ty_builder *builder;
    ty_dtype real; /* the float type that integers become when they must */
    int count;
    ty_binding bindings[128];
} ty_scope;

/* Names `value`, which may be -1 for an output that is not set yet. A later binding hides an earlier one. */
void ty_bind(ty_scope *scope, const char *name, int length, int value, int output);
/* The value last assigned to the name, or -1. A number becomes a constant of `type`. */
int ty_lookup(ty_scope *scope, const char *name, int length, ty_dtype type);
/* Reads statements and returns the last one's value, a number as a constant of `type`. After a mistake in
 * the text a failure is pending. */
int ty_parse(ty_scope *scope, const char *text, ty_dtype type);
/* The length of the name that `text` starts with. */
int ty_name_length(const char *text);

#endif
