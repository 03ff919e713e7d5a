"""Builds csrc/. Where there is no compiler the package installs without it, and behaves the same."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "torch_pallas._native",
    sources=sorted(glob("csrc/*.cpp")),
    depends=glob("csrc/*.h"),
    extra_compile_args=["-std=c++17", "-O2", "-g0"],
    optional=True,
)
setup(ext_modules=[native])
