/* The lattices of connectionist temporal classification, one at a time on each thread. */
#include "cpu/kernels.h"

#include <math.h>

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* A backward lattice is the forward one of the reversed frames and states, so `way` mirrors both. A state is
 * reached from itself, from the one before, and from the one before that if it is another label. */
#define LATTICE(T, exp, log) \
    static inline T log_sum_##T(T a, T b, T c) \
    { \
        T high = a > b ? a : b, low = a > b ? b : a, top = high > c ? high : c, \
          middle = high > c ? c : high; \
        if (top == -INFINITY) \
            return a + b + c; \
        return top + log(1 + (low == -INFINITY ? 0 : exp(low - top)) + \
                         (middle == -INFINITY ? 0 : exp(middle - top))); \
    } \
    static void lattice_##T(T *lattice, const int64_t *size, const T *scores, int64_t frame_stride, \
                            const int64_t *labels, int64_t frames, int64_t states, int64_t way) \
    { \
        for (int64_t i = 0; i < size[0] * size[1]; i++) \
            lattice[i] = -INFINITY; \
        int64_t first = way > 0 ? 0 : states - 1; \
        const int64_t *label = labels + first; \
        for (int64_t i = 0; i < frames; i++) { \
            int64_t frame = way > 0 ? i : frames - 1 - i; \
            const T *score = scores + frame * frame_stride; \
            T *row = lattice + frame * size[1] + first; \
            const T *before = i ? row - way * size[1] : row; \
            for (int64_t k = 0, s = 0; k < TY_MIN(states, 2 * i + 2); k++, s += way) { \
                bool skips = k > 1 && label[s] != label[s - 2 * way]; \
                T paths = i == 0 ? 0 \
                                 : log_sum_##T(before[s], k ? before[s - way] : -INFINITY, \
                                               skips ? before[s - 2 * way] : -INFINITY); \
                row[s] = paths + score[label[s]]; \
            } \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)
LATTICE(float, expf, logf)
LATTICE(double, exp, log)

static void fill_lattices(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_operand *operand = ((const ty_task *)context)->operand;
    const int64_t *size = operand[TY_CTC_LATTICES].size;
    void *lattices = ty_operand_data(&operand[TY_CTC_LATTICES]),
         *scores = ty_operand_data(&operand[TY_CTC_SCORES]);
    int64_t classes = operand[TY_CTC_SCORES].size[2];
    for (int64_t i = first; i < end; i++) {
        int64_t n = i % size[1], way = i < size[1] ? 1 : -1, at = i * size[2] * size[3];
        const int64_t *labels = (int64_t *)ty_operand_data(&operand[TY_CTC_LABELS]) + n * size[3];
        int64_t frames = ((int64_t *)ty_operand_data(&operand[TY_CTC_FRAMES]))[n];
        int64_t states = ((int64_t *)ty_operand_data(&operand[TY_CTC_STATES]))[n];
        if (operand[TY_CTC_SCORES].dtype == TY_FLOAT32)
            lattice_float((float *)lattices + at, size + 2, (float *)scores + n * classes, size[1] * classes,
                          labels, frames, states, way);
        else
            lattice_double((double *)lattices + at, size + 2, (double *)scores + n * classes,
                           size[1] * classes, labels, frames, states, way);
    }
}

ty_status ty_cpu_ctc(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    const int64_t *size = task->operand[TY_CTC_LATTICES].size;
    ty_parallel_for(size[0] * size[1], 10 * (double)(size[2] * size[3]), fill_lattices, (void *)task);
    return TY_OK;
}
