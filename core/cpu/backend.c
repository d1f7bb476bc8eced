/* The CPU as a device: its driver, and its table of kernels. */
#include "cpu/blend.h"
#include "cpu/fft.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/passes.h"
#include "cpu/sequence.h"
#include "cpu/tile_kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ty_tile_kernels ty_tile;

/* The text after "name :" in one of the kernel's tables, or "" if there is none. */
static void read_field(const char *path, const char *name, char *text, size_t capacity)
{
    char line[256];
    FILE *file = fopen(path, "re");
    *text = 0;
    while (file && !*text && fgets(line, sizeof line, file)) {
        const char *value = strchr(line, ':');
        if (value && !strncmp(line, name, strlen(name))) {
            value += strspn(value, ": \t");
            (void)snprintf(text, capacity, "%.*s", (int)strcspn(value, "\n"), value);
        }
    }
    if (file)
        (void)fclose(file);
}

static ty_status describe(ty_device *device, ty_device_facts *facts)
{
    (void)device;
    char available[64];
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    read_field("/proc/cpuinfo", "model name", facts->model, sizeof facts->model);
    if (!*facts->model)
        memcpy(facts->model, "CPU", sizeof "CPU");
    read_field("/proc/meminfo", "MemAvailable", available, sizeof available);
    facts->total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * page;
    facts->free_bytes =
        *available ? strtoull(available, NULL, 10) * 1024 : (size_t)sysconf(_SC_AVPHYS_PAGES) * page;
    return TY_OK;
}

static ty_status copy(ty_device *device, void *to, const void *from, size_t bytes, ty_direction direction,
                      ty_stream *stream)
{
    (void)device, (void)direction, (void)stream;
    if (bytes)
        memmove(to, from, bytes);
    return TY_OK;
}

static const ty_driver driver = {ty_cpu_allocate, ty_cpu_release, describe, copy};

static ty_status blend(const ty_task *task, ty_execution *execution)
{
    return TY_SIMD_BEST(ty_blend)(task, execution);
}

static const ty_backend backend = {
    .run =
        {
            [TY_KERNEL_LOOP] = ty_cpu_loop,
            [TY_KERNEL_EACH] = ty_cpu_each,
            [TY_KERNEL_MATMUL] = ty_cpu_matmul,
            [TY_KERNEL_GROUPED_MATMUL] = ty_cpu_grouped_matmul,
            [TY_KERNEL_QUANTIZED_MATMUL] = ty_cpu_quantized_matmul,
            [TY_KERNEL_GROUPED_QUANTIZED_MATMUL] = ty_cpu_grouped_quantized_matmul,
            [TY_KERNEL_INTEGER_MATMUL] = ty_cpu_integer_matmul,
            [TY_KERNEL_MATVECS] = ty_cpu_matvecs,
            [TY_KERNEL_QUANTIZE] = ty_cpu_convert_blocks,
            [TY_KERNEL_DEQUANTIZE] = ty_cpu_convert_blocks,
            [TY_KERNEL_ATTENTION] = ty_cpu_attention,
            [TY_KERNEL_ATTENTION_GRAD] = ty_cpu_attention,
            [TY_KERNEL_RECURRENCE] = ty_cpu_recurrence,
            [TY_KERNEL_RECURRENCE_GRAD] = ty_cpu_recurrence,
            [TY_KERNEL_SCAN] = ty_cpu_scan,
            [TY_KERNEL_SORT] = ty_cpu_sort,
            [TY_KERNEL_FFT] = ty_cpu_fft,
            [TY_KERNEL_LINALG] = ty_cpu_linalg,
            [TY_KERNEL_NONZERO] = ty_cpu_nonzero,
            [TY_KERNEL_TALLY] = ty_cpu_tally,
            [TY_KERNEL_COPY_ROWS] = ty_cpu_copy_rows,
            [TY_KERNEL_BLEND] = blend,
            [TY_KERNEL_CTC] = ty_cpu_ctc,
            [TY_KERNEL_CONV] = ty_cpu_conv,
            [TY_KERNEL_CONV_INPUT_GRAD] = ty_cpu_conv,
            [TY_KERNEL_CONV_WEIGHT_GRAD] = ty_cpu_conv,
            [TY_KERNEL_POOL] = ty_cpu_pool,
            [TY_KERNEL_POOL_GRAD] = ty_cpu_pool,
        },
    .supports =
        {
            [TY_KERNEL_MATMUL] = ty_cpu_supports_matmul,
            [TY_KERNEL_GROUPED_MATMUL] = ty_cpu_supports_grouped_matmul,
            [TY_KERNEL_QUANTIZED_MATMUL] = ty_cpu_supports_quantized_matmul,
            [TY_KERNEL_GROUPED_QUANTIZED_MATMUL] = ty_cpu_supports_quantized_matmul,
            [TY_KERNEL_INTEGER_MATMUL] = ty_cpu_supports_integer_matmul,
            [TY_KERNEL_COPY_ROWS] = ty_cpu_supports_copy_rows,
            [TY_KERNEL_ATTENTION] = ty_cpu_attention_supports,
            [TY_KERNEL_ATTENTION_GRAD] = ty_cpu_attention_supports,
            [TY_KERNEL_CONV] = ty_cpu_supports_conv,
            [TY_KERNEL_CONV_INPUT_GRAD] = ty_cpu_supports_conv,
            [TY_KERNEL_CONV_WEIGHT_GRAD] = ty_cpu_supports_conv,
        },
    .passes = ty_cpu_passes,
};

ty_status ty_cpu_open(ty_device *device)
{
    TY_SIMD_BEST(ty_install_arithmetic)(&ty_tile);
    TY_SIMD_BEST(ty_install_common_floats)(&ty_tile);
    TY_SIMD_BEST(ty_install_narrow_integers)(&ty_tile);
    TY_SIMD_BEST(ty_install_conversions)(&ty_tile);
    TY_SIMD_BEST(ty_install_reductions)(&ty_tile);
    TY_SIMD_BEST(ty_install_moves)(&ty_tile);
    device->driver = &driver;
    device->backend = &backend;
    return TY_OK;
}
