#include "graph/passes.h"

ty_status ty_optimise_graph(ty_graph *graph)
{
    ty_remove_dead_work(graph);
    ty_remove_copies(graph);
    ty_remove_repeated_work(graph);
    ty_restate_pools(graph);
    ty_fold_activations(graph);
    ty_fold_decoding(graph);
    ty_remove_dead_work(graph);
    /* Element-wise chains come first, so that inlining weighs whole chains. */
    ty_fuse_loops(graph, false);
    ty_inline_loops(graph);
    ty_remove_dead_work(graph);
    ty_fuse_loops(graph, true);
    ty_remove_dead_work(graph);
    ty_fold_column_sums(graph);
    ty_fold_moments(graph);
    ty_fold_leftovers(graph);
    ty_pack_masks(graph);
    ty_batch_loops(graph);
    ty_compact_graph(graph);
    ty_mark_read_only(graph);
    return ty_failure();
}
