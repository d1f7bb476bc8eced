/* A GPU's libraries start on other threads once a weight shows that they will be needed. Opening one, and its
 * first answer, take 0.2 s that a program can spend on its data. cuda/ provides these. */
#ifndef TY_BACKEND_PRELOADING_H
#define TY_BACKEND_PRELOADING_H

#include "device/device.h"

/* A weight with so many dimensions has come to the device. */
void ty_cuda_expect_weight(ty_device *device, int rank);
void ty_cuda_await_preloading(void);

#endif
