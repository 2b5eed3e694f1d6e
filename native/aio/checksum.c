/* Both variants run four independent lanes over interleaved 8-byte words, because one lane would
 * spend most of its time waiting for its own previous result. The lanes are always joined by
 * multiplying: a CRC is linear, so joining with it would let equal errors in two lanes cancel. */
#include "checksum.h"

#include <string.h>

enum { LANES = 4, STRIDE = 8 * LANES, FETCH_AHEAD = 2048 };

static inline uint64_t word_at(const unsigned char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Multiplying leaves a change in the top bit as it is, so that is rotated down in between. */
static inline uint64_t multiply_mix(uint64_t state, uint64_t word) {
    state += word * 0xbf58476d1ce4e5b9u;
    return (state << 31 | state >> 33) * 0x9e3779b97f4a7c15u;
}

static uint32_t join(const uint64_t lanes[LANES], const unsigned char *rest, size_t size) {
    unsigned char tail[STRIDE] = {0};
    memcpy(tail, rest, size % STRIDE);
    uint64_t sum = multiply_mix(0, size);
    for (int i = 0; i < LANES; i++)
        sum = multiply_mix(multiply_mix(sum, lanes[i]), word_at(tail + 8 * i));
    uint32_t folded = (uint32_t)(multiply_mix(sum, 0) >> 32);
    return folded ? folded : 1;
}

#define DEFINE_CHECKSUM(name, mix)                                                                 \
    uint32_t name(const void *data, size_t size) {                                                 \
        const unsigned char *bytes = data, *end = bytes + size / STRIDE * STRIDE;                  \
        uint64_t a = 1, b = 2, c = 3, d = 4;                                                       \
        for (; bytes < end; bytes += STRIDE) {                                                     \
            __builtin_prefetch((const void *)((uintptr_t)bytes + FETCH_AHEAD));                    \
            a = mix(a, word_at(bytes));                                                            \
            b = mix(b, word_at(bytes + 8));                                                        \
            c = mix(c, word_at(bytes + 16));                                                       \
            d = mix(d, word_at(bytes + 24));                                                       \
        }                                                                                          \
        return join((uint64_t[]){a, b, c, d}, bytes, size);                                        \
    }

DEFINE_CHECKSUM(sw_checksum_portable, multiply_mix)

#if defined(__x86_64__)
#include <nmmintrin.h>

__attribute__((target("sse4.2"))) static DEFINE_CHECKSUM(checksum_crc32c, _mm_crc32_u64)
#endif

uint32_t sw_checksum(const void *data, size_t size) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("sse4.2"))
        return checksum_crc32c(data, size);
#endif
    return sw_checksum_portable(data, size);
}
