// Reads the codes of quantised blocks four at a time. FORMAT is as for ty_numbered_format.
#include "block_formats.h"
#include "blocks.h"

#define FORMAT_ROW(dtype, name, ...) {__VA_ARGS__},
constexpr ty_block_format FORMATS[] = {TY_BLOCK_FORMATS(FORMAT_ROW)}, BLOCK = FORMATS[FORMAT];
constexpr bool HAS_SIGNED_CODES = BLOCK.low.bits == 8;

// A plane's bits of four elements, one to a byte. They are quarter `quarter` of the 16 that start at `first`.
// `blocks` is even, and with ALIGNED a multiple of 4.
template <bool ALIGNED>
DEVICE unsigned plane_bits(ty_bit_plane plane, const uint8_t *blocks, int first, int quarter)
{
    int at = first / BLOCK.length * BLOCK.bytes + ty_plane_byte(plane, first % BLOCK.length);
    const uint16_t *halves = (const uint16_t *)(blocks + at);
    if (plane.run == 1)
        return (*halves >> 4 * quarter & 15) * 0x00204081U & 0x01010101U;
    unsigned word = ALIGNED && at % 4 == 0
                        ? ((const unsigned *)halves)[quarter]
                        : __byte_perm(halves[2 * quarter], halves[2 * quarter + 1], 0x5410);
    return word >> ty_plane_shift(plane, first % BLOCK.length) & ((1U << plane.bits) - 1) * 0x01010101U;
}

template <bool ALIGNED> DEVICE unsigned four_codes(const uint8_t *blocks, int first, int quarter)
{
    unsigned low = plane_bits<ALIGNED>(BLOCK.low, blocks, first, quarter);
    return BLOCK.high.bits ? low | plane_bits<ALIGNED>(BLOCK.high, blocks, first, quarter) << 4 : low;
}

// A byte at the low end of 2^23 is a float already, and converting integers is slow.
DEVICE float byte_above_2p23(unsigned word, int i)
{
    return __uint_as_float(__byte_perm(word, 0x4b000000U, 0x7440 + i));
}

// As ty_group_scale and ty_group_offset. Factors of six bits are unpacked by the word, which neighbours
// share.
template <bool ALIGNED> DEVICE ty_group_fit fit_of_group(const uint8_t *block, unsigned group)
{
    if (!ALIGNED || BLOCK.factors_at < 0 || BLOCK.offset_at < 0)
        return {ty_group_scale(BLOCK, block, group), ty_group_offset(BLOCK, block, group)};
    const unsigned *words = (const unsigned *)(block + BLOCK.factors_at);
    auto times_factor = [&](float unit, int kind) {
        unsigned first = words[kind], last = words[2] >> 4 * kind & 0x0f0f0f0fU | first >> 2 & 0x30303030U;
        return (byte_above_2p23(!(group & 4) ? first & 0x3f3f3f3fU : last, group % 4) - 0x1p23F) * unit;
    };
    return {times_factor(ty_block_half(block + BLOCK.scale_at), 0),
            times_factor(-ty_block_half(block + BLOCK.offset_at), 1)};
}
