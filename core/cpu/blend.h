/* BLEND, in float32 or float64. */
#ifndef TY_CPU_BLEND_H
#define TY_CPU_BLEND_H

#include "backend/task.h"
#include "cpu/isa.h"

TY_SIMD_DECLARE(ty_status, ty_blend, (const ty_task *task, ty_execution *execution));

#endif
