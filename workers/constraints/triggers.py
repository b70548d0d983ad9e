"""Finds where a lazy grammar starts to apply.

A trigger is a user's regular expression. So it is run by RE2, which takes linear time and does not hold the GIL.
"""

from collections.abc import Sequence
from typing import Any

import re2

_MAX_PATTERN_BYTES = 1 << 20  # of a compiled pattern


def compile_trigger(pattern: str) -> Any:
    """Compile a trigger, for searching bytes. Raises ValueError if RE2 does not take it."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MAX_PATTERN_BYTES
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        [cause] = error.args
        raise ValueError(cause.decode(errors="replace") if isinstance(cause, bytes) else cause) from None


def literal_trigger(word: str) -> str:
    """The pattern that matches a word."""
    return str(re2.escape(word))


def find_trigger(triggers: Sequence[Any], text: bytes) -> int | None:
    """Where the grammar starts in `text`, by the first trigger that matches: at its first group that is not empty.

    With no such group, it starts where the match does.
    """
    for trigger in triggers:
        if match := trigger.search(text):
            groups = (match.span(group) for group in range(1, trigger.groups + 1))
            return int(next((start for start, end in groups if end > start), match.start()))
    return None
