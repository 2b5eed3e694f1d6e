#include "checksum.h"
#include "pipeline.h"

#include <stdatomic.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

enum { STRETCH = 8 * SW_PIECE, PARALLEL_FROM = 2 * STRETCH };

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

/* The copy is not about to be read, so fetching its cache lines first would be wasted traffic. */
static void copy_past_cache(char *to, const char *from, size_t size) {
    size_t at = 0;
#if defined(__x86_64__)
    if ((uintptr_t)to % 64 == 0)
        for (; at + 64 <= size; at += 64)
            for (size_t i = at; i < at + 64; i += 16)
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
#endif
    memcpy(to + at, from + at, size - at);
}

struct pass {
    const struct sw_copy_pass *copy;
    _Atomic uint64_t next;
};

static void take_piece(const struct sw_copy_pass *copy, uint64_t at, size_t size) {
    char *from = (char *)copy->source + at;
    char *to = (char *)copy->target + at;
    if (copy->target && copy->size >= PARALLEL_FROM)
        copy_past_cache(to, from, size);
    else if (copy->target)
        memcpy(to, from, size);
    for (size_t done = 0; copy->sums && done < size; done += copy->page_size)
        ((uint32_t *)copy->sums)[(at + done) / copy->page_size] = sw_checksum(
            from + done, size - done < copy->page_size ? size - done : copy->page_size);
    if (copy->kernel)
        ((sw_kernel)copy->kernel)((const void *)copy->arguments, (void *[]){from}, at, size);
}

static void take_stretches(void *argument) {
    struct pass *pass = argument;
    uint64_t size = pass->copy->size, first;
    while ((first = atomic_fetch_add(&pass->next, STRETCH)) < size)
        for (uint64_t at = first; at < first + STRETCH && at < size; at += SW_PIECE)
            take_piece(pass->copy, at, size - at < SW_PIECE ? size - at : SW_PIECE);
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

void sw_copy_and_checksum(const struct sw_copy_pass *copy) {
    struct pass pass = {copy, 0};
    if (copy->parallel && copy->size >= PARALLEL_FROM)
        ((sw_gomp_parallel)copy->parallel)(take_stretches, &pass, 0, 0);
    else
        take_stretches(&pass);
}
