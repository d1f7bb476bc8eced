/* One thread waits for the whole GPU while another is in the middle of a capture. Prints how each fared. */
#include "device/device.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *wait_for_gpu(void *unused)
{
    printf("waiting: %s\n", ty_synchronize("cuda") ? ty_error_message() : "done");
    return unused;
}

int main(void)
{
    ty_device *gpu;
    ty_stream *stream;
    ty_captured_work *work;
    pthread_t waiter;
    if (ty_find_device("cuda", &gpu) || gpu->driver->create_stream(gpu, &stream) ||
        gpu->driver->begin_capture(gpu, stream) || pthread_create(&waiter, NULL, wait_for_gpu, NULL)) {
        puts(ty_error_message());
        return 1;
    }
    usleep(200000);
    ty_status status = gpu->driver->end_capture(gpu, stream, &work);
    pthread_join(waiter, NULL);
    printf("capturing: %s\n", status ? ty_error_message() : "done");
    gpu->driver->destroy_capture(gpu, work);
    gpu->driver->destroy_stream(gpu, stream);
    return 0;
}
