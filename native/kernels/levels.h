/* Compiles one source for each SIMD level. */
#ifndef SW_LEVELS_H
#define SW_LEVELS_H

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))

/* FOR_LEVELS expands `define(level, attributes, ...)`, and AT_LEVEL chooses `name_level`. */
#if defined(__x86_64__)
#define FOR_AVX2 __attribute__((target("avx2,f16c")))
#define FOR_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl")))
#define FOR_LEVELS(define, ...)                                                                    \
    define(portable, , ##__VA_ARGS__) define(avx2, FOR_AVX2, ##__VA_ARGS__)                        \
        define(avx512, FOR_AVX512, ##__VA_ARGS__)
#define AT_LEVEL(level, name)                                                                      \
    ((level) == SW_AVX512 ? name##_avx512 : (level) == SW_AVX2 ? name##_avx2 : name##_portable)
#else
#define FOR_LEVELS(define, ...) define(portable, , ##__VA_ARGS__)
#define AT_LEVEL(level, name) ((void)(level), name##_portable)
#endif

#endif
