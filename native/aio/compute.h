#ifndef SW_COMPUTE_H
#define SW_COMPUTE_H

#include "pipeline.h"

/* A job's work between reading and writing, for elements [start, stop), which begin at `starts`:
 * verify, run the kernel and note the checksums, a page at a time while it is in the cache.
 * Returns the operand that failed verification, with the byte in `bad_at`, or -1. */
int sw_compute(const struct sw_job *job, char *const *starts, uint64_t start, uint64_t stop,
               uint32_t page_size, uint64_t *bad_at);

#endif
