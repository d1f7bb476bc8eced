// Where a block's work lies among groups whose ends are in memory. Each warp finds that out for itself.
#include "grouped_matmul.h"

struct Span {
    int group, first, end;
};

// After the last group comes one of the rows that are left. A bad end is reported, and held within bounds.
DEVICE Span span_of(const ty_groups &groups, int group)
{
    int64_t first = group > groups.count ? groups.limit : group ? groups.ends[group - 1] : 0;
    int64_t end = group < groups.count ? groups.ends[group] : groups.limit;
    if (group < groups.count && (end < first || end > groups.limit))
        flag_fault(groups.faults, groups.fault, end, groups.limit);
    first = minimum<int64_t>(maximum<int64_t>(first, 0), groups.limit);
    return {group, (int)first, (int)minimum<int64_t>(maximum(end, first), groups.limit)};
}

// Piece `number`, when each group is cut into pieces of up to HEIGHT rows. Past the last it is empty.
template <int HEIGHT> DEVICE Span find_piece(const ty_groups &groups, int number)
{
    constexpr int EACH = 4; // groups that a lane loads at once
    int lane = threadIdx.x % 32;
    for (int base = 0; base <= groups.count; base += 32 * EACH) {
        Span span[EACH], own = {};
        int pieces = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            span[i] = span_of(groups, base + lane * EACH + i);
            pieces += (span[i].end - span[i].first + HEIGHT - 1) / HEIGHT;
        }
        int through = pieces;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            int before = __shfl_up_sync(ALL_LANES, through, distance);
            through += lane >= distance ? before : 0;
        }
        int left = number - (through - pieces);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            int count = (span[i].end - span[i].first + HEIGHT - 1) / HEIGHT;
            if (left >= 0 && left < count) {
                int first = span[i].first + left * HEIGHT;
                own = {span[i].group, first, minimum(first + HEIGHT, span[i].end)};
            }
            left -= count;
        }
        if (int finder = __ffs(__ballot_sync(ALL_LANES, own.end > own.first)))
            return {__shfl_sync(ALL_LANES, own.group, finder - 1),
                    __shfl_sync(ALL_LANES, own.first, finder - 1),
                    __shfl_sync(ALL_LANES, own.end, finder - 1)};
        number -= __shfl_sync(ALL_LANES, through, 31);
    }
    return {};
}

// The matmul for the block's tile of the result. `a_rows` says that a is row-major, and `b_rows` that b's
// transpose is. `length` is 0 where the result is zero, and `rows` where there is no tile.
template <class T> struct Share {
    const T *a, *b;
    T *out;
    int rows, columns, length;

    DEVICE Share(const ty_grouped_matmul_arguments &all, bool splits_sums, bool a_rows, bool b_rows)
    {
        constexpr int SIDE = TY_GROUPED_TILE;
        unsigned across = (all.columns + SIDE - 1) / SIDE, down = (all.rows + SIDE - 1) / SIDE;
        int band = blockIdx.x / across, column = blockIdx.x % across * SIDE;
        Span span = splits_sums ? span_of(all.groups, band / down) : find_piece<SIDE>(all.groups, band);
        int row = splits_sums ? band % down * SIDE : span.first, k = splits_sums ? span.first : 0;
        rows = splits_sums ? minimum(all.rows - row, SIDE) : span.end - span.first;
        columns = minimum(all.columns - column, SIDE);
        length = splits_sums ? span.end - span.first : span.group < all.groups.count ? all.length : 0;
        a = (const T *)all.a + (a_rows ? row * all.a_step + k : k * all.a_step + row);
        b = (const T *)all.b + span.group * all.b_group +
            (b_rows ? column * all.b_step + k : k * all.b_step + column);
        out =
            (T *)all.out + ((splits_sums ? (int64_t)span.group * all.rows : 0) + row) * all.columns + column;
    }
};
