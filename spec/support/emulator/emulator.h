/* A GPU made of host code, for specs: see tool/emulate. Each libNAME.so.N.c here becomes that library.
 * Work runs as it is queued, and device memory is host memory. */
#ifndef EMULATOR_H
#define EMULATOR_H

#ifdef __cplusplus
extern "C" {
#endif

/* Calls `run` on a copy of `data` now, or at each replay if the stream is being captured. Returns a CUresult.
 */
int emulator_enqueue(void *stream, void (*run)(void *data), const void *data, __SIZE_TYPE__ bytes);

/* ---- For kernels ---- */

typedef struct {
    unsigned x, y, z;
} emulator_triple;

typedef struct {
    emulator_triple thread, block, threads, blocks;
    char *shared;
} emulator_position;

extern __thread emulator_position emulator_here;

void emulator_sync_block(void);
/* Waits for the warp, and returns what each of its 32 lanes handed in. */
const unsigned long long *emulator_exchange(unsigned mask, unsigned long long value);
void emulator_sleep(void);

/* ---- For the driver ---- */

typedef struct {
    void (*entry)(const void *arguments);
    const char *name;
    emulator_triple blocks;
    unsigned threads, shared_bytes, cooperative;
} emulator_grid;

void emulator_run_grid(const emulator_grid *grid, const void *arguments);

#ifdef __cplusplus
}
#endif
#endif
