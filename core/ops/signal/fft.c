/* Discrete Fourier transforms. */
#include "autograd/complex.h"
#include "ops/creation/creation.h"
#include "ops/geometry.h"

#include <inttypes.h>
#include <math.h>

/* ---- The primitive: the last dimensions of a tensor that has the right dtype and sizes ----
 *
 * In the half spectrum of a real signal, most bins stand for their mirror images too. These have a scale of
 * their own, which makes the gradient of each kind of transform one transform of the opposite kind. */

enum { X, KIND, RANK, LENGTH, SCALE, PAIRED_SCALE };

/* A contiguous tensor as real numbers, with a row for each position before the last `rank` dimensions. */
static ty_tensor *rows_of(ty_tensor *x, int rank)
{
    return TY_RESHAPE(ty_is_complex(x->dtype) ? ty_all_parts(x) : x, ty_product(x->size, x->rank - rank), -1);
}

/* A new contiguous tensor. */
static ty_tensor *scaled(ty_tensor *x, const ty_value *arg)
{
    static ty_formula evenly = {"fft_scale", "x scale", "y", "y = x * scale"};
    static ty_formula by_bin = {"fft_scale", "x scale paired #bin #length", "y",
                                "y = x * where(bin == 0 || 2 * bin == length, scale, paired)"};
    ty_tensor *y = ty_empty(x->device, x->dtype, x->size, x->rank), *into = y;
    bool is_even = !ty_is_complex(x->dtype) || arg[SCALE].real == arg[PAIRED_SCALE].real;
    if (is_even && ty_is_contiguous(&x->view)) /* one vector is the fastest loop */
        x = rows_of(x, x->rank), into = rows_of(y, y->rank);
    ty_tensor *bins = ty_positions_along(0, ty_size(y, -1), 0, 1);
    ty_evaluate(is_even ? &evenly : &by_bin,
                &(ty_evaluation){TY_VALUES(x, arg[SCALE], arg[PAIRED_SCALE], bins, arg[LENGTH]),
                                 is_even ? 2 : 5, x->dtype, .into = {into}},
                NULL);
    return y;
}

/* One part of the first bin and, of an even length, the last. */
static ty_tensor *unpaired_bins(ty_tensor *z, int part, int64_t length)
{
    ty_tensor *x = ty_part_of(z, part);
    x->size[x->rank - 1] = 2 - length % 2;
    x->stride[x->rank - 1] *= TY_MAX(length / 2, 1);
    return x;
}

/* The kernel's input for TO_REALS. Of the unpaired bins it keeps only what a real signal could have made. */
static ty_tensor *hermitian_spectrum(ty_tensor *x, const ty_value *arg)
{
    static ty_formula formula = {
        "fft_symmetry", "re im #i #planes #plane_step #j #rows #row_step scale", "y yi",
        "mirror = where(i == 0, 0, planes - 2 * i) * plane_step + where(j == 0, 0, rows - 2 * j) * row_step;"
        "y = (re + at(re, mirror)) * (scale / 2);"
        "yi = where(mirror == 0, 0, (im - at(im, mirror)) * (scale / 2))"};
    x = ty_overlaps_itself(&x->view) ? ty_contiguous(x) : x;
    ty_tensor *y = scaled(x, arg);
    if (ty_failure())
        return y;
    int64_t length = arg[LENGTH].integer;
    ty_tensor *re = unpaired_bins(x, 0, length);
    ty_value inputs[9] = {TY_VALUE(re), TY_VALUE(unpaired_bins(x, 1, length)), [8] = arg[SCALE]};
    for (int back = 3, at = 2; back >= 2; back--) {
        int dim = back <= arg[RANK].integer ? x->rank - back : -1;
        inputs[at++] = dim < 0 ? TY_VALUE(0) : TY_VALUE(ty_positions_along(0, x->size[dim], dim, x->rank));
        inputs[at++] = TY_VALUE(dim < 0 ? 1 : x->size[dim]);
        inputs[at++] = TY_VALUE(dim < 0 ? 0 : re->stride[dim]);
    }
    ty_evaluate(&formula,
                &(ty_evaluation){inputs, TY_COUNT(inputs), re->dtype,
                                 .into = {unpaired_bins(y, 0, length), unpaired_bins(y, 1, length)}},
                NULL);
    return y;
}

static ty_tensor *fourier(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor;
    ty_fft_parameters how = {(ty_fft_kind)arg[KIND].integer, (int)arg[RANK].integer};
    int64_t length = arg[LENGTH].integer;
    bool to_reals = how.kind == TY_FFT_TO_REALS, of_reals = how.kind == TY_FFT_OF_REALS;
    ty_dtype spectral = ty_complex_dtype(x->dtype), real = ty_part_dtype(spectral);
    if (arg[RANK].integer < 1 || arg[RANK].integer > TY_MIN(x->rank, TY_MAX_FFT_RANK) || length < 1 ||
        ty_size(x, -1) != (to_reals ? length / 2 + 1 : length) || x->dtype != (of_reals ? real : spectral))
        return ty_refuse(TY_ERR_ARGUMENT, "%s does not suit this transform", ty_describe(x).text);
    for (int d = 0; d < how.rank; d++)
        how.length[d] = d == how.rank - 1 ? length : ty_size(x, d - how.rank);
    ty_shape shape = ty_resized(x, x->rank - 1, of_reals ? length / 2 + 1 : length);
    ty_tensor *y = ty_empty(x->device, to_reals ? real : spectral, shape.size, shape.rank);
    if (ty_failure() || ty_numel(y) == 0)
        return y;
    /* The scale rides along with the copy that the input needs, if it needs one. */
    bool is_even = arg[SCALE].real == arg[PAIRED_SCALE].real;
    bool scales_first = to_reals || (is_even && !ty_is_contiguous(&x->view));
    x = to_reals ? hermitian_spectrum(x, arg) : scales_first ? scaled(x, arg) : ty_contiguous(x);
    if (ty_failure())
        return x;
    ty_operand input = ty_operand_of(rows_of(x, how.rank));
    ty_operand operands[] = {input, ty_operand_of(rows_of(y, how.rank)), input};
    ty_run(&(ty_task){TY_KERNEL_FFT, x->device, "fft", 1, 1 + to_reals, operands, .as.fft = how});
    return scales_first || (is_even && arg[SCALE].real == 1) || ty_failure() ? y : scaled(y, arg);
}

static void fourier_backward(const ty_backward *b)
{
    static const struct {
        ty_fft_kind kind;
        double paired;
    } adjoints[] = {[TY_FFT_FORWARD] = {TY_FFT_INVERSE, 1},
                    [TY_FFT_INVERSE] = {TY_FFT_FORWARD, 1},
                    [TY_FFT_OF_REALS] = {TY_FFT_TO_REALS, 0.5},
                    [TY_FFT_TO_REALS] = {TY_FFT_OF_REALS, 2}};
    const ty_value *arg = b->arg;
    b->d[X] = TY_OP("fourier", b->grad[0], (int)adjoints[arg[KIND].integer].kind, arg[RANK], arg[LENGTH],
                    arg[SCALE], arg[PAIRED_SCALE].real * adjoints[arg[KIND].integer].paired);
}

/* ---- Any dimensions, lengths and dtypes ---- */

enum { SIZES = 1, DIMS, NORM };
enum { BACKWARD, ORTHO, FORWARD };

typedef struct {
    int count;
    int64_t dim[TY_MAX_RANK], length[TY_MAX_RANK];
} axes;

/* `usual` is how many last dimensions to take if none are named; 0 for as many as there are sizes, or all. */
static ty_status read_axes(const ty_value *arg, ty_fft_kind kind, int usual, axes *a)
{
    const ty_tensor *x = arg[X].tensor;
    bool is_single = arg[DIMS].kind == TY_INTEGER;
    ty_value sizes = is_single && arg[SIZES].kind ? ty_integers_value(&arg[SIZES].integer, 1) : arg[SIZES];
    ty_value dims = is_single ? ty_integers_value(&arg[DIMS].integer, 1) : arg[DIMS];
    a->count = dims.kind ? dims.count : usual ? usual : sizes.kind ? sizes.count : x->rank;
    if (a->count > x->rank || a->count == 0)
        return ty_fail(TY_ERR_SHAPE, "cannot transform %d dimension%s of %s", a->count,
                       a->count == 1 ? "" : "s", ty_describe(x).text);
    if (sizes.kind && sizes.count != a->count)
        return ty_fail(TY_ERR_ARGUMENT, "s has %d sizes for %d dimensions", sizes.count, a->count);
    for (int i = 0; i < a->count; i++) {
        a->dim[i] = dims.kind ? dims.integers[i] : x->rank - a->count + i;
        int64_t size = x->size[a->dim[i]];
        bool is_given = sizes.kind && (is_single || sizes.integers[i] != -1);
        bool is_half = kind == TY_FFT_TO_REALS && i == a->count - 1;
        a->length[i] = is_given ? sizes.integers[i] : is_half ? 2 * (size - 1) : size;
        if (a->length[i] < 1)
            return ty_fail(TY_ERR_SHAPE,
                           "the length along dimension %d of %s must be 1 or more, got %" PRId64,
                           (int)a->dim[i] + ty_origin(), ty_describe(x).text, a->length[i]);
    }
    return TY_OK;
}

/* Transforms the axes [first, end), a few at a time. Only the last ones are of or to reals. */
static ty_tensor *transform_axes(ty_tensor *x, const axes *a, int first, int end, ty_fft_kind kind,
                                 double scale)
{
    if (end - first > TY_MAX_FFT_RANK) {
        int middle = end - TY_MAX_FFT_RANK;
        if (kind == TY_FFT_TO_REALS)
            return transform_axes(transform_axes(x, a, first, middle, TY_FFT_INVERSE, 1), a, middle, end,
                                  kind, scale);
        return transform_axes(transform_axes(x, a, middle, end, kind, scale), a, first, middle,
                              kind == TY_FFT_INVERSE ? kind : TY_FFT_FORWARD, 1);
    }
    if (ty_failure())
        return ty_placeholder();
    int count = end - first;
    int64_t last[TY_MAX_FFT_RANK];
    for (int i = 0; i < count; i++)
        last[i] = x->rank - count + i;
    ty_value here = ty_integers_value(a->dim + first, count), there = ty_integers_value(last, count);
    x = TY_OP("fourier", TY_OP("movedim", x, here, there), (int)kind, count, a->length[end - 1], scale,
              scale);
    return TY_OP("movedim", x, there, here);
}

/* `is_hermitian` swaps the roles of signal and spectrum: the signal is the half, and the spectrum real. */
static ty_tensor *transform(const ty_value *arg, ty_fft_kind kind, bool is_hermitian, int usual)
{
    ty_tensor *x = arg[X].tensor;
    axes a;
    if (read_axes(arg, kind, usual, &a))
        return ty_placeholder();
    if (kind == TY_FFT_OF_REALS && ty_is_complex(x->dtype))
        return ty_refuse(TY_ERR_DTYPE, "x must be real, got %s; take its .real, or transform it with fft",
                         ty_describe(x).text);
    double count = 1;
    for (int i = 0; i < a.count && !ty_failure(); i++) {
        int dim = (int)a.dim[i];
        int64_t size = kind == TY_FFT_TO_REALS && i == a.count - 1 ? a.length[i] / 2 + 1 : a.length[i];
        if (size != x->size[dim])
            x = size < x->size[dim] ? TY_OP("slice", x, dim, 0, size, 1)
                                    : ty_append_zeros(x, dim, size - x->size[dim]);
        count *= (double)a.length[i];
    }
    bool is_inverse = (kind == TY_FFT_INVERSE || kind == TY_FFT_TO_REALS) != is_hermitian;
    double scale = arg[NORM].integer == ORTHO                      ? 1 / sqrt(count)
                   : (arg[NORM].integer == BACKWARD) == is_inverse ? 1 / count
                                                                   : 1;
    ty_dtype dtype = ty_complex_dtype(x->dtype);
    x = ty_cast(is_hermitian ? ty_conj(x) : x, kind == TY_FFT_OF_REALS ? ty_part_dtype(dtype) : dtype);
    x = transform_axes(x, &a, 0, a.count, kind, scale);
    return is_hermitian ? ty_conj(x) : x;
}

#define TRANSFORMS(name, kind, is_hermitian) \
    static ty_tensor *name(const ty_value *arg) \
    { \
        return transform(arg, kind, is_hermitian, 0); \
    } \
    static ty_tensor *name##2(const ty_value *arg) \
    { \
        return transform(arg, kind, is_hermitian, 2); \
    }

TRANSFORMS(fft, TY_FFT_FORWARD, false)
TRANSFORMS(ifft, TY_FFT_INVERSE, false)
TRANSFORMS(rfft, TY_FFT_OF_REALS, false)
TRANSFORMS(irfft, TY_FFT_TO_REALS, false)
TRANSFORMS(hfft, TY_FFT_TO_REALS, true)
TRANSFORMS(ihfft, TY_FFT_OF_REALS, true)

/* ---- The order of the bins ---- */

static ty_tensor *frequencies(const ty_value *arg, bool is_half)
{
    static ty_formula formula = {"fftfreq", "#bin #first_negative #n span", "y",
                                 "y = where(bin < first_negative, bin, bin - n) / span"};
    int64_t n = arg[0].integer, count = is_half ? n / 2 + 1 : n;
    if (n < 1)
        return ty_refuse(TY_ERR_ARGUMENT, "n must be 1 or more, got %" PRId64, n);
    ty_tensor *y = ty_make(TY_INTS(count), TY_FLOAT32, arg + 2);
    if (!ty_require_float(y, "the result"))
        ty_evaluate(&formula,
                    &(ty_evaluation){TY_INPUTS(ty_positions_along(0, count, 0, 1),
                                               is_half ? count : n - n / 2, n, (double)n * arg[1].real),
                                     TY_FLOAT64, .into = {y}},
                    NULL);
    return ty_made(y, arg + 2);
}

static ty_tensor *fftfreq(const ty_value *arg)
{
    return frequencies(arg, false);
}

static ty_tensor *rfftfreq(const ty_value *arg)
{
    return frequencies(arg, true);
}

static ty_tensor *shift(const ty_value *arg, int direction)
{
    ty_tensor *x = arg[0].tensor;
    ty_dims chosen = ty_dims_of(arg[1], x);
    int64_t shifts[TY_MAX_RANK], dims[TY_MAX_RANK];
    int count = 0;
    for (int d = 0; d < x->rank; d++)
        if (chosen >> d & 1)
            shifts[count] = direction * (x->size[d] / 2), dims[count++] = d;
    return count ? TY_OP("roll", x, ty_integers_value(shifts, count), ty_integers_value(dims, count))
                 : TY_OP("clone", x);
}

static ty_tensor *fftshift(const ty_value *arg)
{
    return shift(arg, 1);
}

static ty_tensor *ifftshift(const ty_value *arg)
{
    return shift(arg, -1);
}

#define NORM_ARG ", backward|ortho|forward norm=backward"
#define SEVERAL "tensor x, ints s=none, dims dim=none" NORM_ARG
// clang-format off
#define ROWS(name, doc, line, plane) \
    {"fft." #name, "tensor x, int n=none, dim dim=-1" NORM_ARG, doc, \
     .example = "ty.fft." #name "(" line ")", .flags = TY_TAKES_COMPLEX, .run = (name)}, \
    {"fft." #name "2", SEVERAL, "`" #name "n` over the last two dimensions, unless `dim` names others.", \
     .example = "ty.fft." #name "2(" plane ")", .flags = TY_TAKES_COMPLEX, .run = name##2}, \
    {"fft." #name "n", SEVERAL, "`" #name "` over the dimensions `dim`, with the lengths `s`: by default over " \
     "as many last ones as `s` has, or over all.", \
     .example = "ty.fft." #name "n(" plane ", { norm = \"ortho\" })", .flags = TY_TAKES_COMPLEX, .run = (name)}
// clang-format on

const ty_operator ty_fft_operators[] = {
    ROWS(fft,
         "The discrete Fourier transform along `dim`, after cutting x or padding it with zeros to length n. "
         "`norm` names the direction that divides by n; \"ortho\" divides both by its root.",
         "ty.tensor({ 1, 2, 3, 4 })", "ty.rand(4, 6)"),
    ROWS(ifft, "The inverse of `fft`.", "ty.tensor({ 1, 2i, 3 })", "ty.fft.fft2(ty.rand(4, 6))"),
    ROWS(rfft, "`fft` of real numbers, without the negative frequencies: floor(n / 2) + 1 bins.",
         "ty.tensor({ 1, 2, 3, 4 })", "ty.rand(4, 6)"),
    ROWS(irfft,
         "The inverse of `rfft`: n real numbers, by default 2 * (bins - 1), so an odd n must be given.",
         "ty.fft.rfft(ty.tensor({ 1, 2, 3 })), 3", "ty.fft.rfft2(ty.rand(4, 6))"),
    ROWS(hfft,
         "The n real numbers that are the `fft` of a signal with Hermitian symmetry, from its first half.",
         "ty.tensor({ 1, 2i, 3 })", "ty.fft.ihfft2(ty.rand(4, 6))"),
    ROWS(ihfft, "The inverse of `hfft`: the first floor(n / 2) + 1 numbers of the `ifft` of real ones.",
         "ty.tensor({ 1, 2, 3, 4 })", "ty.rand(4, 6)"),
    {"fft.fftfreq", "int n, real d=1, *, " TY_FACTORY_OPTIONS,
     "The frequency of each bin of `fft`, for n samples that are d apart.",
     .example = "ty.fft.fftfreq(8, 1 / 16000)", .run = fftfreq},
    {"fft.rfftfreq", "int n, real d=1, *, " TY_FACTORY_OPTIONS, "The same for `rfft`.",
     .example = "ty.fft.rfftfreq(8, 1 / 16000)", .run = rfftfreq},
    {"fft.fftshift", "tensor x, dims dim=none",
     "Moves frequency 0 to the middle of `dim`, or of every dimension.",
     .example = "ty.fft.fftshift(ty.fft.fftfreq(5))", .flags = TY_TAKES_COMPLEX, .run = fftshift},
    {"fft.ifftshift", "tensor x, dims dim=none", "The inverse of `fftshift`.",
     .example = "ty.fft.ifftshift(ty.range(-2, 2))", .flags = TY_TAKES_COMPLEX, .run = ifftshift},
    {"fourier",
     "tensor x, forward|inverse|of_reals|to_reals kind, int rank, int length, real scale, real paired_scale",
     "One kernel's transform of the last dimensions.", .flags = TY_INTERNAL | TY_TAKES_COMPLEX,
     .run = fourier, .backward = fourier_backward},
    {0},
};
