#include "kernels.h"

uint32_t sw_best_level(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        return SW_AVX512;
    if (__builtin_cpu_supports("avx2"))
        return SW_AVX2;
#endif
    return SW_PORTABLE;
}
