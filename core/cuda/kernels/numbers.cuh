// Arithmetic on numbers of DTYPE that are real or, if PARTS is 2, complex.
#ifndef TY_NUMBERS_CUH
#define TY_NUMBERS_CUH

typedef element_of<DTYPE> Part;

struct Number {
    Part part[PARTS];

    DEVICE Part imaginary() const
    {
        return PARTS == 2 ? part[PARTS - 1] : 0;
    }
};

DEVICE Number number(Part real, Part imaginary)
{
    Number x;
    x.part[PARTS - 1] = imaginary, x.part[0] = real;
    return x;
}

// clang-format off
DEVICE Number conjugate(Number x) { return number(x.part[0], -x.imaginary()); }
DEVICE Part largest_part(Number x) { return maximum((Part)fabs(x.part[0]), (Part)fabs(x.imaginary())); }
DEVICE Part rough_size(Number x) { return fabs(x.part[0]) + fabs(x.imaginary()); }
DEVICE Number operator+(Number a, Number b) { return number(a.part[0] + b.part[0], a.imaginary() + b.imaginary()); }
DEVICE Number operator-(Number a, Number b) { return number(a.part[0] - b.part[0], a.imaginary() - b.imaginary()); }
DEVICE Number operator/(Number a, Part b) { return number(a.part[0] / b, a.imaginary() / b); }
// clang-format on

DEVICE Number operator*(Number a, Number b)
{
    if constexpr (PARTS == 1)
        return {a.part[0] * b.part[0]};
    else
        return number(a.part[0] * b.part[0] - a.imaginary() * b.imaginary(),
                      a.part[0] * b.imaginary() + a.imaginary() * b.part[0]);
}

DEVICE Number operator/(Number a, Number b)
{
    if constexpr (PARTS == 1)
        return a / b.part[0];
    Number turn = conjugate(b / largest_part(b)); // so that no square overflows
    return a * turn / (b * turn).part[0];
}

DEVICE Number warp_sum(Number x)
{
    EACH_OF (part, PARTS)
        x.part[part] = warp_reduce<Sum>(x.part[part]);
    return x;
}

#endif
