#include "cpu/isa.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

const char *ty_isa_name(ty_isa isa)
{
    static const char *const names[] = {"baseline", "avx2", "avx512"};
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
            return TY_MIN(isa, best);
    ty_log(TY_LOG_WARNING, "TYCHO_CPU_ISA is '%s', not baseline, avx2 or avx512; using %s", wanted,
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
