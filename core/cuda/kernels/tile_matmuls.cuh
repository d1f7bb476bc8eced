// The matmuls of shared_tiles.cuh on the tensor cores:
//     start_dots    sums = the first DEPTH columns of the first rows of `left`, 16 for each warp of a group,
//                   times those of the first rows of `right`
//     start_blend   sums += weights times the first rows of a tile
//     finish        waits for all but the LATEST of these calls, among them the one that makes `sums`

// ---- By one warp ----

// Four squares of 8 lines of 16 bytes. Each lane names a line.
template <bool TURNED> DEVICE void read_squares(unsigned (&x)[4], const void *line)
{
#define LDMATRIX(how) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) \
                 : "r"((unsigned)__cvta_generic_to_shared(line)) \
                 : "memory")
    if constexpr (TURNED)
        LDMATRIX(".trans");
    else
        LDMATRIX("");
}

// A lane's words of a factor. A float is the sum of two numbers in TF32.
template <class T, int N> struct Words {
    unsigned high[N], low[N];

    DEVICE Words(const unsigned (&words)[N])
    {
        EACH_OF (i, N) {
            high[i] = is_half<T> ? words[i] : (words[i] + 0x1000) & 0xffffe000U;
            low[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(high[i]));
            high[i] = !is_half<T> && TF32 ? for_tensor_cores(__uint_as_float(words[i])) : high[i];
        }
    }
};

template <class T> DEVICE void multiply_add(float *sums, const Words<T, 4> &left, const Words<T, 2> &right)
{
    if constexpr (is_half<T> || TF32) {
        warp_mma<T>(sums[0], sums[1], sums[2], sums[3], left.high, right.high);
    } else { // the tensor cores round towards zero, so they get only short sums
        float x[4] = {};
        warp_mma<T>(x[0], x[1], x[2], x[3], left.low, right.high);
        warp_mma<T>(x[0], x[1], x[2], x[3], left.high, right.low);
        warp_mma<T>(x[0], x[1], x[2], x[3], left.high, right.high);
        EACH_OF (i, 4)
            sums[i] += x[i];
    }
}

template <int DEPTH, class T, int M, int N, int R, int C>
DEVICE void dots_by_warp(Sums<N> &sums, Tile<T, M, C> left, Tile<T, R, C> right)
{
    constexpr int UNROLLED = is_half<T> ? 16 : 2;
    int lane = threadIdx.x % 32;
    sums = {};
#pragma unroll UNROLLED
    for (int piece = 0; piece < DEPTH / left.EACH; piece += 2) {
        unsigned a[4], b[4];
        read_squares<false>(a, left.piece(threadIdx.x / 32 % 4 * STRIP + lane % 16, piece + lane / 16));
        Words<T, 4> rows(a);
        EACH_OF (n, N / 16) {
            read_squares<false>(b, right.piece(16 * n + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
            multiply_add<T>(sums.x + 8 * n, rows, {{b[0], b[1]}});
            multiply_add<T>(sums.x + 8 * n + 4, rows, {{b[2], b[3]}});
        }
    }
}

template <class T, int N, int DEPTH, int R, int C>
DEVICE void blend_by_warp(Sums<N> &sums, Weights<T, DEPTH> &weights, Tile<T, R, C> rows)
{
    int lane = threadIdx.x % 32;
    EACH_OF (k, DEPTH / (2 * rows.EACH)) {
        const auto *w = weights.all.part + 4 * k;
        if constexpr (is_half<T>) {
            Words<T, 4> left({w[0], w[1], w[2], w[3]});
            EACH_OF (n, N / 16) {
                unsigned b[4];
                read_squares<true>(b, rows.piece(16 * k + lane % 16, 2 * n + lane / 16));
                multiply_add<T>(sums.x + 8 * n, left, {{b[0], b[1]}});
                multiply_add<T>(sums.x + 8 * n + 4, left, {{b[2], b[3]}});
            }
        } else { // the terms go in the order in which lanes hold them
            auto bits = [](float x) { return __float_as_uint(x); };
            Words<T, 4> left({bits(w[0]), bits(w[2]), bits(w[1]), bits(w[3])});
            auto word = [&](int row, int n) {
                return bits(*rows.element(8 * k + 2 * lane_part() + row, 8 * n + lane_line()));
            };
            EACH_OF (n, N / 8)
                multiply_add<T>(sums.x + 4 * n, left, {{word(0, n), word(1, n)}});
        }
    }
}

// ---- By a group of four warps ----

// The compiler may not move work on these registers past this point.
template <int N> DEVICE void pin(Sums<N> &sums)
{
    EACH_OF (i, sums.COUNT)
        asm volatile("" : "+f"(sums[i])::"memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_OF(type, columns, operands, adds, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " " operands \
                 "; }" __VA_ARGS__)
#define GROUP_MATMUL(...) \
    if constexpr (is_same<T, float16>) \
        WGMMA_OF("f16", __VA_ARGS__); \
    else \
        WGMMA_OF("bf16", __VA_ARGS__)

template <class T, int N> DEVICE void add_dots(float *x, uint64_t a, uint64_t b, int adds)
{
    // clang-format off
    if constexpr (N == 16) {
        GROUP_MATMUL("16", "{" FIRST_8 "}, %8, %9, adds, 1, 1, 0, 0", "%10",
                     : EIGHT(x, 0) : "l"(a), "l"(b), "r"(adds));
    } else if constexpr (N == 128) {
        start_wgmma<T, false>(*(float (*)[64])x, a, b, adds);
    } else if constexpr (N == 32) {
        GROUP_MATMUL("32", "{" FIRST_16 "}, %16, %17, adds, 1, 1, 0, 0", "%18",
                     : EIGHT(x, 0), EIGHT(x, 8) : "l"(a), "l"(b), "r"(adds));
    } else {
        static_assert(N == 64);
        GROUP_MATMUL("64", "{" FIRST_32 "}, %32, %33, adds, 1, 1, 0, 0", "%34",
                     : EIGHT(x, 0), EIGHT(x, 8), EIGHT(x, 16), EIGHT(x, 24) : "l"(a), "l"(b), "r"(adds));
    }
    // clang-format on
}

template <class T> DEVICE void add_blend(float *x, const unsigned *a, uint64_t b)
{
    // clang-format off
    GROUP_MATMUL("64", "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 1", "1",
                 : EIGHT(x, 0), EIGHT(x, 8), EIGHT(x, 16), EIGHT(x, 24)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    // clang-format on
}

DEVICE void commit_wgmmas()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int DEPTH, class T, int M, int N, int R, int C>
DEVICE void dots_by_group(Sums<N> &sums, Tile<T, M, C> left, Tile<T, R, C> right)
{
    uint64_t a = describe_factor(shared_address(left.start), 16);
    uint64_t b = describe_factor(shared_address(right.start), 16);
    open_wgmmas();
    EACH_OF (k, (DEPTH + 15) / 16)
        add_dots<T, N>(sums.x, a + (k / 4 * left.PANEL_BYTES + k % 4 * 32) / 16,
                       b + (k / 4 * right.PANEL_BYTES + k % 4 * 32) / 16, k > 0);
    commit_wgmmas();
}

template <class T, int N, int DEPTH, int R, int C>
DEVICE void blend_by_group(Sums<N> &sums, Weights<T, DEPTH> &weights, Tile<T, R, C> rows)
{
    uint64_t b = describe_factor(shared_address(rows.start), rows.PANEL_BYTES);
    EACH_OF (i, DEPTH / 4)
        asm volatile("" : "+r"(weights.all.part[i])::"memory");
    pin(sums);
    open_wgmmas();
    EACH_OF (k, DEPTH / 16)
        EACH_OF (panel, N / 64)
            add_blend<T>(sums.x + 32 * panel, weights.all.part + 4 * k,
                         b + (panel * rows.PANEL_BYTES + k * 16 * 128) / 16);
    commit_wgmmas();
}
#endif

// ---- Either way ----

template <int DEPTH, class T, int M, int N, int R, int C>
DEVICE void start_dots(Sums<N> &sums, Tile<T, M, C> left, Tile<T, R, C> right)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (in_groups<T>)
        dots_by_group<DEPTH>(sums, left, right);
    else
#endif
        dots_by_warp<DEPTH>(sums, left, right);
}

template <class T, int N, int DEPTH, int R, int C>
DEVICE void start_blend(Sums<N> &sums, Weights<T, DEPTH> &weights, Tile<T, R, C> rows)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (in_groups<T>)
        blend_by_group(sums, weights, rows);
    else
#endif
        blend_by_warp(sums, weights, rows);
}

template <class T, int LATEST = 0, int N> DEVICE void finish(Sums<N> &sums)
{
    if constexpr (in_groups<T>) {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
        pin(sums);
    }
}
