import triton
import triton.language as tl


@triton.jit
def scale_rows(rows, weights, results, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(0) * WIDTH + columns
    tl.store(results + places, tl.load(rows + places) * tl.load(weights + columns))
