/* Succeeds if the installed library sums 1, 2 and 3 to 6. */
#include <tycho/tycho.h>

int main(void)
{
    ty_tensor *x = NULL, *sum = NULL;
    double total = 0;
    if (!ty_tensor_create((float[]){1, 2, 3}, TY_FLOAT32, (int64_t[]){3}, 1, "cpu", &x) &&
        !ty_call("sum", (ty_value[]){ty_tensor_value(x)}, 1, &sum, 1))
        ty_tensor_item(sum, &total);
    ty_release(sum);
    ty_release(x);
    return total != 6;
}
