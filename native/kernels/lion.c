#include "update.h"

INLINE void lion(RULE_PARAMETERS) {
    const struct sw_lion l = *(const struct sw_lion *)settings;
    float *means = first;
    for (unsigned i = 0; i < count; i++) {
        float gradient = gradients[i] * l.update.gradient_scale;
        float blend = means[i] * l.beta1 + gradient * l.one_minus_beta1;
        weights[i] = weights[i] * l.decay_factor - (blend > 0 ? l.lr : blend < 0 ? -l.lr : 0);
        means[i] = means[i] * l.beta2 + gradient * l.one_minus_beta2;
    }
}

DEFINE_KERNEL(sw_lion_kernel, lion)
