"""How the operator is told that a setting is refused, or has no effect."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from treadle.workers.protocol.errors import TreadleError


class SettingError(TreadleError):
    """A flag, variable or config file cannot be read. A command that meets it exits with status 2."""


class InvalidSettingError(SettingError):
    """A setting's value is refused. `culprit` is the flag, variable or key at fault, if it is a single one."""

    def __init__(self, complaint: str, culprit: str | None = None) -> None:
        super().__init__(complaint, culprit)
        self.complaint = complaint
        self.culprit = culprit

    def __str__(self) -> str:
        if self.culprit is None:
            return f"Invalid value: {self.complaint}"
        return f"Invalid value for {self.culprit}: {self.complaint}"


_faults: ContextVar[list[str] | None] = ContextVar("faults", default=None)


@contextmanager
def collecting_faults() -> Iterator[list[str]]:
    """For `serve --check`: within this block, a `checked_step` that fails adds to the list, and the work goes on."""
    faults: list[str] = []
    token = _faults.set(faults)
    try:
        with checked_step():
            yield faults
    finally:
        _faults.reset(token)


@contextmanager
def checked_step(subject: str = "") -> Iterator[None]:
    """A step that later ones can do without. Unless faults are being collected, its error is raised as usual."""
    try:
        yield
    except TreadleError as error:
        faults = _faults.get()
        if faults is None:
            raise
        if (fault := f"{subject}{error}") not in faults:
            faults.append(fault)


def one_of(choices: Sequence[str]) -> str:
    """The choices as a complaint lists them: "a, b or c"."""
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def print_note(note: str) -> None:
    """Tell the operator something about the settings. The log is not set up yet when they are read."""
    print("Note:", note, file=sys.stderr)
