/* NVRTC in processes of their own. Within one process it parses one source at a time, which is most of a
 * first step's wait on a machine with many cores. A process takes 30 ms to start, and so serves many sources.
 */
#ifndef TY_CUDA_NVRTC_PROCESS_H
#define TY_CUDA_NVRTC_PROCESS_H

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/socket.h>

/* `words` are the source, its name and the options, up to a NULL. Returns the cubin, for free(). NULL is no
 * failure: the caller then compiles for itself, and so learns the cause. */
char *ty_compile_in_child(const char *library, const char *builtins, const char **words, size_t *size);
void ty_dismiss_idle_children(void);

/* ---- Both sides' messages: a size, and that many bytes ---- */

static inline bool ty_transfer(int socket, char *bytes, size_t size, bool sends)
{
    while (size > 0) {
        ssize_t count = sends ? send(socket, bytes, size, MSG_NOSIGNAL) : recv(socket, bytes, size, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        if (count > 0)
            bytes += count, size -= (size_t)count;
    }
    return true;
}

static inline bool ty_send_message(int socket, const char *bytes, size_t size)
{
    return ty_transfer(socket, (char *)&size, sizeof size, true) &&
           ty_transfer(socket, (char *)bytes, size, true);
}

/* With a zero byte after it, for free(). NULL if the other side has gone. */
static inline char *ty_receive_message(int socket, size_t *size)
{
    char *bytes = ty_transfer(socket, (char *)size, sizeof *size, false) ? calloc(*size + 1, 1) : NULL;
    if (bytes && ty_transfer(socket, bytes, *size, false))
        return bytes;
    free(bytes);
    return NULL;
}

#endif
