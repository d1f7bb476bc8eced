/* LOOP and EACH: walks over the tiles, and shares them among threads. */
#include "cpu/chain.h"
#include "cpu/dense_loops.h"
#include "cpu/kernels.h"
#include "cpu/loop_tiling.h"
#include "cpu/parallel.h"

#include <string.h>

#define STACK_WORKSPACE_BYTES (96 << 10)

/* ---- Walking. `dims` is the set of dimensions to move along. ---- */

/* The dimension in place `i` of the walk's order, in which the last moves fastest. */
static int walked_dim(const ty_tiling *tiling, int i)
{
    int last = tiling->rank - 1;
    return !tiling->goes_down ? i : i == last ? tiling->row_dim : i == tiling->row_dim ? last : i;
}

static int64_t count_tiles(const ty_tiling *tiling, unsigned dims)
{
    int64_t count = 1;
    for (int d = 0; d < tiling->rank; d++)
        if (dims >> d & 1)
            count *= tiling->size[d] <= ty_step_along(tiling, d)
                         ? tiling->size[d] > 0
                         : ty_divide_up(tiling->size[d], ty_step_along(tiling, d));
    return count;
}

/* Sets the tile's extents. If its height changes, so does all that was repeated down it. */
static int measure(ty_tile_cursor *cursor)
{
    const ty_tiling *tiling = cursor->tiling;
    int last = tiling->rank - 1, dim = tiling->row_dim, before = cursor->rows;
    int columns = (int)TY_MAX(1, TY_MIN(tiling->tile_columns, tiling->size[last] - cursor->at[last]));
    if (columns != cursor->columns)
        cursor->row_length = ty_row_length_of(cursor->columns = columns);
    cursor->rows =
        dim < 0 ? 1 : (int)TY_MAX(1, TY_MIN(tiling->tile_rows, tiling->size[dim] - cursor->at[dim]));
    return cursor->rows == before ? 0 : TY_ROWS | TY_COLUMNS;
}

static void seek(ty_tile_cursor *cursor, unsigned dims, int64_t tile)
{
    const ty_tiling *tiling = cursor->tiling;
    for (int i = tiling->rank - 1; i >= 0; i--) {
        int d = walked_dim(tiling, i);
        if (!(dims >> d & 1))
            continue;
        int64_t count = tile ? count_tiles(tiling, 1U << d) : 0;
        cursor->at[d] = count ? tile % count * ty_step_along(tiling, d) : 0;
        tile = count ? tile / count : 0;
    }
    measure(cursor);
}

/* Moves to the next tile, and returns the axes that moved. */
static int advance(ty_tile_cursor *cursor, unsigned dims)
{
    const ty_tiling *tiling = cursor->tiling;
    int moved = 0;
    for (int i = tiling->rank - 1; i >= 0; i--) {
        int d = walked_dim(tiling, i);
        if (!(dims >> d & 1) || tiling->size[d] <= ty_step_along(tiling, d))
            continue;
        moved |= ty_axis_of(tiling, d);
        cursor->at[d] += ty_step_along(tiling, d);
        if (cursor->at[d] < tiling->size[d])
            break;
        cursor->at[d] = 0;
    }
    return moved | measure(cursor);
}

static void run_tiles(ty_tile_cursor *cursor, int pass, unsigned dims, int64_t first, int64_t end)
{
    int always = cursor->plan->key.swept ? 0 : TY_GROUPS;
    seek(cursor, dims, first);
    for (int64_t tile = first; tile < end && !cursor->failed.fault; tile++) {
        int moved = tile == first ? TY_EVERYTHING : advance(cursor, dims) | always;
        if (cursor->tiling->only_copies)
            ty_copy_tile(cursor);
        else
            ty_run_pass(cursor, pass, moved);
    }
}

/* ---- Threads ---- */

typedef struct {
    const ty_task *task;
    ty_tiling tiling;
    const ty_tile_plan *plan;
    int64_t tiles;       /* outside the sweeps */
    int64_t sweep_tiles; /* in each */
    bool shared_sweeps;  /* threads divide each sweep, since there are too few groups to divide those */
    int64_t tile;        /* the tile and the pass of a shared sweep */
    int pass;
    int first_group, end_group; /* of EACH */
    ty_work_queue *queue;       /* of `tiles`, or NULL for one fixed share a worker */
    char *workspaces;
    ty_tile_cursor *cursors; /* for each worker */
} job;

static ty_tile_cursor *start(const job *work, const ty_tiling *tiling, int worker)
{
    char *workspace = work->workspaces + (size_t)worker * work->plan->workspace_bytes;
    ty_tile_cursor *cursor = &work->cursors[worker];
    *cursor =
        (ty_tile_cursor){tiling, work->plan, workspace, (ty_strips *)(workspace + work->plan->values_at)};
    if (work->plan->pass_start[1] && !tiling->only_copies)
        ty_run_pass(cursor, 0, TY_EVERYTHING);
    return cursor;
}

static void sweep(ty_tile_cursor *cursor, const job *work, int pass, int worker, int workers)
{
    ty_begin_reductions(cursor, pass);
    run_tiles(cursor, pass, work->tiling.reduced, ty_share_start(work->sweep_tiles, worker, workers),
              ty_share_start(work->sweep_tiles, worker + 1, workers));
}

static void run_whole_tiles(ty_tile_cursor *cursor, const job *work, int64_t first, int64_t end)
{
    unsigned kept = ~work->tiling.reduced;
    if (!work->plan->key.swept) {
        run_tiles(cursor, 1, kept, first, end);
        return;
    }
    int last = work->plan->passes - 1;
    for (int64_t tile = first; tile < end; tile++) {
        seek(cursor, kept, tile);
        for (int pass = 1; pass < last; pass++) {
            sweep(cursor, work, pass, 0, 1);
            ty_finish_reductions(cursor, pass, cursor->workspace, 1);
        }
        ty_run_pass(cursor, last, TY_EVERYTHING);
    }
}

static void run_loop_share(void *context, int worker, int workers)
{
    const job *work = context;
    ty_tile_cursor *cursor = start(work, &work->tiling, worker);
    if (!work->queue)
        run_whole_tiles(cursor, work, ty_share_start(work->tiles, worker, workers),
                        ty_share_start(work->tiles, worker + 1, workers));
    for (int64_t first = 0, end = 0; work->queue && ty_claim(work->queue, worker, &first, &end);)
        run_whole_tiles(cursor, work, first, end);
}

static void run_sweep_share(void *context, int worker, int workers)
{
    const job *work = context;
    ty_tile_cursor *cursor = &work->cursors[worker];
    if (work->tile == 0 && work->pass == 1)
        start(work, &work->tiling, worker);
    if (work->pass == 1)
        seek(cursor, ~work->tiling.reduced, work->tile);
    else
        ty_finish_reductions(cursor, work->pass - 1, work->workspaces, workers);
    sweep(cursor, work, work->pass, worker, workers);
}

static void share_sweeps(job *work, int workers)
{
    int last = work->plan->passes - 1;
    for (work->tile = 0; work->tile < work->tiles; work->tile++) {
        for (work->pass = 1; work->pass < last; work->pass++)
            ty_parallel_shares(workers, run_sweep_share, work);
        ty_finish_reductions(work->cursors, last - 1, work->workspaces, workers);
        ty_run_pass(work->cursors, last, TY_EVERYTHING);
    }
}

static ty_status run_job(job *work, int workers, ty_share_body *body, ty_execution *execution)
{
    _Alignas(64) char stack[STACK_WORKSPACE_BYTES];
    size_t workspaces = (size_t)workers * work->plan->workspace_bytes;
    size_t bytes = workspaces + (size_t)workers * sizeof *work->cursors;
    void *memory = stack;
    if (bytes > sizeof stack)
        TY_TRY(ty_scratch(execution, bytes, &memory));
    work->workspaces = memory;
    work->cursors = (ty_tile_cursor *)(work->workspaces + workspaces);
    for (int worker = 0; worker < workers; worker++)
        work->cursors[worker].failed.fault = TY_FAULT_NONE;
    if (work->shared_sweeps)
        share_sweeps(work, workers);
    else
        ty_parallel_shares(workers, body, work);
    ty_failed_check first = {TY_FAULT_NONE};
    for (int worker = 0; worker < workers && !first.fault; worker++)
        first = work->cursors[worker].failed;
    work->workspaces = NULL;
    work->cursors = NULL;
    return first.fault ? ty_report_fault(first.fault, first.value, first.limit) : TY_OK;
}

static bool overwrites_by_puts(const ty_program *program)
{
    for (int i = 0; i < program->count && program->indirect_outputs; i++)
        if (program->code[i].opcode == TY_PUT)
            return true;
    return false;
}

static ty_status run_in_tiles(const ty_task *task, bool copies, ty_execution *execution)
{
    const ty_loop_parameters *loop = &task->as.loop;
    job work = {task,
                {task->operand, task->operand + task->input_count, loop->size, loop->rank, loop->reduced}};
    ty_tiling *tiling = &work.tiling;
    tiling->only_copies = copies;
    work.plan = ty_choose_tiles(task, tiling);
    if (!work.plan)
        return ty_failure();
    work.tiles = count_tiles(tiling, ~loop->reduced);
    work.sweep_tiles = count_tiles(tiling, loop->reduced);
    if (!work.tiles)
        return TY_OK;
    tiling->goes_down = work.plan->column_steps >= 2 && tiling->row_dim >= 0 && !loop->reduced &&
                        !tiling->only_copies && !overwrites_by_puts(loop->program);

    /* Puts may meet at one element: a single thread keeps their order, and so their result. */
    int64_t tiles = loop->program->indirect_outputs ? 1 : work.tiles * work.sweep_tiles;
    double cost = (copies ? 0.12 : work.plan->nanoseconds) * tiling->tile_rows * tiling->tile_columns + 50;
    int workers = tiles > 1 ? ty_workers_for(tiles, cost) : 1;
    work.shared_sweeps = workers > 1 && work.tiles < 8L * workers && work.sweep_tiles >= 4L * workers &&
                         (work.tiles % workers || !ty_is_reduced(tiling, loop->rank - 1));
    if (!work.shared_sweeps)
        workers = (int)TY_MIN(workers, work.tiles);
    ty_work_queue queue;
    if (workers > 1 && !work.shared_sweeps &&
        !loop->program->checks) { /* fixed shares report the first fault */
        ty_fill_queue(&queue, workers, work.tiles,
                      ty_grain_for(work.tiles, workers, cost * (double)work.sweep_tiles));
        work.queue = &queue;
    }
    return run_job(&work, workers, run_loop_share, execution);
}

/* ---- Loops that are better run as others ---- */

static bool only_copies(const ty_task *task)
{
    const ty_program *program = task->as.loop.program;
    const ty_operand *x = task->operand;
    return program->count == 2 && task->input_count == 1 && !task->as.loop.reduced &&
           program->code[0].opcode == TY_LOAD && program->code[1].opcode == TY_STORE &&
           x[0].kind == TY_MEMORY && x[0].dtype == x[1].dtype &&
           program->code[0].type == ty_math_dtype(x[0].dtype);
}

/* Vectors run badly along a short reduction, so it changes places with the dimension before. */
static bool has_short_groups(const ty_loop_parameters *loop)
{
    int last = loop->rank - 1;
    return last > 0 && loop->reduced == 1U << last && loop->size[last] < TY_SHORT_ROW &&
           loop->size[last - 1] >= 2L * TY_STRIP && !loop->program->indirect_outputs;
}

static void swap_last_two(int64_t *list, int count)
{
    int64_t last = list[count - 1];
    list[count - 1] = list[count - 2];
    list[count - 2] = last;
}

static ty_status run_across_groups(const ty_task *task, ty_execution *execution)
{
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    ty_task turned = *task;
    turned.operand = operand;
    turned.as.loop.reduced >>= 1;
    swap_last_two(turned.as.loop.size, task->as.loop.rank);
    for (int i = 0; i < task->input_count + task->output_count; i++) {
        operand[i] = task->operand[i];
        swap_last_two(operand[i].stride, task->as.loop.rank);
    }
    return run_in_tiles(&turned, false, execution);
}

/* Whether the program is `at(x, number - position)`, which is how a formula reads backwards. */
static bool only_mirrors(const ty_task *task)
{
    const ty_program *program = task->as.loop.program;
    if (program->count != 5 || task->input_count != 3 || task->as.loop.reduced)
        return false;
    const ty_instruction *code = program->code, *offset = &code[2], *read = &code[3];
    const ty_operand *x = task->operand;
    return code[4].opcode == TY_STORE && read->opcode == TY_LOAD_AT && offset->opcode == TY_SUB &&
           code[0].opcode == TY_LOAD && code[1].opcode == TY_LOAD && read->index == 0 &&
           x->kind == TY_MEMORY && x[code[offset->a].index].kind == TY_NUMBER &&
           x[code[offset->a].index].dtype == TY_INT64 && x[code[offset->b].index].kind == TY_POSITION &&
           x->dtype == x[3].dtype && read->type == ty_math_dtype(x->dtype);
}

/* That is a copy from a view with negative strides. */
static ty_status run_mirrored(const ty_task *task, ty_execution *execution)
{
    const ty_instruction *code = task->as.loop.program->code;
    const ty_operand *x = task->operand, *position = &x[code[code[2].b].index];
    ty_operand operand[] = {x[0], x[1], x[2], x[3]};
    operand->offset += x[code[code[2].a].index].integer - position->offset;
    for (int d = 0; d < task->as.loop.rank; d++)
        operand->stride[d] -= position->stride[d];
    ty_task copy = *task;
    copy.operand = operand;
    return run_in_tiles(&copy, true, execution);
}

/* One that is a single tile needs no plan. */
static bool copy_at_once(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int last = loop->rank - 1;
    if (last > 1 || ty_product(loop->size, loop->rank) > TY_LARGEST_TILE)
        return false;
    ty_grid grid[2];
    for (int i = 0; i < 2; i++)
        grid[i] = (ty_grid){ty_operand_data(&task->operand[i]), last ? task->operand[i].stride[0] : 0,
                            task->operand[i].stride[last]};
    if (memcmp(&grid[0], &grid[1], sizeof *grid) != 0)
        ty_tile.move(&grid[1], &grid[0], last ? (int)loop->size[0] : 1, (int)loop->size[last],
                     ty_dtype_size(task->operand->dtype));
    return true;
}

ty_status ty_cpu_loop(const ty_task *task, ty_execution *execution)
{
    if (ty_run_single_instruction(task) || ty_run_dense_loop(task, execution))
        return TY_OK;
    bool copies = only_copies(task);
    if (copies && copy_at_once(task))
        return TY_OK;
    if (has_short_groups(&task->as.loop))
        return run_across_groups(task, execution);
    return only_mirrors(task) ? run_mirrored(task, execution) : run_in_tiles(task, copies, execution);
}

/* ---- Parts of a loop ---- */

bool ty_prepare_loop_parts(const ty_task *task, ty_loop_in_parts *loop)
{
    const ty_loop_parameters *shape = &task->as.loop;
    loop->tiling = (ty_tiling){task->operand, task->operand + task->input_count,           shape->size,
                               .rank = 2,     .tile_rows = (int)TY_MIN(shape->size[0], 2), .tile_columns = 1};
    ty_plan_key key;
    ty_describe_tiling(&loop->tiling, shape->program, &key);
    for (int i = 0; i < 2; i++) {
        key.rows = i == 0 ? TY_SHORT_ROWS : shape->size[1] % TY_STRIP ? TY_RAGGED_ROWS : TY_WHOLE_ROWS;
        loop->plans[i] = ty_plan_for(&key);
        if (!loop->plans[i] || loop->plans[i]->workspace_bytes > STACK_WORKSPACE_BYTES)
            return false;
    }
    return true;
}

void ty_run_loop_part(const ty_loop_in_parts *loop, int64_t row, int64_t rows, int64_t column,
                      int64_t columns)
{
    _Alignas(64) char workspace[STACK_WORKSPACE_BYTES];
    const int64_t end[] = {row + rows, column + columns};
    ty_tiling tiling = loop->tiling;
    tiling.size = end;
    tiling.tile_columns = (int)TY_MIN(columns, TY_TILE);
    int64_t in_last_tile = (columns - 1) % TY_TILE + 1;
    bool is_whole = columns % TY_STRIP == 0;
    const ty_tile_plan *plan =
        loop->plans[loop->plans[1]->key.rows == TY_WHOLE_ROWS ? is_whole : in_last_tile >= TY_STRIP];
    /* Steps outside chains use a long run where it lies, but not several that are apart. */
    bool is_apart = plan->copied && columns < loop->tiling.size[1] && columns >= TY_TILE / 8 && is_whole;
    tiling.tile_rows = is_apart ? 1 : TY_TILE / tiling.tile_columns;
    ty_tile_cursor own,
        *cursor = start(&(job){.plan = plan, .workspaces = workspace, .cursors = &own}, &tiling, 0);
    for (cursor->at[1] = column; cursor->at[1] < end[1]; cursor->at[1] += tiling.tile_columns)
        for (cursor->at[0] = row; cursor->at[0] < end[0]; cursor->at[0] += tiling.tile_rows) {
            int changed = measure(cursor);
            ty_run_pass(cursor, 1, cursor->at[0] == row ? TY_EVERYTHING : changed | TY_ROWS);
        }
}

/* ---- EACH ---- */

static ty_tiling group_tiling(const ty_task *task, int group)
{
    const ty_program *program = task->as.each.program;
    const ty_operand *outputs = task->operand + task->input_count + (ptrdiff_t)group * program->output_count;
    return (ty_tiling){task->operand + (ptrdiff_t)group * program->input_count,
                       outputs,
                       outputs->size,
                       .rank = 1,
                       .row_dim = -1,
                       .tile_rows = 1,
                       .tile_columns = TY_TILE};
}

static void run_each_share(void *context, int worker, int workers)
{
    const job *work = context;
    int next = 0; /* the worker that gets the next odd tile */
    for (int group = work->first_group; group < work->end_group; group++) {
        ty_tiling tiling = group_tiling(work->task, group);
        int64_t tiles = count_tiles(&tiling, 1);
        /* A large tensor is divided as a matmul divides a weight, so its parts stay in the same caches. */
        int place = tiles >= 4L * workers ? worker : (worker + workers - next) % workers;
        int64_t first = ty_share_start(tiles, place, workers),
                end = ty_share_start(tiles, place + 1, workers);
        if (first < end)
            run_tiles(start(work, &tiling, worker), 1, 1, first, end);
        next = (int)((next + tiles) % workers);
    }
}

/* Takes in the groups from `first_group` on that one plan fits, which is usually all of them. */
static ty_status gather_groups(job *work)
{
    const ty_each_parameters *each = &work->task->as.each;
    work->tiles = 0;
    for (work->first_group = work->end_group; work->end_group < each->groups; work->end_group++) {
        ty_tiling tiling = group_tiling(work->task, work->end_group);
        ty_plan_key key;
        ty_describe_tiling(&tiling, each->program, &key);
        const ty_tile_plan *plan = ty_plan_for(&key);
        if (!plan)
            return ty_failure();
        if (work->end_group > work->first_group && plan != work->plan)
            break;
        work->plan = plan;
        work->tiles += count_tiles(&tiling, 1);
    }
    return TY_OK;
}

/* Reduces a group's runs from `first` on, as the rows of a loop. */
static ty_status reduce_runs(const ty_task *task, int group, int64_t first, int64_t runs, int64_t length,
                             ty_execution *execution)
{
    const ty_program *program = task->as.each.program;
    int inputs = program->input_count, outputs = program->output_count;
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < inputs + outputs; i++) {
        operand[i] =
            task->operand[i < inputs ? group * inputs + i : task->input_count + group * outputs + i - inputs];
        operand[i].stride[1] = i < inputs ? operand[i].stride[0] : 0;
        operand[i].stride[0] *= i < inputs ? TY_EACH_RUN : 1;
        operand[i].offset += first * operand[i].stride[0];
    }
    ty_task rows = {TY_KERNEL_LOOP, task->device, task->name, inputs, outputs, operand};
    rows.as.loop = (ty_loop_parameters){program, 2, 2, {runs, length}};
    ty_simplify_loop(&rows);
    return runs && length ? ty_cpu_loop(&rows, execution) : TY_OK;
}

static ty_status reduce_each(const ty_task *task, ty_execution *execution)
{
    for (int group = 0; group < task->as.each.groups; group++) {
        int64_t length = task->operand[(ptrdiff_t)group * task->as.each.program->input_count].size[0];
        TY_TRY(reduce_runs(task, group, 0, length / TY_EACH_RUN, TY_EACH_RUN, execution));
        TY_TRY(reduce_runs(task, group, length / TY_EACH_RUN, 1, length % TY_EACH_RUN, execution));
    }
    return TY_OK;
}

ty_status ty_cpu_each(const ty_task *task, ty_execution *execution)
{
    if (task->as.each.program->stages)
        return reduce_each(task, execution);
    for (job work = {task}; work.end_group < task->as.each.groups;) {
        TY_TRY(gather_groups(&work));
        int workers = ty_workers_for(work.tiles, work.plan->nanoseconds * TY_TILE);
        TY_TRY(run_job(&work, workers, run_each_share, execution));
    }
    return TY_OK;
}
