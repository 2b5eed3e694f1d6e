/* Runs a rule a tile at a time: widens the operands to fp32, calls it, and narrows the results.
 *
 * The file of each SIMD level includes this, having defined the attribute TARGET, the name RUN,
 * a vector of uint16_t called `lanes`, and the operations on it that `portable.c` describes.
 */
#include "formats.h"
#include "update.h"

#include "moments.h"

#include <math.h>

enum { MASTER_STREAM = 2 * SW_MAX_MOMENTS }; /* of noise; each moment has two before it */
enum { CACHE_LINE = 64 };

/* A bf16 master's lower half is its remainder, or has its 8-bit remainder as the upper byte. */
TARGET INLINE void join_bf16(const uint16_t *halves, const void *rest, float *masters,
                             unsigned count, bool is_short) {
    for (unsigned i = 0; i < count; i += LANES) {
        lanes weight, low;
        memcpy(&weight, halves + i, sizeof weight);
        if (is_short)
            low = load_codes((const uint8_t *)rest + i) << 8;
        else
            memcpy(&low, (const uint16_t *)rest + i, sizeof low);
        /* The weight is its master rounded half away from zero. That can be undone from the lower
         * half alone; rounding half to even could not. */
        lanes high = weight - (low >> 15);
        /* Beside a zero or an infinity, a remainder left from another weight could spell NaN. */
        low &= (lanes)((high & 0x7f80) != 0x7f80);
        join_floats(masters + i, weight - (low >> 15), low);
    }
}

/* An 8-bit remainder is rounded with noise, so that an update of any size counts on average. */
TARGET INLINE void split_bf16(uint16_t *halves, void *rest, const float *masters, unsigned count,
                              uint16_t first_noise, bool is_short) {
    lanes noise = noise_from(first_noise);
    for (unsigned i = 0; i < count; i += LANES, noise = next_noise(noise)) {
        lanes high, low;
        split_floats(masters + i, &high, &low);
        lanes is_number = (lanes)((high & 0x7fc0) != 0x7fc0);
        high = (high & is_number) | (0x7fc0 & ~is_number);
        low &= is_number;
        if (is_short) {
            lanes sum = (low >> 1) + (noise >> 9); /* halved, to leave room for the carry */
            high += (sum + 0x4000) >> 15;
            store_codes((uint8_t *)rest + i, sum >> 7 & 255);
        } else {
            high += low >> 15;
            memcpy((uint16_t *)rest + i, &low, sizeof low);
        }
        memcpy(halves + i, &high, sizeof high);
    }
}

/* An 8-bit remainder's unit beside an fp16 value is a 256th of that value's last place. */
INLINE float unit_beside(float value) {
    uint32_t exponent = to_bits(value) & 0x7f800000u, subnormal = to_bits(0x1p-14f);
    return from_bits((exponent > subnormal ? exponent : subnormal) - (18u << 23));
}

/* Rounds down to a whole number of units, after adding `noise` 2048ths. What is not finite is 0. */
INLINE int32_t whole_units(float value, float unit, uint32_t noise) {
    float parts = value * from_bits(((254u + 11) << 23) - to_bits(unit));
    return ((int32_t)(__builtin_fabsf(parts) < 0x1p30f ? parts : 0) + (int32_t)noise) >> 11;
}

TARGET INLINE void join_fp16(const uint16_t *halves, const void *rest, float *restrict masters,
                             unsigned count, bool is_short) {
    widen_fp16(halves, masters, count);
    if (is_short) {
        for (unsigned i = 0; i < count; i++)
            masters[i] += ((const int8_t *)rest)[i] * unit_beside(masters[i]);
        return;
    }
    /* A weight that no longer matches its master was edited, and the edit wins. */
    _Alignas(CACHE_LINE) uint16_t expected[TILE];
    round_to_fp16(expected, rest, count);
    for (unsigned i = 0; i < count; i++) {
        float master = ((const float *)rest)[i], weight = masters[i];
        masters[i] = expected[i] == halves[i] ? master : weight;
    }
}

TARGET INLINE void split_fp16(uint16_t *halves, void *restrict rest, float *masters, unsigned count,
                              uint16_t first_noise, bool is_short) {
    if (!is_short) {
        round_to_fp16(halves, masters, count);
        for (unsigned i = 0; i < count; i += LANES)
            memcpy((float *)rest + i, masters + i, LANES * sizeof(float));
        return;
    }
    /* The extra quarter breaks ties upwards, so that no remainder is 128. */
    uint32_t noise = (uint32_t)first_noise << 16;
    for (unsigned i = 0; i < count; i++, noise += (uint32_t)NOISE_STRIDE << 16) {
        float master = masters[i], unit = unit_beside(master);
        float short_master = ((float)whole_units(master, unit, noise >> 21) + 0.25f) * unit;
        masters[i] = __builtin_fabsf(master) < INFINITY ? short_master : master;
    }
    _Alignas(CACHE_LINE) float weights[TILE];
    round_to_fp16(halves, masters, count);
    widen_fp16(halves, weights, count);
    /* A weight that was rounded up to a power of two has a unit twice as large. */
    noise = (uint32_t)first_noise << 10;
    for (unsigned i = 0; i < count; i++, noise += 1024)
        ((int8_t *)rest)[i] =
            (int8_t)whole_units(masters[i] - weights[i], unit_beside(weights[i]), noise & 1024);
}

/* Whole blocks, up to a tile of them. The first element is at `place` in the whole tensor. */
TARGET INLINE void run_tile(sw_rule rule, const struct sw_update *u, void *const *operands,
                            uint64_t place, unsigned count) {
    _Alignas(CACHE_LINE) float masters[TILE], wide[TILE], widened[SW_MAX_MOMENTS][TILE];
    float *weights = u->format == SW_FP32 ? operands[0] : masters, *gradients = wide;
    float *moments[SW_MAX_MOMENTS] = {0};
    unsigned bits = u->state_bits;
    void *const *state = operands + 2;
    void *rest = u->format == SW_FP32 ? NULL : state[(bits == 8 ? 2 : 1) * u->moments];

    if (u->format == SW_BF16)
        join_bf16(operands[0], rest, masters, count, bits == 8);
    if (u->format == SW_FP16)
        join_fp16(operands[0], rest, masters, count, bits == 8);
    if (u->format == SW_FP32 || u->wide_gradient)
        gradients = operands[1];
    else if (u->format == SW_BF16)
        widen_bf16(operands[1], wide, count);
    else
        widen_fp16(operands[1], wide, count);
    for (unsigned m = 0; m < u->moments; m++) {
        moments[m] = bits == 32 ? state[m] : widened[m];
        if (bits == 16)
            widen_bf16(state[m], widened[m], count);
        else if (bits == 8 && u->squares >> m & 1)
            decode(state[2 * m], state[2 * m + 1], widened[m], count, true);
        else if (bits == 8)
            decode(state[2 * m], state[2 * m + 1], widened[m], count, false);
    }

    rule(u, count, weights, gradients, moments[0], moments[1], moments[2]);

    for (unsigned m = 0; m < u->moments && bits != 32; m++) {
        uint16_t one = noise_at(u->step, 2 * m, place), two = noise_at(u->step, 2 * m + 1, place);
        if (bits == 16)
            round_to_bf16(state[m], widened[m], count, one);
        else if (u->squares >> m & 1)
            encode(state[2 * m], state[2 * m + 1], widened[m], count, one, two, true);
        else
            encode(state[2 * m], state[2 * m + 1], widened[m], count, one, two, false);
    }
    uint16_t noise = noise_at(u->step, MASTER_STREAM, place);
    if (u->format == SW_BF16)
        split_bf16(operands[0], rest, masters, count, noise, bits == 8);
    if (u->format == SW_FP16)
        split_fp16(operands[0], rest, masters, count, noise, bits == 8);
}

TARGET void RUN(sw_rule rule, const struct sw_update *u, struct sw_operands *at, uint64_t first,
                uint64_t count) {
    for (uint64_t done = 0; done < count; done += TILE) {
        unsigned now = count - done < TILE ? (unsigned)(count - done) : TILE;
        run_tile(rule, u, at->starts, first + done, now);
        for (unsigned i = 0; i < at->count; i++)
            at->starts[i] = (char *)at->starts[i] + at->block_bytes[i] * (now / SW_BLOCK);
    }
}
