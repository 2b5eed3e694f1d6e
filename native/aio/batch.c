#include "pipeline.h"

void sw_batch_kernel(const void *arguments, void *const *operands, uint64_t first, uint64_t count) {
    const struct sw_call *call = operands[0];
    (void)arguments, (void)first;
    for (; count; count--, call++) {
        void *memory[SW_MAX_OPERANDS];
        for (unsigned i = 0; i < SW_MAX_OPERANDS; i++)
            memory[i] = (void *)call->operands[i];
        ((sw_kernel)call->kernel)((const void *)call->arguments, memory, 0, call->count);
    }
}
