// The asynchronous instructions of compute capability 9.0. Shared memory goes by 32-bit addresses, and holds
// boxes as lines of 128 bytes whose 16-byte pieces are swizzled.

DEVICE unsigned shared_address(const void *shared)
{
    return (unsigned)__cvta_generic_to_shared(shared);
}

// A barrier in shared memory that counts arrivals and the bytes of copies.
struct Barrier {
    unsigned address;

    DEVICE void set_up(int arrivals) const
    {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() const
    {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_expecting(int bytes) const
    {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }

    DEVICE void arrive_in_block(int block) const
    {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
                     "r"(block)
                     : "memory");
    }

    // Until it has completed for the time numbered `round` from 0. Round -1 is complete from the start.
    DEVICE void wait(int round) const
    {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "@!done bra again; }" ::"r"(address),
                     "r"(round & 1)
                     : "memory");
    }
};

// ---- The copy engine. Outside the matrix it reads zeros and writes nothing. ----

DEVICE void load_box(unsigned to, const void *map, const int (&at)[4], Barrier barrier)
{
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(barrier.address)
                 : "memory");
}

// A multiple of 16 aligned bytes.
DEVICE void load_bytes(unsigned to, const void *from, int bytes, Barrier barrier)
{
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address)
        : "memory");
}

// A multiple of 16 aligned bytes, which will not be needed again: they are the first to leave the L2 cache.
DEVICE void stream_bytes(unsigned to, const void *from, int bytes, Barrier barrier)
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier.address), "l"(policy)
                 : "memory");
}

// ---- Square `i` of 16 x 16 elements in a box, laid out in registers as results are ----

DEVICE unsigned square_in(unsigned box, int i)
{
    return box + threadIdx.x % 16 * 128 + ((2 * i + threadIdx.x % 32 / 16) ^ threadIdx.x % 8) * 16;
}

template <class T> DEVICE vector<T, 8> read_square(unsigned box, int i)
{
    vector<T, 8> x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.part[0]), "=r"(x.part[1]), "=r"(x.part[2]), "=r"(x.part[3])
                 : "r"(square_in(box, i))
                 : "memory");
    return x;
}

// ---- Matmuls by a group of four warps ----

// A factor in shared memory. If the sums run across its lines, the next 64 columns are `box_bytes` further
// on.
DEVICE uint64_t describe_factor(unsigned address, int box_bytes)
{
    return 1ULL << 62 | (1024ULL >> 4) << 32 | (uint64_t)(box_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}

#define EIGHT(x, i) \
    "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), "+f"(x[i + 4]), "+f"(x[i + 5]), \
        "+f"(x[i + 6]), "+f"(x[i + 7])
#define ALL_OF(x) \
    EIGHT(x, 0), EIGHT(x, 8), EIGHT(x, 16), EIGHT(x, 24), EIGHT(x, 32), EIGHT(x, 40), EIGHT(x, 48), \
        EIGHT(x, 56)

// Starts a matmul of 64 x 16 by 16 x 128. ACROSS: the factor's sums run across its lines, not along them.
template <class T, bool B_ACROSS, bool A_ACROSS = false>
DEVICE void start_wgmma(float (&sums)[64], uint64_t a, uint64_t b, int adds)
{
#define WGMMA(type) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" \
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
                 "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
                 "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
                 "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, adds, 1, 1, %68, %67; }" \
                 : ALL_OF(sums) \
                 : "l"(a), "l"(b), "r"(adds), "n"((int)B_ACROSS), "n"((int)A_ACROSS))
    if constexpr (is_same<T, float16>)
        WGMMA("f16");
    else
        WGMMA("bf16");
}

DEVICE void open_wgmmas()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
