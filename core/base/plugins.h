/* Tycho's own optional libraries are installed beside the core. */
#ifndef TY_BASE_PLUGINS_H
#define TY_BASE_PLUGINS_H

#include <stddef.h>

void ty_path_beside_core(const char *file, char *path, size_t size);

#endif
