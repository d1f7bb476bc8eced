/* The CPU's kernels, as backend/kernels.h describes them. */
#ifndef TY_CPU_KERNELS_H
#define TY_CPU_KERNELS_H

#include "backend/task.h"

ty_status ty_cpu_loop(const ty_task *task, ty_execution *execution);
/* Runs the loop, and returns true, if it is short and has only one arithmetic instruction. */
bool ty_run_single_instruction(const ty_task *task);
ty_status ty_cpu_each(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_matmul(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_matmul(const ty_task *task);
ty_status ty_cpu_grouped_matmul(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_grouped_matmul(const ty_task *task);
ty_status ty_cpu_quantized_matmul(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_grouped_quantized_matmul(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_quantized_matmul(const ty_task *task);
ty_status ty_cpu_integer_matmul(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_integer_matmul(const ty_task *task);
ty_status ty_cpu_matvecs(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_convert_blocks(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_scan(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_sort(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_linalg(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_nonzero(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_tally(const ty_task *task, ty_execution *execution);
ty_status ty_cpu_copy_rows(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_copy_rows(const ty_task *task);
ty_status ty_cpu_ctc(const ty_task *task, ty_execution *execution);
/* These run the gradients too. */
ty_status ty_cpu_conv(const ty_task *task, ty_execution *execution);
bool ty_cpu_supports_conv(const ty_task *task);
ty_status ty_cpu_pool(const ty_task *task, ty_execution *execution);

#endif
