#include "compute.h"

#include "checksum.h"

#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))

uint64_t sw_elements_within(const struct sw_job *job, uint64_t bytes) {
    uint64_t elements = UINT64_MAX;
    for (unsigned i = 0; i < job->operand_count; i++)
        elements = MIN(elements, bytes / job->operands[i].width * job->operands[i].block);
    return elements;
}

struct sw_range sw_pages_of(const struct sw_job *job, const struct sw_operand *operand,
                            uint64_t first, uint64_t end, uint32_t page_size, bool entering) {
    uint64_t total = sw_bytes_for(operand, job->end), up = entering ? page_size - 1 : 0;
    uint64_t from = (sw_bytes_for(operand, first) + up) & -(uint64_t)page_size;
    uint64_t to = (sw_bytes_for(operand, end) + up) & -(uint64_t)page_size;
    return (struct sw_range){MIN(from, total), end == job->end ? total : MIN(to, total)};
}

/* Verifies or notes the checksums of some pages, where `memory` holds the operand from byte `base`
 * on. Returns the pages' end, or a bad page's start. */
static uint64_t check_pages(const struct sw_operand *operand, char *memory, uint64_t base,
                            struct sw_range pages, uint32_t page_size, bool verifying) {
    for (uint64_t at = pages.from; at < pages.to; at += page_size) {
        uint32_t *sum = (uint32_t *)operand->sums + at / page_size;
        char *page = memory + (at - base);
        size_t size = MIN(page_size, pages.to - at);
        if (!verifying || (operand->flags & SW_FILE && !*sum))
            *sum = sw_checksum(page, size);
        else if (!*sum)
            memset(page, 0, size);
        else if (*sum != sw_checksum(page, size))
            return at;
    }
    return pages.to;
}

int sw_compute(const struct sw_job *job, char *const *starts, uint64_t start, uint64_t stop,
               uint32_t page_size, uint64_t *bad_at) {
    /* Little enough at a time to stay in the cache from verifying to summing. */
    uint64_t stride = MIN(job->page_elements, sw_elements_within(job, 2 * (uint64_t)page_size));

    for (uint64_t first = start, end; first < stop; first = end) {
        end = MIN(stop, first + stride);
        void *memory[SW_MAX_OPERANDS];
        for (unsigned i = 0; i < job->operand_count; i++) {
            const struct sw_operand *operand = &job->operands[i];
            uint64_t base = sw_page_of(operand, start, page_size);
            struct sw_range pages = sw_pages_of(job, operand, first, end, page_size, true);
            memory[i] = starts[i] + (sw_bytes_for(operand, first) - base);
            if (!(operand->flags & SW_READ))
                continue;
            *bad_at = check_pages(operand, starts[i], base, pages, page_size, true);
            if (*bad_at != pages.to)
                return (int)i;
        }
        if (job->kernel)
            ((sw_kernel)job->kernel)((const void *)job->arguments, memory, first, end - first);
        for (unsigned i = 0; i < job->operand_count; i++) {
            const struct sw_operand *operand = &job->operands[i];
            if (operand->flags & SW_SUM)
                check_pages(operand, starts[i], sw_page_of(operand, start, page_size),
                            sw_pages_of(job, operand, first, end, page_size, false), page_size,
                            false);
        }
    }
    return -1;
}
