"""The kernels' text, as a compiler gets it."""

import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

FOLDER = Path(__file__).parent
# Without fusing by the compiler, every variant of a kernel rounds as its text says, and so all agree bit for bit.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")


@dataclass(frozen=True, slots=True)
class Variant:
    """A .cu file, and the constants that it is compiled with."""

    file: str
    constants: tuple[tuple[str, int | str], ...] = ()

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.constants)])

    def source(self) -> str:
        """One text with its headers in place, because CuPy's cache of compiled code would not see a header change."""
        return "".join(f"#define {name} {value}\n" for name, value in self.constants) + _expand(self.file)


def sources_hash() -> str:
    """Tells which kernels a report is about."""
    digest = sha256()
    for path in sorted(FOLDER.glob("*.cu*")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _expand(name: str) -> str:
    lines = [f'#line 1 "{name}"\n']
    for number, line in enumerate((FOLDER / name).read_text(encoding="utf-8").splitlines(keepends=True), 1):
        included = re.fullmatch(r'#include "(.+)"\s*', line)
        lines.append(f'{_expand(included[1])}#line {number + 1} "{name}"\n' if included else line)
    return "".join(lines)
