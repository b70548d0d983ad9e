"""Renders a chat template with Jinja. This module runs in a `Sandbox`'s child process.

Jinja's sandbox keeps a template away from Python, but not from time and memory: `9 ** 9 ** 9` or `"x".ljust(10 ** 10)`
is one uninterruptible call. So the operating system sets the limits.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, Undefined, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

MAX_PROMPT_CHARACTERS = 32 << 20


class _TemplateRefusalError(Exception):
    """The template called `raise_exception`, as templates do for messages that they do not support."""


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _LenientUndefined(Undefined):
    """A variable that was not given. Joined to a string it adds nothing, as on llama-server, where Jinja would fail."""

    __slots__ = ()

    def __add__(self, other: object) -> str:  # type: ignore[override]
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__  # type: ignore[assignment]


class _AssignableMessage(dict[str, Any], Namespace):
    """A message that a template may change with `set message.content = ...`, which Jinja allows only on a namespace."""

    __getattribute__ = object.__getattribute__


class _ChatEnvironment(SandboxedEnvironment):
    """Jinja's sandbox, with a short way to the keys of a chat's data, which is most of what a template does."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja looks for an attribute first, and pays for an exception before it tries the key.
        if type(obj) in (dict, _AssignableMessage) and attribute not in _MESSAGE_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


_MESSAGE_ATTRIBUTES = frozenset(dir(_AssignableMessage))


def _raise_exception(message: object) -> NoReturn:
    raise _TemplateRefusalError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """transformers' `tojson`. Jinja's own sorts keys and escapes HTML, which is not what models were trained on.

    As on llama-server, it also takes the generator that a filter such as `map` gives.
    """
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=list
    )


def _strftime_now(date_format: str) -> str:
    return datetime.now().strftime(date_format)


@lru_cache(maxsize=1)
def _compile(source: str) -> Template:
    # Some templates append to lists. That is harmless here, where every call has its own copy of the variables.
    environment = _ChatEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        undefined=_LenientUndefined,
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """Render a template, and return the text and the fault, as a `Sandbox` expects. A success has an empty fault."""
    try:
        if "messages" in variables:
            variables = variables | {"messages": list(map(_AssignableMessage, variables["messages"]))}
        chunks = []
        num_characters = 0
        for chunk in _compile(source).generate(variables):
            chunks.append(chunk)
            num_characters += len(chunk)
            if num_characters > MAX_PROMPT_CHARACTERS:
                return "", f"wrote more than {MAX_PROMPT_CHARACTERS:,} characters"
        return "".join(chunks), ""
    except _TemplateRefusalError as error:
        return "", f"refused these messages: {error}"
    except TemplateSyntaxError as error:
        return "", f"is broken at line {error.lineno}: {error.message}"
    except MemoryError:  # the sandbox reports it
        raise
    except Exception as error:
        return "", f"failed on these messages: {type(error).__name__}: {error}"
