#include "checksum.h"
#include "pipeline.h"

#include <string.h>

void sw_copy_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count) {
    const struct sw_copy *copy = arguments;
    uint64_t from = first > copy->first ? first : copy->first;
    uint64_t to = first + count < copy->end ? first + count : copy->end;
    if (from >= to)
        return;
    char *inside = (char *)operands[0] + (from - first);
    char *outside = (char *)copy->memory + (from - copy->first);
    if (copy->into_operand)
        memcpy(inside, outside, to - from);
    else
        memcpy(outside, inside, to - from);
}

void sw_copy_and_sum(uintptr_t to, uintptr_t from, uint64_t size, uintptr_t sums,
                     uint32_t page_size) {
    for (uint64_t at = 0; at < size; at += page_size) {
        size_t count = size - at < page_size ? size - at : page_size;
        memcpy((char *)to + at, (const char *)from + at, count);
        ((uint32_t *)sums)[at / page_size] = sw_checksum((const char *)to + at, count);
    }
}
