#ifndef TY_IO_FOREIGN_MEMORY_H
#define TY_IO_FOREIGN_MEMORY_H

#include "tensor/storage.h"

/* The `owner` that ty_tensor_wrap was given with this `release`; NULL for any other storage. */
void *ty_foreign_owner(const ty_storage *storage, void (*release)(void *));

#endif
