/* x[key] and x[key] = value, for every key that is not a name. */
#include "state.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    enum { EVERYTHING, POSITION, RANGE, TENSOR } kind;
    int64_t first, last; /* as the user wrote them */
    ty_tensor *tensor;
} subscript;

typedef struct {
    int count;
    subscript item[TY_MAX_RANK];
} subscripts;

/* What is left to do once positions and ranges have made a view. */
typedef struct {
    ty_tensor *view;
    int count;
    ty_tensor *index[TY_MAX_RANK];
    int64_t dim[TY_MAX_RANK];
} pending;

/* ---- Reading the key ---- */

static int64_t read_position(lua_State *L, int index)
{
    ty_value number = TY_DEFAULT;
    tyl_to_number(L, index, &number);
    number = ty_unsigned_zero(number);
    if (number.kind == TY_REAL)
        tyl_error(L, "index: a position must be a whole number, got %.14g", number.real);
    if (number.kind != TY_INTEGER)
        tyl_error(L, "index: expected a position, a range { first, last }, {} or a tensor, got a %s",
                  luaL_typename(L, index));
    return number.integer;
}

/* The length of the table at `index`, or -1 if it has holes or other keys. */
static int list_length(lua_State *L, int index)
{
    int length = (int)lua_objlen(L, index), keys = 0;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
        if (key >= 1 && key <= length && key == floor(key)) {
            keys++;
        } else {
            lua_pop(L, 2);
            return -1;
        }
    }
    return keys == length ? length : -1;
}

static subscript read_subscript(lua_State *L, int index)
{
    ty_tensor *tensor = lua_type(L, index) == LUA_TUSERDATA ? tyl_to_tensor(L, index) : NULL;
    if (tensor)
        return (subscript){.kind = TENSOR, .tensor = tensor};
    if (!lua_istable(L, index))
        return (subscript){.kind = POSITION, .first = read_position(L, index)};
    int length = list_length(L, index);
    if (length == 0)
        return (subscript){.kind = EVERYTHING};
    if (length != 1 && length != 2)
        tyl_error(L, "index: an inner table must be {} for everything or { first, last } for a range; "
                     "to pick several positions, use an integer tensor");
    lua_rawgeti(L, index, 1);
    lua_rawgeti(L, index, length);
    subscript range = {.kind = RANGE, .first = read_position(L, -2), .last = read_position(L, -1)};
    lua_pop(L, 2);
    return range;
}

static void read_key(lua_State *L, subscripts *key)
{
    if (!lua_istable(L, 2)) {
        key->count = 1;
        key->item[0] = read_subscript(L, 2);
        return;
    }
    key->count = list_length(L, 2);
    if (key->count < 0 || key->count > TY_MAX_RANK)
        tyl_error(L, "index: the key must be a list of at most %d subscripts, with no nil among them",
                  TY_MAX_RANK);
    for (int i = 0; i < key->count; i++) {
        lua_rawgeti(L, 2, i + 1);
        key->item[i] = read_subscript(L, lua_gettop(L));
        lua_pop(L, 1);
    }
}

/* ---- Applying it ---- */

static int64_t from_zero(int64_t position, int64_t size)
{
    return position < 0 ? position + size : position - 1;
}

static const char *counting_hint(int64_t position)
{
    return position == 0 ? "; counting starts at 1" : "";
}

/* Takes a position or a range of x's dimension `source` as the view's dimension `dim`. */
static ty_tensor *restrict_view(const ty_tensor *x, int source, ty_tensor *view, int dim, subscript s)
{
    int64_t size = x->size[source], first = from_zero(s.first, size), last = from_zero(s.last, size);
    if (s.kind == POSITION && (first < 0 || first >= size))
        return ty_refuse(TY_ERR_INDEX, "position %" PRId64 " is outside dimension %d of %s%s", s.first,
                         source + 1, ty_describe(x).text, counting_hint(s.first));
    if (s.kind == POSITION)
        return TY_OP("select", view, dim, first);
    /* { i, i - 1 } is empty, as a `for` loop over it is. */
    if (first < 0 || last >= size || last < first - 1)
        return ty_refuse(TY_ERR_INDEX,
                         "{ %" PRId64 ", %" PRId64 " } is not a range within dimension %d of %s%s", s.first,
                         s.last, source + 1, ty_describe(x).text, counting_hint(s.first));
    return TY_OP("slice", view, dim, first, last + 1, 1);
}

static void apply_key(ty_tensor *x, const subscripts *key, pending *rest)
{
    ty_this_thread()->operator_name = "index";
    rest->view = x;
    rest->count = 0;
    for (int i = 0, source = 0, dim = 0; i < key->count && !ty_failure(); i++) {
        subscript s = key->item[i];
        int covered = s.kind == TENSOR && s.tensor->dtype == TY_BOOL ? s.tensor->rank : 1;
        if (source + covered > x->rank) {
            ty_note_failure(TY_ERR_INDEX, "too many subscripts for %s%s", ty_describe(x).text,
                            x->rank ? "" : "; read its value with :item()");
        } else if (s.kind == TENSOR) {
            rest->index[rest->count] = s.tensor;
            rest->dim[rest->count++] = dim;
        } else if (s.kind != EVERYTHING) {
            rest->view = restrict_view(x, source, rest->view, dim, s);
        }
        source += covered;
        dim += s.kind == POSITION ? 0 : covered;
    }
}

static int read_indexed(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1);
    subscripts key;
    pending rest;
    read_key(L, &key);
    tyl_call call = tyl_enter(L);
    apply_key(x, &key, &rest);
    if (rest.count)
        rest.view = TY_OP("index", rest.view, ty_tensors_value(rest.index, rest.count),
                          ty_integers_value(rest.dim, rest.count));
    else if (rest.view == x)
        rest.view = TY_OP("view", x, ty_shape_value(x));
    return tyl_return(L, &call, ty_tensor_value(rest.view));
}

static void assign(const pending *rest, ty_value value)
{
    if (rest->count) {
        TY_OP("index_put_", rest->view, ty_tensors_value(rest->index, rest->count), value, false,
              ty_integers_value(rest->dim, rest->count));
    } else if (value.kind == TY_TENSOR) {
        ty_tensor *source = value.tensor;
        while (source->rank > rest->view->rank && source->size[0] == 1)
            source = TY_OP("squeeze", source, 0);
        TY_OP("copy_", rest->view, source);
    } else {
        TY_OP("fill_", rest->view, value);
    }
}

static int write_indexed(lua_State *L)
{
    ty_tensor *x = tyl_check_tensor(L, 1), *source = tyl_to_tensor(L, 3);
    ty_value value = ty_tensor_value(source);
    if (!source && !tyl_to_number(L, 3, &value))
        return tyl_error(L, "index: can assign a number, a boolean or a tensor, got a %s%s",
                         luaL_typename(L, 3), lua_istable(L, 3) ? "; make it one with ty.tensor" : "");
    subscripts key;
    pending rest;
    read_key(L, &key);
    tyl_call call = tyl_enter(L);
    apply_key(x, &key, &rest);
    assign(&rest, value);
    tyl_leave(L, &call);
    if (x->history)
        tyl_note_handle(L, call.state, 1);
    return 0;
}

void tyl_open_indexing(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"index", read_indexed}, {"assign_index", write_indexed}, {0}});
}
