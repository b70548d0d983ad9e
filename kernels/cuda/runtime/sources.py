"""Assembles the text that the compiler gets for a .cu file."""

import re
from dataclasses import dataclass
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[1]  # Files and their includes are named from here.
# The compiler may not fuse multiply-adds. So every variant of a kernel rounds as written, and all agree bit for bit.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")


@dataclass(frozen=True, slots=True)
class KernelVariant:
    """A .cu file, and the constants that it is compiled with."""

    file: str
    constants: tuple[tuple[str, int | str], ...] = ()

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.constants)])

    def source(self, root: Path = SOURCE_ROOT) -> str:
        """Return the source with its headers inlined, since CuPy's compile cache would miss a change to a header."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        return defines + _inline_includes(root, self.file)


def _inline_includes(root: Path, file: str) -> str:
    """Return a file's text with each #include replaced, and with #line marks so that errors name the right file."""
    text = (root / file).read_text(encoding="utf-8")
    pieces = [f'#line 1 "{file}"\n']
    for number, line in enumerate(text.splitlines(keepends=True), 1):
        include = re.fullmatch(r'#include "(.+)"\s*', line)
        if include:
            pieces.append(_inline_includes(root, include[1]))
            pieces.append(f'#line {number + 1} "{file}"\n')
        else:
            pieces.append(line)
    return "".join(pieces)
