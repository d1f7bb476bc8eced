/* The numbers from which exponentials are made, by the vector loops and by chains. */
#ifndef TY_CPU_EXPONENTIAL_H
#define TY_CPU_EXPONENTIAL_H

#define TY_ROUNDER 0x1.8p23F /* adding it leaves an integer in the low bits */
#define TY_LOG2_E 1.442695041F
#define TY_MINUS_LN2_PARTS -0x1.62e4p-1F, -0x1.7f7d1cp-20F
/* (exp(r) - 1 - r) / r^2, from the highest power down. */
#define TY_EXP_SERIES 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F

/* The same for float64. The series is exact to a twentieth of the last digit. */
#define TY_ROUNDER64 0x1.8p52
#define TY_MINUS_LN2_PARTS64 -0x1.62e42fefa39efp-1, -0x1.abc9e3b39803fp-56
#define TY_EXP_SERIES64 \
    1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, \
        1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5

#endif
