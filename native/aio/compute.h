#ifndef SW_COMPUTE_H
#define SW_COMPUTE_H

#include "pipeline.h"

#include <stdbool.h>

/* A job's work between reading and writing, for elements [start, stop), whose first pages are at
 * `starts`: verify, run the kernel and note the checksums, a little at a time while it is cached.
 * Returns the operand that failed verification, with the byte in `bad_at`, or -1. */
int sw_compute(const struct sw_job *job, char *const *starts, uint64_t start, uint64_t stop,
               uint32_t page_size, uint64_t *bad_at);

/* The bytes that an operand has for its first `elements`. */
static inline uint64_t sw_bytes_for(const struct sw_operand *operand, uint64_t elements) {
    return ((elements + operand->block - 1) >> __builtin_ctz(operand->block)) * operand->width;
}

/* The most elements of which every operand of the job needs no more than `bytes`. */
uint64_t sw_elements_within(const struct sw_job *job, uint64_t bytes);

/* Where the page starts that holds the operand's bytes for an element. */
static inline uint64_t sw_page_of(const struct sw_operand *operand, uint64_t element,
                                  uint32_t page_size) {
    return sw_bytes_for(operand, element) & -(uint64_t)page_size;
}

struct sw_range {
    uint64_t from, to;
};

/* The bytes of the pages that elements [first, end) are the first to use, if `entering`, or else
 * the last to use. The range may be empty. */
struct sw_range sw_pages_of(const struct sw_job *job, const struct sw_operand *operand,
                            uint64_t first, uint64_t end, uint32_t page_size, bool entering);

#endif
