"""Compiles the CPU kernels when the package is built. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("src/treadle/kernels/cpu")

setup(
    ext_modules=[
        Extension(
            "treadle.kernels.cpu._native",
            sources=sorted(map(str, SOURCE.glob("*.c"))),
            depends=sorted(map(str, SOURCE.glob("*.h"))),
            extra_compile_args=(SOURCE / "compile_flags.txt").read_text().split(),
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
