/* EACH: the groups' addresses travel in the launch's arguments, and each block takes a chunk of one group. */
#include "base/hash.h"
#include "cuda/launch.h"
#include "cuda/loop/generator.h"
#include "cuda/loop/loop.h"

#include <stdlib.h>
#include <string.h>

#define THREADS 256
#define MAX_ARGUMENT_WORDS 4000
#define MAX_OLD_ARGUMENT_WORDS 500 /* before CUDA 12.1 */

typedef struct {
    const ty_task *task;
    ty_task first; /* group 0 as a loop */
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    ty_kernel_plan vectors, elements; /* for aligned slots, and for the rest */
    int addresses;                    /* of a group */
    int capacity;                     /* groups in a launch */
} each_plan;

typedef struct {
    ty_cuda_kernel *kernel;
    ty_arguments arguments;
} each_kernel;

static const ty_operand *operand_of(const ty_task *task, int group, int i)
{
    const ty_program *program = task->as.each.program;
    if (i < program->input_count)
        return &task->operand[group * program->input_count + i];
    return &task->operand[task->input_count + group * program->output_count + i - program->input_count];
}

static int64_t length_of(const ty_task *task, int group)
{
    return operand_of(task, group, 0)->size[0];
}

static bool has_address(const each_plan *plan, int i)
{
    return plan->vectors.schedule.operand[i].kind == TY_MEMORY;
}

/* Most of an embedding's gradient is 0, and stays so when it is scaled; so is the state of unused rows. */
static int replaced_input(const ty_task *task, int output)
{
    for (int i = 0; i < task->as.each.program->input_count; i++) {
        bool is_same = task->as.each.program->read_inputs >> i & 1;
        for (int group = 0; is_same && group < task->as.each.groups; group++) {
            const ty_operand *from = operand_of(task, group, i), *to = operand_of(task, group, output);
            is_same = from->kind == TY_MEMORY && from->stride[0] && ty_same_view(&from->view, &to->view);
        }
        if (is_same)
            return i;
    }
    return -1;
}

static void make_plan(const ty_task *task, bool replayed, each_plan *plan)
{
    const ty_program *program = task->as.each.program;
    size_t widest = 1;
    for (int i = 0; i < ty_operand_count(program); i++) {
        plan->operand[i] = *operand_of(task, 0, i);
        if (program->stages && i >= program->input_count)
            plan->operand[i].stride[0] = 0;
        if (plan->operand[i].kind == TY_MEMORY && plan->operand[i].stride[0])
            widest = TY_MAX(widest, ty_dtype_size(plan->operand[i].dtype));
    }
    plan->task = task;
    plan->first = (ty_task){TY_KERNEL_LOOP,       task->device,          task->name,
                            program->input_count, program->output_count, plan->operand};
    plan->first.as.loop = (ty_loop_parameters){.program = program, .rank = 1};
    int unroll = program->input_count > 3 ? 1 : program->stages ? 4 : 2;
    ty_plan_run(&plan->first, ty_slot_width(widest), unroll, THREADS, &plan->vectors);
    ty_plan_run(&plan->first, 1, 1, THREADS, &plan->elements);
    for (int i = program->input_count; !program->stages && i < ty_operand_count(program); i++)
        plan->vectors.schedule.operand[i].replaces = (uint8_t)(1 + replaced_input(task, i));

    plan->addresses = 0;
    for (int i = 0; i < ty_operand_count(program); i++)
        plan->addresses += has_address(plan, i);
    int words = ty_cuda_is_at_least(&ty_driver_library, 12, 1) ? MAX_ARGUMENT_WORDS : MAX_OLD_ARGUMENT_WORDS;
    int most = (words - 3 * TY_MAX_LOOP_OPERANDS - 2) / (plan->addresses + 2);
    int wanted = replayed ? task->as.each.groups : 16;
    while (wanted < task->as.each.groups)
        wanted *= 4;
    plan->capacity = TY_MIN(wanted, most);
}

/* ---- The kernel ---- */

static void print_run(ty_printer *p, const each_plan *plan, const ty_kernel_plan *run, const char *from,
                      const char *to)
{
    ty_use_plan(p, run);
    ty_print(p, "{");
    ty_print(p, "constexpr int WIDTH = %d, UNROLL = %d;", run->schedule.width, run->schedule.unroll);
    ty_print(p, "const index_t slots = (%s - %s) / WIDTH;", to, from);
    for (int i = 0; i < ty_operand_count(run->schedule.program); i++)
        if (has_address(plan, i) && ty_is_swept(&run->schedule, i))
            ty_print(p, "const auto p%d = q%d + %s;", i, i, from);
    ty_print_pass(p, 0, true);
    ty_print(p, "}");
}

static void print_body(ty_printer *p, const each_plan *plan)
{
    const ty_schedule *schedule = &plan->vectors.schedule;
    ty_print(p, "constexpr int LANES = THREADS, SIDE = 1, split = 0, splits = 1;");
    ty_print(p, "constexpr bool live = true, COLUMNS = false;");
    ty_print(p, "const int lane = threadIdx.x, group = last_not_above(a.first_block, blockIdx.x);");
    ty_print(p, "const int64_t chunk = blockIdx.x - a.first_block[group], start = chunk * a.chunk;");
    ty_print(p, "const int length = min(a.chunk, a.group[group].length - start);");
    ty_print(p, "bool aligned = true;");
    for (int i = 0, address = 0; i < ty_operand_count(schedule->program); i++) {
        if (!has_address(plan, i))
            continue;
        bool swept = ty_is_swept(schedule, i), is_output = i >= schedule->program->input_count;
        ty_print(p, "const auto %c%d = (%s *)a.group[group].address[%d]%s;", swept ? 'q' : 'p', i,
                 ty_type_text(schedule->operand[i].dtype), address++,
                 swept       ? " + start"
                 : is_output ? " + chunk"
                             : "");
        if (swept)
            ty_print(p, "aligned &= is_aligned<%d>(q%d);", schedule->width, i);
    }
    ty_print(p, "const int whole = aligned ? length / %d * %d : 0;", schedule->width, schedule->width);
    ty_print(p, "work_out_now(whole);");
    ty_print(p, "wait_for_earlier_kernels();");
    ty_print_group_values(p, 0, true);
    ty_print_group_values(p, 0, false);
    ty_print_accumulators(p, 0);
    print_run(p, plan, &plan->vectors, "0", "whole");
    print_run(p, plan, &plan->elements, "whole", "length");
    ty_print_totals(p, 0);
    ty_print_group_writes(p);
    ty_append(&p->text, "#define WAITS_ITSELF 1\n");
}

static ty_status generate(const each_plan *plan, bool baked, each_kernel *out)
{
    ty_printer *p = ty_new_printer(&plan->vectors, baked, &out->arguments);
    if (!p)
        return ty_failure();
    ty_text fields = {0};
    ty_append(&fields,
              "  int64_t chunk;\n  struct { int64_t length; void *address[%d]; } group[%d];\n"
              "  unsigned first_block[%d];\n",
              plan->addresses, plan->capacity, plan->capacity);
    print_body(p, plan);
    out->kernel = ty_failure() ? NULL : ty_finish_kernel(p, fields.data);
    free(fields.data);
    ty_free_printer(p);
    return ty_failure();
}

static const each_kernel *kernel_for(const each_plan *plan, bool baked)
{
    static ty_table known = TY_TABLE_INIT;
    struct {
        int64_t capacity, baked, number[TY_MAX_LOOP_OPERANDS];
        ty_schedule schedule;
    } key = {plan->capacity, baked};
    for (int i = 0; baked && i < ty_operand_count(plan->task->as.each.program); i++)
        key.number[i] = plan->operand[i].kind == TY_NUMBER ? plan->operand[i].integer : 0;
    memcpy(&key.schedule, &plan->vectors.schedule, sizeof key.schedule);
    each_kernel *kernel = ty_table_get(&known, &key, sizeof key);
    if (kernel)
        return kernel;
    each_kernel *fresh = ty_calloc(1, sizeof *fresh);
    if (fresh && generate(plan, baked, fresh) == TY_OK)
        kernel = ty_table_put(&known, &key, sizeof key, fresh);
    if (kernel != fresh)
        free(fresh);
    return kernel;
}

/* ---- Launching ---- */

/* One trip a block until the GPU is full several times over, then up to four. */
static int64_t chunk_length(const each_plan *plan)
{
    const ty_schedule *schedule = &plan->vectors.schedule;
    if (schedule->reduces)
        return TY_EACH_RUN;
    int64_t total = 0, trip = (int64_t)THREADS * schedule->width * schedule->unroll;
    for (int group = 0; group < plan->task->as.each.groups; group++)
        total += length_of(plan->task, group);
    int64_t trips = total / (trip * 32 * ty_gpu_of(plan->task->device)->multiprocessors);
    return trip * TY_MAX(TY_MIN(trips, 4), 1);
}

static ty_status launch_from(const each_plan *plan, const each_kernel *kernel, int first,
                             ty_execution *execution)
{
    const ty_task *task = plan->task;
    uint64_t words[MAX_ARGUMENT_WORDS];
    int64_t chunk = chunk_length(plan), blocks = 0;
    ty_pack_arguments(&kernel->arguments, &plan->vectors, &(ty_split_memory){0}, words);
    uint64_t *next = words + kernel->arguments.count;
    *next++ = (uint64_t)chunk;
    char *first_blocks = (char *)(next + (size_t)plan->capacity * (plan->addresses + 1));
    memset(first_blocks, 0xff, (size_t)plan->capacity * sizeof(uint32_t));
    for (int group = first; group < TY_MIN(first + plan->capacity, task->as.each.groups); group++) {
        memcpy(first_blocks + (group - first) * sizeof(uint32_t), &(uint32_t){(uint32_t)blocks},
               sizeof(uint32_t));
        blocks += ty_ceil_div(length_of(task, group), chunk);
        *next++ = (uint64_t)length_of(task, group);
        for (int i = 0; i < ty_operand_count(task->as.each.program); i++)
            if (has_address(plan, i))
                *next++ = (uintptr_t)ty_operand_data(operand_of(task, group, i));
    }
    return ty_cuda_launch_kernel(execution, kernel->kernel, &(ty_cuda_grid){{blocks}, THREADS}, words);
}

ty_status ty_cuda_each(const ty_task *task, ty_execution *execution)
{
    each_plan plan;
    make_plan(task, execution->replayed, &plan);
    const each_kernel *kernel = kernel_for(&plan, execution->replayed);
    if (!kernel)
        return ty_failure();
    for (int first = 0; first < task->as.each.groups; first += plan.capacity)
        TY_TRY(launch_from(&plan, kernel, first, execution));
    return TY_OK;
}
