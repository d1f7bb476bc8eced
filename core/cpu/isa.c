#include "cpu/isa.h"

#include "base/log.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

const char *ty_isa_name(ty_isa isa)
{
    static const char *const names[] = {"baseline", "neon", "avx2", "avx512"};
    return names[isa];
}

static ty_isa detect(void)
{
#ifdef __x86_64__
    /* Every processor with these two has F16C too. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return TY_ISA_BASELINE;
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return wide ? TY_ISA_AVX512 : TY_ISA_AVX2;
#elif defined(__aarch64__)
    return TY_ISA_NEON;
#else
    return TY_ISA_BASELINE;
#endif
}

static ty_isa choose(void)
{
    ty_isa best = detect();
    const char *wanted = getenv("TYCHO_CPU_ISA");
    if (!wanted || !*wanted)
        return best;
    for (ty_isa isa = TY_ISA_BASELINE; isa <= TY_ISA_AVX512; isa++)
        if (!strcmp(wanted, ty_isa_name(isa)))
            return isa == TY_ISA_NEON ? best : TY_MIN(isa, best); /* NEON is no step below AVX2 */
    ty_log(TY_LOG_WARNING, "TYCHO_CPU_ISA is '%s', not baseline, neon, avx2 or avx512; using %s", wanted,
           ty_isa_name(best));
    return best;
}

ty_isa ty_cpu_isa(void)
{
    static atomic_int known = -1;
    int isa = atomic_load_explicit(&known, memory_order_relaxed);
    if (isa < 0) {
        isa = choose();
        atomic_store_explicit(&known, isa, memory_order_relaxed);
    }
    return (ty_isa)isa;
}

#ifdef __x86_64__
/* Linux wants to be asked before a process uses AMX's registers. */
static bool may_use_tiles(void)
{
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

static int detect_extensions(void)
{
    const char *wanted = getenv("TYCHO_CPU_EXTENSIONS");
    if (wanted && !strcmp(wanted, "none"))
        return 0;
#ifdef __x86_64__
    /* Older compilers have no names for these in __builtin_cpu_supports. */
    unsigned first = 0, second = 0, third = 0, unused = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &first, &third);
    __get_cpuid_count(7, 1, &second, &unused, &unused, &unused);
    bool avx512_vnni = first >> 11 & 1, avx_vnni = second >> 4 & 1, avx512_bf16 = second >> 5 & 1;
    bool amx = avx512_vnni && avx512_bf16 && third >> 22 & 1 && third >> 24 & 1 && third >> 25 & 1;
    if (ty_cpu_isa() == TY_ISA_AVX512)
        return avx512_vnni * TY_INTEGER_DOTS | avx512_bf16 * TY_BFLOAT16_DOTS |
               (amx && may_use_tiles()) * TY_MATRIX_TILES;
    if (ty_cpu_isa() == TY_ISA_AVX2)
        return avx_vnni * TY_INTEGER_DOTS;
#elif defined(__aarch64__)
    bool dotprod = getauxval(AT_HWCAP) >> 20 & 1, bf16 = getauxval(AT_HWCAP2) >> 14 & 1;
    if (ty_cpu_isa() == TY_ISA_NEON)
        return dotprod * TY_INTEGER_DOTS | bf16 * TY_BFLOAT16_DOTS;
#endif
    return 0;
}

bool ty_cpu_has(ty_cpu_extension extension)
{
    static atomic_int known = -1;
    int extensions = atomic_load_explicit(&known, memory_order_relaxed);
    if (extensions < 0) {
        extensions = detect_extensions();
        atomic_store_explicit(&known, extensions, memory_order_relaxed);
    }
    return extensions & (int)extension;
}

bool ty_cpu_has_small_cache(void)
{
    static atomic_long known;
    long bytes = atomic_load_explicit(&known, memory_order_relaxed);
    if (!bytes) {
        bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
        bytes = bytes > 0 ? bytes : LONG_MAX;
        atomic_store_explicit(&known, bytes, memory_order_relaxed);
    }
    return bytes < 1 << 20;
}
