/* A loop from one or two masks to a mask. Its program would widen every byte to 64 bits, so it runs only on
 * the four possible cases, and the elements are looked up among those. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <string.h>

#define FEWEST_POSITIONS 4096
#define PIECE 4096

typedef struct {
    const ty_loop_parameters *loop;
    const ty_operand *operand[3]; /* two inputs, which may be one, and the output */
    uint8_t truth[4];             /* for the first input plus twice the second */
} job;

typedef uint8_t bytes __attribute__((vector_size(16)));

static inline void look_up(const uint8_t *truth, uint8_t *y, const uint8_t *a, const uint8_t *b,
                           int64_t count)
{
    uint8_t neither = truth[0], of_a = neither ^ truth[1], of_b = neither ^ truth[2],
            of_both = of_a ^ truth[2] ^ truth[3];
    int64_t j = 0;
    for (bytes p, q; j + 16 <= count; j += 16) {
        memcpy(&p, a + j, sizeof p), memcpy(&q, b + j, sizeof q);
        p = (bytes)(p != 0), q = (bytes)(q != 0);
        p = neither ^ (p & of_a) ^ (q & (of_b ^ (p & of_both)));
        memcpy(y + j, &p, sizeof p);
    }
    for (; j < count; j++)
        y[j] = truth[(a[j] != 0) + 2 * (b[j] != 0)];
}

static void run_pieces(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    int last = work->loop->rank - 1;
    int64_t length = work->loop->size[last], pieces = ty_divide_up(length, PIECE);
    for (int64_t piece = first; piece < end; piece++) {
        uint8_t *at[3], repeated[2][PIECE];
        int64_t start = piece % pieces * PIECE, count = TY_MIN(PIECE, length - start);
        for (int i = 0; i < 3; i++) {
            const int64_t *stride = work->operand[i]->stride;
            at[i] = (uint8_t *)ty_operand_data(work->operand[i]) + start * stride[last];
            for (int64_t d = last - 1, rest = piece / pieces; d >= 0; rest /= work->loop->size[d--])
                at[i] += rest % work->loop->size[d] * stride[d];
            if (!stride[last] && i < 2)
                at[i] = memset(repeated[i], *at[i], (size_t)count);
        }
        look_up(work->truth, at[2], at[0], at[1], count);
    }
}

static bool suits(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    const ty_program *program = loop->program;
    int last = loop->rank - 1, masks = 0;
    if (task->output_count != 1 || loop->reduced || program->stages || program->checks ||
        program->indirect_inputs || program->indirect_outputs || loop->size[last] < 64 ||
        ty_product(loop->size, loop->rank) < FEWEST_POSITIONS)
        return false;
    for (int i = 0; i <= task->input_count; i++) {
        const ty_operand *operand = &task->operand[i];
        if (operand->kind == TY_NUMBER)
            continue;
        if (operand->kind != TY_MEMORY || operand->dtype != TY_BOOL ||
            (operand->stride[last] != 1 && (operand->stride[last] || i == task->input_count)))
            return false;
        masks++;
    }
    return masks == 2 || masks == 3;
}

bool ty_run_truth_table(const ty_task *task, ty_execution *execution)
{
    if (!suits(task))
        return false;
    uint8_t cases[3][4] = {{0, 1, 0, 1}, {0, 0, 1, 1}};
    ty_storage storage = {.device = task->device, .data = cases};
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    job work = {&task->as.loop};
    for (int i = 0, inputs = 0; i <= task->input_count; i++) {
        operand[i] = task->operand[i];
        if (operand[i].kind == TY_NUMBER)
            continue;
        int role = i < task->input_count ? inputs++ : 2;
        operand[i].view = (ty_view){&storage, 4L * role, TY_BOOL, .stride = {1}};
        for (int k = role; k < 3; k++)
            work.operand[k] = &task->operand[i];
    }
    ty_task table = *task;
    table.operand = operand;
    table.as.loop = (ty_loop_parameters){task->as.loop.program, 1, 0, {4}};
    if (ty_cpu_loop(&table, execution))
        return false;
    memcpy(work.truth, cases[2], sizeof work.truth);
    int64_t length = work.loop->size[work.loop->rank - 1];
    ty_parallel_for(ty_product(work.loop->size, work.loop->rank - 1) * ty_divide_up(length, PIECE),
                    0.05 * (double)TY_MIN(length, PIECE) + 10, run_pieces, &work);
    return true;
}
