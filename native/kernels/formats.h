/* Conversions for the 16-bit formats, free of branches so that loops around them vectorise. */
#ifndef SW_FORMATS_H
#define SW_FORMATS_H

#include "levels.h"

#include <string.h>

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_bf16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

INLINE float from_fp16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    uint32_t subnormal = to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return from_bits((magnitude < 0x400u ? subnormal : normal) | (uint32_t)(half & 0x8000u) << 16);
}

/* Rounds half to even, as torch and the processors' own instructions do. */
INLINE uint16_t to_fp16(float value) {
    uint32_t bits = to_bits(value), magnitude = bits & 0x7fffffffu;
    uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    /* Beside 0.5, fp32's last place is worth 2^-24: fp16's subnormal step. */
    uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    uint32_t half = magnitude < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
    half = magnitude > 0x7f800000u ? 0x7e00u | (magnitude >> 13 & 0x3ffu) : half;
    return (uint16_t)(half | (bits >> 16 & 0x8000u));
}

INLINE float load(const void *values, uint64_t i, uint32_t format) {
    return format == SW_FP32   ? ((const float *)values)[i]
           : format == SW_BF16 ? from_bf16(((const uint16_t *)values)[i])
                               : from_fp16(((const uint16_t *)values)[i]);
}

#endif
