/* The level for any processor, in the compiler's own vectors. */
#include "formats.h"

#define TARGET
#define RUN sw_run_portable

typedef uint16_t lanes __attribute__((vector_size(16)));
typedef uint8_t narrow_lanes __attribute__((vector_size(8)));
typedef uint32_t wide_lanes __attribute__((vector_size(32)));

/* How far `a` is above `b`, or zero. */
INLINE lanes excess(lanes a, lanes b) { return (a - b) & (lanes)(a > b); }
INLINE lanes lesser(lanes a, lanes b) { return a - excess(a, b); }
INLINE lanes greater(lanes a, lanes b) { return b + excess(a, b); }

/* It may overwrite the 7 values after `least`. */
INLINE void store_least(uint16_t *least, lanes values) {
    *least = values[0];
    for (unsigned i = 1; i < sizeof values / 2; i++)
        *least = values[i] < *least ? values[i] : *least;
}

/* A byte for each lane. */
INLINE lanes load_codes(const uint8_t *codes) {
    narrow_lanes bytes;
    memcpy(&bytes, codes, sizeof bytes);
    return __builtin_convertvector(bytes, lanes);
}

INLINE void store_codes(uint8_t *codes, lanes values) {
    narrow_lanes bytes = __builtin_convertvector(values, narrow_lanes);
    memcpy(codes, &bytes, sizeof bytes);
}

/* A float for each lane, from and to its two halves. */
INLINE void join_floats(float *values, lanes high, lanes low) {
    wide_lanes bits = __builtin_convertvector(high, wide_lanes) << 16 |
                      __builtin_convertvector(low, wide_lanes);
    memcpy(values, &bits, sizeof bits);
}

INLINE void split_floats(const float *values, lanes *high, lanes *low) {
    wide_lanes bits;
    memcpy(&bits, values, sizeof bits);
    *high = __builtin_convertvector(bits >> 16, lanes);
    *low = __builtin_convertvector(bits, lanes);
}

/* These two take whole blocks. */
INLINE void widen_fp16(const uint16_t *restrict halves, float *restrict values, unsigned count) {
    for (unsigned i = 0; i < count; i++)
        values[i] = from_fp16(halves[i]);
}

INLINE void round_to_fp16(uint16_t *restrict halves, const float *restrict values, unsigned count) {
    for (unsigned i = 0; i < count; i++)
        halves[i] = to_fp16(values[i]);
}

#include "tiles.h"
