/* The CPU's attention and recurrent kernels, in float32. Each function also runs its kernel's gradient. */
#ifndef TY_CPU_SEQUENCE_H
#define TY_CPU_SEQUENCE_H

#include "backend/task.h"
#include "cpu/isa.h"

ty_status ty_cpu_attention(const ty_task *task, ty_execution *execution);
bool ty_cpu_attention_supports(const ty_task *task);
ty_status ty_cpu_recurrence(const ty_task *task, ty_execution *execution);

TY_SIMD_DECLARE(ty_status, ty_attention_tiles, (const ty_task *task, ty_execution *execution));
/* Forwards only, and without dropout. */
TY_SIMD_DECLARE(ty_status, ty_attention_rows, (const ty_task *task, ty_execution *execution));
TY_SIMD_DECLARE(ty_status, ty_recurrence_panels, (const ty_task *task, ty_execution *execution));

#endif
