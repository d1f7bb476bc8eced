/* FFT, on pocketfft. */
#ifndef TY_CPU_FFT_H
#define TY_CPU_FFT_H

#include "backend/task.h"

ty_status ty_cpu_fft(const ty_task *task, ty_execution *execution);
void ty_cpu_fft_report(ty_text *report);

#endif
