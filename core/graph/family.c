#include "graph/family.h"

#include "backend/matmul.h"

#include <stdlib.h>
#include <string.h>

#define MOST_MEMBERS 64

ty_member *ty_member_for(const ty_family *family, const ty_step *step)
{
    int number = ty_index_get(&family->numbers, step);
    return number < 0 ? NULL : &family->members[number];
}

ty_layout *ty_layout_of(const ty_family *family, const ty_operand *x)
{
    return &family->layouts[x->kind == TY_MEMORY ? ty_index_get(&family->graph->numbers, x->storage) : -1];
}

/* ---- Cuts ---- */

static bool is_plain_sum(const ty_program *program)
{
    const ty_instruction *store = &program->code[program->count - 1];
    return program->output_count == 1 && program->stages == 1 && store->opcode == TY_STORE &&
           program->code[store->a].opcode == TY_REDUCE_SUM;
}

/* Splits a last dimension that runs through several rows, and gives a single row a dimension of its own. */
static bool show_rows(ty_task *task, int link, int64_t pitch)
{
    ty_loop_parameters *loop = &task->as.loop;
    int last = loop->rank - 1;
    int64_t length = loop->size[last], columns = TY_MIN(length, pitch);
    if (task->operand[link].stride[last] != 1 || !ty_loop_positions(task) || length % columns ||
        loop->rank == TY_MAX_RANK)
        return false;
    if (length == columns && last > 0)
        return true;
    loop->size[last] = length / columns;
    loop->size[loop->rank++] = columns;
    loop->reduced |= (loop->reduced >> last & 1) << (last + 1);
    for (ty_operand *x = task->operand; x < task->operand + ty_operands_of(task); x++) {
        x->stride[last + 1] = x->stride[last];
        x->stride[last] *= columns;
    }
    return true;
}

static bool cut_loop(ty_member *member, int link, int64_t pitch)
{
    ty_task *task = &member->work.task;
    const ty_loop_parameters *loop = &task->as.loop;
    if (pitch && !show_rows(task, link, pitch))
        return false;
    for (int i = 0; i < ty_operands_of(task); i++) {
        task->operand[i].rank = loop->rank;
        memcpy(task->operand[i].size, loop->size, sizeof loop->size);
        member->cut[TY_ROWS].dim[i] = 0;
        member->cut[TY_COLUMNS].dim[i] = loop->rank - 1;
    }
    member->cut[TY_ROWS].sums = loop->reduced & 1;
    member->cut[TY_ROWS].is_possible = !(loop->reduced & 1) || is_plain_sum(loop->program);
    member->cut[TY_COLUMNS].is_possible = pitch && !(loop->reduced >> (loop->rank - 1) & 1);
    return true;
}

bool ty_is_product(const ty_task *task)
{
    return task->kernel == TY_KERNEL_QUANTIZED_MATMUL ||
           (task->kernel == TY_KERNEL_MATMUL && ty_is_plain_matmul(task) && !task->as.matmul.b_format &&
            !ty_matmul_has(task, TY_MATMUL_ADDEND) && task->operand[TY_MATMUL_A].size[0] == 1);
}

static bool cut_product(ty_member *member, int link, int64_t pitch)
{
    enum { M, K, N, SIZES };
    static const int dims[SIZES][TY_MATMUL_OPERANDS] = {
        [M] = {1, -1, -1, -1, 1, -1, -1}, [K] = {2, 1, -1, -1, -1, -1, -1}, [N] = {-1, 2, 0, -1, 2, -1, -1}};
    const ty_task *task = &member->work.task;
    if (task->kernel == TY_KERNEL_QUANTIZED_MATMUL) {
        member->cut[TY_ROWS] = (ty_cut){.is_possible = true, .dim = {0, -1, 0}};
        member->cut[TY_COLUMNS] = (ty_cut){.dim = {1, -1, 1}};
        return true;
    }
    for (int size = M; size < SIZES; size++) {
        int dim = dims[size][link];
        int64_t stride = dim < 0 ? 0 : task->operand[link].stride[dim];
        if (stride != 1 && stride != pitch)
            continue;
        ty_cut *cut = &member->cut[stride == 1 ? TY_COLUMNS : TY_ROWS];
        cut->is_possible = size != K || !ty_matmul_has(task, TY_MATMUL_BIAS);
        cut->sums = size == K;
        memcpy(cut->dim, dims[size], sizeof dims[size]);
    }
    return member->cut[TY_COLUMNS].dim[link] > 0;
}

/* Finds the units that the member covers, from an operand whose layout is known. */
static bool place_member(ty_family *family, ty_member *member, int link)
{
    const ty_operand *x = &member->work.operand[link];
    const ty_layout *layout = ty_layout_of(family, x);
    ty_cut *rows = &member->cut[TY_ROWS], *columns = &member->cut[TY_COLUMNS];
    if (!rows->is_possible || rows->dim[link] < 0)
        return false;
    int64_t stride = x->stride[rows->dim[link]], size = x->size[rows->dim[link]];
    if (layout->pitch && size > 1 && stride > layout->slab && stride % layout->slab == 0) {
        family->granule *= stride / layout->slab;
        family->must_restart = true;
    }
    if (size > 1 && (stride == 0 || layout->slab % stride))
        return false;
    rows->per = size > 1 ? layout->slab / stride : 1;
    rows->units.first = x->offset / layout->slab;
    rows->units.end = rows->units.first + ty_ceil_div(size, rows->per);
    columns->per = 1;
    columns->units.first = layout->pitch ? x->offset % layout->pitch : 0;
    columns->units.end = columns->units.first + x->size[columns->dim[link]];
    return true;
}

bool ty_stays_in_units(const ty_family *family, const ty_member *member, int operand)
{
    const ty_task *task = &member->work.task;
    const ty_cut *rows = &member->cut[TY_ROWS];
    ty_view unit = member->work.operand[operand].view;
    int64_t slab = ty_layout_of(family, &member->work.operand[operand])->slab;
    int dim = rows->dim[operand];
    if (!slab || dim < 0 || (task->kernel == TY_KERNEL_LOOP && ty_is_scattered(task, operand)) ||
        (unit.size[dim] > rows->per && unit.stride[dim] * rows->per != slab))
        return false;
    unit.size[dim] = TY_MIN(unit.size[dim], rows->per);
    return unit.offset / slab == rows->units.first && unit.offset % slab + ty_span(&unit) <= slab;
}

static bool follows_columns(const ty_member *member, int operand, const ty_layout *layout)
{
    const ty_operand *x = &member->work.operand[operand];
    const ty_cut *columns = &member->cut[TY_COLUMNS];
    for (int d = 0; d < x->rank; d++)
        if (x->size[d] > 1 && (d == columns->dim[operand] ? x->stride[d] != 1 : x->stride[d] % layout->pitch))
            return false;
    return columns->dim[operand] >= 0 && x->dtype == layout->dtype && layout->slab % layout->pitch == 0 &&
           x->offset % layout->pitch == columns->units.first && columns->units.end <= layout->pitch;
}

/* ---- Finding the members ---- */

static bool can_join(const ty_step *step)
{
    return ty_is_loop(step) ? !ty_program_of(&step->task)->indirect_outputs : ty_is_product(&step->task);
}

static bool is_made_by_members(const ty_buffer *buffer)
{
    bool is = ty_is_temporary(buffer);
    for (int i = 0; is && i < buffer->writer_count; i++)
        is = can_join(buffer->writers[i]);
    return is;
}

/* Those that run along both axes are wide too. */
static void describe_operands(ty_family *family, const ty_member *member)
{
    const ty_task *task = &member->work.task;
    const ty_cut *rows = &member->cut[TY_ROWS], *columns = &member->cut[TY_COLUMNS];
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_operand *x = &member->work.operand[i];
        ty_layout *layout = ty_layout_of(family, x);
        if (x->kind != TY_MEMORY || layout->slab || rows->dim[i] < 0)
            continue;
        bool is_wide = task->kernel == TY_KERNEL_LOOP && columns->units.end > columns->units.first &&
                       x->rank > 1 && x->size[0] > 1 && x->stride[0] && x->stride[x->rank - 1] == 1 &&
                       x->stride[x->rank - 2] >= x->size[x->rank - 1] &&
                       is_made_by_members(member->step->buffer[i]);
        if (is_wide || (i >= task->input_count && !rows->sums))
            *layout = (ty_layout){x->stride[rows->dim[i]] * rows->per, is_wide ? x->stride[x->rank - 2] : 0,
                                  x->dtype};
    }
}

static ty_member *add_member(ty_family *family, ty_step *step, int link)
{
    if (!can_join(step) || family->count == MOST_MEMBERS)
        return NULL;
    ty_member *member = &family->members[family->count];
    *member = (ty_member){step};
    ty_copy_loop(&member->work, &step->task);
    int64_t pitch = ty_layout_of(family, &step->task.operand[link])->pitch;
    if (!(ty_is_loop(step) ? cut_loop(member, link, pitch) : cut_product(member, link, pitch)) ||
        !place_member(family, member, link) || !ty_index_put(&family->numbers, step, family->count))
        return NULL;
    family->count++;
    if (!pitch)
        member->cut[TY_COLUMNS].units.end = 0;
    describe_operands(family, member);
    return member;
}

static bool add_users(ty_family *family, const ty_buffer *buffer)
{
    for (int i = 0; i < buffer->use_count; i++) {
        ty_step *step = buffer->uses[i].step;
        int link = 0;
        while (step->buffer[link] != buffer)
            link++;
        if (!ty_member_for(family, step) && !add_member(family, step, link))
            return false;
    }
    return true;
}

/* Its parts must be free to run later, and more than once. */
static bool check_member(const ty_family *family, ty_member *member)
{
    const ty_task *task = &member->work.task;
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_buffer *buffer = member->step->buffer[i];
        const ty_layout *layout = ty_layout_of(family, &member->work.operand[i]);
        bool is_summed = member->cut[TY_ROWS].sums || member->cut[TY_COLUMNS].sums;
        if (layout->pitch) {
            if (!ty_stays_in_units(family, member, i) || !follows_columns(member, i, layout))
                return false;
        } else if (buffer && i >= task->input_count) {
            member->is_sink = true;
            if (ty_only_writer(buffer) != member->step ||
                (is_summed && !ty_covers_storage(&member->step->task, i)))
                return false;
        }
    }
    return true;
}

static bool gather(ty_family *family, ty_step *matmul)
{
    int out = matmul->task.input_count;
    const ty_operand *x = &matmul->task.operand[out];
    int64_t pitch = x->size[x->rank - 1];
    *ty_layout_of(family, x) = (ty_layout){pitch * family->granule, pitch, x->dtype};
    if (!add_member(family, matmul, out))
        return false;
    for (ty_member *member = family->members; member < family->members + family->count; member++)
        for (int i = 0; i < ty_operands_of(&member->work.task); i++)
            if (ty_layout_of(family, &member->work.operand[i])->pitch &&
                !add_users(family, member->step->buffer[i]))
                return false;
    for (int i = 0; i < family->count; i++)
        if (!check_member(family, &family->members[i]))
            return false;
    return true;
}

bool ty_find_family(ty_family *family, ty_graph *graph, ty_step *matmul)
{
    for (int64_t granule = 1;; granule = family->granule) {
        ty_free_family(family);
        ty_layout *layouts = ty_calloc((size_t)graph->buffer_count + 1, sizeof *layouts);
        *family = (ty_family){graph, ty_calloc(MOST_MEMBERS, sizeof(ty_member)),
                              .layouts = layouts ? layouts + 1 : NULL, .layout_count = graph->buffer_count,
                              .granule = granule};
        bool is_found = !ty_failure() && gather(family, matmul);
        if (!family->must_restart)
            return is_found;
    }
}

bool ty_adopt_step(ty_family *family, ty_step *step)
{
    const ty_task *task = &step->task;
    if (!ty_is_loop(step) || task->as.loop.reduced & 1)
        return false;
    for (int i = task->input_count; i < ty_operands_of(task); i++)
        if (ty_only_writer(step->buffer[i]) != step)
            return false;
    for (int i = 0; i < task->input_count; i++) {
        ty_member *member =
            ty_layout_of(family, &task->operand[i])->slab ? add_member(family, step, i) : NULL;
        if (member)
            return member->is_sink = true;
    }
    return false;
}

void ty_free_family(ty_family *family)
{
    free(family->members);
    free(family->layouts ? family->layouts - 1 : NULL);
    ty_index_free(&family->numbers);
    *family = (ty_family){0};
}
