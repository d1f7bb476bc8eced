/* Who owns what, and what is refused, in tycho/exchange.h. */
#include <dlpack/dlpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <tycho/exchange.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (printf("line %d: %s (%s)\n", __LINE__, #condition, ty_error_message()), exit(1)))

static int releases;

static void count_release(void *owner)
{
    *(int *)owner += 1;
}

static void count_deletion(DLManagedTensor *managed)
{
    count_release(managed->manager_ctx);
}

static void wrap_host_memory(void)
{
    float numbers[] = {1, 2, 3, 4};
    ty_memory memory = {numbers,           TY_FLOAT32, 2, (int64_t[]){2, 2}, .release = count_release,
                        .owner = &releases};
    ty_tensor *x = NULL, *row = NULL, *same = NULL;
    CHECK(!ty_tensor_wrap(&memory, &x));
    CHECK(!ty_call("select", (ty_value[]){ty_tensor_value(x), ty_integer_value(0), ty_integer_value(1)}, 3,
                   &row, 1));
    ty_release(x);
    CHECK(!ty_call("neg_", (ty_value[]){ty_tensor_value(row)}, 1, &same, 1));
    CHECK(numbers[1] == 2 && numbers[2] == -3 && releases == 0);
    ty_release(same);
    ty_release(row);
    CHECK(releases == 1);
    CHECK(ty_tensor_wrap(NULL, &x) && !x && ty_tensor_wrap(&memory, NULL) && releases == 1);
}

static void take_dlpack(void)
{
    int32_t numbers[] = {5, 6, 7};
    DLTensor good = {numbers, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, (int64_t[]){2}, NULL, sizeof(int32_t)};
    DLTensor bad[] = {good, good, good, good, good, good, good, good, good, good};
    bad[0].dtype.code = kDLComplex;
    bad[1].dtype.lanes = 4;
    bad[2].device.device_type = kDLVulkan;
    bad[3].strides = (int64_t[]){-1};
    bad[4].strides = (int64_t[]){INT64_MAX};
    bad[5].ndim = TY_MAX_RANK + 1;
    bad[6].ndim = -1;
    bad[7].shape = (int64_t[]){-2};
    bad[8].data = NULL;
    bad[9].byte_offset = 1;
    ty_tensor *x = NULL;
    releases = 0;
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        CHECK(ty_tensor_from_dlpack(&(DLManagedTensor){bad[i], &releases, count_deletion}, &x) && !x);

    DLManagedTensor managed = {good, &releases, count_deletion}, *again = NULL;
    CHECK(!ty_tensor_from_dlpack(&managed, &x) && !ty_tensor_to_dlpack(x, &again));
    ty_release(x);
    CHECK(again->dl_tensor.data == numbers + 1 && again->dl_tensor.shape[0] == 2 && releases == 0);
    again->deleter(again);
    CHECK(releases == 1);
}

int main(void)
{
    wrap_host_memory();
    take_dlpack();
    return 0;
}
