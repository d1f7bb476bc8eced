/* What tycho/func/ is built on. It checks the arguments. */
#include "state.h"

#include "autograd/transforms.h"

#define MAPPING_KEY "tycho.Mapping"

/* new_mapping(size, randomness) gives the value of the mode. */
static int new_mapping(lua_State *L)
{
    static const char *const words[] = {"error", "different", "same", NULL};
    int64_t size = tyl_check_whole(L, 1);
    ty_randomness randomness = (ty_randomness)luaL_checkoption(L, 2, NULL, words);
    if (size < 0 || size > INT32_MAX)
        return tyl_error(L, "vmap: can map over %d samples at most; give a chunk_size", INT32_MAX);
    ty_mapping *mapping = lua_newuserdata(L, sizeof *mapping);
    luaL_setmetatable(L, MAPPING_KEY);
    tyl_call call = tyl_enter(L);
    *mapping = ty_new_mapping((uint32_t)size, randomness);
    tyl_leave(L, &call);
    return 1;
}

/* For a tensor that is used without an operator. */
static tyl_call enter_with(lua_State *L, ty_tensor *x)
{
    tyl_call call = tyl_enter(L);
    ty_recorder *recorder = ty_this_thread()->recorder;
    if (recorder)
        recorder->tensor_used(recorder, x);
    ty_require_current(x);
    return call;
}

/* mapping:unstack(x) gives the samples along x's first dimension. */
static int unstack(lua_State *L)
{
    const ty_mapping *mapping = luaL_checkudata(L, 1, MAPPING_KEY);
    ty_tensor *x = tyl_check_tensor(L, 2);
    luaL_argcheck(L, x->rank > 0 && x->size[0] == mapping->level.size, 2, "another number of samples");
    tyl_call call = enter_with(L, x);
    ty_this_thread()->operator_name = "vmap";
    ty_tensor *sample = ty_unstack_samples(x, mapping->level);
    if (!ty_failure()) /* x's history would miss a write */
        sample->storage->read_only |=
            ty_needs_grad(x) || x->hides_base || x->is_copied_view || ty_overlaps_itself(&x->view);
    return tyl_return(L, &call, ty_tensor_value(sample));
}

static int stack(lua_State *L)
{
    const ty_mapping *mapping = luaL_checkudata(L, 1, MAPPING_KEY);
    ty_tensor *x = tyl_check_tensor(L, 2);
    tyl_call call = enter_with(L, x);
    ty_this_thread()->operator_name = "vmap";
    /* The tape would not know that the result shares an argument's memory. */
    if (ty_has_level(x->storage, mapping->level) && x->storage->batch->is_borrowed)
        x = ty_copy(x, x->device, x->dtype, x->stride);
    return tyl_return(L, &call, ty_tensor_value(ty_stack_samples(x, mapping->level)));
}

static int holds(lua_State *L)
{
    const ty_mapping *mapping = luaL_checkudata(L, 1, MAPPING_KEY);
    lua_pushboolean(L, ty_has_level(tyl_check_tensor(L, 2)->storage, mapping->level));
    return 1;
}

/* The values that a tensor inside vmap stands for; nothing for another tensor. */
static int all_samples(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_is_sample(x) ? ty_tensor_value(ty_join_all_samples(x)) : TY_DEFAULT);
}

static int new_variable(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = enter_with(L, x);
    return tyl_return(L, &call, ty_tensor_value(ty_new_variable(x)));
}

static int close_variable(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call, ty_boolean_value(ty_close_variable(x)));
}

/* is_differentiated(list of tensors) */
static int is_differentiated(lua_State *L)
{
    int count = 0;
    ty_tensor **tensors = tyl_check_tensors(L, 1, &count);
    tyl_call call = tyl_enter(L);
    return tyl_return(L, &call,
                      ty_boolean_value(ty_this_thread()->modes.grad && ty_is_differentiated(tensors, count)));
}

void tyl_open_transforms(lua_State *L)
{
    tyl_register_type(
        L, MAPPING_KEY,
        (const luaL_Reg[]){{"unstack", unstack}, {"stack", stack}, {"holds", holds}, {NULL, NULL}});
    tyl_register(L, (const luaL_Reg[]){{"new_mapping", new_mapping},
                                       {"all_samples", all_samples},
                                       {"new_variable", new_variable},
                                       {"close_variable", close_variable},
                                       {"is_differentiated", is_differentiated},
                                       {NULL, NULL}});
}
