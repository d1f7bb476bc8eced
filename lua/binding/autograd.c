/* Gradients, hooks and operators written in Lua. tycho/autograd.lua checks the arguments. */
#include "state.h"

#include "autograd/recompute.h"
#include "autograd/transforms.h"

#include <stdlib.h>
#include <string.h>

/* ---- Fields ---- */

static int requires_grad(lua_State *L)
{
    lua_pushboolean(L, ty_requires_grad(tyl_check_tensor(L, 1)));
    return 1;
}

static int is_leaf(lua_State *L)
{
    lua_pushboolean(L, ty_is_leaf(tyl_check_tensor(L, 1)));
    return 1;
}

static int set_requires_grad(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = tyl_enter(L);
    ty_set_requires_grad(x, lua_toboolean(L, 2));
    tyl_leave(L, &call);
    if (x->requires_grad)
        tyl_note_handle(L, call.state, 1);
    return 0;
}

static int get_grad(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = tyl_enter(L);
    ty_tensor *grad = ty_grad_of(x);
    tyl_leave(L, &call);
    tyl_push_tensor(L, grad); /* no ty.scope frees a gradient's handle */
    return 1;
}

static int set_grad(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    ty_tensor *grad = lua_isnoneornil(L, 2) ? NULL : tyl_check_tensor(L, 2);
    tyl_call call = tyl_enter(L);
    ty_set_grad(x, grad);
    tyl_leave(L, &call);
    if (grad)
        tyl_note_handle(L, call.state, 1);
    return 0;
}

static int set_data(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    ty_tensor *data = tyl_check_tensor(L, 2);
    tyl_call call = tyl_enter(L);
    ty_set_data(x, data);
    tyl_prepare_device_for(x);
    return tyl_return(L, &call, TY_DEFAULT);
}

static int retain_grad(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = tyl_enter(L);
    ty_retain_grad(x);
    return tyl_return(L, &call, TY_DEFAULT);
}

/* backward(outputs, their gradients, inputs or nil, retain_graph, create_graph) gives the inputs' gradients.
 */
static int backward(lua_State *L)
{
    lua_settop(L, 5);
    ty_backward_request request = {.retain_graph = lua_toboolean(L, 4), .create_graph = lua_toboolean(L, 5)};
    request.outputs = tyl_check_tensors(L, 1, &request.output_count);
    request.output_grads = tyl_to_tensors(L, 2, request.output_count);
    if (!lua_isnil(L, 3)) {
        request.inputs = tyl_check_tensors(L, 3, &request.input_count);
        request.results = tyl_to_tensors(L, 3, request.input_count);
    }
    tyl_call call = tyl_enter(L);
    ty_this_thread()->operator_name = request.inputs ? "grad" : "backward";
    ty_run_backward(&request);
    if (!request.inputs)
        return tyl_return(L, &call, TY_DEFAULT);
    return tyl_return_list(L, &call, ty_tensors_value(request.results, request.input_count));
}

/* ---- Hooks ---- */

typedef struct {
    ty_hook hook;
    tyl_callback *callback;
} lua_hook;

static int call_hook(lua_State *L)
{
    ty_tensor **grad = lua_touserdata(L, 2);
    lua_settop(L, 1);
    lua_pushboolean(L, ty_this_thread()->modes.grad);
    tyl_push_tensor(L, *grad);
    lua_call(L, 2, 1);
    ty_tensor *changed = tyl_to_tensor(L, -1);
    *grad = changed ? ty_pooled_tensor(ty_retain(changed)) : NULL;
    return 0;
}

static ty_tensor *run_hook(ty_hook *hook, ty_tensor *grad)
{
    return tyl_call_back(((lua_hook *)hook)->callback, call_hook, &grad) ? NULL : grad;
}

static void release_hook(ty_hook *hook)
{
    tyl_release_callback(((lua_hook *)hook)->callback);
    free(hook);
}

tyl_callback *tyl_callback_of_hook(const ty_hook *hook)
{
    return hook->run == run_hook ? ((const lua_hook *)hook)->callback : NULL;
}

/* add_hook(x, function(create_graph, grad), after_accumulation) returns a number for remove_hook. */
static int add_hook(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_callback *callback = tyl_new_callback(L, 2);
    tyl_call call = tyl_enter(L);
    lua_hook *hook = ty_calloc(1, sizeof *hook);
    uint64_t number = 0;
    if (hook) {
        *hook = (lua_hook){{run_hook, release_hook, lua_toboolean(L, 3)}, callback};
        number = ty_add_hook(x, &hook->hook);
    } else {
        tyl_release_callback(callback);
    }
    tyl_leave(L, &call);
    lua_pushnumber(L, (lua_Number)number);
    return 1;
}

static int remove_hook(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    uint64_t number = (uint64_t)luaL_checknumber(L, 2);
    tyl_call call = tyl_enter(L);
    ty_remove_hook(x, number);
    return tyl_return(L, &call, TY_DEFAULT);
}

/* ---- Custom operators ---- */

typedef struct {
    tyl_callback *callback;
    char name[];
} custom;

typedef struct {
    const ty_node *node;
    ty_tensor **saved, **grad, **d;
} custom_step;

static void push_tensors(lua_State *L, ty_tensor *const *tensors, int count)
{
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        tyl_push_tensor(L, tensors[i]);
        lua_rawseti(L, -2, i + 1);
    }
}

static int call_custom(lua_State *L)
{
    const custom_step *step = lua_touserdata(L, 2);
    lua_settop(L, 1);
    lua_pushboolean(L, ty_this_thread()->modes.grad);
    push_tensors(L, step->saved, step->node->saved_count);
    push_tensors(L, step->grad, step->node->output_count);
    lua_call(L, 3, 1);
    ty_tensor **d = tyl_to_tensors(L, 1, step->node->input_count);
    for (int i = 0; i < step->node->input_count; i++)
        step->d[i] = d[i] ? ty_pooled_tensor(ty_retain(d[i])) : NULL;
    return 0;
}

static void custom_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    ty_tensor **saved =
        ty_pool_calloc((size_t)node->saved_count + (size_t)node->output_count, sizeof(ty_tensor *));
    if (!saved)
        return;
    custom_step step = {node, saved, saved + node->saved_count, d};
    for (int i = 0; i < node->saved_count; i++)
        saved[i] = node->saved[i].device ? ty_unpack(node, i) : NULL;
    for (int i = 0; i < node->output_count; i++) {
        const ty_slot *slot = &node->output[i];
        step.grad[i] = grad[i] ? grad[i]
                               : ty_full(slot->device, slot->view.dtype, slot->view.size, slot->view.rank,
                                         ty_integer_value(0));
    }
    tyl_call_back(((custom *)node->payload)->callback, call_custom, &step);
}

static void release_custom(ty_node *node)
{
    tyl_release_callback(((custom *)node->payload)->callback);
}

tyl_callback *tyl_callback_of_node(const ty_node *node)
{
    return node->type && node->type->backward == custom_backward ? ((custom *)node->payload)->callback : NULL;
}

/* record_custom(name, inputs, input count, outputs, saved, saved count, function(create_graph, saved, grads))
 * gives the outputs, now on the tape. */
static int record_custom(lua_State *L)
{
    static const ty_node_type type = {custom_backward, release_custom};
    const char *name = luaL_checkstring(L, 1);
    int input_count = (int)luaL_checkinteger(L, 3);
    int saved_count = (int)luaL_checkinteger(L, 6);
    int output_count = 0;
    ty_tensor **inputs = tyl_to_tensors(L, 2, input_count);
    ty_tensor **outputs = tyl_check_tensors(L, 4, &output_count);
    ty_tensor **saved = tyl_to_tensors(L, 5, saved_count);
    tyl_callback *callback = tyl_new_callback(L, 7);

    tyl_call call = tyl_enter(L);
    ty_node *node =
        ty_new_node(&type, NULL, input_count, output_count, saved_count, sizeof(custom) + strlen(name) + 1);
    if (!node) {
        tyl_release_callback(callback);
        return tyl_return(L, &call, TY_DEFAULT);
    }
    custom *payload = node->payload;
    payload->callback = callback;
    node->name = memcpy(payload->name, name, strlen(name) + 1);
    for (int i = 0; i < input_count; i++)
        ty_connect_input(node, i, inputs[i]);
    for (int i = 0; i < output_count; i++) {
        ty_tensor *y = ty_detach(outputs[i]);
        /* The tape would not know that a write to one changes the other. And under vmap, backward may read
         * samples that forward did not. */
        for (int k = 0; k < input_count; k++) {
            ty_tensor *spread = inputs[k] ? ty_repeat_for_samples(y, ty_levels_of(inputs[k]->storage)) : y;
            if (spread != y || (inputs[k] && inputs[k]->storage == y->storage))
                y = ty_copy(spread, y->device, y->dtype, y->stride);
        }
        ty_connect_output(node, i, y);
        for (int k = 0; k < saved_count; k++)
            saved[k] = saved[k] == outputs[i] && !ty_requires_grad(saved[k]) ? y : saved[k];
        outputs[i] = y;
    }
    for (int i = 0; i < saved_count; i++)
        if (saved[i])
            ty_save(node, i, saved[i], true);
    return tyl_return(L, &call, ty_tensors_value(outputs, output_count));
}

/* ---- Checkpointing ---- */

#define REGION_KEY "tycho.Region"

static int open_region(lua_State *L)
{
    ty_task_log **region = lua_newuserdata(L, sizeof(ty_task_log *));
    *region = NULL;
    luaL_setmetatable(L, REGION_KEY);
    tyl_call call = tyl_enter(L);
    *region = ty_open_region();
    tyl_leave(L, &call);
    return 1;
}

static int release_region(lua_State *L)
{
    ty_task_log **region = luaL_checkudata(L, 1, REGION_KEY);
    ty_release_region(*region);
    *region = NULL;
    return 0;
}

static int close_region(lua_State *L)
{
    ty_task_log **region = luaL_checkudata(L, 1, REGION_KEY);
    if (*region)
        ty_close_region(*region);
    return release_region(L);
}

void tyl_open_autograd(lua_State *L)
{
    tyl_register_type(L, REGION_KEY,
                      (const luaL_Reg[]){{"close", close_region}, {"__gc", release_region}, {NULL, NULL}});
    tyl_register(L, (const luaL_Reg[]){{"requires_grad", requires_grad},
                                       {"set_requires_grad", set_requires_grad},
                                       {"is_leaf", is_leaf},
                                       {"get_grad", get_grad},
                                       {"set_grad", set_grad},
                                       {"set_data", set_data},
                                       {"retain_grad", retain_grad},
                                       {"backward", backward},
                                       {"add_hook", add_hook},
                                       {"remove_hook", remove_hook},
                                       {"record_custom", record_custom},
                                       {"open_region", open_region},
                                       {NULL, NULL}});
}
