/* Rewriting a graph into one that gives the same results sooner. After a failure the graph is of no use. */
#ifndef TY_GRAPH_PASSES_H
#define TY_GRAPH_PASSES_H

#include "graph/arena.h"
#include "graph/loops.h"

/* Where, among the passes below, one that a backend offers runs. */
typedef enum {
    TY_AS_RECORDED,   /* to restate steps as others that the passes know more about */
    TY_BEFORE_FUSION, /* dead and repeated work is gone; each loop is still one operator's */
    TY_AFTER_FUSION,
    TY_AFTER_EPILOGUES, /* matmuls have taken all that they can */
    TY_ONCE_FINAL,      /* to annotate steps, not to change what they read or write */
} ty_pass_stage;

/* It is given each graph that has a step of its backend, and must leave other backends' steps alone. */
typedef struct ty_pass {
    ty_pass_stage stage;
    void (*run)(ty_graph *);
} ty_pass;

/* Runs the passes below, and those that the graph's backends offer. It is to run in this arena. */
ty_status ty_optimise_graph(ty_graph *graph, const ty_arena *arena);

void ty_remove_dead_work(ty_graph *graph);
void ty_remove_repeated_work(ty_graph *graph);
void ty_remove_copies(ty_graph *graph);
/* Moves scalings and sums of matmuls into them. */
void ty_use_linearity(ty_graph *graph);
/* Makes and uses a wide product a chunk at a time, so that it never exists whole. */
void ty_take_in_chunks(ty_graph *graph);
/* Hands matmuls the element-wise loops and the sums of columns that read their results. Until the last
 * chance, loops that a norm or another loop over rows could take along are left for that. */
void ty_fold_epilogues(ty_graph *graph, bool is_last_chance);
/* Has loops of the backward pass make saved values again from what they read anyway. */
void ty_derive_saved_values(ty_graph *graph, const ty_arena *arena);
/* Repeats cheap loops inside their readers where that moves fewer bytes. */
void ty_inline_loops(ty_graph *graph);
typedef enum {
    TY_OVERWRITTEN_PIECES, /* only in a buffer that is filled first, or added to */
    TY_READ_PIECES,        /* a piece that no loop reads stays free to join its source */
    TY_ALL_PIECES,
} ty_pieces_scope;

/* Computes the pieces of a buffer, as of a `cat`, where they are read, or else in as few loops as it can. */
void ty_fuse_pieces(ty_graph *graph, ty_pieces_scope scope);
/* Moves work on parameters or gradients into the EACH task that reads its results. */
void ty_fuse_groups(ty_graph *graph, bool is_last_chance);
/* Joins loops that pass data on or read the same data. */
void ty_fuse_loops(ty_graph *graph, bool across_reductions);

#endif
