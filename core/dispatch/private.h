/* Rows that stay out of the table, because they trust their caller to have checked the arguments. */
#ifndef TY_DISPATCH_PRIVATE_H
#define TY_DISPATCH_PRIVATE_H

#include "dispatch/table.h"

typedef struct {
    ty_operator row;
    ty_entry entry; /* filled in on first use */
    atomic_bool ready;
} ty_private_operator;

/* As ty_invoke. */
ty_value ty_invoke_private(ty_private_operator *private_row, const ty_value *args, int count);

#define TY_PRIVATE_OP(private_row, ...) \
    ty_invoke_private(&(private_row), TY_VALUES(__VA_ARGS__), TY_VALUE_COUNT(__VA_ARGS__))

#endif
