#include "adam.h"

#include "formats.h"

#include <math.h>
#include <stdbool.h>

INLINE float load(const void *values, uint64_t i, uint32_t format) {
    return format == SW_FP32   ? ((const float *)values)[i]
           : format == SW_BF16 ? from_bf16(((const uint16_t *)values)[i])
                               : from_fp16(((const uint16_t *)values)[i]);
}

/* The last four are constants at every call, so each combination gets its own loop. */
INLINE void update(const struct sw_adam a, uint64_t count, void *restrict weights,
                   const void *restrict gradients, float *restrict means, float *restrict squares,
                   void *restrict masters, float *restrict maxima, uint32_t format, bool wide,
                   bool amsgrad, bool coupled) {
    uint16_t *halves = weights;
    for (uint64_t i = 0; i < count; i++) {
        float weight = load(weights, i, format);
        if (format == SW_BF16)
            weight = join_master(halves[i], ((int16_t *)masters)[i]);
        if (format == SW_FP16) {
            /* A weight that no longer matches its master was edited, and the edit wins. */
            float master = ((float *)masters)[i];
            weight = to_fp16(master) == halves[i] ? master : weight;
        }

        float gradient = load(gradients, i, wide ? SW_FP32 : format) * a.gradient_scale;
        /* The terms can cancel, and Adam magnifies what is left. So round once, as torch does. */
        if (coupled)
            gradient = (float)(gradient + (double)a.coupled_decay * weight);
        float mean = means[i] + (gradient - means[i]) * a.one_minus_beta1;
        float square = squares[i] * a.beta2 + a.one_minus_beta2 * gradient * gradient;
        means[i] = mean;
        squares[i] = square;
        if (amsgrad)
            maxima[i] = square = maxima[i] > square ? maxima[i] : square;
        weight = weight * a.decay_factor -
                 a.step_size * mean / (sqrtf(square) * a.root_correction + a.eps);

        if (format == SW_FP32)
            ((float *)weights)[i] = weight;
        if (format == SW_BF16)
            split_master(weight, &halves[i], (int16_t *)masters + i);
        if (format == SW_FP16) {
            ((float *)masters)[i] = weight;
            halves[i] = to_fp16(weight);
        }
    }
}

INLINE void update_format(const struct sw_adam *a, void *const *o, uint64_t count, uint32_t format,
                          bool wide) {
    void *masters = format == SW_FP32 ? NULL : o[4];
    float *maxima = a->amsgrad ? o[format == SW_FP32 ? 4 : 5] : NULL;
    if (a->amsgrad && a->coupled_decay != 0)
        update(*a, count, o[0], o[1], o[2], o[3], masters, maxima, format, wide, true, true);
    else if (a->amsgrad)
        update(*a, count, o[0], o[1], o[2], o[3], masters, maxima, format, wide, true, false);
    else if (a->coupled_decay != 0)
        update(*a, count, o[0], o[1], o[2], o[3], masters, maxima, format, wide, false, true);
    else
        update(*a, count, o[0], o[1], o[2], o[3], masters, maxima, format, wide, false, false);
}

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

#define DEFINE_LEVEL(level, target)                                                                \
    target static void update_##level(const struct sw_adam *a, void *const *o, uint64_t count) {   \
        if (a->format == SW_FP32)                                                                  \
            update_format(a, o, count, SW_FP32, false);                                            \
        else if (a->format == SW_BF16 && a->wide_gradient)                                         \
            update_format(a, o, count, SW_BF16, true);                                             \
        else if (a->format == SW_BF16)                                                             \
            update_format(a, o, count, SW_BF16, false);                                            \
        else if (a->wide_gradient)                                                                 \
            update_format(a, o, count, SW_FP16, true);                                             \
        else                                                                                       \
            update_format(a, o, count, SW_FP16, false);                                            \
    }                                                                                              \
    target static double sum_squares_##level(const void *values, uint64_t size, uint32_t format) { \
        return format == SW_FP32   ? sum_squares(values, size / 4, SW_FP32)                        \
               : format == SW_BF16 ? sum_squares(values, size / 2, SW_BF16)                        \
                                   : sum_squares(values, size / 2, SW_FP16);                       \
    }

DEFINE_LEVEL(portable, )

#if defined(__x86_64__)
DEFINE_LEVEL(avx2, __attribute__((target("avx2"))))
DEFINE_LEVEL(avx512, __attribute__((target("avx512f,avx512bw,avx512vl"))))
#define AT_LEVEL(level, name)                                                                      \
    ((level) == SW_AVX512 ? name##_avx512 : (level) == SW_AVX2 ? name##_avx2 : name##_portable)
#else
#define AT_LEVEL(level, name) ((void)(level), name##_portable)
#endif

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

void sw_adam_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count) {
    const struct sw_adam *adam = arguments;
    (void)first;
    AT_LEVEL(adam->level, update)(adam, operands, count);
}

void sw_squares_kernel(const void *arguments, void *const *operands, uint64_t first,
                       uint64_t count) {
    const struct sw_squares *squares = arguments;
    ((double *)squares->sums)[first / squares->piece_size] =
        AT_LEVEL(squares->level, sum_squares)(operands[0], count, squares->format);
}
