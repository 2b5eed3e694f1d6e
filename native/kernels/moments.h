/* Moments in 16 and 8 bits. docs/checkpoint-format.md describes what is stored.
 *
 * At beta2 = 0.999 a second moment moves by less than half a step of either format, so rounding to
 * nearest would freeze it. Instead *noise* is added before the low bits are dropped. It depends
 * only on the step and the element's place, so threads, budgets and resuming change nothing.
 *
 * This is part of `tiles.h`, and needs what that does.
 */
/* A tile is as many elements as are held in fp32 at once. It stays in the first-level cache. */
enum { TILE = 1024, BLOCKS = TILE / SW_BLOCK };

/* The noise of each element is its neighbour's plus 2^16 over the golden ratio, which spreads a
 * step's noise evenly. From step to step it is as independent as this hash's values are. */
enum { NOISE_STRIDE = 40503 };

INLINE uint16_t noise_at(uint32_t step, uint32_t stream, uint64_t place) {
    uint32_t hash = step * 0x9e3779b9u + stream * 0x632be5abu;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return (uint16_t)((hash >> 16) + place * NOISE_STRIDE);
}

enum { LANES = sizeof(lanes) / 2, VECTORS = SW_BLOCK / LANES /* in a block */ };

TARGET INLINE lanes all(uint16_t value) { return (lanes){0} + value; }

TARGET INLINE lanes noise_from(uint16_t first) {
    lanes steps;
    for (unsigned i = 0; i < LANES; i++)
        steps[i] = (uint16_t)(i * NOISE_STRIDE);
    return steps + first;
}

TARGET INLINE lanes next_noise(lanes noise) { return noise + (uint16_t)(LANES * NOISE_STRIDE); }

/* Rounds to bf16. A NaN may come out as zero, but its weight is NaN too. */
TARGET INLINE lanes rounded(const float *values, lanes noise) {
    lanes high, low;
    split_floats(values, &high, &low);
    return high + lesser(excess(low, ~noise), all(1));
}

/* The functions below take whole blocks, up to a tile of them. */
TARGET INLINE void widen_bf16(const uint16_t *halves, float *values, unsigned count) {
    for (unsigned i = 0; i < count; i += LANES) {
        lanes high;
        memcpy(&high, halves + i, sizeof high);
        join_floats(values + i, high, all(0));
    }
}

TARGET INLINE void round_to_bf16(uint16_t *halves, const float *values, unsigned count,
                                 uint16_t first_noise) {
    lanes noise = noise_from(first_noise);
    for (unsigned i = 0; i < count; i += LANES, noise = next_noise(noise)) {
        lanes high = rounded(values + i, noise);
        memcpy(halves + i, &high, sizeof high);
    }
}

/* An 8-bit code stands for the bf16 magnitude whose bits are `base + (code << shift)`, or for zero.
 * Codes are thus spaced like logarithms, down from their block's largest value, and a small moment
 * is as exact as a large one, which Adam's division needs. A block's *scale* is `base | shift`,
 * with the least shift that reaches its smallest value, up to MAX_SHIFT. */
enum { MAX_SHIFT = 4, GRID = 1 << MAX_SHIFT, LARGEST = 0x7f80 - GRID };

INLINE uint16_t largest_code(bool is_square) { return is_square ? 255 : 127; }

TARGET INLINE void decode(const uint8_t *codes, const uint16_t *scales, float *values,
                          unsigned count, bool is_square) {
    for (unsigned b = 0; b < count / SW_BLOCK; b++) {
        lanes base = all(scales[b]) & (uint16_t)-GRID;
        for (unsigned v = 0; v < VECTORS; v++, codes += LANES, values += LANES) {
            lanes code = load_codes(codes), steps = is_square ? code : code & 127;
            lanes bits = base + (steps << (scales[b] & 7)) + ((code ^ steps) << 8);
            join_floats(values, bits & (lanes)(steps != 0), all(0));
        }
    }
}

/* From a block's base to its top. */
INLINE uint16_t range_at(int shift, bool is_square) {
    return (uint16_t)(largest_code(is_square) << shift & -GRID);
}

/* For a block in each lane, whose magnitudes other than zero lie between `least` and `most`. */
TARGET INLINE lanes scales_for(lanes least, lanes most, bool is_square) {
    lanes top = (lesser(most, all(LARGEST)) + (GRID - 1)) & (uint16_t)-GRID;
    lanes span = excess(top, least), shift = all(0), range = all(range_at(0, is_square));
#pragma GCC unroll 4
    for (int bits = 0; bits < MAX_SHIFT; bits++) {
        uint16_t reach = (uint16_t)(range_at(bits, is_square) - (1 << bits));
        lanes falls_short = (lanes)(excess(span, all(reach)) != 0);
        shift -= falls_short;
        range = greater(range, falls_short & range_at(bits + 1, is_square));
    }
    return excess(top, range) | shift;
}

/* Rounds to bf16, and then to the codes. Below its block's range a signed moment becomes zero.
 * A square is rounded up into the range, since Adam divides by it. */
TARGET INLINE void encode(uint8_t *codes, uint16_t *scales, const float *values, unsigned count,
                          uint16_t first_noise, uint16_t second_noise, bool is_square) {
    lanes halves[BLOCKS][VECTORS];
    unsigned blocks = count / SW_BLOCK;
    round_to_bf16((uint16_t *)halves, values, count, first_noise);

    uint16_t ends[2][BLOCKS + 8] = {0}, chosen[BLOCKS];
    for (unsigned b = 0; b < blocks; b++) {
        lanes below_least = all(0xffff), flipped_most = all(0xffff);
        for (unsigned v = 0; v < VECTORS; v++) {
            lanes size = is_square ? halves[b][v] : halves[b][v] & 0x7fff;
            below_least = lesser(below_least, size - 1); /* zero wraps round */
            flipped_most = lesser(flipped_most, ~size);
        }
        store_least(ends[0] + b, below_least);
        store_least(ends[1] + b, flipped_most);
    }
    for (unsigned b = 0; b < blocks; b += LANES) {
        lanes below_least, flipped_most;
        memcpy(&below_least, ends[0] + b, sizeof below_least);
        memcpy(&flipped_most, ends[1] + b, sizeof flipped_most);
        lanes some = scales_for(below_least + 1, ~flipped_most, is_square);
        memcpy(chosen + b, &some, sizeof some);
    }
    for (unsigned b = 0; b < blocks; b++)
        scales[b] = chosen[b];

    lanes noise = noise_from(second_noise);
    for (unsigned b = 0; b < blocks; b++) {
        lanes base = all(scales[b]) & (uint16_t)-GRID;
        int shift = scales[b] & 7;
        uint16_t below_spacing = (uint16_t)((1 << shift) - 1);
        for (unsigned v = 0; v < VECTORS; v++, codes += LANES, noise = next_noise(noise)) {
            lanes size = is_square ? halves[b][v] : halves[b][v] & 0x7fff;
            lanes above = excess(size, base) + (noise >> (16 - MAX_SHIFT) & below_spacing);
            lanes code = lesser(above >> shift, all(largest_code(is_square)));
            store_codes(codes, is_square ? greater(code, lesser(size, all(1)))
                                         : code | (halves[b][v] ^ size) >> 8);
        }
    }
}
