#include "formats.h"

enum { LANES = 32, RUN = 1024 };

/* Short runs are summed in fp32 lanes, which is fast; the runs in fp64, which is accurate. */
INLINE double sum_squares(const void *values, uint64_t count, uint32_t format) {
    double total = 0;
    uint64_t i = 0;
    for (; i + RUN <= count; i += RUN) {
        float lanes[LANES] = {0};
        for (uint64_t row = i; row < i + RUN; row += LANES)
            for (unsigned lane = 0; lane < LANES; lane++) {
                float value = load(values, row + lane, format);
                lanes[lane] += value * value;
            }
        for (unsigned lane = 0; lane < 8; lane++)
            lanes[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]);
        total += (((double)lanes[0] + lanes[1]) + ((double)lanes[2] + lanes[3])) +
                 (((double)lanes[4] + lanes[5]) + ((double)lanes[6] + lanes[7]));
    }
    for (; i < count; i++)
        total += (double)load(values, i, format) * load(values, i, format);
    return total;
}

#define DEFINE_SUM(level, target)                                                                  \
    target static double sum_squares_##level(const void *values, uint64_t size, uint32_t format) { \
        return format == SW_FP32   ? sum_squares(values, size / 4, SW_FP32)                        \
               : format == SW_BF16 ? sum_squares(values, size / 2, SW_BF16)                        \
                                   : sum_squares(values, size / 2, SW_FP16);                       \
    }
FOR_LEVELS(DEFINE_SUM)

void sw_squares_kernel(const void *arguments, void *const *operands, uint64_t first,
                       uint64_t count) {
    const struct sw_squares *squares = arguments;
    ((double *)squares->sums)[first / squares->piece_size] =
        AT_LEVEL(squares->level, sum_squares)(operands[0], count, squares->format);
}
