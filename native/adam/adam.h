/* Adam's arithmetic, on memory that the caller owns. Nothing is kept between calls, so any number
 * of threads may work on separate ranges.
 *
 * Every SIMD level is the same source compiled for another target, without fused multiply-adds.
 * Results are therefore identical across levels, and do not depend on how a tensor is cut up.
 */
#ifndef SW_ADAM_H
#define SW_ADAM_H

#include <stdint.h>

/* cffi: begin */
enum { SW_FP32, SW_BF16, SW_FP16 };
enum { SW_PORTABLE, SW_AVX2, SW_AVX512 };

struct sw_adam {
    uint32_t format, level, amsgrad;
    uint32_t wide_gradient; /* it is in fp32, whatever the weight's format */
    float gradient_scale;  /* unscaling, clipping, and the sign for `maximize` */
    float coupled_decay;   /* Adam's weight decay, added to the gradient */
    float decay_factor;    /* AdamW's: 1 - lr * weight_decay */
    float one_minus_beta1, beta2, one_minus_beta2;
    float step_size;       /* lr / (1 - beta1^step) */
    float root_correction; /* 1 / sqrt(1 - beta2^step) */
    float eps;
};

/* The best level that this processor runs. */
uint32_t sw_best_level(void);

/* An sw_kernel. `arguments` is a struct sw_adam, and the operands are: the weight and its gradient
 * in `format` (but see `wide_gradient`); both moments in fp32; for bf16 the master's low 16 bits,
 * or for fp16 the fp32 master; and with `amsgrad` the running maximum. */
void sw_adam_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count);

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
