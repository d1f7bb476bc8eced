/* Rewriting a graph into one that gives the same results sooner. After a failure the graph is of no use. */
#ifndef TY_GRAPH_PASSES_H
#define TY_GRAPH_PASSES_H

#include "graph/loops.h"

/* Runs the passes below. */
ty_status ty_optimise_graph(ty_graph *graph);

void ty_remove_dead_work(ty_graph *graph);
void ty_remove_repeated_work(ty_graph *graph);
void ty_remove_copies(ty_graph *graph);
/* Hands matmuls the activations beside them, and their gradients. */
void ty_fold_activations(ty_graph *graph);
/* Hands matmuls the sums and casts that no loop took. */
void ty_fold_leftovers(ty_graph *graph);
/* Hands matmuls of a few rows the norm in front, and attention the writes to its cache. */
void ty_fold_decoding(ty_graph *graph);
/* Tells matmuls and attention which operands no other step writes. */
void ty_mark_read_only(ty_graph *graph);
/* Hands pointwise convolutions the sums that a batch norm takes of their results. */
void ty_fold_moments(ty_graph *graph);
/* Repeats cheap loops inside their readers where that moves fewer bytes. */
void ty_inline_loops(ty_graph *graph);
/* Joins loops that pass data on or read the same data. */
void ty_fuse_loops(ty_graph *graph, bool across_reductions);
/* Hands loops over rows the sums of their columns. */
void ty_fold_column_sums(ty_graph *graph);
/* Passes on a bit for each element that is only compared with a constant. */
void ty_pack_masks(ty_graph *graph);
/* Turns pooling into loops where it can. */
void ty_restate_pools(ty_graph *graph);
/* Runs like loops over many parameters, or their gradients, as one kernel. */
void ty_batch_loops(ty_graph *graph);

#endif
