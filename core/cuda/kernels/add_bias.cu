// Adds a bias to each row of a product, where cuBLASLt cannot.
// sample: add_bias THREADS=256 DTYPE=TY_FLOAT16 OUT_DTYPE=TY_FLOAT32
#include "add_bias.h"

using Element = element_of<DTYPE>;
using Result = element_of<OUT_DTYPE>;
using Real = math_of<DTYPE>;

DEVICE void add_bias(const ty_bias_arguments &a)
{
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    Result *out = (Result *)a.out;
    if (i < a.count)
        out[i] =
            convert<Result>(convert<Real>(out[i]) + convert<Real>(((const Element *)a.bias)[i % a.columns]));
}
