/* Lines, literals and arguments of generated kernels. */
#include "cuda/launch.h"
#include "cuda/loop/generator.h"

#include "cuda/kernels/divisor.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ty_printer *ty_new_printer(const ty_kernel_plan *plan, bool baked, ty_arguments *arguments)
{
    ty_printer *printer = ty_calloc(1, sizeof *printer);
    if (printer) {
        printer->baked = baked;
        printer->arguments = arguments;
        printer->depth = 1;
        arguments->count = 0;
        ty_use_plan(printer, plan);
    }
    return printer;
}

void ty_free_printer(ty_printer *printer)
{
    free(printer->text.data);
    free(printer);
}

void ty_use_plan(ty_printer *printer, const ty_kernel_plan *plan)
{
    printer->plan = plan;
    printer->schedule = &plan->schedule;
    printer->code = plan->schedule.program->code;
    printer->count = plan->schedule.program->count;
    printer->ragged = true;
    ty_find_traits(&plan->schedule, printer->trait);
}

void ty_print(ty_printer *printer, const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    printer->depth -= line[0] == '}';
    ty_append(&printer->text, "%*s%s\n", 2 * printer->depth, "", line);
    printer->depth += line[strlen(line) - 1] == '{';
}

const char *ty_type_text(ty_dtype dtype)
{
    static const char *const names[TY_DTYPE_COUNT] = {
        [TY_NO_DTYPE] = "void",     [TY_BOOL] = "bool",     [TY_UINT8] = "uint8_t", [TY_INT8] = "int8_t",
        [TY_INT16] = "int16_t",     [TY_INT32] = "int32_t", [TY_INT64] = "int64_t", [TY_FLOAT16] = "float16",
        [TY_BFLOAT16] = "bfloat16", [TY_FLOAT32] = "float", [TY_FLOAT64] = "double"};
    return names[dtype];
}

/* ---- Numbers ---- */

static uint64_t bits_of(ty_dtype type, ty_value number)
{
    uint64_t bits = 0;
    double real = ty_as_real(number);
    float single = number.kind == TY_REAL ? (float)number.real : (float)number.integer;
    if (type == TY_FLOAT32)
        memcpy(&bits, &single, sizeof single);
    else if (type == TY_FLOAT64)
        memcpy(&bits, &real, sizeof real);
    else
        bits = (uint64_t)(number.kind == TY_REAL ? ty_real_to_integer(number.real) : number.integer);
    return bits;
}

/* As bits: exact, and free of the locale. */
ty_phrase ty_literal(ty_dtype type, ty_value number)
{
    ty_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%s(0x%" PRIx64 "U)",
             type == TY_FLOAT32   ? "__uint_as_float"
             : type == TY_FLOAT64 ? "__longlong_as_double"
                                  : "int64_t",
             bits_of(type, number));
    return phrase;
}

static ty_value number_of(const ty_operand *operand)
{
    return ty_is_float(operand->dtype) ? ty_real_value(operand->real) : ty_integer_value(operand->integer);
}

/* ---- Arguments ---- */

/* The multiplier and shift that kernels/loops.cuh divides with. */
static uint64_t divisor_word(int64_t size)
{
    ty_divisor divisor = ty_make_divisor(TY_MAX(size, 1));
    return divisor.multiplier | (uint64_t)divisor.shift << 32;
}

static uint64_t word_of(ty_kernel_argument argument, const ty_kernel_plan *plan,
                        const ty_split_memory *memory)
{
    const ty_operand *operand = &plan->task->operand[argument.operand];
    switch (argument.kind) {
    case TY_ARGUMENT_DATA: return (uintptr_t)ty_operand_data(operand);
    case TY_ARGUMENT_FAULTS: return (uintptr_t)ty_gpu_of(plan->task->device)->faults;
    case TY_ARGUMENT_COUNTERS: return (uintptr_t)memory->counters;
    case TY_ARGUMENT_PARTIAL: return (uintptr_t)memory->partial;
    case TY_ARGUMENT_CARRIED: return (uintptr_t)memory->carried;
    case TY_ARGUMENT_NUMBER: return bits_of(argument.detail, number_of(operand));
    case TY_ARGUMENT_FIRST: return (uint64_t)operand->offset;
    case TY_ARGUMENT_STRIDE: return (uint64_t)operand->stride[plan->dim[argument.detail]];
    case TY_ARGUMENT_SIZE: return (uint64_t)plan->size[argument.detail];
    case TY_ARGUMENT_DIVISOR: return divisor_word(plan->size[argument.detail]);
    case TY_ARGUMENT_GROUPS: return (uint64_t)plan->groups;
    default: return (uint64_t)plan->slots;
    }
}

void ty_pack_arguments(const ty_arguments *arguments, const ty_kernel_plan *plan,
                       const ty_split_memory *memory, uint64_t *words)
{
    for (int i = 0; i < arguments->count; i++)
        words[i] = word_of(arguments->item[i], plan, memory);
}

ty_phrase ty_argument_text(ty_printer *printer, ty_argument_kind kind, int operand, int detail)
{
    ty_kernel_argument wanted = {(uint8_t)kind, (uint8_t)operand, (uint8_t)detail};
    ty_arguments *arguments = printer->arguments;
    ty_phrase phrase;
    if (printer->baked && kind == TY_ARGUMENT_NUMBER)
        return ty_literal(detail, number_of(&printer->plan->task->operand[operand]));
    if (printer->baked && kind > TY_ARGUMENT_NUMBER) {
        snprintf(phrase.text, sizeof phrase.text, "index_t(%" PRId64 ")",
                 (int64_t)word_of(wanted, printer->plan, &(ty_split_memory){0}));
        return phrase;
    }
    int at = 0;
    while (at < arguments->count && memcmp(&arguments->item[at], &wanted, sizeof wanted) != 0)
        at++;
    arguments->item[at] = wanted;
    arguments->count += at == arguments->count;
    snprintf(phrase.text, sizeof phrase.text, "a.w%d", at);
    return phrase;
}

static void declare_argument(ty_text *text, const ty_schedule *schedule, ty_kernel_argument argument, int at)
{
    const char *type = "index_t";
    switch (argument.kind) {
    case TY_ARGUMENT_DATA: type = ty_type_text(schedule->operand[argument.operand].dtype); break;
    case TY_ARGUMENT_COUNTERS: type = "unsigned"; break;
    case TY_ARGUMENT_FAULTS:
    case TY_ARGUMENT_PARTIAL:
    case TY_ARGUMENT_CARRIED: type = "char"; break;
    case TY_ARGUMENT_NUMBER: type = ty_type_text(argument.detail); break;
    case TY_ARGUMENT_DIVISOR: type = "divisor"; break;
    default: break;
    }
    ty_append(text, "  alignas(8) %s %sw%d;\n", type, argument.kind < TY_ARGUMENT_FIRST ? "*" : "", at);
}

/* ---- Kernels ---- */

ty_cuda_kernel *ty_finish_kernel(ty_printer *printer, const char *fields)
{
    const ty_schedule *schedule = printer->schedule;
    const ty_task *task = printer->plan->task;
    char name[48];
    snprintf(name, sizeof name, "loop_%s", task->name ? task->name : "");
    for (char *at = name; *at; at++)
        *at = isascii(*at) && isalnum((unsigned char)*at) ? *at : '_';

    ty_text source = {0};
    ty_append(&source, "#define BLOCKS_PER_MULTIPROCESSOR %d\n", schedule->residents);
    ty_append(&source, "typedef %s index_t;\n", schedule->long_index ? "int64_t" : "int");
    ty_append(&source, "#include \"loops.cuh\"\n\nstruct Arguments {\n");
    for (int i = 0; i < printer->arguments->count; i++)
        declare_argument(&source, schedule, printer->arguments->item[i], i);
    ty_append(&source, "%s};\n\nDEVICE void %s(const Arguments &a)\n{\n%s}\n", fields, name,
              printer->text.length ? printer->text.data : "");
    ty_cuda_kernel *kernel =
        ty_failure() ? NULL : ty_cuda_kernel_from(task->device, source.data, name, schedule->threads);
    free(source.data);
    printer->text.length = 0;
    printer->held = 0;
    return kernel;
}
