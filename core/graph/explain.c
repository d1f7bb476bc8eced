/* A replay in words. */
#include "graph/loops.h"
#include "graph/replay.h"

static void describe_shape(const ty_task *task, ty_text *text)
{
    if (task->kernel == TY_KERNEL_LOOP) {
        const ty_loop_parameters *loop = &task->as.loop;
        for (int d = 0; d < loop->rank; d++)
            ty_append(text, "%s%lld%s", d ? " x " : "", (long long)loop->size[d],
                      loop->reduced >> d & 1 ? " reduced" : "");
    } else if (task->kernel == TY_KERNEL_EACH) {
        ty_append(text, "%d tensor%s", task->as.each.groups, task->as.each.groups == 1 ? "" : "s");
    } else if (task->kernel == TY_KERNEL_MATMUL) {
        const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
        ty_append(text, "%s%s, ", ty_dtype_name(a->dtype), ty_format_shape(a->size, 3).text);
        if (task->as.matmul.further_factors)
            ty_append(text, "%d x ", 1 + task->as.matmul.further_factors);
        ty_dtype format = task->as.matmul.b_format;
        ty_append(text, "%s%s", ty_dtype_name(format ? format : b->dtype),
                  ty_format_shape((int64_t[]){b->size[0], a->size[2], b->size[2]}, 3).text);
        if (task->as.matmul.further_terms)
            ty_append(text, ", and %d more summed with it", task->as.matmul.further_terms);
    } else {
        for (int i = 0, shown = 0; i < task->input_count && shown < 2; i++)
            if (task->operand[i].kind == TY_MEMORY)
                ty_append(text, "%s%s%s", shown++ ? ", " : "", ty_dtype_name(task->operand[i].dtype),
                          ty_format_shape(task->operand[i].size, task->operand[i].rank).text);
    }
}

void ty_explain_replay(const ty_replay *replay, ty_text *text)
{
    const ty_graph *graph = &replay->graph;
    size_t planned = 0, scratch = replay->scratch_start[TY_STREAMS] - replay->scratch_start[0];
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++)
        planned += replay->arena_bytes[slot];
    ty_append(text, "%d kernel%s from %d recorded", graph->count, graph->count == 1 ? "" : "s",
              graph->recorded);
    int waiting = 0;
    for (int at = 0; at < graph->count; at++)
        waiting += graph->order[at]->waits;
    if (waiting)
        ty_append(text, ", of which %d wait%s for the GPU between %ss", waiting, waiting == 1 ? "s" : "",
                  replay->capturer->driver->capture_name);
    else if (replay->capturer)
        ty_append(text, ", as one %s", replay->capturer->driver->capture_name);
    if (replay->capturer && graph->sizes_vary)
        ty_append(text, " of kernels that take any size");
    ty_append(text, "; planned memory %s", ty_format_bytes(planned - scratch).text);
    if (scratch)
        ty_append(text, " and %s of workspace", ty_format_bytes(scratch).text);
    if (replay->bytes_without_recomputing)
        ty_append(text, "\nit would have needed %s, so it recomputes activations, at about %.0f%% more work",
                  ty_format_bytes(replay->bytes_without_recomputing).text, 100 * replay->recomputed_share);
    for (int at = 0; at < graph->count; at++) {
        const ty_step *step = graph->order[at];
        ty_append(text, "\n%5d  ", at + 1);
        if (step->waits)
            ty_append(text, "waits     ");
        else if (at < graph->opening)
            ty_append(text, "if stale  ");
        else if (at >= graph->count - graph->closing)
            ty_append(text, "if read   ");
        else if (replay->capturer)
            ty_append(text, "stream %d  ", step->stream + 1);
        for (const char *letter = step->parts; *letter; letter++)
            ty_append(text, *letter == ' ' ? " +%c" : "%c", *letter);
        ty_append(text, "  (");
        describe_shape(&step->task, text);
        ty_append(text, "; moves %s)", ty_format_bytes((size_t)ty_traffic(&step->task)).text);
    }
}
