/* The sizes of chunks, in which a wide matrix is made and used so that it never exists whole. */
#ifndef TY_GRAPH_CHUNKS_H
#define TY_GRAPH_CHUNKS_H

#include "device/device.h"

/* Whether a matrix of so many bytes is worth cutting. */
bool ty_is_worth_chunks(const ty_device *device, double bytes);
/* How many of `count` rows or columns go into a chunk. One that `adds` to a running sum is longer, since it
 * reads and writes all of that. */
int64_t ty_chunk_length(const ty_device *device, int64_t count, int64_t bytes_each, bool adds);
/* How many rows a pass over the rows may leave for one over the columns, which then need not make them again.
 */
int64_t ty_spare_rows(const ty_device *device, int64_t count, int64_t bytes_each);

#endif
