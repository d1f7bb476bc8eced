/* The steps around a wide matrix, such as a language model's logits, and how each can be cut into parts. */
#ifndef TY_GRAPH_FAMILY_H
#define TY_GRAPH_FAMILY_H

#include "graph/loops.h"

typedef enum { TY_ROWS, TY_COLUMNS, TY_AXES } ty_axis;

/* Along the rows, a unit is the fewest that no step mixes: one row, or a sequence's. Else it is a column. */
typedef struct {
    int64_t first, end;
} ty_units;

/* How a step runs along one axis. */
typedef struct {
    bool is_possible;
    bool sums;   /* its output adds up what each part gives */
    int64_t per; /* positions in a unit */
    ty_units units;
    int dim[TY_MAX_LOOP_OPERANDS]; /* of each operand, or -1 */
} ty_cut;

typedef struct {
    ty_step *step;
    ty_loop work; /* its task; a loop's operands have the loop's shape, with the columns last */
    ty_cut cut[TY_AXES];
    bool is_sink;     /* writes something that is not wide */
    int level;        /* see chunks.c */
    bool is_needed;   /* by the sweep in hand */
    ty_view sum;      /* the running sum, once there is one */
    ty_step *widener; /* if set, the sum stays in this loop's result instead */
} ty_member;

/* Where some rows and columns of a wide buffer lie. */
typedef struct {
    ty_view matrix;
    int64_t first_row, first_column;
} ty_piece;

/* What is known of a buffer that members write. */
typedef struct {
    int64_t slab;  /* elements in a unit of rows; 0 if the units are not known to lie apart */
    int64_t pitch; /* elements in a row; 0 unless it is wide, and so never needs to exist whole */
    ty_dtype dtype;
    bool mixes_columns;              /* some of its columns cannot be made without the rest */
    bool is_needed, is_read_by_sink; /* in the sweep in hand */
    ty_piece piece;
} ty_layout;

typedef struct {
    ty_graph *graph;
    ty_member *members; /* the first is the matmul that the family was found from */
    int count;
    ty_index numbers;   /* of the members, by step */
    ty_layout *layouts; /* for each buffer that the graph had */
    int layout_count;
    int64_t granule;   /* rows of that matmul in a unit */
    bool must_restart; /* with a larger granule */
} ty_family;

/* Whether it is a matmul that a family can have. */
bool ty_is_product(const ty_task *task);
/* False if some step that sees a wide buffer cannot be cut along the rows. Free the family in either case. */
bool ty_find_family(ty_family *family, ty_graph *graph, ty_step *matmul);
/* Adds a loop that works row by row on members' results. False if it is none. */
bool ty_adopt_step(ty_family *family, ty_step *step);
void ty_free_family(ty_family *family);

ty_member *ty_member_for(const ty_family *family, const ty_step *step); /* NULL if there is none */
ty_layout *ty_layout_of(const ty_family *family, const ty_operand *x);  /* zeros, unless x is memory */
/* Whether each unit of the member's rows touches only the same unit of an operand. */
bool ty_stays_in_units(const ty_family *family, const ty_member *member, int operand);

#endif
