/* Rewrites of a graph that pay only on the CPU. */
#ifndef TY_CPU_PASSES_H
#define TY_CPU_PASSES_H

#include "graph/passes.h"

extern const ty_pass ty_cpu_passes[];

#endif
