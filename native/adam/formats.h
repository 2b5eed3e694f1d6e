/* Conversions for the 16-bit formats, free of branches so that loops around them vectorise. */
#ifndef SW_FORMATS_H
#define SW_FORMATS_H

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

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

/* A bf16 weight is its master rounded half away from zero. That can be undone from the master's
 * low half alone, read as signed; rounding half to even could not. */
INLINE float join_master(uint16_t weight, int16_t remainder) {
    float master = from_bits(((uint32_t)weight << 16) + (uint32_t)(int32_t)remainder);
    /* Beside a zero or an infinity, a remainder left from another weight could spell NaN. */
    return master != master ? from_bf16(weight) : master;
}

INLINE void split_master(float master, uint16_t *weight, int16_t *remainder) {
    uint32_t bits = master != master ? 0x7fc00000u : to_bits(master);
    *weight = (uint16_t)((bits + 0x8000u) >> 16);
    *remainder = (int16_t)bits;
}

INLINE float from_fp16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    uint32_t subnormal = to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return from_bits((magnitude < 0x400u ? subnormal : normal) | (uint32_t)(half & 0x8000u) << 16);
}

/* Rounds half to even, as torch does. */
INLINE uint16_t to_fp16(float value) {
    uint32_t bits = to_bits(value), magnitude = bits & 0x7fffffffu;
    uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    /* Beside 0.5, fp32's last place is worth 2^-24: fp16's subnormal step. */
    uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    uint32_t half = magnitude < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
    return (uint16_t)((magnitude > 0x7f800000u ? 0x7e00u : half) | (bits >> 16 & 0x8000u));
}

#endif
