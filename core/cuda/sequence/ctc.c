/* The GPU's lattices of connectionist temporal classification. */
#include "cuda/launch.h"
#include "cuda/sequence/sequence.h"

#include "cuda/kernels/ctc.h"

ty_status ty_cuda_ctc(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"ctc.cu", "ctc_lattice", "DTYPE NARROW"};
    const ty_operand *scores = &task->operand[TY_CTC_SCORES], *lattices = &task->operand[TY_CTC_LATTICES];
    ty_ctc_arguments a = {.scores = ty_operand_data(scores),
                          .labels = ty_operand_data(&task->operand[TY_CTC_LABELS]),
                          .frames = ty_operand_data(&task->operand[TY_CTC_FRAMES]),
                          .states = ty_operand_data(&task->operand[TY_CTC_STATES]),
                          .lattices = ty_operand_data(lattices),
                          .batch = lattices->size[1],
                          .time = lattices->size[2],
                          .width = lattices->size[3],
                          .classes = scores->size[2]};
    int threads = 128;
    while (threads < (a.width <= 1024 ? a.width : 512))
        threads *= 2;
    const int64_t defines[] = {scores->dtype, a.width <= threads};
    return ty_cuda_launch(execution, &source, defines,
                          &(ty_cuda_grid){{lattices->size[0] * a.batch}, threads}, &a);
}
