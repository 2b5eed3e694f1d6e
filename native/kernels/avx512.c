/* `portable.c` describes these operations. */
#include "levels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET FOR_AVX512
#define RUN sw_run_avx512

typedef uint16_t lanes __attribute__((vector_size(64)));

#define BINARY(name, intrinsic)                                                                    \
    TARGET INLINE lanes name(lanes a, lanes b) { return (lanes)intrinsic((__m512i)a, (__m512i)b); }
BINARY(excess, _mm512_subs_epu16)
BINARY(lesser, _mm512_min_epu16)
BINARY(greater, _mm512_max_epu16)

TARGET INLINE void store_least(uint16_t *least, lanes values) {
    __m256i half = _mm256_min_epu16(_mm512_castsi512_si256((__m512i)values),
                                    _mm512_extracti64x4_epi64((__m512i)values, 1));
    __m128i fourth = _mm_min_epu16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    _mm_storeu_si128((void *)least, _mm_minpos_epu16(fourth));
}

TARGET INLINE lanes load_codes(const uint8_t *codes) {
    return (lanes)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)codes));
}

TARGET INLINE void store_codes(uint8_t *codes, lanes values) {
    _mm256_storeu_si256((__m256i *)codes, _mm512_cvtepi16_epi8((__m512i)values));
}

/* Lanes of `a` and `b`, numbered through both. */
TARGET INLINE lanes picked(lanes a, lanes b, lanes numbers) {
    return (lanes)_mm512_permutex2var_epi16((__m512i)a, (__m512i)numbers, (__m512i)b);
}

static const lanes NUMBERS = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                              16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

TARGET INLINE void join_floats(float *values, lanes high, lanes low) {
    lanes in_turn = NUMBERS >> 1 | (NUMBERS & 1) << 5;
    _mm512_storeu_si512(values, (__m512i)picked(low, high, in_turn));
    _mm512_storeu_si512(values + 16, (__m512i)picked(low, high, in_turn + 16));
}

TARGET INLINE void split_floats(const float *values, lanes *high, lanes *low) {
    lanes a = (lanes)_mm512_loadu_si512(values);
    lanes b = (lanes)_mm512_loadu_si512(values + 16);
    *high = picked(a, b, 2 * NUMBERS + 1);
    *low = picked(a, b, 2 * NUMBERS);
}

TARGET INLINE void widen_fp16(const uint16_t *halves, float *values, unsigned count) {
    for (unsigned i = 0; i < count; i += 16)
        _mm512_storeu_ps(values + i, _mm512_cvtph_ps(_mm256_loadu_si256((void *)(halves + i))));
}

TARGET INLINE void round_to_fp16(uint16_t *halves, const float *values, unsigned count) {
    for (unsigned i = 0; i < count; i += 16) {
        __m256i nearest = _mm512_cvtps_ph(_mm512_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
        _mm256_storeu_si256((void *)(halves + i), nearest);
    }
}

#include "tiles.h"
#endif
