"""Renders a chat template. It runs in a `Sandbox`.

Jinja's sandbox keeps a template away from Python, but not from time and memory: `9 ** 9 ** 9` or `"x".ljust(10 ** 10)`
is one uninterruptible call. So the operating system sets the limits.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

MAX_CHARACTERS = 32 << 20


class _RefusalError(Exception):
    pass


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=1)
def _compile(source: str) -> Template:
    # Some templates append to lists. That is harmless here, where every call has its own copy of the variables.
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """The text, or else what is wrong."""
    try:
        chunks, length = [], 0
        for chunk in _compile(source).generate(variables):
            chunks.append(chunk)
            if (length := length + len(chunk)) > MAX_CHARACTERS:
                return "", f"wrote more than {MAX_CHARACTERS:,} characters"
        return "".join(chunks), ""
    except _RefusalError as error:
        return "", f"refused these messages: {error}"
    except TemplateSyntaxError as error:
        return "", f"is broken at line {error.lineno}: {error.message}"
    except MemoryError:
        raise
    except Exception as error:
        return "", f"failed on these messages: {type(error).__name__}: {error}"
