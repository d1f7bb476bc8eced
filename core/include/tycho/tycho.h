/* Tycho's public C interface. Dimensions, positions and labels count from 0.
 *
 * A function that can fail returns a status, and ty_error_message() then says why. The caller owns each
 * tensor it is handed and gives it up with ty_release(). Out-parameters are NULL after a failure. */
#ifndef TYCHO_H
#define TYCHO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TY_VERSION "0.2.0"
#define TY_MAX_RANK 8

typedef enum {
    TY_OK,
    TY_ERR_ARGUMENT,
    TY_ERR_SHAPE,
    TY_ERR_DTYPE,
    TY_ERR_DEVICE,
    TY_ERR_INDEX,
    TY_ERR_MEMORY,
    TY_ERR_GRADIENT,
    TY_ERR_COMPILE,
    TY_ERR_UNSUPPORTED,
    TY_ERR_LIBRARY, /* a vendor library is missing or failed */
    TY_ERR_FILE,
    TY_ERR_INTERRUPTED,
} ty_status;

typedef enum {
    TY_NO_DTYPE,
    TY_BOOL,
    TY_UINT8,
    TY_INT8,
    TY_INT16,
    TY_INT32,
    TY_INT64,
    TY_FLOAT16,
    TY_BFLOAT16,
    TY_FLOAT32,
    TY_FLOAT64,
    TY_COMPLEX64, /* a real part and then an imaginary one, both float32 */
    TY_COMPLEX128,
    /* Quantised, in GGUF's block formats. Only the operator "to" makes them. */
    TY_Q8_0,
    TY_Q4_0,
    TY_Q4_1,
    TY_Q5_0,
    TY_Q5_1,
    TY_Q4_K,
    TY_Q5_K,
    TY_Q6_K,
    TY_DTYPE_COUNT,
} ty_dtype;

typedef struct ty_tensor ty_tensor;
typedef struct ty_device ty_device;
typedef struct ty_generator ty_generator;

/* The calling thread's last failure. */
const char *ty_error_message(void);

/* ---- Operators ---- */

typedef enum {
    TY_NONE, /* an argument left to its default */
    TY_TENSOR,
    TY_BOOLEAN,
    TY_INTEGER,
    TY_REAL,
    TY_TEXT,
    TY_INTEGERS,
    TY_REALS,
    TY_TENSORS,
    TY_DTYPE,
    TY_DEVICE,
    TY_GENERATOR,
    TY_COMPLEX, /* `reals` points to the real and the imaginary part */
} ty_kind;

/* An operator's argument or result. It borrows what it points to. */
typedef struct {
    ty_kind kind;
    int count; /* of a list */
    union {
        ty_tensor *tensor;
        int64_t integer; /* also a boolean, as 0 or 1 */
        double real;
        const char *text;
        const int64_t *integers;
        const double *reals;
        ty_tensor *const *tensors;
        ty_dtype dtype;
        ty_device *device;
        ty_generator *generator;
    };
} ty_value;

/* Runs the operator `name` of the reference page. Arguments are positional, options included; those left
 * out or TY_NONE take their defaults. A device is given as text. Exactly `result_count` tensors are returned.
 */
ty_status ty_call(const char *name, const ty_value *args, int arg_count, ty_tensor **results,
                  int result_count);

/* ---- Tensors ---- */

/* Copies `data`, dense and row-major in host memory, into a new tensor on `device` ("cpu", "cuda:0"). */
ty_status ty_tensor_create(const void *data, ty_dtype dtype, const int64_t *shape, int rank,
                           const char *device, ty_tensor **out);
/* Copies the elements to host memory, dense and row-major. `bytes` must be their exact size. */
ty_status ty_tensor_read(ty_tensor *tensor, void *data, size_t bytes);
ty_status ty_tensor_item(ty_tensor *tensor, double *out);
/* These give 0 or NULL for NULL. What they point to lasts as long as the tensor. */
ty_dtype ty_tensor_dtype(const ty_tensor *tensor);
int ty_tensor_rank(const ty_tensor *tensor);
const int64_t *ty_tensor_shape(const ty_tensor *tensor);
const char *ty_tensor_device(const ty_tensor *tensor);
ty_tensor *ty_retain(ty_tensor *tensor);
void ty_release(ty_tensor *tensor); /* accepts NULL */

/* ---- Gradients ---- */

ty_status ty_tensor_set_requires_grad(ty_tensor *tensor, bool required);
ty_status ty_tensor_backward(ty_tensor *loss);
/* The accumulated gradient, or NULL if there is none. */
ty_tensor *ty_tensor_grad(ty_tensor *tensor);
void ty_tensor_clear_grad(ty_tensor *tensor);
/* Whether the calling thread records gradients. Returns the earlier setting. */
bool ty_set_grad_enabled(bool enabled);

/* ---- Settings ---- */

void ty_manual_seed(uint64_t seed); /* of the calling thread's default generator */
ty_status ty_synchronize(const char *device);
const char *ty_best_device(void); /* "cuda:0" if there is a usable GPU, else "cpu" */

/* ---- Arguments for ty_call ---- */

static inline ty_value ty_tensor_value(const ty_tensor *tensor)
{
    ty_value value = {tensor ? TY_TENSOR : TY_NONE, 0, {NULL}};
    value.tensor = (ty_tensor *)tensor;
    return value;
}
static inline ty_value ty_boolean_value(bool boolean)
{
    ty_value value = {TY_BOOLEAN, 0, {NULL}};
    value.integer = boolean;
    return value;
}
static inline ty_value ty_integer_value(int64_t integer)
{
    ty_value value = {TY_INTEGER, 0, {NULL}};
    value.integer = integer;
    return value;
}
static inline ty_value ty_real_value(double real)
{
    ty_value value = {TY_REAL, 0, {NULL}};
    value.real = real;
    return value;
}
static inline ty_value ty_complex_value(const double *parts)
{
    ty_value value = {TY_COMPLEX, 2, {NULL}};
    value.reals = parts;
    return value;
}
static inline ty_value ty_text_value(const char *text)
{
    ty_value value = {text ? TY_TEXT : TY_NONE, 0, {NULL}};
    value.text = text;
    return value;
}
static inline ty_value ty_integers_value(const int64_t *integers, int count)
{
    ty_value value = {TY_INTEGERS, count, {NULL}};
    value.integers = integers;
    return value;
}
static inline ty_value ty_reals_value(const double *reals, int count)
{
    ty_value value = {TY_REALS, count, {NULL}};
    value.reals = reals;
    return value;
}
static inline ty_value ty_tensors_value(ty_tensor *const *tensors, int count)
{
    ty_value value = {TY_TENSORS, count, {NULL}};
    value.tensors = tensors;
    return value;
}
static inline ty_value ty_dtype_value(ty_dtype dtype)
{
    ty_value value = {dtype ? TY_DTYPE : TY_NONE, 0, {NULL}};
    value.dtype = dtype;
    return value;
}

#ifdef __cplusplus
}
#endif
#endif
