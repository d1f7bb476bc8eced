// A small memset, by one block.
// sample: set_bytes THREADS=256
#include "set_bytes.h"

DEVICE void set_bytes(const ty_set_bytes_arguments &a)
{
    for (int i = threadIdx.x; i < a.count; i += THREADS)
        ((uint8_t *)a.address)[i] = a.value >> (i & (a.period - 1)) * 8;
}
