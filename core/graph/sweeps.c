#include "graph/sweeps.h"

#include "backend/builder.h"
#include "backend/matmul.h"
#include "graph/chunks.h"

#include <string.h>

#define ALL ((ty_units){0, INT64_MAX >> 24})

typedef struct {
    ty_units along[TY_AXES];
} window;

typedef struct {
    ty_sweeper *by;
    ty_family *family;
    ty_axis axis;
    bool transposes; /* the pieces that it makes */
    bool is_kept;    /* the rows in hand */
} sweep;

static ty_layout *wide_layout(const ty_family *family, const ty_member *member, int operand)
{
    ty_layout *layout = ty_layout_of(family, &member->work.operand[operand]);
    return layout->pitch ? layout : NULL;
}

bool ty_mark_needed(const ty_sweeper *sweeper, int level)
{
    const ty_family *family = sweeper->family;
    bool is_any = false;
    for (int i = 0; i < family->layout_count; i++)
        family->layouts[i].is_needed = family->layouts[i].is_read_by_sink = false;
    for (int at = family->count - 1; at >= 0; at--) {
        ty_member *member = sweeper->order[at];
        const ty_task *task = &member->work.task;
        member->is_needed = member->is_sink && member->level == level;
        for (int i = task->input_count; i < ty_operands_of(task); i++)
            member->is_needed |= ty_layout_of(family, &task->operand[i])->is_needed;
        for (int i = 0; member->is_needed && i < task->input_count; i++) {
            ty_layout *layout = wide_layout(family, member, i);
            if (layout)
                layout->is_needed = true, layout->is_read_by_sink |= member->is_sink;
        }
        is_any |= member->is_needed;
    }
    return is_any;
}

/* ---- New steps and buffers ---- */

static void insert(const sweep *s, ty_task *task, const ty_step *original)
{
    if (ty_failure())
        return;
    if (task->kernel == TY_KERNEL_LOOP)
        ty_simplify_loop(task);
    ty_insert_step(s->family->graph, ty_new_step(s->family->graph, task, original, NULL), s->by->position++);
}

/* A dense view like x, of a buffer that the graph holds. */
static ty_view new_like(const sweep *s, ty_view x, ty_dtype dtype)
{
    size_t bytes = (size_t)ty_product(x.size, x.rank) * ty_dtype_size(dtype);
    ty_buffer *buffer = ty_new_buffer(s->family->graph, s->family->members->work.task.device, bytes);
    x.storage = buffer ? buffer->storage : NULL;
    x.offset = 0;
    x.dtype = dtype;
    return x;
}

static ty_view whole_storage(ty_view x)
{
    int64_t count = x.storage ? (int64_t)(x.storage->bytes / ty_dtype_size(x.dtype)) : 0;
    return (ty_view){x.storage, 0, x.dtype, 1, {count}, {1}};
}

/* to = from, or to += from. It spells out from's rounding, which an epilogue would skip. */
static void assign(const sweep *s, ty_view to, ty_view from, bool adds)
{
    int mark = ty_pool_mark();
    ty_builder *builder = ty_new_builder();
    if (!builder)
        return;
    ty_dtype type = ty_math_dtype(to.dtype);
    int value = ty_through_memory(builder, ty_emit_load(builder, type, 0), from.dtype, type);
    if (adds)
        value = ty_emit(builder, TY_ADD, type, 0, value, ty_emit_load(builder, type, 1), -1);
    ty_emit_store(builder, 0, value);
    ty_operand target = {.view = to, .kind = TY_MEMORY};
    ty_operand operand[] = {{.view = from, .kind = TY_MEMORY}, target, target};
    ty_task task = {TY_KERNEL_LOOP, s->family->members->work.task.device, adds ? "add" : "copy", 1 + adds, 1,
                    operand};
    task.as.loop = (ty_loop_parameters){ty_finish_program(builder, 1 + adds, 1), to.rank};
    memcpy(task.as.loop.size, to.size, sizeof to.size);
    insert(s, &task, NULL);
    ty_pool_drain(mark);
}

/* ---- Pieces of wide buffers ---- */

static ty_piece new_piece(const sweep *s, const ty_operand *x, window w)
{
    const ty_layout *layout = ty_layout_of(s->family, x);
    ty_units units = layout->is_read_by_sink && s->axis == TY_COLUMNS ? ALL : w.along[TY_ROWS];
    int64_t per = layout->slab / layout->pitch,
            all_rows = ty_ceil_div(whole_storage(x->view).size[0], layout->pitch);
    int64_t rows = TY_MIN(units.end * per, all_rows) - units.first * per;
    int64_t columns = TY_MIN(w.along[TY_COLUMNS].end, layout->pitch) - w.along[TY_COLUMNS].first;
    ty_view matrix = {.rank = 2, .size = {rows, columns}, .stride = {columns, 1}};
    if (s->transposes)
        matrix.stride[0] = 1, matrix.stride[1] = rows;
    return (ty_piece){new_like(s, matrix, x->dtype), units.first * per, w.along[TY_COLUMNS].first};
}

static void move_to_piece(ty_operand *x, int column_dim, const ty_layout *layout)
{
    const ty_piece *piece = &layout->piece;
    const int64_t *step = piece->matrix.stride;
    x->storage = piece->matrix.storage;
    x->offset = piece->matrix.offset + (x->offset / layout->pitch - piece->first_row) * step[0] +
                (x->offset % layout->pitch - piece->first_column) * step[1];
    for (int d = 0; d < x->rank; d++)
        x->stride[d] = d == column_dim ? step[1] : x->stride[d] / layout->pitch * step[0];
}

static void forget_pieces(const sweep *s, bool even_those_of_sinks)
{
    for (ty_layout *layout = s->family->layouts; layout < s->family->layouts + s->family->layout_count;
         layout++)
        if (even_those_of_sinks || !layout->is_read_by_sink)
            layout->piece.matrix.storage = NULL;
}

/* ---- A member's part ---- */

/* False if none of the work is left. */
static bool narrow(ty_task *task, const ty_cut *cut, ty_units units)
{
    int64_t first = TY_MAX(units.first, cut->units.first), end = TY_MIN(units.end, cut->units.end);
    if (first >= end)
        return false;
    int64_t start = (first - cut->units.first) * cut->per;
    for (int i = 0; i < ty_operands_of(task); i++) {
        ty_operand *x = &task->operand[i];
        int d = cut->dim[i];
        if (x->kind == TY_ABSENT || d < 0)
            continue;
        x->offset += start * x->stride[d];
        x->size[d] = TY_MIN(x->size[d] - start, (end - first) * cut->per);
        if (task->kernel == TY_KERNEL_LOOP)
            task->as.loop.size[d] = x->size[d];
    }
    return true;
}

/* Its result must be dense, so it may need a copy. */
static void add_product(const sweep *s, ty_task *task, const ty_member *member)
{
    ty_operand *out = &task->operand[task->input_count];
    if (s->transposes && !member->is_sink && task->kernel == TY_KERNEL_MATMUL &&
        !ty_matmul_has(task, TY_MATMUL_BIAS)) {
        ty_operand a = task->operand[TY_MATMUL_A];
        task->operand[TY_MATMUL_A] = ty_transposed_matrix(task->operand[TY_MATMUL_B]);
        task->operand[TY_MATMUL_B] = ty_transposed_matrix(a);
        *out = ty_transposed_matrix(*out);
    }
    ty_view wanted = out->view;
    bool must_round = s->by->repeats && !member->is_sink && ty_is_half(out->dtype) &&
                      !(s->is_kept && member == s->family->members);
    bool is_direct = ty_is_contiguous(&wanted) && !must_round;
    ty_row_major_strides(out->size, out->rank, out->stride);
    if (!is_direct)
        out->view = new_like(s, out->view, out->dtype);
    insert(s, task, member->step);
    if (!is_direct)
        assign(s, wanted, out->view, false);
}

/* Half-precision sums are gathered in float32, and rounded once. */
static void add_to_sum(const sweep *s, ty_task *task, ty_member *member)
{
    ty_operand *out = &task->operand[task->input_count];
    const ty_view narrow_out = out->view;
    bool adds = member->sum.storage != NULL;
    if (!adds) {
        member->sum = whole_storage(member->widener ? member->widener->task.operand[1].view : narrow_out);
        if (ty_is_half(member->sum.dtype))
            member->sum = new_like(s, member->sum, TY_FLOAT32);
    }
    out->storage = member->sum.storage;
    out->dtype = member->sum.dtype;
    if (task->kernel == TY_KERNEL_MATMUL && adds) {
        task->operand[TY_MATMUL_ADDEND] = *out;
        task->as.matmul.beta = 1;
    }
    if (task->kernel == TY_KERNEL_MATMUL ? ty_supports(task) : !adds) {
        insert(s, task, member->step);
        return;
    }
    if (task->kernel == TY_KERNEL_MATMUL) {
        task->operand[TY_MATMUL_ADDEND] = ty_operand_of(NULL);
        task->as.matmul.beta = 0;
        out->dtype = narrow_out.dtype;
    }
    ty_view part = new_like(s, member->sum, out->dtype);
    out->storage = part.storage;
    insert(s, task, member->step);
    assign(s, member->sum, part, adds);
}

static void add_part(const sweep *s, ty_member *member, window w)
{
    ty_loop part;
    ty_task *task = &part.task;
    ty_copy_loop(&part, &member->work.task);
    if (!narrow(task, &member->cut[TY_ROWS], w.along[TY_ROWS]) ||
        (s->axis == TY_COLUMNS && !narrow(task, &member->cut[TY_COLUMNS], w.along[TY_COLUMNS])))
        return;
    for (int i = 0; i < ty_operands_of(task); i++) {
        ty_layout *layout = wide_layout(s->family, member, i);
        if (layout && !layout->piece.matrix.storage)
            layout->piece = new_piece(s, &task->operand[i], w);
        if (layout)
            move_to_piece(&task->operand[i], member->cut[TY_COLUMNS].dim[i], layout);
    }
    if (ty_failure())
        return;
    if (member->cut[s->axis].sums)
        add_to_sum(s, task, member);
    else if (task->kernel != TY_KERNEL_LOOP)
        add_product(s, task, member);
    else
        insert(s, task, member->step);
}

/* ---- Sweeps ---- */

typedef enum { SINKS = 1, OTHERS = 2 } kinds;

static void add_parts(const sweep *s, window w, kinds which)
{
    for (int at = 0; at < s->family->count; at++) {
        ty_member *member = s->by->order[at];
        bool is_done = s->is_kept && s->axis == TY_COLUMNS && member == s->family->members;
        if (member->is_needed && !is_done && which & (member->is_sink ? SINKS : OTHERS))
            add_part(s, member, w);
    }
}

/* Those for the rows of a kept piece. */
static void add_kept_parts(sweep s, ty_piece *kept, ty_units columns)
{
    const ty_member *first = s.family->members;
    if (!kept->matrix.storage)
        kept->matrix = new_like(&s, kept->matrix, kept->matrix.dtype);
    s.is_kept = true;
    s.transposes = s.axis == TY_ROWS && kept->matrix.stride[0] == 1;
    forget_pieces(&s, s.axis == TY_ROWS);
    wide_layout(s.family, first, first->work.task.input_count)->piece = *kept;
    int64_t granule = s.family->granule, end = kept->first_row + kept->matrix.size[0];
    add_parts(&s, (window){{{kept->first_row / granule, end / granule}, columns}},
              s.axis == TY_ROWS ? SINKS | OTHERS : OTHERS);
}

static ty_units rows_before_kept(const sweep *s, int kept_count)
{
    return kept_count ? (ty_units){0, s->by->kept[kept_count - 1].first_row / s->family->granule} : ALL;
}

static void add_chunk(const sweep *s, ty_units units, int kept_count)
{
    forget_pieces(s, true);
    if (s->axis == TY_ROWS || !kept_count) {
        add_parts(s, s->axis == TY_ROWS ? (window){{units, ALL}} : (window){{ALL, units}}, SINKS | OTHERS);
        return;
    }
    add_parts(s, (window){{rows_before_kept(s, kept_count), units}}, OTHERS);
    for (int i = 0; i < kept_count; i++)
        add_kept_parts(*s, &s->by->kept[i], units);
    add_parts(s, (window){{ALL, units}}, SINKS);
}

/* The units that any member covers, and whether one sums over them. */
static int64_t count_units(const sweep *s, bool *sums)
{
    int64_t count = 0;
    for (const ty_member *m = s->family->members; m < s->family->members + s->family->count; m++) {
        count = TY_MAX(count, m->cut[s->axis].units.end);
        *sums |= m->is_needed && m->cut[s->axis].sums && m->work.task.kernel == TY_KERNEL_MATMUL;
    }
    return count;
}

void ty_sweep(ty_sweeper *sweeper, ty_axis axis, int kept_count)
{
    ty_family *family = sweeper->family;
    const sweep s = {sweeper, family, axis};
    const ty_task *first = &family->members->work.task;
    bool sums = false;
    int64_t count = count_units(&s, &sums), granule = axis == TY_ROWS ? family->granule : 1;
    int64_t bytes_each = (int64_t)first->operand[first->input_count].storage->bytes / (count * granule);
    count = axis == TY_ROWS ? TY_MIN(count, rows_before_kept(&s, kept_count).end) : count;
    int64_t length = ty_chunk_length(first->device, count * granule, bytes_each, sums);
    if (axis == TY_ROWS && kept_count) /* the memory for those is still free */
        length = TY_MAX(length, sweeper->kept->matrix.size[0]);
    length = TY_MAX(length / granule, 1);
    for (int64_t at = 0; at < count; at += length)
        add_chunk(&s, (ty_units){at, TY_MIN(at + length, count)}, kept_count);
    for (int i = 0; axis == TY_ROWS && i < kept_count; i++)
        add_kept_parts(s, &sweeper->kept[i], ALL);
    for (ty_member *m = family->members; m < family->members + family->count; m++) {
        if (!m->is_needed || !m->cut[axis].sums)
            continue;
        ty_view out = whole_storage(m->work.operand[m->work.task.input_count].view);
        if (m->sum.storage != out.storage && !m->widener)
            assign(&s, out, m->sum, false);
    }
}
