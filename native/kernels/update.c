#include "update.h"

#include <string.h>

static void add(struct sw_operands *at, void *const *operands, unsigned block_bytes) {
    at->starts[at->count] = operands[at->count];
    at->block_bytes[at->count++] = block_bytes;
}

static struct sw_operands describe(const struct sw_update *u, void *const *operands) {
    struct sw_operands at = {0};
    unsigned width = u->format == SW_FP32 ? 4 : 2;
    add(&at, operands, SW_BLOCK * width);
    add(&at, operands, SW_BLOCK * (u->wide_gradient ? 4 : width));
    for (unsigned m = 0; m < u->moments; m++) {
        add(&at, operands, SW_BLOCK * u->state_bits / 8);
        if (u->state_bits == 8)
            add(&at, operands, sizeof(uint16_t));
    }
    if (u->format != SW_FP32)
        add(&at, operands, SW_BLOCK * (u->state_bits == 8 ? 1 : u->format == SW_BF16 ? 2 : 4));
    return at;
}

void sw_run_rule(sw_rule rule, const struct sw_update *u, void *const *operands, uint64_t first,
                 uint64_t count) {
    struct sw_operands at = describe(u, operands);
    unsigned left = count % SW_BLOCK;
    AT_LEVEL(u->level, sw_run)(rule, u, &at, first, count - left);
    if (!left)
        return;

    /* A last block that is not full runs on a copy, filled up with zeros. */
    float copies[SW_MOST_OPERANDS][SW_BLOCK] = {0};
    unsigned sizes[SW_MOST_OPERANDS];
    struct sw_operands last = at;
    for (unsigned i = 0; i < at.count; i++) {
        unsigned bytes = at.block_bytes[i];
        sizes[i] = bytes < SW_BLOCK ? bytes : bytes / SW_BLOCK * left;
        last.starts[i] = memcpy(copies[i], at.starts[i], sizes[i]);
    }
    AT_LEVEL(u->level, sw_run)(rule, u, &last, first + count - left, SW_BLOCK);
    for (unsigned i = 0; i < at.count; i++)
        if (i != 1) /* the gradient is only read */
            memcpy(at.starts[i], copies[i], sizes[i]);
}

/* These two rules take the fp32 values for a weight and its gradient, and copy. */
static void copy_out(RULE_PARAMETERS) { memcpy(weights, first, count * sizeof *first); }
static void copy_in(RULE_PARAMETERS) { memcpy(first, gradients, count * sizeof *first); }

void sw_recode(float *values, uint8_t *codes, uint16_t *scales, uint64_t count, uint32_t is_square,
               uint32_t encoding) {
    struct sw_update update = {SW_FP32, sw_best_level(), 8, 0, 1, is_square, 0, 1};
    void *operands[] = {values, values, codes, scales};
    sw_run_rule(encoding ? copy_in : copy_out, &update, operands, 0, count);
}
