#include "update.h"

#include <math.h>

/* The last two are constants at every call, so each combination gets its own loop. */
INLINE void loop(const struct sw_adam a, unsigned count, float *weights, const float *gradients,
                 float *means, float *squares, float *maxima, bool amsgrad, bool coupled) {
    for (unsigned i = 0; i < count; i++) {
        float gradient = gradients[i] * a.update.gradient_scale;
        if (coupled)
            gradient = with_decay(gradient, a.coupled_decay, weights[i]);
        float mean = means[i] + (gradient - means[i]) * a.one_minus_beta1;
        float square = squares[i] * a.beta2 + a.one_minus_beta2 * gradient * gradient;
        means[i] = mean;
        squares[i] = square;
        if (amsgrad)
            maxima[i] = square = maxima[i] > square ? maxima[i] : square;
        weights[i] = weights[i] * a.decay_factor -
                     a.step_size * mean / (sqrtf(square) * a.root_correction + a.eps);
    }
}

INLINE void adam(const struct sw_adam *a, unsigned count, float *weights, const float *gradients,
                 float *means, float *squares, float *maxima) {
    if (maxima && a->coupled_decay != 0)
        loop(*a, count, weights, gradients, means, squares, maxima, true, true);
    else if (maxima)
        loop(*a, count, weights, gradients, means, squares, maxima, true, false);
    else if (a->coupled_decay != 0)
        loop(*a, count, weights, gradients, means, squares, maxima, false, true);
    else
        loop(*a, count, weights, gradients, means, squares, maxima, false, false);
}

DEFINE_KERNEL(sw_adam_kernel, adam)
