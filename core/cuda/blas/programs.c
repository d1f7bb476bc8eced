#include "cuda/blas/programs.h"

#include "backend/match.h"
#include "base/hash.h"
#include "cuda/loop/generator.h"
#include "cuda/operands.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LANES = 8 };

/* ---- Operands ---- */

static bool is_factor(const ty_task *task, const ty_operand *x)
{
    ty_operands further = ty_matmul_operands(task, TY_FURTHER_FACTORS);
    return x == &task->operand[TY_MATMUL_B] || (x >= further.at && x < further.at + further.count);
}

bool ty_holds_bits(const ty_task *matmul, const ty_operand *x)
{
    return x->kind == TY_MEMORY && x->dtype == TY_UINT8 && x->rank == 2 &&
           x->size[1] * 8 == matmul->operand[TY_MATMUL_B].size[2];
}

int ty_operand_number(const ty_task *matmul, const ty_operand *operand)
{
    bool wants_factor = is_factor(matmul, operand);
    int number = wants_factor ? 0 : ty_product_count(matmul);
    for (const ty_operand *x = matmul->operand + TY_MATMUL_B; x < operand; x++)
        number += x->kind != TY_ABSENT && is_factor(matmul, x) == wants_factor;
    return number;
}

/* The named operands keep their batches apart, or are vectors. */
static int64_t stride_down(const ty_task *task, const ty_operand *x)
{
    if (is_factor(task, x))
        return x->size[2] > 1 ? x->stride[2] : 0;
    return x->rank == 3 ? x->size[2] : x->rank == 2 ? x->stride[0] : 0;
}

static ty_program_operand argument_for(const ty_task *task, const ty_operand *x)
{
    if (x->kind == TY_MEMORY)
        return (ty_program_operand){{ty_operand_data(x), stride_down(task, x)}};
    if (x->kind == TY_POSITION)
        return (ty_program_operand){.position = {x->offset, x->stride[0], x->stride[1]}};
    if (ty_is_float(x->dtype))
        return (ty_program_operand){.number = {x->real, ty_real_to_integer(x->real), (float)x->real}};
    return (ty_program_operand){.number = {(double)x->integer, x->integer, (float)x->integer}};
}

/* All that the text depends on besides the kernel's own defines. Its bytes key the cache of kernels. */
typedef struct {
    uint8_t kind, dtype, lanes, down, early;
} operand_class;

typedef struct {
    const ty_cuda_source *source;
    const ty_program *prologue, *epilogue;
    int64_t defines[TY_CUDA_MAX_DEFINES];
    int32_t device, threads, products, scales, out_dtype;
    operand_class operand[TY_PROGRAM_OPERANDS + TY_MATMUL_OPERANDS];
} variant;

static operand_class class_of(const ty_task *task, int operand, bool replayed)
{
    const ty_operand *x = &task->operand[operand];
    operand_class class = {(uint8_t)x->kind, (uint8_t)x->dtype};
    if (x->kind != TY_MEMORY || operand == TY_MATMUL_A || is_factor(task, x))
        return class;
    int64_t down = stride_down(task, x), columns = x->size[x->rank - 1];
    bool is_one = x->rank == 2 && x->stride[1] == 0;
    class.lanes = (uint8_t)(is_one ? 0 : ty_cuda_lanes(x, down | columns, MOST_LANES));
    class.down = down != 0;
    class.dtype = ty_holds_bits(task, x) ? TY_NO_DTYPE : class.dtype;
    class.early = replayed && operand < task->input_count && task->as.matmul.read_only >> operand & 1;
    return class;
}

/* ---- Printing ---- */

#define PLACE "*given, int64_t row, int column, int e"

typedef struct {
    const ty_task *task;
    const variant *variant;
    int operand_count; /* alpha and beta follow */
    ty_text members, inputs, outputs, body;
} printer;

static const char *number_field(ty_dtype type)
{
    return type == TY_FLOAT32 ? "single" : type == TY_FLOAT64 ? "real" : "integer";
}

/* `value` is the type of an output's values, and NULL for an input. */
static void declare(printer *p, const ty_operand *x, const char *value, bool summed)
{
    const operand_class *class = &p->variant->operand[x - p->task->operand];
    int number = ty_operand_number(p->task, x);
    if (x->kind != TY_MEMORY)
        return;
    ty_append(&p->members, "  %s<Operand<%d, %s, %d, %d, %d, %d>%s%s> x%d;\n", value ? "Out" : "In", number,
              class->dtype ? ty_type_text(x->dtype) : "Bit", class->lanes, class->down, class->early, summed,
              value ? ", " : "", value ? value : "", number);
    ty_append(value ? &p->outputs : &p->inputs, " f(x%d);", number);
}

static void print_load(printer *p, const ty_operand *x, ty_dtype type)
{
    int number = ty_operand_number(p->task, x);
    if (x->kind == TY_NUMBER)
        ty_append(&p->body, "all[%d].number.%s", number, number_field(type));
    else if (x->kind == TY_POSITION)
        ty_append(&p->body, "(%s)position_at(all[%d], row, column)", ty_type_text(type), number);
    else
        ty_append(&p->body, "x%d.template as<%s>(e)", number, ty_type_text(type));
}

/* The logistic function is at the heart of most activations. Half precision needs no care for its extremes.
 */
static bool print_logistic(ty_text *text, const ty_program *program, int value)
{
    int found[TY_MOST_MATCHED];
    if (ty_matches(program, value, "x", "sigmoid(x)", found))
        ty_append(text, "fast_sigmoid(v%d)", found[0]);
    else if (ty_matches(program, value, "x", "sigmoid(-x)", found))
        ty_append(text, "fast_sigmoid(-v%d)", found[0]);
    else if (ty_matches(program, value, "x top", "top / (1 + exp(x))", found))
        ty_append(text, "v%d * fast_sigmoid(-v%d)", found[1], found[0]);
    else
        return false;
    return true;
}

static void print_operation(ty_text *text, const ty_program *program, int value, const ty_trait *trait)
{
    const ty_instruction *at = &program->code[value];
    int opcode = at->opcode;
    if (trait->fast && opcode == TY_DIV && print_logistic(text, program, value))
        return;
    if (opcode == TY_CONVERT || opcode == TY_NARROW)
        ty_append(text, "%s<%s>", ty_opcode_name(opcode),
                  ty_type_text(opcode == TY_NARROW ? at->index : at->type));
    else if (trait->fast && (opcode == TY_EXP || opcode == TY_DIV || opcode == TY_ERFC))
        ty_append(text, "fast_%s", ty_opcode_name(opcode));
    else
        ty_append(text, "%s_%s", trait->rounded && opcode == TY_MUL ? "rounded" : "op",
                  ty_opcode_name(opcode));
    const int operands[] = {at->a, at->b, at->c};
    for (int k = 0; k < 3 && operands[k] >= 0; k++)
        ty_append(text, "%sv%d", k ? ", " : "(", operands[k]);
    ty_append(text, ")");
}

/* The program's first `products` inputs are those. A prologue's one output is the matmul's a. */
static void print_program(printer *p, const ty_program *program, int products, const ty_operand *inputs,
                          const ty_operand *outputs)
{
    ty_schedule schedule = {program, .width = 1};
    ty_trait trait[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < ty_operand_count(program); i++) {
        const ty_operand *x = i < products               ? &p->task->operand[TY_MATMUL_A]
                              : i < program->input_count ? &inputs[i - products]
                                                         : &outputs[i - program->input_count];
        schedule.operand[i] = (ty_operand_class){TY_MEMORY, (uint8_t)x->dtype, .moves = 1};
        if (i >= products && i < program->input_count)
            declare(p, x, NULL, false);
    }
    ty_find_traits(&schedule, trait);
    for (int i = 0, total = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        const char *type = ty_type_text(at->type);
        if (ty_is_write(at->opcode) && !products) {
            ty_append(&p->body, "    return convert<float>(v%d);\n", at->a);
        } else if (ty_is_write(at->opcode)) {
            bool summed = at->opcode == TY_STORE_SUM; /* its terms need not be rounded */
            declare(p, &outputs[at->index], type, summed);
            ty_append(&p->body, "    x%d.set(e, v%d);\n", ty_operand_number(p->task, &outputs[at->index]),
                      summed && program->code[at->a].opcode == TY_NARROW ? program->code[at->a].a : at->a);
        } else if (ty_is_reduction(at->opcode)) {
            const char *name = (const char *[]){"Sum", "Product", "Max", "Min"}[at->opcode - TY_REDUCE_SUM];
            ty_append(&p->outputs, " f(%s{}, %d, %d);", name, total, at->stage - 1);
            ty_append(&p->body, "    float v%d = given[%d];\n", i, total);
            ty_append(&p->body, "    if (STAGE == %d) given[%d] = %s::combine(v%d, v%d);\n", at->stage - 1,
                      total++, name, i, at->a);
        } else {
            ty_append(&p->body, "    %s v%d = ", type, i);
            ty_value constant =
                at->type == TY_INT64 ? ty_integer_value(at->integer) : ty_real_value(at->real);
            if (at->opcode == TY_CONSTANT)
                ty_append(&p->body, "%s", ty_literal(at->type, constant).text);
            else if (at->opcode == TY_LOAD && at->index < products)
                ty_append(&p->body, "given[%d]", at->index);
            else if (at->opcode == TY_LOAD)
                print_load(p, &inputs[at->index - products], at->type);
            else
                print_operation(&p->body, program, i, &trait[i]);
            ty_append(&p->body, ";\n");
        }
    }
}

/* alpha, the bias, the addend and `out`, which come before the epilogue's own program. */
static void print_linear_part(printer *p, ty_dtype type)
{
    const ty_task *task = p->task;
    ty_append(&p->body, "  template <class Real> DEVICE void begin(Operands all, Real *given, int e) {\n");
    if (p->variant->scales)
        ty_append(&p->body, "    given[0] *= all[%d].number.%s;\n", p->operand_count, number_field(type));
    for (int name = TY_MATMUL_BIAS; name <= TY_MATMUL_ADDEND; name++) {
        if (!ty_matmul_has(task, name))
            continue;
        declare(p, &task->operand[name], NULL, false);
        ty_append(&p->body, "    given[0] += ");
        if (name == TY_MATMUL_ADDEND && p->variant->scales)
            ty_append(&p->body, "all[%d].number.%s * ", p->operand_count + 1, number_field(type));
        print_load(p, &task->operand[name], type);
        ty_append(&p->body, ";\n");
    }
    const ty_operand *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    int number = ty_operand_number(task, out);
    declare(p, out, ty_type_text(type), false);
    if (out->kind != TY_ABSENT)
        ty_append(&p->body, "    x%d.set(e, given[0]);\n", number);
    ty_append(&p->body, "  }\n  template <class Real> DEVICE void run(Operands all, Real " PLACE ") {\n");
    if (out->kind != TY_ABSENT)
        ty_append(&p->body, "    given[0] = x%d.rounded(e);\n", number);
}

/* Gives the text, and leaves it empty for the next program. */
static const char *take(ty_text *text)
{
    const char *taken = text->length ? text->data : "";
    text->length = 0;
    return taken;
}

static void print_struct(printer *p, ty_text *text, const char *head, const char *second_list)
{
    ty_append(text, "%s {\n%s", head, take(&p->members));
    ty_append(text, "  template <class F> DEVICE void each_input(F f) {%s }\n", take(&p->inputs));
    ty_append(text, "  template <class F> %s(F f) {%s }\n", second_list, take(&p->outputs));
    ty_append(text, "%s  }\n};\n", take(&p->body));
}

static ty_cuda_kernel *generate(const ty_task *task, const variant *v, int operand_count)
{
    printer p = {task, v, operand_count};
    ty_text text = {0};
    ty_append(&text, "#define TY_PROGRAM_OPERANDS %d\n#define PRODUCTS %d\n#define HAS_PROLOGUE %d\n",
              operand_count + 2 * v->scales, v->products, v->prologue != NULL);
    ty_append(&text, "#include \"programs.cuh\"\n");
    if (v->prologue) {
        int totals = 0;
        for (int i = 0; i < v->prologue->count; i++)
            totals += ty_is_reduction(v->prologue->code[i].opcode);
        ty_append(&text, "constexpr int STAGES = %d, TOTALS = %d;\n", v->prologue->stages, TY_MAX(totals, 1));
        ty_append(&p.body, "  template <int STAGE> DEVICE float run(Operands all, float " PLACE ") {\n");
        print_program(&p, v->prologue, 0, ty_matmul_operands(task, TY_PROLOGUE_INPUTS).at, task->operand);
        print_struct(&p, &text, "template <template <class> class In> struct Prologue",
                     "static DEVICE void each_reduction");
    }
    print_linear_part(&p, ty_math_dtype(task->operand[TY_MATMUL_A].dtype));
    if (v->epilogue)
        print_program(&p, v->epilogue, v->products, ty_matmul_operands(task, TY_EPILOGUE_INPUTS).at,
                      ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS).at);
    print_struct(&p, &text,
                 "template <template <class> class In, template <class, class> class Out> struct Epilogue",
                 "DEVICE void each_output");
    ty_cuda_kernel *kernel =
        ty_failure() ? NULL : ty_cuda_specialise(task->device, v->source, v->defines, v->threads, text.data);
    free(text.data), free(p.members.data), free(p.inputs.data), free(p.outputs.data), free(p.body.data);
    return kernel;
}

ty_status ty_launch_matmul(const ty_task *matmul, ty_execution *execution, const ty_cuda_source *source,
                           const int64_t *defines, const ty_cuda_grid *grid, const void *arguments,
                           ty_program_operand *operands)
{
    static ty_table variants = TY_TABLE_INIT;
    const ty_matmul_parameters *how = &matmul->as.matmul;
    int total = matmul->input_count + matmul->output_count, count = 0;
    variant v = {source,
                 how->prologue,
                 how->epilogue,
                 .device = matmul->device->slot,
                 grid->threads,
                 ty_product_count(matmul),
                 how->alpha != 1 || (ty_matmul_has(matmul, TY_MATMUL_ADDEND) && how->beta != 1),
                 ty_matmul_operand(matmul, TY_MATMUL_OUT)->dtype};
    memcpy(v.defines, defines, (size_t)ty_cuda_define_count(source) * sizeof *defines);
    for (int i = 0; i < total; i++) {
        const ty_operand *x = &matmul->operand[i];
        v.operand[i] = class_of(matmul, i, execution->replayed);
        if (i != TY_MATMUL_A && x->kind != TY_ABSENT)
            operands[ty_operand_number(matmul, x)] = argument_for(matmul, x), count++;
    }
    operands[count] = (ty_program_operand){.number = {how->alpha, 0, (float)how->alpha}};
    operands[count + 1] = (ty_program_operand){.number = {how->beta, 0, (float)how->beta}};
    size_t length = offsetof(variant, operand) + (size_t)total * sizeof *v.operand;
    ty_cuda_kernel *kernel = ty_table_get(&variants, &v, length);
    if (!kernel) {
        kernel = generate(matmul, &v, count);
        if (!kernel || !ty_table_put(&variants, &v, length, kernel))
            return ty_failure();
    }
    return ty_cuda_launch_kernel(execution, kernel, grid, arguments);
}

int ty_instructions_for(const ty_program *program)
{
    enum { LIBRARY_CALL = 100 };
    static const uint8_t known[] = {
        [TY_DIV] = 4,   [TY_SQRT] = 8, [TY_RSQRT] = 4, [TY_EXP] = 2,    [TY_LOG] = 20,
        [TY_TANH] = 16, [TY_ERF] = 24, [TY_ERFC] = 14, [TY_RANDOM] = 48};
    int count = 0;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        bool is_small_power = at->opcode == TY_POW && program->code[at->b].opcode == TY_CONSTANT &&
                              (program->code[at->b].real == 2 || program->code[at->b].real == 3);
        bool is_call = at->type == TY_FLOAT64 || (at->opcode == TY_DIV && at->type == TY_INT64);
        if (!is_call && at->opcode < TY_COUNT(known) && known[at->opcode])
            count += known[at->opcode];
        else if (is_call || at->opcode == TY_FMOD || (at->opcode == TY_POW && !is_small_power) ||
                 (at->opcode >= TY_SQRT && at->opcode <= TY_LGAMMA))
            count += LIBRARY_CALL;
        else
            count += at->opcode != TY_CONSTANT && at->opcode != TY_NEG;
    }
    return count;
}
