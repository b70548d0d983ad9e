"""From all that the operator gave, on the command line, in variables and in a file, to flags that Typer can parse."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TextIO, cast

import typer
from typer.core import TyperCommand, TyperOption

from treadle.daemon.cli.flags.groups import notice
from treadle.daemon.settings.peer_flags import find_peer_flag, peer_flags
from treadle.daemon.settings.peer_variables import peer_arguments
from treadle.daemon.settings.sources import SECRET_FLAG, Setting, SettingError, from_file, from_variables, long_flags
from treadle.daemon.system.logs import JsonLines, json_line

# Ways to say one thing. Any of them hides them all in the sources below its own.
RIVALS = (
    {"--model", "--hf-repo", "--hf-file"},
    {"--chat-template", "--chat-template-file"},
    {"--grammar", "--grammar-file", "--json-schema", "--json-schema-file", "--regex"},
    {"--rope-scale", "--rope-freq-scale", "--ropeconfig"},
)
_SOURCES, _IS_JSON = "treadle.sources", "treadle.is_json"


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        line = _CommandLine(options, ctx.help_option_names)
        with _reporting(_wants_json(args, [])):
            line.read(args)
            settings = [] if line.wants_help else _settings(line)
        if line.wants_help:
            return super().parse_args(ctx, ["--help"])
        ctx.meta[_SOURCES], ctx.meta[_IS_JSON] = settings, _wants_json(args, settings)
        with _reporting(ctx.meta[_IS_JSON]), _naming_sources(settings):
            rest = super().parse_args(ctx, [*(word for each in settings for word in each.arguments), *line.arguments])
            for words, flags in line.ignored.items():
                notice(f"ignoring {', '.join(flags)}: {words}.")
        return rest

    def invoke(self, ctx: Any) -> Any:
        with _reporting(ctx.meta[_IS_JSON]), _naming_sources(ctx.meta[_SOURCES]):
            return super().invoke(ctx)


def _wants_json(arguments: Sequence[str], settings: Sequence[Setting]) -> bool:
    """Known before the flags are checked, since a complaint about them is a line of the log too."""
    words = [f"--log-format={os.environ.get('TREADLE_LOG_FORMAT')}", *(w for each in settings for w in each.arguments)]
    return re.findall(r"--log[-_](?:format[= ]|(?=jsonl))(\w*)", " ".join([*words, *arguments]))[-1] in (
        "json",
        "jsonl",
    )


@contextmanager
def _reporting(is_json: bool) -> Iterator[None]:
    if not is_json:
        yield
        return
    try:
        with redirect_stderr(cast(TextIO, JsonLines(sys.stderr))):
            yield
    except typer.TyperException as error:
        sys.stderr.write(json_line("error", error.format_message()))
        raise typer.Exit(error.exit_code) from None


@dataclass
class _CommandLine:
    """Typer alone would take -md for -m with the value d, and knows no flag whose value is optional."""

    options: Sequence[TyperOption]
    help_flags: Sequence[str]
    given: dict[TyperOption, list[str]] = field(default_factory=dict)  # as arguments
    ignored: dict[str, list[str]] = field(default_factory=dict)  # flags, by the reason
    wants_help: bool = False

    def __post_init__(self) -> None:
        self._ours = {flag: each for each in self.options for flag in (*each.opts, *each.secondary_opts)}

    @property
    def arguments(self) -> list[str]:
        return [word for words in self.given.values() for word in words]

    def read(self, arguments: Sequence[str]) -> None:
        rest = list(arguments)
        while rest and not self.wants_help:
            flag, attached = self._split(rest.pop(0))
            rest[:0] = attached
            taken = self._take(flag, rest)
            if taken > len(rest):
                raise SettingError(f"{flag} needs {'a value' if taken == 1 else f'{taken} values'}")
            if attached and not taken:
                raise SettingError(f"{flag} does not take the value {attached[0]!r}")
            del rest[:taken]

    def read_peer_variables(self, variables: Mapping[str, str]) -> list[Setting]:
        """Each of llama-server's variables is read as its flag would be. Those that are ignored join `ignored`."""
        settings = []
        for name, word in peer_arguments(variables, self._ours):
            line = _CommandLine(self.options, help_flags=())
            try:
                line.read([word])
            except SettingError as error:
                raise SettingError(f"unset {name}, because {error.format_message()}") from None
            settings += [Setting(option, name, arguments) for option, arguments in line.given.items()]
            for reason in line.ignored:
                self.ignored.setdefault(reason, []).append(name)
        return settings

    def _split(self, word: str) -> tuple[str, list[str]]:
        if re.fullmatch(r"-[a-z]-?[0-9]+", word):
            return word[:2], [word[2:]]
        if not word.startswith("-"):
            # After `--api-key one, two` it is a secret.
            shown = "a word" if any(re.fullmatch(SECRET_FLAG, each.opts[0][2:]) for each in self.given) else repr(word)
            raise SettingError(f"{shown} follows no flag that takes a value. A model is given with -m")
        flag, *attached = word.split("=", 1)
        return flag.replace("_", "-"), attached  # as llama-server does

    def _take(self, flag: str, following: list[str]) -> int:
        """Returns how many of the following words are the flag's values."""
        if flag in self.help_flags:
            self.wants_help = True
            return 0
        if option := self._ours.get(flag):
            count = 0 if option.is_flag else option.nargs
            self.given.setdefault(option, []).extend([flag, *following[:count]])
            return count
        if flag.startswith("--no-") and (option := self._ours.get(f"--{flag[5:]}")) and option.is_flag:
            self.given[option] = []  # off, whatever a variable or the file says
            return 0
        if not (peer := find_peer_flag(flag, following)):
            known = {*self._ours, *(spelling for each in peer_flags() for spelling in each.spellings)}
            guess = "".join(f". Did you mean {each}?" for each in get_close_matches(flag, known, 1, 0.7))
            raise SettingError(f"there is no flag {flag}{guess}")
        count = peer.taken(following) or 0
        if peer.verdict == "refused":
            raise SettingError(f"{flag} is not supported: {peer.words}")
        if peer.verdict == "ignored":
            self.ignored.setdefault(peer.words, []).append(flag)
        elif count <= len(following):
            values = iter(following)
            self.read([word.format(next(values)) if "{}" in word else word for word in peer.words.split()])
        return count


def _settings(line: _CommandLine) -> list[Setting]:
    """The settings that no higher source hides: of our variables, then the file, then llama-server's variables."""
    options, given = line.options, line.given
    variables = from_variables(options, os.environ)
    config = next(each for each in options if "--config" in each.opts)
    paths = [each.arguments[0].partition("=")[2] for each in variables if each.option is config]
    paths += given.get(config, [])[1::2]
    if paths and not paths[-1]:
        source_name = "--config" if config in given else "TREADLE_CONFIG"
        raise SettingError(f"{source_name} is empty. Give a path, or remove this setting")
    in_file = from_file(options, paths[-1]) if paths else []
    settings: list[Setting] = []
    for source in (variables, in_file, line.read_peer_variables(os.environ)):
        above = {flag for option in (*given, *(each.option for each in settings)) for flag in option.opts}
        hidden = above.union(*(rivals for rivals in RIVALS if rivals & (above - {"--hf-file"})))
        settings += [each for each in source if hidden.isdisjoint(each.option.opts)]
    return settings


@contextmanager
def _naming_sources(settings: Sequence[Setting]) -> Iterator[None]:
    """An error about a flag that nobody typed says where its value came from."""
    try:
        yield
    except typer.BadParameter as error:
        for each in settings:
            if error.param is each.option or error.param_hint in each.option.opts:
                error.param_hint = each.source
            elif not set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", error.message)).isdisjoint(each.option.opts):
                error.message += f" ({long_flags(each.option)[0]} is from {each.source})"
        raise
