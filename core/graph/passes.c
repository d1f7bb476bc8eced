#include "graph/passes.h"

static bool uses_backend(const ty_graph *graph, const ty_backend *backend)
{
    for (int at = 0; at < graph->count; at++)
        if (graph->order[at] && graph->order[at]->task.device->backend == backend)
            return true;
    return false;
}

static bool is_first_with_its_backend(const ty_device *device)
{
    for (int slot = 0; slot < device->slot; slot++)
        if (ty_opened_device(slot) && ty_opened_device(slot)->backend == device->backend)
            return false;
    return true;
}

static void run_offered_passes(ty_graph *graph, ty_pass_stage stage)
{
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++) {
        const ty_device *device = ty_opened_device(slot);
        if (!device || !device->backend->passes || !is_first_with_its_backend(device) ||
            !uses_backend(graph, device->backend))
            continue;
        for (const ty_pass *pass = device->backend->passes; pass->run; pass++)
            if (pass->stage == stage)
                pass->run(graph);
    }
}

ty_status ty_optimise_graph(ty_graph *graph, const ty_arena *arena)
{
    run_offered_passes(graph, TY_AS_RECORDED);
    for (int at = 0; at < graph->count; at++)
        if (graph->order[at] && graph->order[at]->task.kernel == TY_KERNEL_MATMUL)
            graph->order[at]->task.as.matmul.sizes_vary = graph->sizes_vary;
    ty_remove_dead_work(graph);
    ty_remove_copies(graph);
    ty_remove_repeated_work(graph);
    ty_take_in_chunks(graph);
    ty_use_linearity(graph);
    run_offered_passes(graph, TY_BEFORE_FUSION);
    ty_remove_dead_work(graph);
    ty_fuse_pieces(graph, TY_OVERWRITTEN_PIECES);
    /* Element-wise chains come first, so that epilogues and inlining weigh whole chains. */
    ty_fuse_loops(graph, false);
    ty_remove_copies(graph); /* one rearrangement may have undone another */
    ty_fuse_pieces(graph, TY_READ_PIECES);
    ty_fuse_groups(graph, false);
    ty_derive_saved_values(graph, arena);
    ty_inline_loops(graph);
    ty_fold_epilogues(graph, false);
    ty_remove_dead_work(graph);
    ty_fuse_loops(graph, true);
    ty_fuse_pieces(graph, TY_ALL_PIECES);
    ty_remove_dead_work(graph);
    run_offered_passes(graph, TY_AFTER_FUSION);
    ty_fold_epilogues(graph, true);
    ty_fuse_groups(graph, true);
    run_offered_passes(graph, TY_AFTER_EPILOGUES);
    ty_compact_graph(graph);
    run_offered_passes(graph, TY_ONCE_FINAL);
    return ty_failure();
}
