/* NONZERO. */
#include "cpu/kernels.h"

#include <string.h>

#define PIECE 1024

/* Without a branch on each element, which a processor could not predict. */
static int find_true(const uint8_t *mask, int length, int *found)
{
    int count = 0;
    for (int first = 0; first < length; first += 8) {
        uint64_t word = 1;
        if (first + 8 <= length)
            memcpy(&word, mask + first, sizeof word);
        for (int i = first; word && i < TY_MIN(first + 8, length); i++) {
            found[count] = i;
            count += mask[i] != 0;
        }
    }
    return count;
}

ty_status ty_cpu_nonzero(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    const ty_operand *mask = &task->operand[0];
    int64_t *row = ty_operand_data(&task->operand[1]), left = task->operand[1].size[0];
    int last = mask->rank - 1, origin = task->as.nonzero.origin, found[PIECE];
    int64_t length = ty_product(mask->size, mask->rank), width = mask->size[last];
    int64_t line[TY_MAX_RANK] = {0},
            line_start = -width; /* the positions before the last, and where they hold */
    for (int64_t first = 0; first < length; first += PIECE) {
        int count = find_true((const uint8_t *)ty_operand_data(mask) + first,
                              (int)TY_MIN(PIECE, length - first), found);
        for (int k = 0; k < count && left > 0; k++, left--, row += mask->rank) {
            int64_t place = first + found[k];
            if (place - line_start >= width) {
                line_start = place - place % width;
                for (int64_t d = last - 1, rest = place / width; d >= 0; rest /= mask->size[d--])
                    line[d] = rest % mask->size[d] + origin;
            }
            for (int d = 0; d < TY_MAX_RANK - 1 && d < last; d++) {
                row[d] = line[d];
                __asm__ volatile(""); /* or the compiler calls memcpy */
            }
            row[last] = place - line_start + origin;
        }
    }
    return TY_OK;
}
