#include "backend/user_kernel.h"

#include "backend/observer.h"
#include "base/hash.h"
#include "cuda/compiler.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SHAPE_NUMBERS 7 /* those of a ty_launch_shape, which follow the arguments among a task's inputs */

typedef struct {
    ty_user_kernel shown;
    CUfunction code;
    int most_threads, most_shared_bytes;
    char name[100];
} kernel;

/* ---- Building ---- */

static ty_status read_signature(kernel *k, CUmodule module)
{
    CUdeviceptr address;
    size_t bytes;
    TY_TRY(TY_CU(cuModuleGetGlobal_v2, &address, &bytes, module, "tycho_signature"));
    if (bytes > sizeof k->shown.parameter)
        return ty_fail(TY_ERR_UNSUPPORTED, "%s has more than %d parameters", k->name,
                       TY_MAX_KERNEL_PARAMETERS);
    CUstream stream = ty_current_stream(k->shown.device)->handle;
    TY_TRY(TY_CU(cuMemcpyAsync, ty_cuda_address(k->shown.parameter), address, bytes, stream));
    TY_TRY(TY_CU(cuStreamSynchronize, stream));
    k->shown.count = (int)(bytes / sizeof(ty_kernel_parameter)) - 1;
    for (int i = 0; i < k->shown.count; i++)
        if (!k->shown.parameter[i].access && strchr("?hB", k->shown.parameter[i].kind))
            return ty_fail(TY_ERR_UNSUPPORTED,
                           "parameter %d of %s must be a pointer, a bool, an integer, a float or a double",
                           i + 1, k->name);
    return TY_OK;
}

static ty_status build(kernel *k, const ty_cuda_request *request)
{
    CUmodule module;
    TY_TRY(ty_cuda_enter(k->shown.device));
    TY_TRY(ty_cuda_build(k->shown.device, request, &module, &k->code));
    int fixed_bytes = 0;
    if (read_signature(k, module) ||
        TY_CU(cuFuncGetAttribute, &k->most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, k->code) ||
        TY_CU(cuFuncGetAttribute, &fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, k->code)) {
        ty_cu.cuModuleUnload(module);
        return ty_failure();
    }
    k->most_shared_bytes = ty_gpu_of(k->shown.device)->shared_bytes - fixed_bytes;
    return TY_CU(cuFuncSetAttribute, k->code, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 k->most_shared_bytes);
}

/* Whether the code may depend on the user's own files, whose changes no cache would notice. */
static bool reads_own_files(const char *source, const char *const *options, int count)
{
    for (int i = 0; i < count; i++)
        if (strncmp(options[i], "-I", 2) == 0 || strstr(options[i], "-include"))
            return true;
    for (const char *at = source; (at = strstr(at, "include")); at++) {
        const char *file = at + 7 + strspn(at + 7, " \t");
        if (*file == '"' || strncmp(file, "</", 2) == 0)
            return true;
    }
    return false;
}

ty_user_kernel *ty_cuda_user_kernel(ty_device *device, const char *source, const char *name,
                                    const char *const *options, int option_count)
{
    static ty_table kernels = TY_TABLE_INIT;
    ty_text text = {0};
    ty_append(&text, "%s\n\n#define TYCHO_KERNEL %s\n#line 1 \"the kernel's name\"\n", source, name);
    ty_append(&text, "typedef decltype(&TYCHO_KERNEL) tycho_type;\n#line 1 \"signature.cuh\"\n%s",
              ty_cuda_file("signature.cuh"));
    for (int i = 0; i < option_count; i++)
        ty_append(&text, "// %" PRIx64 "\n", ty_hash(options[i], strlen(options[i]), 0));
    ty_append(&text, "%c%d", 0, device->slot); /* the source ends, and the key goes on */
    bool is_volatile = reads_own_files(source, options, option_count);
    kernel *k = ty_failure() || is_volatile ? NULL : ty_table_get(&kernels, text.data, text.length);
    kernel *fresh = k || ty_failure() ? NULL : ty_calloc(1, sizeof *fresh);
    if (fresh) {
        fresh->shown.device = device;
        snprintf(fresh->name, sizeof fresh->name, "%s", name);
        if (!build(fresh, &(ty_cuda_request){text.data, name, true, is_volatile, options, option_count}))
            k = is_volatile ? fresh : ty_table_put(&kernels, text.data, text.length, fresh);
    }
    if (k != fresh)
        free(fresh);
    free(text.data);
    return k ? &k->shown : NULL;
}

/* ---- Launching ---- */

typedef union {
    void *address;
    double as_double;
    float as_float;
    int64_t integer; /* a narrower one is its first bytes */
} slot;

static ty_status launch(const void *given_task, void *given_execution)
{
    const ty_task *task = given_task;
    ty_execution *execution = given_execution;
    const kernel *k = task->as.external.context;
    slot slots[TY_MAX_KERNEL_PARAMETERS];
    void *pointers[TY_MAX_KERNEL_PARAMETERS];
    for (int i = 0; i < k->shown.count; i++) {
        const ty_kernel_parameter *parameter = &k->shown.parameter[i];
        const ty_operand *argument = &task->operand[i];
        pointers[i] = &slots[i];
        if (parameter->access)
            slots[i].address = ty_operand_data(argument);
        else if (parameter->kind == 'f' && parameter->bytes == 4)
            slots[i].as_float = (float)argument->real;
        else
            slots[i].integer = argument->integer;
        if (parameter->access && (uintptr_t)slots[i].address % (uintptr_t)parameter->bytes)
            return ty_fail(TY_ERR_ARGUMENT,
                           "argument %d of %s must start at a multiple of %d bytes; clone() it", i + 1,
                           k->name, parameter->bytes);
    }
    if (execution->warm_up)
        return TY_OK;
    unsigned shape[SHAPE_NUMBERS];
    for (int i = 0; i < SHAPE_NUMBERS; i++)
        shape[i] = (unsigned)task->operand[k->shown.count + i].integer;
    CUlaunchConfig config = {shape[0], shape[1], shape[2], shape[3],
                             shape[4], shape[5], shape[6], ty_cuda_stream(execution)};
    TY_TRY(ty_cuda_enter(execution->device));
    TY_TRY(ty_observe_launch(execution));
    return TY_CU(cuLaunchKernelEx, &config, k->code, pointers, NULL);
}

static ty_status check_shape(const kernel *k, const ty_launch_shape *shape)
{
    const int64_t *blocks = shape->blocks, *threads = shape->threads;
    if (blocks[0] > INT32_MAX || blocks[1] > UINT16_MAX || blocks[2] > UINT16_MAX)
        return ty_fail(TY_ERR_ARGUMENT, "the grid %s is larger than [%d, %d, %d]",
                       ty_format_shape(blocks, 3).text, INT32_MAX, UINT16_MAX, UINT16_MAX);
    if (threads[0] > 1024 || threads[1] > 1024 || threads[2] > 64 || ty_product(threads, 3) > k->most_threads)
        return ty_fail(TY_ERR_ARGUMENT,
                       "the block %s is too large: this kernel can have %d threads, and 64 along z",
                       ty_format_shape(threads, 3).text, k->most_threads);
    if (shape->shared_bytes > k->most_shared_bytes)
        return ty_fail(TY_ERR_ARGUMENT, "shared_mem is %" PRId64 " bytes, but this kernel can have %d",
                       shape->shared_bytes, k->most_shared_bytes);
    return TY_OK;
}

/* All that it may write is an input too, since it need not write every element. */
ty_status ty_cuda_run_user_kernel(ty_user_kernel *shown, const ty_launch_shape *shape,
                                  const ty_operand *arguments)
{
    kernel *k = (kernel *)shown;
    TY_TRY(check_shape(k, shape));
    ty_task task = {.kernel = TY_KERNEL_EXTERNAL,
                    .device = shown->device,
                    .name = k->name,
                    .input_count = shown->count + SHAPE_NUMBERS,
                    .operand = ty_pool_calloc(2 * (size_t)shown->count + SHAPE_NUMBERS, sizeof(ty_operand)),
                    .as.external = {launch, k}};
    if (!task.operand || ty_product(shape->blocks, 3) == 0)
        return ty_failure();
    int64_t numbers[SHAPE_NUMBERS];
    memcpy(numbers, shape, sizeof numbers);
    for (int i = 0; i < SHAPE_NUMBERS; i++)
        task.operand[shown->count + i] =
            (ty_operand){.dtype = TY_INT64, .kind = TY_NUMBER, .integer = numbers[i]};
    for (int i = 0; i < shown->count; i++) {
        task.operand[i] = arguments[i];
        if (shown->parameter[i].access == 'w' && arguments[i].kind == TY_MEMORY)
            task.operand[task.input_count + task.output_count++] = arguments[i];
    }
    return ty_run(&task);
}
