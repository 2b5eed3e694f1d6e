/* `portable.c` describes these operations. */
#include "levels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET FOR_AVX2
#define RUN sw_run_avx2

typedef uint16_t lanes __attribute__((vector_size(32)));

#define BINARY(name, intrinsic)                                                                    \
    TARGET INLINE lanes name(lanes a, lanes b) { return (lanes)intrinsic((__m256i)a, (__m256i)b); }
BINARY(excess, _mm256_subs_epu16)
BINARY(lesser, _mm256_min_epu16)
BINARY(greater, _mm256_max_epu16)

TARGET INLINE __m128i lower(lanes values) { return _mm256_castsi256_si128((__m256i)values); }
TARGET INLINE __m128i upper(lanes values) { return _mm256_extracti128_si256((__m256i)values, 1); }

TARGET INLINE void store_least(uint16_t *least, lanes values) {
    _mm_storeu_si128((void *)least, _mm_minpos_epu16(_mm_min_epu16(lower(values), upper(values))));
}

TARGET INLINE lanes load_codes(const uint8_t *codes) {
    return (lanes)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)codes));
}

TARGET INLINE void store_codes(uint8_t *codes, lanes values) {
    _mm_storeu_si128((__m128i *)codes, _mm_packus_epi16(lower(values), upper(values)));
}

/* Unpacking works within each half of a vector, so the floats move in groups of four. */
TARGET INLINE void join_floats(float *values, lanes high, lanes low) {
    __m256i highs = _mm256_permute4x64_epi64((__m256i)high, 0xd8);
    __m256i lows = _mm256_permute4x64_epi64((__m256i)low, 0xd8);
    _mm256_storeu_si256((__m256i *)values, _mm256_unpacklo_epi16(lows, highs));
    _mm256_storeu_si256((__m256i *)values + 1, _mm256_unpackhi_epi16(lows, highs));
}

TARGET INLINE void split_floats(const float *values, lanes *high, lanes *low) {
    const __m128i *groups = (const __m128i *)values;
    __m256i halves_apart = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    __m256i a = _mm256_shuffle_epi8(_mm256_loadu2_m128i(groups + 2, groups), halves_apart);
    __m256i b = _mm256_shuffle_epi8(_mm256_loadu2_m128i(groups + 3, groups + 1), halves_apart);
    *high = (lanes)_mm256_unpackhi_epi64(a, b);
    *low = (lanes)_mm256_unpacklo_epi64(a, b);
}

TARGET INLINE void widen_fp16(const uint16_t *halves, float *values, unsigned count) {
    for (unsigned i = 0; i < count; i += 8)
        _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + i))));
}

TARGET INLINE void round_to_fp16(uint16_t *halves, const float *values, unsigned count) {
    for (unsigned i = 0; i < count; i += 8) {
        __m128i nearest = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((void *)(halves + i), nearest);
    }
}

#include "tiles.h"
#endif
