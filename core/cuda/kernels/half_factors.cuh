// quantized_matvec.cu's products for many rows: the codes are exact in half precision.
using Half = element_of<DTYPE == TY_FLOAT16 ? TY_FLOAT16 : TY_BFLOAT16>;

// A span's activations as factors for the tensor cores, with the sum of each group.
struct Factors {
    // A byte below 128 becomes BIAS more than that when EXPONENT is put in front of it.
    static constexpr unsigned EXPONENT = is_same<Half, float16> ? 0x64 : 0x43, SIGN = 0x80;
    static constexpr float BIAS = is_same<Half, float16> ? 1024 : 128;

    vector<Half, 4> term[RESULTS][SETS][GROUP_STEPS];
    float total[RESULTS][SETS][2];

    static DEVICE void add_product(float (&sums)[4], const unsigned (&left)[4], vector<Half, 4> right)
    {
        warp_mma<Half>(sums[0], sums[1], sums[2], sums[3], left, right.part);
    }

    static DEVICE vector<Half, 4> term_of(const Activations &x, int r, int set, int step)
    {
        if (is_half<Element> && x.WIDTH == 4)
            return (const vector<Half, 4> &)x.piece[r][set][step][0];
        float values[4];
        EACH_OF (i, 4)
            values[i] = x.at(r, set, step, i) - (x.role(r).term ? narrow<Half>(x.at(r, set, step, i)) : 0);
        return pack<Half>(values);
    }

    DEVICE Factors(const Activations &x)
    {
        constexpr unsigned ONES = is_same<Half, float16> ? 0x3c003c00 : 0x3f803f80;
        EACH_OF (r, RESULTS)
            EACH_OF (set, SETS) {
                float sums[4] = {};
                EACH_OF (step, GROUP_STEPS) {
                    term[r][set][step] = term_of(x, r, set, step);
                    add_product(sums, {ONES, ONES, ONES, ONES}, term[r][set][step]);
                }
                total[r][set][0] = sums[0], total[r][set][1] = sums[1];
            }
    }

    // A signed code is its low bits less its top bit, and the biases cancel.
    DEVICE void multiply(float (&dots)[RESULTS][4], const uint8_t *const (&span)[2], int set) const
    {
        EACH_OF (step, GROUP_STEPS)
            EACH_OF (is_top, 1 + HAS_SIGNED_CODES) {
                unsigned left[4], front = (is_top ? EXPONENT | SIGN : EXPONENT) * 0x01010101U;
                EACH_OF (i, 2) {
                    unsigned codes =
                        four_codes<Ring::HAS_ALIGNED_WORDS>(span[i], set * SET + step * STEP, lane_part());
                    codes &= !HAS_SIGNED_CODES ? ~0U : is_top ? 0x80808080U : 0x7f7f7f7fU;
                    left[i] = __byte_perm(codes, front, 0x4140),
                    left[2 + i] = __byte_perm(codes, front, 0x4342);
                }
                EACH_OF (r, RESULTS)
                    add_product(dots[r], left, term[r][set][step]);
            }
    }
};
