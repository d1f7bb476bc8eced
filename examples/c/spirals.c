/* Trains a network to tell three spirals apart, with Tycho's C interface alone.
 *
 *     cc spirals.c $(pkg-config --cflags --libs tycho) -lm -o spirals && ./spirals --help */
#include <tycho/tycho.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CLASSES = 3, POINTS = 600, HIDDEN = 64, LAYERS = 3 };

static void check(ty_status status)
{
    if (status) {
        fprintf(stderr, "%s\n", ty_error_message());
        exit(1);
    }
}

static ty_tensor *call(const char *name, const ty_value *args, int count)
{
    ty_tensor *result;
    check(ty_call(name, args, count, &result, 1));
    return result;
}

/* Runs an operator. The caller releases the result. */
#define CALL(name, ...) \
    call(name, (ty_value[]){__VA_ARGS__}, sizeof((ty_value[]){__VA_ARGS__}) / sizeof(ty_value))
#define TENSOR ty_tensor_value

/* Gives up a tensor for the one that was computed from it. The tape keeps what the backward pass needs. */
static void advance(ty_tensor **x, ty_tensor *next)
{
    ty_release(*x);
    *x = next;
}

static double item(ty_tensor *x)
{
    double number;
    check(ty_tensor_item(x, &number));
    return number;
}

typedef struct {
    ty_tensor *value, *velocity;
} parameter;

typedef struct {
    parameter weight, bias;
} layer;

static parameter new_parameter(const int64_t *shape, int rank, double deviation, const char *device)
{
    ty_tensor *value =
        CALL("randn", ty_integers_value(shape, rank), ty_dtype_value(TY_FLOAT32), ty_text_value(device));
    advance(&value, CALL("mul", TENSOR(value), ty_real_value(deviation)));
    check(ty_tensor_set_requires_grad(value, true));
    return (parameter){value, CALL("zeros_like", TENSOR(value))};
}

static ty_tensor *forward(const layer *layers, ty_tensor *points)
{
    ty_tensor *x = ty_retain(points);
    for (int i = 0; i < LAYERS; i++) {
        advance(&x, CALL("linear", TENSOR(x), TENSOR(layers[i].weight.value), TENSOR(layers[i].bias.value)));
        if (i < LAYERS - 1)
            advance(&x, CALL("relu", TENSOR(x)));
    }
    return x;
}

/* Gradient descent with momentum. An operator that works in place returns its first argument. */
static void update(parameter p, double rate)
{
    bool recording = ty_set_grad_enabled(false);
    ty_tensor *grad = ty_tensor_grad(p.value);
    ty_release(CALL("mul_", TENSOR(p.velocity), ty_real_value(0.9)));
    ty_release(CALL("add_", TENSOR(p.velocity), TENSOR(grad)));
    ty_release(CALL("sub_", TENSOR(p.value), TENSOR(p.velocity), ty_real_value(rate)));
    ty_release(grad);
    ty_tensor_clear_grad(p.value);
    ty_set_grad_enabled(recording);
}

/* Labels count from 0 in C. */
static void make_spirals(const char *device, ty_tensor **points, ty_tensor **labels)
{
    float xy[POINTS][2];
    int64_t label[POINTS];
    for (int i = 0; i < POINTS; i++) {
        label[i] = i % CLASSES;
        float radius = 0.1F + (float)i / POINTS, angle = 5 * radius + 6.2831853F * (float)label[i] / CLASSES;
        xy[i][0] = radius * cosf(angle);
        xy[i][1] = radius * sinf(angle);
    }
    check(ty_tensor_create(xy, TY_FLOAT32, (int64_t[]){POINTS, 2}, 2, device, points));
    check(ty_tensor_create(label, TY_INT64, (int64_t[]){POINTS}, 1, device, labels));
}

static double accuracy(ty_tensor *logits, ty_tensor *labels)
{
    ty_tensor *x = CALL("argmax", TENSOR(logits), ty_integer_value(1));
    advance(&x, CALL("eq", TENSOR(x), TENSOR(labels)));
    advance(&x, CALL("sum", TENSOR(x)));
    double correct = item(x);
    ty_release(x);
    return correct / POINTS;
}

int main(int argc, char **argv)
{
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        puts("Usage: spirals [DEVICE]\n\nTrains a network on cpu, cuda or cuda:N; on the GPU if there is "
             "one.");
        return strcmp(argv[1], "--help") != 0 && strcmp(argv[1], "-h") != 0;
    }
    const char *device = argc == 2 ? argv[1] : ty_best_device();
    ty_tensor *points, *labels;
    make_spirals(device, &points, &labels);

    const int64_t widths[LAYERS + 1] = {2, HIDDEN, HIDDEN, CLASSES};
    layer layers[LAYERS];
    ty_manual_seed(1);
    for (int i = 0; i < LAYERS; i++) {
        int64_t shape[] = {widths[i + 1], widths[i]};
        layers[i].weight = new_parameter(shape, 2, sqrt(2.0 / (double)widths[i]), device);
        layers[i].bias = new_parameter(shape, 1, 0, device);
    }

    for (int step = 1; step <= 300; step++) {
        ty_tensor *logits = forward(layers, points);
        ty_tensor *loss = CALL("cross_entropy", TENSOR(logits), TENSOR(labels));
        check(ty_tensor_backward(loss));
        for (int i = 0; i < LAYERS; i++) {
            update(layers[i].weight, 0.05);
            update(layers[i].bias, 0.05);
        }
        if (step % 50 == 0)
            printf("step %d: loss %.4f, accuracy %.1f%%\n", step, item(loss), 100 * accuracy(logits, labels));
        ty_release(loss);
        ty_release(logits);
    }

    for (int i = 0; i < LAYERS; i++) {
        ty_release(layers[i].weight.value);
        ty_release(layers[i].weight.velocity);
        ty_release(layers[i].bias.value);
        ty_release(layers[i].bias.velocity);
    }
    ty_release(labels);
    ty_release(points);
    return 0;
}
