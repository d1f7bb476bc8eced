/* Telling loops which operands would only crowd the L2 cache: those that no step uses again soon. */
#include "cuda/passes/passes.h"

#include <stdlib.h>

#define LARGE_OPERAND (1 << 20)
#define CACHED_BYTES (32 << 20) /* of traffic, after which little is left of what came before */

void ty_mark_passing(ty_graph *graph)
{
    int64_t *before = ty_calloc((size_t)graph->count + 1, sizeof *before); /* traffic, for each position */
    for (int at = 0; before && at < graph->count; at++)
        before[at + 1] = before[at] + ty_traffic(&graph->order[at]->task);
    for (int at = 0; before && at < graph->count; at++) {
        ty_step *step = graph->order[at];
        for (int i = 0; ty_is_loop(step) && ty_is_cuda_step(step) && i < ty_operands_of(&step->task); i++) {
            const ty_buffer *buffer = step->buffer[i];
            if (!buffer || ty_operand_bytes(&step->task, i) < LARGE_OPERAND)
                continue;
            int next = ty_next_use(buffer, at);
            if (next == INT_MAX || before[next] - before[at + 1] > CACHED_BYTES)
                step->task.as.loop.passing |= 1U << i;
        }
    }
    free(before);
}
