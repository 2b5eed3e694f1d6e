"""Describes the two C extensions to cffi. Runs at install time only, and never needs torch."""

from pathlib import Path

from cffi import FFI

# Without contraction every SIMD level rounds alike. The other two let the loops vectorise.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]


def extension(module: str, header: str) -> FFI:
    path = Path("native", header)
    builder = FFI()
    builder.cdef(path.read_text().partition("/* cffi: begin */")[2].partition("/* cffi: end */")[0])
    builder.set_source(
        module,
        f'#include "{path.name}"',
        sources=sorted(map(str, path.parent.glob("*.c"))),
        depends=sorted(map(str, path.parent.glob("*.h"))),
        include_dirs=[str(path.parent)],
        libraries=["dl", "m", "pthread"],
        extra_compile_args=FLAGS,
        py_limited_api=True,
    )
    return builder


aio = extension("swapstore.aio._native", "aio/pipeline.h")
kernels = extension("swapstore.kernels._native", "kernels/kernels.h")
