/* Uses core/include as a C programmer would, rightly and wrongly. Prints each expectation that fails. */
#include <tycho/tycho.h>

#include <stdio.h>
#include <string.h>

static int failures;

#define EXPECT(condition) \
    ((condition) ? 0 : (failures++, printf("line %d: %s (%s)\n", __LINE__, #condition, ty_error_message())))
#define CALL(name, results, count, ...) \
    ty_call(name, (ty_value[]){__VA_ARGS__}, sizeof((ty_value[]){__VA_ARGS__}) / sizeof(ty_value), results, \
            count)

static bool holds(ty_tensor *x, const void *wanted, size_t bytes)
{
    char got[64];
    return ty_tensor_read(x, got, bytes) == TY_OK && memcmp(got, wanted, bytes) == 0;
}

static void count_from_zero(ty_tensor *x)
{
    ty_tensor *best[2], *turned;
    EXPECT(CALL("max", best, 2, ty_tensor_value(x), ty_integer_value(1)) == TY_OK);
    EXPECT(holds(best[0], (float[]){9, 6}, 8));
    EXPECT(holds(best[1], (int64_t[]){0, 2}, 16));
    EXPECT(CALL("permute", &turned, 1, ty_tensor_value(x), ty_integers_value((int64_t[]){1, 0}, 2)) == TY_OK);
    EXPECT(ty_tensor_rank(turned) == 2 && ty_tensor_shape(turned)[0] == 3);
    EXPECT(holds(turned, (float[]){9, 4, 2, 5, 3, 6}, 24));
    ty_release(turned);
    ty_release(best[0]);
    ty_release(best[1]);
}

static void differentiate(ty_tensor *x)
{
    ty_tensor *squares, *sum;
    EXPECT(ty_tensor_set_requires_grad(x, true) == TY_OK && !ty_tensor_grad(x));
    EXPECT(CALL("mul", &squares, 1, ty_tensor_value(x), ty_tensor_value(x)) == TY_OK);
    EXPECT(CALL("sum", &sum, 1, ty_tensor_value(squares)) == TY_OK);
    EXPECT(ty_tensor_backward(squares) == TY_ERR_GRADIENT);
    ty_release(squares);
    EXPECT(ty_tensor_backward(sum) == TY_OK);
    ty_tensor *grad = ty_tensor_grad(x);
    ty_tensor_clear_grad(x);
    EXPECT(holds(grad, (float[]){18, 4, 6, 8, 10, 12}, 24) && !ty_tensor_grad(x));
    ty_release(grad);
    ty_release(sum);
}

static void make_mistakes(ty_tensor *x)
{
    ty_tensor *y[2] = {x, x};
    double number;
    EXPECT(CALL("matmul", y, 1, ty_tensor_value(x), ty_tensor_value(x)) == TY_ERR_SHAPE && !y[0]);
    EXPECT(strstr(ty_error_message(), "[2, 3]"));
    EXPECT(CALL("no_such_operator", y, 1, ty_tensor_value(x)) &&
           strstr(ty_error_message(), "no_such_operator"));
    EXPECT(CALL("batched_matmul", y, 1, ty_tensor_value(x), ty_tensor_value(x)) == TY_ERR_ARGUMENT);
    EXPECT(CALL("exp", y, 2, ty_tensor_value(x)) && !y[0] && !y[1]);
    EXPECT(CALL("exp", y, 1, ty_text_value("x")) && CALL("exp", y, 1, ty_tensor_value(NULL)));
    EXPECT(CALL("cat", y, 1, ty_tensors_value((ty_tensor *[]){x, NULL}, 2)) == TY_ERR_ARGUMENT);
    EXPECT(CALL("sum", y, 1, ty_tensor_value(x), ty_integer_value(2)));
    EXPECT(ty_call(NULL, NULL, 0, y, 1) && ty_call("exp", NULL, 1, y, 1) && ty_call("exp", NULL, 0, NULL, 1));
    EXPECT(ty_tensor_create(&number, TY_FLOAT64, (int64_t[]){-1}, 1, "cpu", y) && !y[0]);
    EXPECT(ty_tensor_create(&number, TY_NO_DTYPE, NULL, 0, "cpu", y) == TY_ERR_DTYPE);
    EXPECT(ty_tensor_create(&number, TY_FLOAT64, NULL, 0, "tpu", y) == TY_ERR_DEVICE);
    EXPECT(ty_tensor_read(x, &number, sizeof number) == TY_ERR_SHAPE && ty_tensor_item(x, &number));
    EXPECT(ty_tensor_item(NULL, &number) && ty_tensor_backward(NULL) && ty_synchronize(NULL));
    EXPECT(!ty_tensor_rank(NULL) && !ty_tensor_shape(NULL) && !ty_tensor_device(NULL) &&
           !ty_tensor_dtype(NULL));
}

int main(void)
{
    ty_tensor *x;
    EXPECT(ty_tensor_create((float[]){9, 2, 3, 4, 5, 6}, TY_FLOAT32, (int64_t[]){2, 3}, 2, "cpu", &x) ==
           TY_OK);
    EXPECT(ty_tensor_dtype(x) == TY_FLOAT32 && strcmp(ty_tensor_device(x), "cpu") == 0);
    make_mistakes(x);
    count_from_zero(x);
    differentiate(x);
    ty_release(x);
    return failures > 0;
}
