/* The numbers from which float32's exponential is made, by simd/vector_math.h and by chains. */
#ifndef TY_CPU_EXPONENTIAL_H
#define TY_CPU_EXPONENTIAL_H

#define TY_ROUNDER 0x1.8p23F /* adding it leaves an integer in the low bits */
#define TY_LOG2_E 1.442695041F
#define TY_MINUS_LN2_PARTS -0x1.62e4p-1F, -0x1.7f7d1cp-20F
/* (exp(r) - 1 - r) / r^2, from the highest power down. */
#define TY_EXP_SERIES 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F

#endif
