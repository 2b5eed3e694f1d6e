/* The optimizers' arithmetic, on memory that the caller owns. Nothing is kept between calls, so any
 * number of threads may work on separate ranges.
 *
 * Every SIMD level is the same source compiled for another target, without fused multiply-adds.
 * Results are therefore identical across levels, and do not depend on how a tensor is cut up.
 */
#ifndef SW_KERNELS_H
#define SW_KERNELS_H

#include <stdint.h>

/* cffi: begin */
enum { SW_FP32, SW_BF16, SW_FP16 };
enum { SW_PORTABLE, SW_AVX2, SW_AVX512 };
enum { SW_MAX_MOMENTS = 3, SW_BLOCK = 32 };

/* The best level that this processor runs. */
uint32_t sw_best_level(void);

/* The start of every rule's settings. A rule's operands are, in this order:
 * - the weight and its gradient, in `format`;
 * - each moment: fp32, bf16, or at 8 bits its codes and then a scale for each SW_BLOCK of them;
 * - for a 16-bit weight, the rest of its master: an int8 remainder at 8 bits, and otherwise an
 *   int16 remainder for bf16, or the fp32 master for fp16. */
struct sw_update {
    uint32_t format, level, state_bits;
    uint32_t wide_gradient; /* it is in fp32, whatever the weight's format */
    uint32_t moments;       /* how many */
    uint32_t squares;       /* a bit for each moment that is never negative */
    uint32_t step;          /* seeds the rounding */
    float gradient_scale;   /* unscaling, clipping, and the sign for `maximize` */
};

/* The rules are sw_kernels, whose `arguments` are the struct above each. */
struct sw_adam {
    struct sw_update update; /* a third moment is AMSGrad's maximum */
    float coupled_decay;     /* Adam's weight decay, added to the gradient */
    float decay_factor;      /* AdamW's: 1 - lr * weight_decay */
    float one_minus_beta1, beta2, one_minus_beta2;
    float step_size;       /* lr / (1 - beta1^step) */
    float root_correction; /* 1 / sqrt(1 - beta2^step) */
    float eps;
};
void sw_adam_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

struct sw_sgd {
    struct sw_update update; /* without momentum there is no moment */
    float lr, weight_decay, momentum, one_minus_dampening;
    uint32_t nesterov;
};
void sw_sgd_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

struct sw_lion {
    struct sw_update update;
    float lr, decay_factor, beta1, one_minus_beta1, beta2, one_minus_beta2;
};
void sw_lion_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

/* Converts an 8-bit moment from fp32 `values`, or to them. Either way it may change the codes. */
void sw_recode(float *values, uint8_t *codes, uint16_t *scales, uint64_t count, uint32_t is_square,
               uint32_t encoding);

/* An sw_kernel over bytes. `arguments` is a struct sw_squares. Each call covers at most one piece,
 * and stores the sum of its values' squares, added in a fixed order, in that piece's place. */
struct sw_squares {
    uintptr_t sums; /* a double per piece */
    uint64_t piece_size;
    uint32_t format, level;
};
void sw_squares_kernel(const void *arguments, void *const *operands, uint64_t first,
                       uint64_t count);
/* cffi: end */

#endif
