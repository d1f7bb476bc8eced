/* Tracing for export: a function runs with no kernels, and Lua hears of each operator that it calls. */
#include "binding.h"

#include "dispatch/table.h"

#include <string.h>

typedef struct {
    ty_recorder recorder;
    tyl_callback *listener;
    int depth; /* of operators within operators */
} tracer;

typedef struct {
    const ty_entry *entry;
    const ty_value *arg;
    ty_value result;
} traced_call;

static void push_word(lua_State *L, const char *words, int64_t number)
{
    for (; number > 0; number--)
        words = strchr(words, '|') + 1;
    lua_pushlstring(L, words, strcspn(words, "| "));
}

static void push_value(lua_State *L, ty_value value)
{
    switch (value.kind) {
    case TY_TENSOR: tyl_push_tensor(L, value.tensor); break;
    case TY_BOOLEAN:
    case TY_INTEGER:
    case TY_REAL: tyl_push_number(L, value); break;
    case TY_TEXT: lua_pushstring(L, value.text); break;
    case TY_DTYPE: lua_pushstring(L, ty_dtype_name(value.dtype)); break;
    case TY_INTEGERS:
    case TY_REALS:
    case TY_TENSORS:
        lua_createtable(L, value.count, 0);
        for (int i = 0; i < value.count; i++) {
            push_value(L, value.kind == TY_TENSORS ? ty_tensor_value(value.tensors[i])
                          : value.kind == TY_REALS ? ty_real_value(value.reals[i])
                                                   : ty_integer_value(value.integers[i]));
            lua_rawseti(L, -2, i + 1);
        }
        break;
    default: lua_pushnil(L);
    }
}

/* Calls listener(name, arguments by name, result). Dimensions and positions count from 0. */
static int tell_listener(lua_State *L)
{
    const traced_call *call = lua_touserdata(L, 2);
    lua_settop(L, 1);
    lua_pushstring(L, call->entry->name);
    lua_newtable(L);
    for (int i = 0; i < call->entry->count; i++) {
        const ty_parameter *parameter = &call->entry->parameter[i];
        if (parameter->type == TY_TAKES_WORD && call->arg[i].kind != TY_NONE)
            push_word(L, parameter->words, call->arg[i].integer);
        else
            push_value(L, call->arg[i]);
        lua_setfield(L, -2, parameter->name);
    }
    push_value(L, call->result);
    lua_call(L, 3, 0);
    return 0;
}

static ty_value around_operator(ty_recorder *recorder, ty_entry *entry, ty_value *arg, ty_operator_run run)
{
    tracer *self = (tracer *)recorder;
    ty_value given[TY_MAX_ARGS]; /* running may cast and move them */
    memcpy(given, arg, (size_t)entry->count * sizeof *arg);
    self->depth++;
    ty_value result = run(ty_this_thread(), entry, arg);
    if (--self->depth == 0)
        tyl_call_back(self->listener, tell_listener, &(traced_call){entry, given, result});
    return result;
}

/* The one task outside an operator is ty.tensor's copy of its numbers, which the trace needs. */
static ty_status record(ty_recorder *recorder, const ty_task *task)
{
    if (((tracer *)recorder)->depth > 0)
        return TY_OK;
    const ty_operand *operand = task->operand;
    bool is_copy = task->input_count == 1 && task->output_count == 1 && operand[0].kind == TY_MEMORY;
    if (!is_copy || !operand[0].storage->data || operand[1].storage->data)
        return ty_fail(TY_ERR_UNSUPPORTED,
                       "only operators can be traced, and not gradients or image transforms");
    TY_TRY(ty_storage_allocate(operand[1].storage));
    return ty_execute(task,
                      &(ty_execution){.device = task->device, .stream = ty_current_stream(task->device)});
}

static ty_tensor *random_state(ty_recorder *recorder, ty_generator *generator, ty_device *device,
                               uint64_t *drawn)
{
    (void)recorder, (void)generator;
    *drawn = 0;
    return ty_empty(device, TY_INT64, NULL, 0);
}

static void ignore_gradient(ty_recorder *recorder, ty_tensor *x, bool replaced)
{
    (void)recorder, (void)x, (void)replaced;
}

static void ignore_tensor(ty_recorder *recorder, ty_tensor *x)
{
    (void)recorder, (void)x;
}

/* trace_operators(listener, body) */
static int trace_operators(lua_State *L)
{
    luaL_checktype(L, 1, LUA_TFUNCTION);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    lua_settop(L, 2);
    ty_thread *thread = ty_this_thread();
    if (thread->recorder)
        return tyl_error(L, "cannot trace a model inside a compiled function or another trace");
    tracer self = {{.record = record,
                    .random_state = random_state,
                    .grad_used = ignore_gradient,
                    .tensor_used = ignore_tensor,
                    .around_operator = around_operator},
                   tyl_new_callback(L, 1)};
    ty_generator generator = thread->generator;
    thread->recorder = &self.recorder;
    int failed = lua_pcall(L, 0, 0, 0);
    thread->recorder = NULL;
    thread->generator = generator;
    tyl_release_callback(self.listener);
    return failed ? lua_error(L) : 0;
}

/* What tells a tensor from all others that are alive; its storage's number; and whether it has values. */
static int tensor_identity(lua_State *L)
{
    const ty_tensor *x = tyl_check_tensor(L, 1);
    lua_pushnumber(L, (lua_Number)(uintptr_t)x);
    lua_pushnumber(L, x->storage ? (lua_Number)x->storage->id : 0);
    lua_pushboolean(L, x->storage && x->storage->data);
    return 3;
}

void tyl_open_tracing(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"trace_operators", trace_operators},
                                       {"tensor_identity", tensor_identity},
                                       {NULL, NULL}});
}
