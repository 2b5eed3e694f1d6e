/* The kernel of narrow_rule.py. It is no optimizer: each result depends on its element's place and
 * on every operand, and each scale on its whole block, so that any byte out of place shows. */
#include <stdint.h>

void narrow_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count) {
    float *weights = operands[0], *gradients = operands[1], rate = *(const float *)arguments;
    uint16_t *remainders = operands[2];
    uint64_t *totals = operands[9];
    for (uint64_t block = 0; 32 * block < count; block++) {
        uint64_t end = 32 * block + 32 < count ? 32 * block + 32 : count;
        for (unsigned moment = 0; moment < 3; moment++) {
            uint8_t *codes = operands[3 + 2 * moment];
            uint16_t *scale = (uint16_t *)operands[4 + 2 * moment] + block, before = *scale;
            for (uint64_t i = 32 * block; i < end; i++) {
                codes[i] += (uint8_t)((first + i) % 251 + before + remainders[i] + moment);
                remainders[i] += (uint16_t)(codes[i] + (gradients[i] > 0));
                weights[i] -= rate * (gradients[i] + (float)codes[i] / 256);
                *scale = (uint16_t)(3 * *scale + codes[i]);
            }
            totals[block / 16] = 5 * totals[block / 16] + *scale;
        }
    }
}
