/* Both variants run four independent lanes over interleaved 8-byte words, because one lane would
 * spend most of its time waiting for its own previous result. */
#include "checksum.h"

#include <string.h>

enum { STRIDE = 32 };

static inline uint64_t word_at(const unsigned char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

#define DEFINE_CHECKSUM(name, mix)                                                                 \
    uint32_t name(const void *data, size_t size) {                                                 \
        const unsigned char *bytes = data, *end = bytes + size / STRIDE * STRIDE;                  \
        uint64_t a = 1, b = 2, c = 3, d = 4;                                                       \
        for (; bytes < end; bytes += STRIDE) {                                                     \
            a = mix(a, word_at(bytes));                                                            \
            b = mix(b, word_at(bytes + 8));                                                        \
            c = mix(c, word_at(bytes + 16));                                                       \
            d = mix(d, word_at(bytes + 24));                                                       \
        }                                                                                          \
        unsigned char tail[STRIDE] = {0};                                                          \
        memcpy(tail, bytes, size % STRIDE);                                                        \
        uint64_t sum = mix(mix(mix(mix(size, a), b), c), d);                                       \
        for (int i = 0; i < STRIDE; i += 8)                                                        \
            sum = mix(sum, word_at(tail + i));                                                     \
        uint32_t folded = (uint32_t)(sum ^ sum >> 32);                                             \
        return folded ? folded : 1;                                                                \
    }

static inline uint64_t multiply_mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 29;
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
