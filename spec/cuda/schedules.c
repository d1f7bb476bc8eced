/* Runs seeded random loops on the GPU, eagerly and as replayed graphs, and compares them with the CPU's.
 * Usage: schedules FIRST COUNT. Prints each case that differs. */
#include "autograd/formula.h"
#include "backend/parser.h"
#include "backend/transfer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An operand is name:role, and inputs come before the |. Roles: x varies everywhere, f likewise in float32,
 * g along the kept dimensions, w along the reduced ones, s nowhere; n is the number of reduced positions,
 * p counts them, i is an index below 5 for each group, b a mask, t a table of 5 rows; = is the input of that
 * name; c gets the sums of columns. A program that reduces nothing still gets a set of reduced dimensions, to
 * shape its operands. */
static const char *const programs[][2] = {
    {"x:x y:f | z:x", "z = x * y + 1"},
    {"x:x m:b k:s | z:x c:b", "z = where(m, x / (1 + exp(-x)), k); c = x < k"},
    {"x:x a:g b:g c:w | x:=", "x = max((x - a) * b + c, 0)"},
    {"p:p g:g | z:x", "z = real(fmod(p, 7)) + g"},
    {"x:x | s:g", "s = sum(x)"},
    {"x:x y:f | s:g t:g", "s = sum(x * y); t = amin(x)"},
    {"x:x p:p | m:g at:i", "m = amax(x); at = amin(where(x == m, p, 1000000))"},
    {"x:x | y:x", "e = exp(x - amax(x)); y = e / sum(e)"},
    {"x:x w:w count:n | y:x r:g", "d = x - mean(x); r = rsqrt(mean(d * d) + 1); y = d * r * w"},
    {"x:x y:f count:n | y:= z:x", "y = x + y; z = y - mean(y)"},
    {"x:x old:g count:n | old:= y:x", "y = (x - old) * mean(x); old = old + mean(square(x - mean(x)))"},
    {"x:x count:n | y:x s:g", "y = 2 * x; s = mean(x)"},
    {"table:t i:i row:r | y:x", "y = at(table, id(i, 5, 0) * row)"},
    {"table:t i:i row:r x:x | s:g", "s = sum(at(table, id(i, 5, 0) * row) * x)"},
    {"x:x i:i row:r | table:t", "put_add(table, id(i, 5, 0) * row, round(x))"},
    {"x:x g:f w:w count:n | y:x a:c b:c", "y = (g - mean(g * x)) * w; a = g * x; b = round(4 * g - amax(x))"},
    {"x:x | y:x a:c", "y = x - amin(x); a = y"},
    {"", "an update of many groups"},
};

/* The last dimension is the innermost. */
static const int64_t shapes[][3] = {
    {1, 1, 1},      {1, 1, 37},   {1, 1, 4096},  {1, 1, 70001}, {1, 3, 8},     {1, 33, 7},   {1, 12, 128},
    {1, 128, 512},  {1, 300, 64}, {1, 256, 768}, {1, 5, 3000},  {1, 2, 50304}, {1, 9000, 3}, {1, 6000, 32},
    {1, 140, 9000}, {5, 6, 8},    {40, 3, 200},  {3, 700, 64},  {1, 0, 8},     {1, 4, 0},    {1, 2200, 72}};

static const int64_t summed_shapes[][3] = {{1, 2, 3},      {1, 33, 7},   {1, 1100, 768},
                                           {1, 140, 4096}, {1, 9, 4095}, {1, 5001, 128}};

static const ty_dtype dtypes[] = {TY_FLOAT32, TY_FLOAT32, TY_BFLOAT16, TY_FLOAT16, TY_FLOAT64};

typedef struct {
    ty_generator random;
    const char *const *program;
    const int64_t *size;
    ty_dims reduced;
    ty_dtype dtype;
    bool odd_layouts, with_nan;
    ty_task task;
    ty_operand operand[8];
    ty_tensor *memory[8];
    char name[8][8];
} test;

static int pick(test *t, int count)
{
    return (int)(ty_random_uniform(&t->random) * count);
}

/* Dense, or sometimes transposed, padded or misaligned. Returns the elements it takes. */
static int64_t lay_out(test *t, ty_operand *operand, ty_dims along)
{
    int oddity = t->odd_layouts ? pick(t, 6) : 0;
    int64_t next = 1;
    for (int k = 2; k >= 0; k--) {
        int d = oddity == 1 && k > 0 && !strstr(t->program[0], ":c") ? 3 - k : k;
        operand->stride[d] = along >> d & 1 ? next : 0;
        next *= along >> d & 1 ? TY_MAX(t->size[d], 1) + (oddity == 2 ? 8 : oddity == 3) : 1;
    }
    operand->offset = oddity == 4;
    return next + 1;
}

static void fill(test *t, int i, char role, int64_t count)
{
    ty_dtype dtype = t->operand[i].dtype;
    char *data = ty_pool_calloc((size_t)count, ty_dtype_size(dtype));
    for (int64_t at = 0; at < count; at++) {
        double value = role == 'c'                  ? 0
                       : role == 'i'                ? pick(t, 5)
                       : role == 'b' || role == 't' ? pick(t, 2)
                                                    : (pick(t, 65) - 32) / 16.0;
        ty_store_element(data + at * ty_dtype_size(dtype), dtype,
                         ty_real_value(t->with_nan && role == 'x' && at == count / 2 ? NAN : value));
    }
    t->memory[i] = ty_from_host(t->task.device, dtype, &count, 1, data);
    t->operand[i].storage = t->memory[i]->storage;
}

static void make_operand(test *t, int i, char role)
{
    ty_operand *operand = &t->operand[i];
    ty_dims along = strchr("gi", role)     ? ~t->reduced
                    : strchr("wptc", role) ? t->reduced
                    : strchr("snr", role)  ? 0
                                           : 7;
    *operand = (ty_operand){.kind = role == 'p' ? TY_POSITION : strchr("nr", role) ? TY_NUMBER : TY_MEMORY};
    operand->dtype = strchr("pinr", role)   ? TY_INT64
                     : role == 'b'          ? TY_BOOL
                     : strchr("fgtc", role) ? TY_FLOAT32
                                            : t->dtype;
    int64_t count = lay_out(t, operand, along), reduced = 1;
    for (int d = 0; d < 3; d++)
        reduced *= t->reduced >> d & 1 ? t->size[d] : 1;
    /* A table's rows are as far apart as its layout needs, and `row` says so. */
    int64_t row = t->odd_layouts ? 9 * 9 * 9 * (reduced + 1) : 8 * (reduced + 1);
    if (operand->kind == TY_NUMBER)
        operand->integer = role == 'n' ? reduced : row;
    if (operand->kind == TY_MEMORY)
        fill(t, i, role, role == 't' ? 4 * row + count : count);
}

/* The CPU sums columns by adding to zeros. */
static void emit_write(ty_builder *builder, int output, int value, char role, bool on_cpu)
{
    int offset = role == 'c' && on_cpu ? ty_emit_constant(builder, TY_INT64, ty_integer_value(0)) : -1;
    int opcode = role != 'c' ? TY_STORE : on_cpu ? TY_PUT_ADD : TY_STORE_SUM;
    ty_emit(builder, opcode, ty_type_of(builder, value), output, value, offset, -1);
}

static void make_task(test *t)
{
    ty_dtype real = ty_math_dtype(t->dtype);
    ty_scope scope = {.builder = ty_new_builder(), .real = real};
    int count = 0, inputs = -1, used;
    char role[8];
    for (const char *at = t->program[0]; *at; at += used, count++) {
        if (*at == '|') {
            inputs = count;
            at += 2;
        }
        sscanf(at, "%7[a-z]:%c %n", t->name[count], &role[count], &used); // NOLINT(cert-err34-c)
        const char *name = t->name[count];
        int same = 0;
        while (strcmp(t->name[same], name) != 0)
            same++;
        if (role[count] == '=')
            t->operand[count] = t->operand[same];
        else
            make_operand(t, count, role[count]);
        ty_dtype type = t->operand[count].dtype == TY_INT64 ? TY_INT64 : real;
        if (inputs < 0)
            ty_bind(&scope, name, (int)strlen(name), ty_emit_load(scope.builder, type, count), -1);
        else if (role[count] == 't')
            ty_bind(&scope, name, (int)strlen(name), -1, count - inputs);
    }
    ty_parse(&scope, t->program[1], real);
    for (int i = inputs; i < count && !ty_failure(); i++)
        if (role[i] != 't')
            emit_write(scope.builder, i - inputs,
                       ty_lookup(&scope, t->name[i], (int)strlen(t->name[i]), real), role[i],
                       ty_is_cpu(t->task.device));
    const ty_program *program = ty_finish_program(scope.builder, inputs, count - inputs);
    t->task = (ty_task){TY_KERNEL_LOOP, t->task.device, "test", inputs, count - inputs, t->operand};
    t->task.as.loop = (ty_loop_parameters){program, 3, program && program->stages ? t->reduced : 0};
    memcpy(t->task.as.loop.size, t->size, 3 * sizeof *t->size);
}

/* Stands in for the recorder, to catch the task in the form in which backends get it. */
static ty_status replay(ty_recorder *recorder, const ty_task *task)
{
    (void)recorder;
    ty_device *device = task->device;
    ty_execution execution = {device, device->default_stream, .warm_up = true, .replayed = true};
    ty_block *scratch;
    ty_captured_work *work;
    TY_TRY(ty_execute(task, &execution));
    TY_TRY(device->backend->finish_warm_up(device));
    TY_TRY(ty_allocate(device, execution.scratch_used + 1, &scratch));
    execution.warm_up = false;
    execution.scratch = scratch->data;
    execution.scratch_capacity = execution.scratch_used;
    TY_TRY(device->driver->begin_capture(device, execution.stream));
    ty_execute(task, &execution);
    TY_TRY(device->driver->end_capture(device, execution.stream, &work));
    device->driver->replay(device, work, execution.stream);
    ty_wait_for(device);
    device->driver->destroy_capture(device, work);
    ty_deallocate(device, scratch);
    return ty_failure();
}

/* Groups of all lengths and alignments, cut from three long tensors. */
static void run_each(test *t)
{
    static ty_formula update = {.name = "update",
                                .inputs = "p m g rate",
                                .outputs = "new_p new_m",
                                .body = "new_m = 0.5 * m + g; new_p = p - rate * new_m"};
    enum { MOST = 900, ROOM = 60000 };
    ty_recorder *recorder = ty_this_thread()->recorder;
    ty_tensor *part[3][MOST];
    int groups = (int[]){1, 7, 150, MOST}[pick(t, 4)];
    ty_this_thread()->recorder = NULL;
    for (int i = 0; i < 4; i++) {
        t->operand[i].dtype = i == 2 ? t->dtype : TY_FLOAT32;
        fill(t, i, 'x', i < 3 ? ROOM : 1);
    }
    for (int64_t group = 0, start = 0; group < groups; group++) {
        int64_t length = pick(t, ROOM / groups - 8);
        for (int i = 0; i < 3; i++)
            part[i][group] =
                ty_from_view(&(ty_view){t->memory[i]->storage, start, t->operand[i].dtype, 1, {length}, {1}});
        start = pick(t, 4) ? (start + length + 7) / 8 * 8 : start + length;
    }
    ty_value lists[] = {ty_tensors_value(part[0], groups), ty_tensors_value(part[1], groups),
                        ty_tensors_value(part[2], groups), ty_tensor_value(t->memory[3])};
    ty_this_thread()->recorder = recorder;
    ty_evaluate_each(&update, lists, 4, lists, 2);
}

static void ignore_tensor(ty_recorder *recorder, ty_tensor *x)
{
    (void)recorder;
    (void)x;
}

static void run(test *t, int seed, ty_device *device)
{
    *t = (test){
        .random = {(uint64_t)seed}, .program = programs[seed % TY_COUNT(programs)], .task.device = device};
    t->size = shapes[pick(t, TY_COUNT(shapes))];
    t->reduced = (ty_dims[]){4, 4, 4, 3, 3, 3, 7, 5, 2}[pick(t, 9)];
    t->dtype = dtypes[pick(t, TY_COUNT(dtypes))];
    t->odd_layouts = pick(t, 3) == 0 && !strstr(t->program[0], ":t");
    if (strstr(t->program[0], ":c")) {
        t->size = summed_shapes[pick(t, TY_COUNT(summed_shapes))];
        t->reduced = 4;
    }
    t->with_nan = pick(t, 8) == 0;
    bool replayed = pick(t, 2) && !ty_is_cpu(device);
    ty_settings.deterministic = pick(t, 3) == 0;
    if (*t->program[0])
        make_task(t);
    ty_this_thread()->recorder =
        replayed ? &(ty_recorder){.record = replay, .tensor_used = ignore_tensor} : NULL;
    if (*t->program[0])
        ty_run(&t->task);
    else
        run_each(t);
    ty_this_thread()->recorder = NULL;
}

/* Every element of every operand's memory, so that stray writes show too. */
static bool agree(const test *wanted, const test *got, int i)
{
    ty_tensor *a = wanted->memory[i], *b = ty_on_host(got->memory[i]);
    double tolerance = a->dtype == TY_BFLOAT16 ? 0x1p-7 : a->dtype == TY_FLOAT16 ? 0x1p-10 : 1e-4;
    for (int64_t at = 0; at < a->size[0] && !ty_failure(); at++) {
        size_t byte = (size_t)at * ty_dtype_size(a->dtype);
        double x = ty_as_real(ty_load_element((char *)a->storage->data + byte, a->dtype));
        double y = ty_as_real(ty_load_element((char *)b->storage->data + byte, a->dtype));
        if (!(x == y || (isnan(x) && isnan(y)) ||
              (ty_is_float(a->dtype) && fabs(x - y) <= tolerance * (fabs(x) + 1e-2)))) {
            printf("%s[%ld] is %g, not %g: ", wanted->name[i], (long)at, y, x);
            return false;
        }
    }
    return true;
}

static bool passes(int seed, ty_device *gpu)
{
    test wanted, got;
    bool same = true;
    run(&wanted, seed, ty_cpu());
    run(&got, seed, gpu);
    for (int i = 0; i < TY_COUNT(got.memory) && same && !ty_failure(); i++)
        same = !got.memory[i] || agree(&wanted, &got, i);
    if (same && !ty_failure())
        return true;
    printf("%s\n  case %d: %s on %s%s, reduced %u\n", ty_failure() ? ty_this_thread()->message : "", seed,
           got.program[1], ty_dtype_name(got.dtype), ty_format_shape(got.size, 3).text, got.reduced);
    ty_clear_failure();
    return false;
}

int main(int argc, char **argv)
{
    ty_device *gpu;
    if (argc != 3 || ty_find_device("cuda", &gpu)) {
        puts(argc != 3 ? "usage: schedules FIRST COUNT" : ty_this_thread()->message);
        return 2;
    }
    int first = (int)strtol(argv[1], NULL, 10), count = (int)strtol(argv[2], NULL, 10), passed = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int seed = first; seed < first + count; seed++) {
        passed += passes(seed, gpu);
        ty_pool_drain(0);
    }
    printf("%d of %d agree\n", passed, count);
    return passed != count;
}
