// quantized_matvec.cu's products for a few rows, where converting the codes would be most of the work. They
// stay bytes, and each group of activations becomes integers of a few DIGITS in base 256, times a power of
// two. That keeps more bits of the group's largest than their own dtype has, or for float32 nearly as many.
constexpr int DIGITS = is_half<Element> ? 2 : 3, BITS = is_half<Element> ? 15 : 22;

// Each digit's sums. Only the highest digit has a sign.
struct DigitSums {
    unsigned of[DIGITS][4] = {};

    DEVICE void add(const unsigned (&left)[4], const unsigned *first, const unsigned *second)
    {
        EACH_OF (d, DIGITS - 1)
            warp_mma_bytes<false>(of[d], left, {first[d], second[d]});
        warp_mma_bytes<true>(of[DIGITS - 1], left, {first[DIGITS - 1], second[DIGITS - 1]});
    }

    DEVICE float operator[](int i) const
    {
        float low = (float)(int)(of[1][i] * 256 + of[0][i]);
        return DIGITS > 2 ? (float)(int)of[DIGITS - 1][i] * 65536 + low : low;
    }
};

// A span's activations as factors for the tensor cores, with the sum of each group.
struct Factors {
    static constexpr float BIAS = 0;

    unsigned word[SETS][SET / STEP][DIGITS];
    float unit[SETS][2], total[1][SETS][2];

    // Finds the lane's digits of its group, and returns what 1 stands for: NaN unless all are finite.
    static DEVICE float to_digits(unsigned (&digits)[2][DIGITS], const Activations &x, int set)
    {
        float top = 0;
        EACH_OF (i, 4 * GROUP_STEPS)
            top = maximum(top, fabsf(x.at(0, set, i / 4, i % 4)));
        top = warp_reduce<Max, 4>(top);
        int exponent = max((int)(__float_as_uint(top) >> 23 & 255), BITS) - (BITS - 1);
        float factor = __uint_as_float(254 - exponent << 23);
        EACH_OF (step, GROUP_STEPS) {
            unsigned whole[4];
            EACH_OF (i, 4) // adding 1.5 * 2^23 rounds, and leaves the integer in the low bits
                whole[i] =
                    __float_as_uint(x.at(0, set, step, i) * factor + 0x1.8p23F) - (DIGITS > 2 ? 1 << 22 : 0);
            EACH_OF (d, DIGITS) {
                unsigned pick = d < 2 ? 0x5140 : 0x7362;
                digits[step][d] = __byte_perm(__byte_perm(whole[0], whole[1], pick),
                                              __byte_perm(whole[2], whole[3], pick), d % 2 ? 0x7632 : 0x5410);
            }
        }
        return __uint_as_float(exponent << 23) + (top - top);
    }

    DEVICE Factors(const Activations &x)
    {
        constexpr unsigned ONES = 0x01010101U;
        EACH_OF (set, SETS) {
            unsigned digits[2][DIGITS] = {};
            float own_unit = to_digits(digits, x, set);
            DigitSums sums;
            sums.add({ONES, ONES, ONES, ONES}, digits[0], digits[1]);
            EACH_OF (i, 2) {
                unit[set][i] = __shfl_sync(ALL_LANES, own_unit, 4 * (2 * lane_part() + i));
                total[0][set][i] = sums[i] * unit[set][i];
            }
            EACH_OF (step, SET / STEP)
                EACH_OF (d, DIGITS)
                    word[set][step][d] =
                        held(step / GROUP_STEPS == x.role(0).group ? digits[step % GROUP_STEPS][d] : 0);
        }
    }

    DEVICE void multiply(float (&dots)[1][4], const uint8_t *const (&span)[2], int set) const
    {
        DigitSums sums;
        EACH_OF (pair, SET / STEP / 2) {
            unsigned left[4];
            EACH_OF (i, 4)
                left[i] = four_codes<Ring::HAS_ALIGNED_WORDS>(
                    span[i % 2], set * SET + (2 * pair + i / 2) * STEP, lane_part());
            sums.add(left, word[set][2 * pair], word[set][2 * pair + 1]);
        }
        EACH_OF (i, 4)
            dots[0][i] = sums[i] * unit[set][i % 2];
    }
};
