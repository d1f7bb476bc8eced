/* A user's CUDA kernels, and their arguments. tycho/cuda.lua checks the options. */
#include "binding.h"

#include "backend/user_kernel.h"

#include <stdio.h>
#include <string.h>

/* compile_kernel(device, source, name, list of options) gives the kernel, and its number of parameters. */
static int compile_kernel(lua_State *L)
{
    ty_device *device = tyl_check_device(L, 1, ty_cpu());
    const char *source = luaL_checkstring(L, 2), *name = luaL_checkstring(L, 3);
    int count = tyl_check_list(L, 4, "options");
    luaL_argcheck(L, !ty_is_cpu(device), 1, "not a GPU");
    const char **options = lua_newuserdata(L, (size_t)count * sizeof *options);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, 4, i + 1);
        luaL_checktype(L, -1, LUA_TSTRING);
        options[i] = lua_tostring(L, -1);
        lua_pop(L, 1);
    }
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = "ty.cuda.kernel";
    ty_user_kernel *kernel = ty_cuda_user_kernel(device, source, name, options, count);
    tyl_leave(L, &call);
    lua_pushlightuserdata(L, kernel);
    lua_pushinteger(L, kernel->count);
    return 2;
}

/* The dtype that a pointer takes, or TY_NO_DTYPE for any. Only uint8 is unsigned, so wider ones are signed.
 */
static ty_dtype dtype_for(const ty_kernel_parameter *parameter)
{
    static const ty_dtype integers[] = {[1] = TY_INT8, [2] = TY_INT16, [4] = TY_INT32, [8] = TY_INT64};
    switch (parameter->kind) {
    case 'b': return TY_BOOL;
    case 'i': return integers[parameter->bytes];
    case 'u': return parameter->bytes == 1 ? TY_UINT8 : integers[parameter->bytes];
    case 'h': return TY_FLOAT16;
    case 'B': return TY_BFLOAT16;
    case 'f': return parameter->bytes == 4 ? TY_FLOAT32 : TY_FLOAT64;
    default: return TY_NO_DTYPE;
    }
}

static ty_status check_tensor(const ty_kernel_parameter *parameter, int number, ty_tensor *x)
{
    ty_dtype dtype = dtype_for(parameter);
    if (dtype && x->dtype != dtype)
        return ty_fail(TY_ERR_DTYPE, "argument %d must be a %s tensor, not %s", number, ty_dtype_name(dtype),
                       ty_describe(x).text);
    if (!ty_is_contiguous(&x->view))
        return ty_fail(TY_ERR_ARGUMENT, "argument %d, %s, is not row-major; call :contiguous() on it", number,
                       ty_describe(x).text);
    if (ty_needs_grad(x))
        return ty_fail(
            TY_ERR_GRADIENT,
            "argument %d requires a gradient, which a kernel does not have; call it in the forward "
            "of a ty.custom_op, or in ty.no_grad",
            number);
    ty_recorder *recorder = ty_this_thread()->recorder;
    if (recorder)
        recorder->tensor_used(recorder, x);
    TY_TRY(x->is_copied_view ? ty_require_current(x) : TY_OK);
    return parameter->access == 'w' ? ty_require_writable(x) : TY_OK;
}

static bool fits(const ty_kernel_parameter *parameter, ty_value value)
{
    int bits = 8 * parameter->bytes;
    if (parameter->kind == 'b' || value.kind == TY_BOOLEAN)
        return parameter->kind == 'b' && value.kind == TY_BOOLEAN;
    if (parameter->kind == 'f' || value.kind != TY_INTEGER)
        return parameter->kind == 'f' && (value.kind == TY_INTEGER || value.kind == TY_REAL);
    if (parameter->kind == 'u')
        return value.integer >= 0 && (bits == 64 || value.integer >> bits == 0);
    return value.integer >> (bits - 1) == 0 || value.integer >> (bits - 1) == -1;
}

static ty_status refuse_value(const ty_kernel_parameter *parameter, int number, ty_value value,
                              const char *type)
{
    ty_phrase wanted, got;
    if (parameter->access || strchr("bf", parameter->kind))
        snprintf(wanted.text, sizeof wanted.text, "%s",
                 parameter->access        ? "a tensor or nil"
                 : parameter->kind == 'b' ? "a boolean"
                                          : "a number");
    else
        snprintf(wanted.text, sizeof wanted.text, "%s integer of %d bits",
                 parameter->kind == 'u' ? "an unsigned" : "an", 8 * parameter->bytes);
    if (value.kind == TY_INTEGER || value.kind == TY_REAL)
        snprintf(got.text, sizeof got.text, "%.14g", ty_as_real(value));
    else
        snprintf(got.text, sizeof got.text, "%s",
                 value.kind == TY_TENSOR ? ty_describe(value.tensor).text : type);
    return ty_fail(TY_ERR_ARGUMENT, "argument %d must be %s, got %s", number, wanted.text, got.text);
}

static ty_operand operand_for(const ty_kernel_parameter *parameter, int number, ty_value value,
                              const char *type)
{
    if (parameter->access && value.kind == TY_TENSOR) {
        ty_tensor *x = value.tensor;
        check_tensor(parameter, number, x);
        return ty_operand_of(ty_is_complex(x->dtype) ? TY_OP("view_as_real", x) : x);
    }
    if (parameter->access ? strcmp(type, "nil") != 0 : !fits(parameter, value))
        refuse_value(parameter, number, value, type);
    if (parameter->access || ty_failure())
        return ty_operand_of(NULL);
    if (parameter->kind == 'f')
        return (ty_operand){.dtype = TY_FLOAT64, .kind = TY_NUMBER, .real = ty_as_real(value)};
    return (ty_operand){.dtype = TY_INT64, .kind = TY_NUMBER, .integer = value.integer};
}

/* launch_kernel(kernel, name, the seven numbers of a ty_launch_shape, arguments...) */
static int launch_kernel(lua_State *L)
{
    enum { FIRST = 10 };
    luaL_checktype(L, 1, LUA_TLIGHTUSERDATA);
    ty_user_kernel *kernel = lua_touserdata(L, 1);
    const char *name = luaL_checkstring(L, 2);
    ty_launch_shape shape = {.shared_bytes = tyl_check_whole(L, 9)};
    for (int d = 0; d < 3; d++) {
        shape.blocks[d] = tyl_check_whole(L, 3 + d);
        shape.threads[d] = tyl_check_whole(L, 6 + d);
    }
    ty_value values[TY_MAX_KERNEL_PARAMETERS] = {{0}};
    for (int i = 0; i < kernel->count; i++)
        if (tyl_to_tensor(L, FIRST + i))
            values[i] = ty_tensor_value(tyl_check_tensor(L, FIRST + i));
        else if (tyl_to_number(L, FIRST + i, &values[i]) && kernel->parameter[i].kind != 'f')
            values[i] = ty_unsigned_zero(values[i]);
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = name;
    ty_operand *arguments = ty_pool_calloc((size_t)kernel->count, sizeof *arguments);
    for (int i = 0; i < kernel->count && !ty_failure(); i++)
        arguments[i] = operand_for(&kernel->parameter[i], i + 1, values[i], luaL_typename(L, FIRST + i));
    if (!ty_failure())
        ty_cuda_run_user_kernel(kernel, &shape, arguments);
    return tyl_return(L, &call, TY_DEFAULT);
}

void tyl_open_user_kernels(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){
                        {"compile_kernel", compile_kernel}, {"launch_kernel", launch_kernel}, {NULL, NULL}});
}
