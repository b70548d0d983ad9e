"""The program that renders a chat template, in a process of its own.

Jinja's sandbox keeps a template away from Python, but not from time and memory: `9 ** 9 ** 9` or `"x".ljust(10 ** 10)`
is one uninterruptible call. So the operating system sets the limits. Each line in is a JSON `[source, variables]`, each
line out is `[text, error]`, and the program ends with its input.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

MAX_MEMORY_BYTES = 1 << 30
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


def _answer(line: bytes) -> tuple[str, str]:
    try:
        source, variables = json.loads(line)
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
        return "", f"needed more than {MAX_MEMORY_BYTES >> 20} MiB of memory"
    except Exception as error:
        return "", f"failed on these messages: {type(error).__name__}: {error}"


def main(cpu_seconds: float) -> None:
    with suppress(ValueError, OSError):  # a lower limit is in force already, or the system has none to set
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        # Processor time, so that a busy machine fails nobody. The signal ends the process, even within a C call.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        text, error = _answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([text, " ".join(error[:500].split())]), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
