/* What every rule shares: its operands' formats. A rule is only a loop over fp32 values. */
#ifndef SW_UPDATE_H
#define SW_UPDATE_H

#include "levels.h"

#include <stdbool.h>

/* `settings` start with a struct sw_update. The last three are its moments, or NULL. */
#define MAY_IGNORE __attribute__((unused))
#define RULE_PARAMETERS                                                                            \
    MAY_IGNORE const void *settings, unsigned count, MAY_IGNORE float *restrict weights,           \
        MAY_IGNORE const float *restrict gradients, float *restrict first,                         \
        MAY_IGNORE float *restrict second, MAY_IGNORE float *restrict third

typedef void (*sw_rule)(RULE_PARAMETERS);

void sw_run_rule(sw_rule rule, const struct sw_update *update, void *const *operands,
                 uint64_t first, uint64_t count);

enum { SW_MOST_OPERANDS = 3 + 2 * SW_MAX_MOMENTS };

struct sw_operands {
    void *starts[SW_MOST_OPERANDS];
    unsigned block_bytes[SW_MOST_OPERANDS], count;
};

/* From `tiles.h`. It takes whole blocks, and leaves `at` behind them. */
#define DECLARE_RUN(level, target)                                                                 \
    target void sw_run_##level(sw_rule rule, const struct sw_update *update,                       \
                               struct sw_operands *at, uint64_t first, uint64_t count);
FOR_LEVELS(DECLARE_RUN)

#define DEFINE_RULE_AT(level, target, loop)                                                        \
    target static void loop##_##level(RULE_PARAMETERS) {                                           \
        loop(settings, count, weights, gradients, first, second, third);                           \
    }

/* Makes the sw_kernel `name` from an inline function that takes what an sw_rule does. */
#define DEFINE_KERNEL(name, loop)                                                                  \
    FOR_LEVELS(DEFINE_RULE_AT, loop)                                                               \
    void name(const void *arguments, void *const *operands, uint64_t first, uint64_t count) {      \
        const struct sw_update *update = arguments;                                                \
        sw_run_rule(AT_LEVEL(update->level, loop), update, operands, first, count);                \
    }

/* Weight decay that is added to the gradient. The terms can cancel, and a rule may magnify what is
 * left. So it rounds once, as torch does. */
INLINE float with_decay(float gradient, float decay, float weight) {
    return (float)(gradient + (double)decay * weight);
}

#endif
