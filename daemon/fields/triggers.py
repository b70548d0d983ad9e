"""Reads llama-server's `grammar_triggers`, which say where a lazy grammar starts to apply."""

from typing import Any

from treadle.workers.constraints.triggers import compile_trigger, literal_trigger

MAX_TRIGGERS = 32
MAX_TRIGGER_CHARACTERS = 1024

# llama-server's numbers for the types of trigger.
_TOKEN, _WORD, _PATTERN, _WHOLE_PATTERN = range(4)


def read_triggers(value: Any) -> tuple[str, ...]:
    """Each trigger as a regular expression. A token's is its text, which llama-server sends beside its id."""
    if not isinstance(value, list) or len(value) > MAX_TRIGGERS:
        raise ValueError(f"must be a list of at most {MAX_TRIGGERS} triggers")
    return tuple(map(_pattern, value))


def _pattern(trigger: Any) -> str:
    match trigger:
        case {"type": int(kind), "value": str(text)} if _TOKEN <= kind <= _WHOLE_PATTERN and text:
            pass
        case _:
            raise ValueError("must each have a type from 0 to 3, and a value that is not empty")
    if len(text) > MAX_TRIGGER_CHARACTERS:
        raise ValueError(f"may each hold at most {MAX_TRIGGER_CHARACTERS} characters")
    if kind in (_TOKEN, _WORD):
        return literal_trigger(text)
    pattern = text if kind == _PATTERN else f"^(?:{text})$"
    try:
        compile_trigger(pattern)
    except ValueError as error:
        raise ValueError(f"hold a pattern that RE2 does not take: {str(error)[:200]}") from None
    return pattern
