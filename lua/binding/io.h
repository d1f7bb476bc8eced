/* What the bindings of files, images and loaders share. */
#ifndef TY_LUA_IO_H
#define TY_LUA_IO_H

#include "binding.h"

#include "io/workers.h"

/* A string without zero bytes, at which C would take it to end. */
const char *tyl_check_path(lua_State *L, int index);
/* The memory of a string, or of a contiguous CPU tensor. */
const uint8_t *tyl_check_bytes(lua_State *L, int index, size_t *length);
/* Pushes a pool of workers whose setup is the string at `setup_index` and the list of tensors after it. */
int tyl_start_workers(lua_State *L, const ty_worker_kind *kind, int count, int setup_index);
/* x on its way to `device`, or as it is for NULL. */
ty_tensor *tyl_send(ty_tensor *x, ty_device *device);

#endif
