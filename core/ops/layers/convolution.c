/* Convolutions. The input, the weight and the output are tied by one sum of products, so each of them can be
 * computed from the other two, and those three forms are one another's gradients. */
#include "autograd/transforms.h"
#include "ops/geometry.h"
#include "ops/layers/window.h"

#include <string.h>

typedef enum { INPUT, WEIGHT, OUTPUT, ROLES } role;

/* For each role: the kernel that computes it, and the roles of that kernel's operands. */
static const struct {
    ty_kernel kernel;
    const char *name;
    role from[2];
} forms[ROLES] = {
    [INPUT] = {TY_KERNEL_CONV_INPUT_GRAD, "conv_input_grad", {OUTPUT, WEIGHT}},
    [WEIGHT] = {TY_KERNEL_CONV_WEIGHT_GRAD, "conv_weight_grad", {OUTPUT, INPUT}},
    [OUTPUT] = {TY_KERNEL_CONV, "conv", {INPUT, WEIGHT}},
};

enum { GEOMETRY_LENGTH = 13 };

/* Passed between operators as a list of integers. */
typedef union {
    struct {
        int64_t stride[3], before[3], after[3], dilation[3], groups;
    };
    int64_t list[GEOMETRY_LENGTH];
} geometry;

static int64_t reach(const geometry *how, const int64_t *weight_size, int d)
{
    return how->dilation[d] * (weight_size[2 + d] - 1) + 1;
}

/* The number of windows along spatial dimension d; 0 if none fits. */
static int64_t window_count(const geometry *how, const int64_t *input_size, const int64_t *weight_size, int d)
{
    int64_t room = input_size[2 + d] + how->before[d] + how->after[d] - reach(how, weight_size, d);
    return room < 0 ? 0 : room / how->stride[d] + 1;
}

/* ---- The primitive ---- */

enum { FIRST, SECOND, BIAS, WANTED, SHAPE, GEOMETRY };

static ty_tensor *compute(role wanted, ty_tensor *const known[ROLES], ty_tensor *bias, ty_value shape,
                          const int64_t *how)
{
    return TY_OP("convolution_form", known[forms[wanted].from[0]], known[forms[wanted].from[1]], bias, wanted,
                 shape, ty_integers_value(how, GEOMETRY_LENGTH));
}

static bool sizes_agree(const int64_t *const size[ROLES], int rank, const geometry *how)
{
    bool agree = how->groups > 0 && size[INPUT][0] == size[OUTPUT][0] && size[WEIGHT][0] == size[OUTPUT][1] &&
                 size[WEIGHT][0] % how->groups == 0 && size[WEIGHT][1] * how->groups == size[INPUT][1];
    for (int d = 0; agree && d < rank - 2; d++)
        agree = how->stride[d] > 0 && how->dilation[d] > 0 && how->before[d] >= 0 && how->after[d] >= 0 &&
                window_count(how, size[INPUT], size[WEIGHT], d) == size[OUTPUT][2 + d];
    return agree;
}

static ty_status read_form(const ty_value *arg, geometry *how)
{
    const ty_tensor *first = arg[FIRST].tensor, *second = arg[SECOND].tensor, *bias = arg[BIAS].tensor;
    role wanted = (role)arg[WANTED].integer;
    TY_TRY(ty_require_float(first, "input"));
    TY_TRY(ty_require_same_dtype(first, "input", second, "weight"));
    if (bias)
        TY_TRY(ty_require_same_dtype(first, "input", bias, "bias"));
    if ((first->rank == 4 || first->rank == 5) && second->rank == first->rank &&
        arg[SHAPE].count == first->rank && arg[GEOMETRY].count == TY_COUNT(how->list)) {
        const int64_t *size[ROLES];
        size[forms[wanted].from[0]] = first->size;
        size[forms[wanted].from[1]] = second->size;
        size[wanted] = arg[SHAPE].integers;
        memcpy(how->list, arg[GEOMETRY].integers, sizeof how->list);
        if (sizes_agree(size, first->rank, how) &&
            (!bias || (bias->rank == 1 && bias->size[0] == size[wanted][1])))
            return TY_OK;
    }
    return ty_fail(TY_ERR_SHAPE, "%s and %s do not fit the shape and geometry given", ty_describe(first).text,
                   ty_describe(second).text);
}

static ty_tensor *add_bias(ty_tensor *y, ty_tensor *bias)
{
    if (!bias || ty_failure())
        return y;
    return TY_OP("add", y, ty_reshape(bias, (const int64_t[]){bias->size[0], 1, 1, 1}, y->rank - 1));
}

static ty_conv_parameters kernel_parameters(const geometry *how)
{
    ty_conv_parameters parameters = {
        .groups = how->groups, .tf32 = ty_settings.tf32, .deterministic = ty_settings.deterministic};
    memcpy(parameters.stride, how->stride, sizeof how->stride);
    memcpy(parameters.pad_before, how->before, sizeof how->before);
    memcpy(parameters.pad_after, how->after, sizeof how->after);
    memcpy(parameters.dilation, how->dilation, sizeof how->dilation);
    return parameters;
}

/* The result, or NULL if the backend does not take these operands. */
static ty_tensor *try_kernel(role wanted, ty_tensor *first, ty_tensor *second, ty_tensor *bias,
                             ty_value shape, const geometry *how)
{
    ty_tensor *result = ty_empty_channels_last(first->device, first->dtype, shape.integers, shape.count);
    if (ty_failure())
        return result;
    ty_operand operand[] = {ty_operand_of(first), ty_operand_of(second), ty_operand_of(bias),
                            ty_operand_of(NULL)};
    ty_task task = {.kernel = forms[wanted].kernel,
                    .device = first->device,
                    .name = forms[wanted].name,
                    .input_count = wanted == OUTPUT ? 3 : 2,
                    .output_count = 1,
                    .operand = operand,
                    .as.conv = kernel_parameters(how)};
    operand[task.input_count] = ty_operand_of(result);
    if ((bias || ty_is_half(first->dtype)) && ((bias && wanted != OUTPUT) || !ty_supports(&task)))
        return NULL;
    ty_run(&task);
    return result;
}

static ty_tensor *run_kernel(role wanted, ty_tensor *first, ty_tensor *second, ty_tensor *bias,
                             ty_value shape, const geometry *how)
{
    int mark = ty_pool_mark();
    ty_tensor *result = try_kernel(wanted, first, second, bias, shape, how);
    if (!result && bias) {
        ty_pool_drain(mark);
        result = try_kernel(wanted, first, second, NULL, shape, how);
        result = result ? add_bias(result, bias) : NULL;
    }
    return result;
}

static ty_tensor *convolution_form(const ty_value *arg)
{
    geometry how;
    if (read_form(arg, &how))
        return ty_placeholder();
    role wanted = (role)arg[WANTED].integer;
    ty_value shape = arg[SHAPE];
    ty_tensor *first = ty_channels_last(arg[FIRST].tensor), *second = ty_channels_last(arg[SECOND].tensor);
    ty_tensor *bias = arg[BIAS].tensor ? ty_contiguous(arg[BIAS].tensor) : NULL;
    if (ty_failure() || ty_check_shape(shape.integers, shape.count))
        return ty_placeholder();
    if (ty_numel(first) == 0 || ty_numel(second) == 0 || ty_product(shape.integers, shape.count) == 0)
        return add_bias(
            ty_full(first->device, first->dtype, shape.integers, shape.count, ty_integer_value(0)), bias);

    ty_tensor *result = run_kernel(wanted, first, second, bias, shape, &how);
    if (result)
        return result;
    result = run_kernel(wanted, ty_cast(first, TY_FLOAT32), ty_cast(second, TY_FLOAT32),
                        bias ? ty_cast(bias, TY_FLOAT32) : NULL, shape, &how);
    return ty_cast(result, first->dtype);
}

ty_tensor *ty_convolve(ty_kernel kernel, const ty_conv_parameters *parameters, ty_tensor *first,
                       ty_tensor *second, ty_tensor *bias, ty_value shape)
{
    geometry how = {.groups = parameters->groups};
    memcpy(how.stride, parameters->stride, sizeof how.stride);
    memcpy(how.before, parameters->pad_before, sizeof how.before);
    memcpy(how.after, parameters->pad_after, sizeof how.after);
    memcpy(how.dilation, parameters->dilation, sizeof how.dilation);
    role wanted = kernel == TY_KERNEL_CONV ? OUTPUT : kernel == TY_KERNEL_CONV_INPUT_GRAD ? INPUT : WEIGHT;
    return TY_OP("convolution_form", first, second, bias, wanted, shape,
                 ty_integers_value(how.list, GEOMETRY_LENGTH));
}

static void convolution_form_backward(const ty_backward *step)
{
    role wanted = (role)step->arg[WANTED].integer;
    const role *from = forms[wanted].from;
    ty_tensor *known[ROLES], *grad = ty_channels_last(step->grad[0]);
    known[from[0]] = step->arg[FIRST].tensor;
    known[from[1]] = step->arg[SECOND].tensor;
    known[wanted] = grad;
    for (int i = FIRST; i <= SECOND; i++) {
        ty_computes_gradient_of(i);
        if (step->needs[i])
            step->d[i] =
                compute(from[i], known, NULL, ty_shape_value(known[from[i]]), step->arg[GEOMETRY].integers);
    }
    ty_computes_gradient_of(-1);
    if (step->needs[BIAS])
        step->d[BIAS] = TY_OP("sum", grad, ty_integers_value((const int64_t[]){0, 2, 3, 4}, grad->rank - 1));
}

/* ---- The operators ---- */

/* A call's arguments, checked and in the kernels' form. */
typedef struct {
    int dims;
    ty_tensor *given_input, *given_weight;
    ty_tensor *input, *weight, *bias;
    geometry how;
} call;

static ty_status check_channels(const call *c, bool transposed)
{
    const ty_tensor *weight = c->given_weight;
    long long groups = c->how.groups, has = c->input->size[1];
    if (groups < 1 || groups > TY_MAX_WINDOW_SETTING || weight->size[0] % groups != 0)
        return ty_fail(TY_ERR_ARGUMENT, "groups must divide the first size of weight %s, got %lld",
                       ty_describe(weight).text, groups);
    long long takes = transposed ? weight->size[0] : weight->size[1] * groups;
    long long gives = transposed ? weight->size[1] * groups : weight->size[0];
    if (has != takes)
        return ty_fail(
            TY_ERR_SHAPE, "input %s has %lld channel%s, expected %lld for weight %s%s",
            ty_describe(c->given_input).text, has, has == 1 ? "" : "s", takes, ty_describe(weight).text,
            ty_size(c->given_input, -1) == takes ? "; if its channels come last, permute them forward"
            : c->given_input->rank == c->dims + 1 && takes == 1
                ? "; if it is a batch, add the channel dimension with unsqueeze"
                : "");
    if (c->bias && (c->bias->rank != 1 || c->bias->size[0] != gives))
        return ty_fail(TY_ERR_SHAPE, "bias %s must have one value for each of the %lld output channels",
                       ty_describe(c->bias).text, gives);
    return TY_OK;
}

/* Both kinds of convolution start with input, weight, bias and stride. */
static ty_status read_call(const ty_value *arg, ty_value dilation, ty_value groups, bool transposed, call *c)
{
    int dims = c->dims;
    c->given_input = arg[0].tensor, c->given_weight = arg[1].tensor, c->bias = arg[2].tensor;
    c->how.groups = groups.integer;
    TY_TRY(ty_require_float(c->given_input, "input"));
    TY_TRY(ty_require_rank(c->given_weight, dims + 2, "weight"));
    if (ty_product(c->given_weight->size + 2, dims) == 0)
        return ty_fail(TY_ERR_SHAPE, "weight %s has an empty kernel", ty_describe(c->given_weight).text);
    TY_TRY(ty_window_setting(arg[3], dims, "stride", 1, c->how.stride));
    TY_TRY(ty_window_setting(dilation, dims, "dilation", 1, c->how.dilation));
    c->input = ty_view_as_images(c->given_input, dims);
    c->weight = ty_as_images(c->given_weight, dims);
    TY_TRY(ty_failure());
    return check_channels(c, transposed);
}

static ty_status read_padding(ty_value padding, call *c)
{
    geometry *how = &c->how;
    if (padding.kind == TY_INTEGERS) {
        TY_TRY(ty_window_setting(padding, c->dims, "padding", 0, how->before));
        memcpy(how->after, how->before, sizeof how->after);
        return TY_OK;
    }
    if (strcmp(padding.text, "valid") == 0)
        return TY_OK;
    if (strcmp(padding.text, "same") != 0)
        return ty_fail(TY_ERR_ARGUMENT, "padding must be numbers, \"same\" or \"valid\", got \"%.40s\"",
                       padding.text);
    for (int d = 0; d < c->input->rank - 2; d++) {
        if (how->stride[d] != 1)
            return ty_fail(TY_ERR_ARGUMENT,
                           "padding \"same\" needs a stride of 1, got %s; give the padding as numbers",
                           ty_format_setting(how->stride, c->dims).text);
        int64_t total = reach(how, c->weight->size, d) - 1;
        how->before[d] = total / 2;
        how->after[d] = total - total / 2;
    }
    return TY_OK;
}

/* On the CPU, moving the channels of large images last takes longer than a 1 x 1 window that leaves few. */
static bool suits_channels_first(const call *c)
{
    const ty_tensor *x = c->input;
    bool suits = ty_is_cpu(x->device) && !ty_is_half(x->dtype) && x->dtype == c->weight->dtype &&
                 (!c->bias || c->bias->dtype == x->dtype) && c->how.groups == 1 &&
                 ty_is_contiguous(&x->view) && x->size[1] > 1 &&
                 c->weight->size[0] <= TY_MIN(16, 2 * x->size[1]) &&
                 ty_product(x->size + 2, x->rank - 2) >= 256;
    for (int d = 0; d < x->rank - 2; d++)
        suits &=
            c->weight->size[2 + d] == 1 && c->how.stride[d] == 1 && !c->how.before[d] && !c->how.after[d];
    return suits;
}

static ty_tensor *mix_channels_first(const call *c, const int64_t *size)
{
    ty_tensor *x = c->input;
    ty_tensor *y = TY_OP("matmul", TY_RESHAPE(c->weight, size[1], x->size[1]),
                         TY_RESHAPE(x, size[0], x->size[1], ty_product(size + 2, x->rank - 2)));
    return ty_channels_last(add_bias(ty_reshape(y, size, x->rank), c->bias));
}

static ty_tensor *conv(const ty_value *arg, int dims)
{
    enum { PADDING = 4, DILATION, GROUPS };
    call c = {.dims = dims};
    if (read_call(arg, arg[DILATION], arg[GROUPS], false, &c) || read_padding(arg[PADDING], &c))
        return ty_placeholder();
    int64_t size[5] = {c.input->size[0], c.weight->size[0]};
    for (int d = 0; d < c.input->rank - 2; d++) {
        size[2 + d] = window_count(&c.how, c.input->size, c.weight->size, d);
        if (size[2 + d] == 0)
            return ty_refuse(
                TY_ERR_SHAPE,
                "input %s is too small for kernel %s with dilation %s and padding %s; pad it more",
                ty_describe(c.given_input).text, ty_format_setting(c.weight->size + 2, dims).text,
                ty_format_setting(c.how.dilation, dims).text, ty_format_setting(c.how.before, dims).text);
    }
    if (suits_channels_first(&c))
        return ty_in_form_of(mix_channels_first(&c, size), c.given_input, dims);
    ty_tensor *y =
        compute(OUTPUT, (ty_tensor *[ROLES]){[INPUT] = ty_channels_last(c.input), [WEIGHT] = c.weight},
                c.bias, ty_integers_value(size, c.input->rank), c.how.list);
    return ty_in_form_of(y, c.given_input, dims);
}

/* The result plays the input of an ordinary convolution whose output is the argument. */
static ty_tensor *conv_transpose(const ty_value *arg, int dims)
{
    enum { PADDING = 4, OUTPUT_PADDING, GROUPS, DILATION };
    call c = {.dims = dims};
    int64_t extra[3];
    if (read_call(arg, arg[DILATION], arg[GROUPS], true, &c) || read_padding(arg[PADDING], &c) ||
        ty_window_setting(arg[OUTPUT_PADDING], dims, "output_padding", 0, extra))
        return ty_placeholder();
    ty_tensor *x = ty_channels_last(c.input);
    const geometry *how = &c.how;
    int64_t size[5] = {x->size[0], c.weight->size[1] * how->groups};
    for (int d = 0; d < c.input->rank - 2 && !ty_failure(); d++) {
        if (extra[d] >= TY_MAX(how->stride[d], how->dilation[d]))
            return ty_refuse(TY_ERR_ARGUMENT, "output_padding %s must be less than stride %s or dilation %s",
                             ty_format_setting(extra, dims).text, ty_format_setting(how->stride, dims).text,
                             ty_format_setting(how->dilation, dims).text);
        size[2 + d] = (x->size[2 + d] - 1) * how->stride[d] + reach(how, c.weight->size, d) + extra[d] -
                      2 * how->before[d];
        if (size[2 + d] < 1)
            return ty_refuse(TY_ERR_SHAPE, "padding %s leaves nothing of the result for input %s; pad less",
                             ty_format_setting(how->before, dims).text, ty_describe(c.given_input).text);
        if (extra[d] >= how->stride[d]) /* the result then has room for more windows than x has positions */
            x = ty_append_zeros(x, 2 + d, extra[d] / how->stride[d]);
    }
    ty_tensor *y = compute(INPUT, (ty_tensor *[ROLES]){[OUTPUT] = x, [WEIGHT] = c.weight}, c.bias,
                           ty_integers_value(size, c.input->rank), how->list);
    return ty_in_form_of(y, c.given_input, dims);
}

TY_FOR_EACH_DIMS(ty_tensor *, conv)
TY_FOR_EACH_DIMS(ty_tensor *, conv_transpose)

#define OPERANDS "tensor input, tensor weight, tensor bias=none, ints stride=1, "
#define FLAGS (TY_FUNCTIONAL | TY_AUTOCAST_LOW)
#define ROWS(n, extents, sizes) \
    {.name = "conv" #n "d", \
     .args = OPERANDS "ints padding=0, ints dilation=1, int groups=1", \
     .flags = FLAGS, \
     .run = conv_##n##d, \
     .doc = "Slides weight [out, in / groups, " extents "] over input [batch, in, " extents \
            "], whose batch may be left out.", \
     .example = "F.conv" #n "d(ty.randn(8, 4, " sizes "), ty.randn(6, 4, " sizes "), { padding = 1 })"}, \
        {.name = "conv" #n "d", \
         .args = OPERANDS "text padding=valid, ints dilation=1, int groups=1", \
         .flags = FLAGS, \
         .run = conv_##n##d, \
         .doc = "With padding \"same\" the result keeps the input's size; \"valid\" is no padding."}, \
    { \
        .name = "conv_transpose" #n "d", \
        .args = OPERANDS "ints padding=0, ints output_padding=0, int groups=1, ints dilation=1", \
        .flags = FLAGS, .run = conv_transpose_##n##d, \
        .doc = "Spreads each position of the input over a window of the result, by weight [in, out / " \
               "groups, " extents "].", \
        .example = \
            "F.conv_transpose" #n "d(ty.randn(8, 4, " sizes "), ty.randn(4, 6, " sizes "), { stride = 2 })" \
    }

const ty_operator ty_convolution_operators[] = {
    ROWS(1, "length", "3"),
    ROWS(2, "height, width", "3, 3"),
    ROWS(3, "depth, height, width", "3, 3, 3"),
    {.name = "convolution_form",
     .args = "tensor first, tensor second, tensor bias=none, input|weight|output wanted=output, ints "
             "shape=0, ints geometry=0",
     .flags = TY_INTERNAL | TY_NO_METHOD,
     .run = convolution_form,
     .backward = convolution_form_backward,
     .saves = "first second",
     .doc = "One of a convolution's three tensors, from the other two."},
    {0},
};
