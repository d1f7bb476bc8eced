// What the window kernels share.
#include "window.h"

using Element = element_of<DTYPE>;
using Real = math_of<DTYPE>;

// Returns number % divisor, and leaves the quotient in `number`.
DEVICE int peel(uint32_t &number, const ty_divisor &divisor)
{
    uint32_t quotient = ((uint32_t)((uint64_t)number * divisor.multiplier >> 32) + number) >> divisor.shift;
    uint32_t remainder = number - quotient * divisor.value;
    number = quotient;
    return remainder;
}

DEVICE bool is_below(int position, int size)
{
    return (unsigned)position < (unsigned)size;
}
