/* The short-time Fourier transform and its inverse. */
#include "autograd/complex.h"
#include "ops/geometry.h"

#include <inttypes.h>

/* The two operators' arguments start alike. */
enum { X, N_FFT, HOP, WIN_LENGTH, WINDOW, CENTER };

typedef struct {
    int64_t n, hop, width;
    ty_tensor *window; /* of n elements, or NULL for ones */
} framing;

static ty_status read_framing(const ty_value *arg, ty_dtype real, framing *f)
{
    ty_tensor *window = arg[WINDOW].tensor;
    f->n = arg[N_FFT].integer;
    f->hop = arg[HOP].kind ? arg[HOP].integer : f->n / 4;
    f->width = arg[WIN_LENGTH].kind ? arg[WIN_LENGTH].integer : f->n;
    if (f->n < 1 || f->hop < 1 || f->width < 1 || f->width > f->n)
        return ty_fail(TY_ERR_ARGUMENT,
                       "n_fft and hop_length must be 1 or more, and win_length from 1 to n_fft, got %" PRId64
                       ", %" PRId64 " and %" PRId64,
                       f->n, f->hop, f->width);
    if (window && (window->rank != 1 || window->size[0] != f->width))
        return ty_fail(TY_ERR_SHAPE, "window must be a vector of win_length, %" PRId64 ", got %s", f->width,
                       ty_describe(window).text);
    if (!window && f->width < f->n)
        window = ty_full(arg[X].tensor->device, real, &f->width, 1, TY_VALUE(1));
    int64_t spare = f->n - f->width;
    f->window = spare ? TY_OP("constant_pad", window, TY_INTS(spare / 2, spare - spare / 2)) : window;
    return ty_failure();
}

static ty_tensor *stft(const ty_value *arg)
{
    enum { PAD_MODE = CENTER + 1, NORMALIZED, ONESIDED, RETURN_COMPLEX, ALIGN_TO_WINDOW };
    ty_tensor *x = arg[X].tensor;
    if (!ty_is_inexact(x->dtype) || x->rank == 0)
        return ty_refuse(TY_ERR_DTYPE, "x must be [..., samples] of float or complex numbers, got %s",
                         ty_describe(x).text);
    x = ty_cast(x, ty_math_dtype(x->dtype));
    framing f;
    if (read_framing(arg, ty_part_dtype(x->dtype), &f))
        return ty_placeholder();
    bool is_complex = ty_is_complex(x->dtype) || (f.window && ty_is_complex(f.window->dtype));
    bool is_half = arg[ONESIDED].kind ? arg[ONESIDED].integer : !is_complex;
    if (is_half && is_complex)
        return ty_refuse(TY_ERR_ARGUMENT, "onesided needs a real signal and a real window");
    if (arg[CENTER].integer && arg[ALIGN_TO_WINDOW].integer)
        return ty_refuse(TY_ERR_ARGUMENT, "align_to_window needs center = false");
    int64_t spare = arg[ALIGN_TO_WINDOW].integer ? f.n - f.width : 0;
    if (arg[CENTER].integer)
        x = TY_OP("pad", x, TY_INTS(f.n / 2, f.n / 2), arg[PAD_MODE]);
    else if (spare)
        x = TY_OP("constant_pad", x, TY_INTS(spare / 2, spare - spare / 2));
    if (!ty_failure() && ty_size(x, -1) < f.n)
        return ty_refuse(TY_ERR_SHAPE, "%s is shorter than one frame of %" PRId64,
                         ty_describe(arg[X].tensor).text, f.n);
    ty_tensor *frames = TY_OP("unfold", x, -1, f.n, f.hop);
    ty_tensor *y = TY_OP(is_half ? "fft.rfft" : "fft.fft", f.window ? TY_OP("mul", frames, f.window) : frames,
                         TY_DEFAULT, -1, arg[NORMALIZED].integer ? "ortho" : "backward");
    y = TY_OP("transpose", y, -2, -1);
    return arg[RETURN_COMPLEX].integer ? y : TY_OP("view_as_real", y);
}

/* The sum of [rows, count, n] frames that start `hop` apart, as [rows, samples], with some zeros after.
 * Each frame is cut into pieces of one hop, and a row of one hop too few shifts each kind of piece by one. */
static ty_tensor *overlap_add(ty_tensor *frames, int64_t hop)
{
    int64_t rows = ty_size(frames, 0), count = ty_size(frames, 1), n = ty_size(frames, 2);
    int64_t pieces = (n + hop - 1) / hop, length = (count + pieces - 1) * hop;
    ty_tensor *x = n % hop ? ty_append_zeros(frames, 2, pieces * hop - n) : frames;
    x = ty_transpose(TY_RESHAPE(x, rows, count, pieces, hop), 1, 2);
    x = TY_RESHAPE(ty_append_zeros(x, 2, pieces), rows, pieces * (length + hop));
    return TY_OP("sum", TY_RESHAPE(TY_OP("slice", x, 1, 0, pieces * length, 1), rows, pieces, length), 1);
}

static ty_tensor *istft(const ty_value *arg)
{
    enum { NORMALIZED = CENTER + 1, ONESIDED, LENGTH, RETURN_COMPLEX };
    static ty_formula divide = {"istft", "x weight #sample", "y",
                                "y = where(check(gap, !(abs(weight) < 1e-11), sample, 0), x / weight, 0)"};
    ty_tensor *x = arg[X].tensor;
    if (!ty_is_complex(x->dtype) || x->rank < 2 || ty_size(x, -1) == 0)
        return ty_refuse(TY_ERR_DTYPE, "x must be complex [..., bins, frames], as stft gives it, got %s%s",
                         ty_describe(x).text, ty_size(x, -1) == 2 ? "; use view_as_complex" : "");
    framing f;
    if (read_framing(arg, ty_part_dtype(x->dtype), &f))
        return ty_placeholder();
    int64_t bins = ty_size(x, -2), count = ty_size(x, -1), rows = ty_product(x->size, x->rank - 2);
    bool is_half = arg[ONESIDED].kind ? arg[ONESIDED].integer : bins != f.n;
    if (bins != (is_half ? f.n / 2 + 1 : f.n))
        return ty_refuse(TY_ERR_SHAPE, "an n_fft of %" PRId64 " makes %" PRId64 " bins, but x is %s", f.n,
                         is_half ? f.n / 2 + 1 : f.n, ty_describe(x).text);
    if (f.hop > f.width)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "a hop_length of %" PRId64 " leaves gaps between windows of %" PRId64, f.hop,
                         f.width);
    bool is_complex = arg[RETURN_COMPLEX].integer;
    if (is_complex ? is_half : f.window && ty_is_complex(f.window->dtype))
        return ty_refuse(TY_ERR_ARGUMENT, is_complex ? "a onesided spectrum gives no complex signal"
                                                     : "a complex window needs return_complex = true");
    if (arg[LENGTH].kind && arg[LENGTH].integer < 1)
        return ty_refuse(TY_ERR_ARGUMENT, "length must be 1 or more, got %" PRId64, arg[LENGTH].integer);

    ty_tensor *window =
        f.window ? f.window : ty_full(x->device, ty_part_dtype(x->dtype), &f.n, 1, TY_VALUE(1));
    window = ty_cast(window, ty_promote(window->dtype, ty_part_dtype(x->dtype)));
    ty_tensor *frames = TY_OP(is_complex ? "fft.ifft" : "fft.irfft", ty_transpose(x, -2, -1), f.n, -1,
                              arg[NORMALIZED].integer ? "ortho" : "backward");
    ty_tensor *sums = overlap_add(TY_RESHAPE(TY_OP("mul", frames, window), rows, count, f.n), f.hop);
    ty_tensor *weights = overlap_add(TY_OP("expand", TY_OP("square", window), TY_INTS(1, count, f.n)), f.hop);

    int64_t start = arg[CENTER].integer ? f.n / 2 : 0, covered = f.n + f.hop * (count - 1) - start;
    int64_t length = arg[LENGTH].kind ? arg[LENGTH].integer : covered - start, kept = TY_MIN(length, covered);
    ty_tensor *y = ty_evaluate(&divide,
                               &(ty_evaluation){TY_INPUTS(TY_OP("slice", sums, 1, start, start + kept, 1),
                                                          TY_OP("slice", weights, 1, start, start + kept, 1),
                                                          ty_positions_along(ty_origin(), kept, 1, 2)),
                                                sums->dtype},
                               NULL);
    y = length > kept ? ty_append_zeros(y, 1, length - kept) : y;
    return ty_with_shape(y, ty_spliced(ty_shape_of(x), x->rank - 2, 2, &length, 1));
}

#define FRAMING \
    "tensor x, int n_fft, int hop_length=none, int win_length=none, tensor window=none, bool center=true, "
#define SPECTRUM "ty.stft(ty.randn(64), 16, { window = ty.hann_window(16) })"

const ty_operator ty_stft_operators[] = {
    {"stft",
     FRAMING
     "constant|reflect|replicate|circular pad_mode=reflect, bool normalized=false, bool onesided=none, "
     "bool return_complex=true, bool align_to_window=false",
     "The spectra [..., bins, frames] of [..., samples] in frames of n_fft, a quarter of that apart by "
     "default, each times the window. A real signal gives only the bins of `rfft`.",
     .example = SPECTRUM ".shape", .flags = TY_TAKES_COMPLEX, .run = stft},
    {"istft", FRAMING "bool normalized=false, bool onesided=none, int length=none, bool return_complex=false",
     "The signal whose `stft` with these options is nearest to x. `length` restores its number of samples.",
     .example = "ty.istft(" SPECTRUM ", 16, { window = ty.hann_window(16) }).shape",
     .flags = TY_TAKES_COMPLEX, .run = istft},
    {0},
};
