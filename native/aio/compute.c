#include "compute.h"

#include "checksum.h"

#include <stdbool.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Verifies or notes the checksums of bytes [from, to). Returns `to`, or a bad page's start. */
static uint64_t check_pages(const struct sw_operand *operand, char *memory, uint64_t from,
                            uint64_t to, uint32_t page_size, bool verifying) {
    for (uint64_t at = from; at < to; at += page_size, memory += page_size) {
        uint32_t *sum = (uint32_t *)operand->sums + at / page_size;
        size_t size = MIN(page_size, to - at);
        if (!verifying)
            *sum = sw_checksum(memory, size);
        else if (!*sum)
            memset(memory, 0, size);
        else if (*sum != sw_checksum(memory, size))
            return at;
    }
    return to;
}

int sw_compute(const struct sw_job *job, char *const *starts, uint64_t start, uint64_t stop,
               uint32_t page_size, uint64_t *bad_at) {
    uint32_t narrowest = UINT32_MAX;
    for (unsigned i = 0; i < job->operand_count; i++)
        narrowest = MIN(narrowest, job->operands[i].width);

    for (uint64_t first = start, end; first < stop; first = end) {
        end = MIN(stop, first + page_size / narrowest);
        void *memory[SW_MAX_OPERANDS];
        for (unsigned i = 0; i < job->operand_count; i++) {
            const struct sw_operand *operand = &job->operands[i];
            uint64_t from = first * operand->width, to = end * operand->width;
            memory[i] = starts[i] + (first - start) * operand->width;
            if (operand->flags & SW_READ &&
                (*bad_at = check_pages(operand, memory[i], from, to, page_size, true)) != to)
                return (int)i;
        }
        if (job->kernel)
            ((sw_kernel)job->kernel)((const void *)job->arguments, memory, first, end - first);
        for (unsigned i = 0; i < job->operand_count; i++) {
            const struct sw_operand *operand = &job->operands[i];
            if (operand->flags & SW_SUM)
                check_pages(operand, memory[i], first * operand->width, end * operand->width,
                            page_size, false);
        }
    }
    return -1;
}
