#include "update.h"

/* The last two are constants at every call, so each combination gets its own loop. */
INLINE void loop(const struct sw_sgd s, unsigned count, float *weights, const float *gradients,
                 float *buffers, bool momentum, bool decay) {
    for (unsigned i = 0; i < count; i++) {
        float change = gradients[i] * s.update.gradient_scale;
        if (decay)
            change = with_decay(change, s.weight_decay, weights[i]);
        if (momentum) {
            float buffer = buffers[i] = buffers[i] * s.momentum + change * s.one_minus_dampening;
            change = s.nesterov ? change + s.momentum * buffer : buffer;
        }
        weights[i] -= s.lr * change;
    }
}

INLINE void sgd(RULE_PARAMETERS) {
    const struct sw_sgd *s = settings;
    float *buffers = first;
    if (buffers && s->weight_decay != 0)
        loop(*s, count, weights, gradients, buffers, true, true);
    else if (buffers)
        loop(*s, count, weights, gradients, buffers, true, false);
    else if (s->weight_decay != 0)
        loop(*s, count, weights, gradients, buffers, false, true);
    else
        loop(*s, count, weights, gradients, buffers, false, false);
}

DEFINE_KERNEL(sw_sgd_kernel, sgd)
