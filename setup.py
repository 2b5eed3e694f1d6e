from setuptools import setup

setup(
    cffi_modules=["native/build.py:aio", "native/build.py:kernels"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
