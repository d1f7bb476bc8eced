// The plug-in that cpu/pocketfft.h describes.
#include "cpu/pocketfft.h"

// Its threads never start, since each call asks for one. Turning them off would also unlock the cache of
// plans.
#define POCKETFFT_CACHE_SIZE 16
#include <pocketfft_hdronly.h>

namespace
{

template <typename Real> void transform(const ty_fft_lines &lines)
{
    using Complex = std::complex<Real>;
    const pocketfft::shape_t shape{lines.count, lines.length};
    const pocketfft::stride_t from(lines.from_steps, lines.from_steps + 2),
        to(lines.to_steps, lines.to_steps + 2);
    if (!lines.is_real)
        pocketfft::c2c(shape, from, to, {1}, !lines.is_inverse, reinterpret_cast<const Complex *>(lines.from),
                       reinterpret_cast<Complex *>(lines.to), Real(1));
    else if (lines.is_inverse)
        pocketfft::c2r(shape, from, to, 1, false, reinterpret_cast<const Complex *>(lines.from),
                       reinterpret_cast<Real *>(lines.to), Real(1));
    else
        pocketfft::r2c(shape, from, to, 1, true, reinterpret_cast<const Real *>(lines.from),
                       reinterpret_cast<Complex *>(lines.to), Real(1));
}

} // namespace

extern "C" __attribute__((visibility("default"))) bool ty_pocketfft(const ty_fft_lines *lines)
{
    try {
        (lines->is_double ? transform<double> : transform<float>)(*lines);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}
