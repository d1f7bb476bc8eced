// The plug-in that cpu/pocketfft.h describes.
#include "cpu/pocketfft.h"

// Its threads never start. Turning them off would also unlock the cache of plans.
#define POCKETFFT_CACHE_SIZE 16
#include <pocketfft_hdronly.h>

namespace
{

#ifdef __AVX2__
constexpr size_t vector_bytes = 32;
#else
constexpr size_t vector_bytes = 16;
#endif
using floats = float __attribute__((vector_size(vector_bytes)));
using doubles = double __attribute__((vector_size(vector_bytes)));

// pocketfft's own loops over lines spend more time on filling the lanes than on the transforms.
template <typename Real, typename Element> void transform(const ty_line_transform &kind, void *data)
{
    using namespace pocketfft::detail;
    if (kind.is_real)
        get_plan<pocketfft_r<Real>>(kind.length)
            ->exec(static_cast<Element *>(data), Real(1), !kind.is_inverse);
    else
        get_plan<pocketfft_c<Real>>(kind.length)
            ->exec(static_cast<cmplx<Element> *>(data), Real(1), !kind.is_inverse);
}

} // namespace

extern "C" __attribute__((visibility("default"))) bool ty_pocketfft(const ty_line_transform *kind, void *data,
                                                                    bool in_lanes)
{
    try {
        if (kind->is_double)
            (in_lanes ? transform<double, doubles> : transform<double, double>)(*kind, data);
        else
            (in_lanes ? transform<float, floats> : transform<float, float>)(*kind, data);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}
