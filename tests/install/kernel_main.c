/* Reads Adam's settings, a count and nine operands of four bytes an element. Writes the operands
 * after an update, and the gradient's sum of squares. */
#include "kernels.h"

#include <stdio.h>
#include <stdlib.h>

enum { OPERANDS = 9 };

int main(void) {
    struct sw_adam adam;
    uint64_t count;
    if (!fread(&adam, sizeof adam, 1, stdin) || !fread(&count, sizeof count, 1, stdin))
        return 1;
    adam.update.level = sw_best_level();
    void *operands[OPERANDS];
    for (int i = 0; i < OPERANDS; i++)
        if (!(operands[i] = malloc(4 * count)) || !fread(operands[i], 4 * count, 1, stdin))
            return 1;
    sw_adam_kernel(&adam, operands, 0, count);

    double sum;
    struct sw_squares squares = {(uintptr_t)&sum, 4 * count, adam.update.format, adam.update.level};
    sw_squares_kernel(&squares, &operands[1], 0, count * (adam.update.format == SW_FP32 ? 4 : 2));
    for (int i = 0; i < OPERANDS; i++)
        fwrite(operands[i], 4 * count, 1, stdout);
    fwrite(&sum, sizeof sum, 1, stdout);
    return 0;
}
