"""The flags of `treadle chat`. Where llama-cli has the same flag, it has the same spellings."""

import re
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.cli.flags.client_keys import DEFAULT_URL
from treadle.daemon.settings.declaration import FlagInfo, flag_for
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.daemon.settings.flags.model import ModelFlags
from treadle.daemon.settings.flags.rope import RopeFlags
from treadle.daemon.settings.flags.sampling import SamplingFlags
from treadle.daemon.system.text_files import read_text

if TYPE_CHECKING:
    from treadle.daemon.terminal.transcript import RawModeOptions

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}

_raw_flag = partial(FlagInfo, metavar="TEXT", panel="Raw mode")
_daemon_flag = partial(FlagInfo, metavar="N", panel="With -m or -hf")


@dataclass(frozen=True)
class RawModeFlags:
    """The flags for a chat with no template, which continues a text."""

    raw: Annotated[bool, _raw_flag("--raw", metavar=None, help="Use no template. Each flag here implies it.")] = False
    prompt: Annotated[str | None, _raw_flag("-p --prompt", help="The text to start from.")] = None
    file: Annotated[str | None, _raw_flag("-f --file", metavar="PATH", help="The same, from a file.")] = None
    in_prefix: Annotated[str | None, _raw_flag(help="Put before each input.")] = None
    in_suffix: Annotated[str | None, _raw_flag(help="Put after it: a newline if left out.")] = None
    reverse_prompt: Annotated[
        list[str] | None, _raw_flag("-r --reverse-prompt", help="Hand back when the model writes this.")
    ] = None
    keep: Annotated[
        int | None, _raw_flag(metavar="N", min=-1, help="Prompt tokens to keep in a full context: -1 is all.")
    ] = None

    @property
    def is_on(self) -> bool:
        values = (self.prompt, self.file, self.in_prefix, self.in_suffix, self.keep)
        return self.raw or bool(self.reverse_prompt) or any(value is not None for value in values)

    def options(self) -> "RawModeOptions | None":
        """What the session needs for raw mode, or None if it is off."""
        from treadle.daemon.terminal.transcript import RawModeOptions

        if not self.is_on:
            return None
        prompt = unescape(self.prompt or "") if self.file is None else read_text(self.file).removesuffix("\n")
        prefix = unescape(self.in_prefix or "")
        suffix = "\n" if self.in_suffix is None else unescape(self.in_suffix)
        reverse_prompts = tuple(unescape(text) for text in self.reverse_prompt or () if text)
        keep_tokens = -1 if self.keep is None else self.keep
        return RawModeOptions(prompt, prefix, suffix, reverse_prompts, keep_tokens)


@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    """All the flags of `treadle chat`, in the order of --help."""

    url: Annotated[str | None, FlagInfo(metavar="URL", help=f"A daemon: {DEFAULT_URL} if left out.")] = None
    api_key: Annotated[str | None, FlagInfo(metavar="KEY", help="Sent as a bearer token.")] = None
    model_name: Annotated[str | None, FlagInfo(metavar="NAME", help="Which of the daemon's models.")] = None
    model: ModelFlags
    system_prompt: Annotated[
        str | None, FlagInfo("-sys --system-prompt", metavar="TEXT", help="The system message.")
    ] = None
    max_tokens: Annotated[
        int,
        FlagInfo(
            "-n --predict --n-predict", metavar="N", min=-1, help="The most tokens in an answer.", show_default=False
        ),
    ] = -1
    single_turn: Annotated[
        bool, FlagInfo("-st --single-turn", help="Answer once. All of a pipe is then one message.")
    ] = False
    verbose_prompt: Annotated[
        bool, FlagInfo("--verbose-prompt", help="List the tokens of the prompt and the negative prompt.")
    ] = False
    timings: Annotated[
        bool | None, FlagInfo(help="Show tokens and speeds after each answer.", show_default="on a terminal")
    ] = None
    history: Annotated[bool, FlagInfo(help="Keep typed lines for the next chat.")] = True
    raw_mode: RawModeFlags
    ctx_size: Annotated[int | None, _daemon_flag("-c --ctx-size", help="The context, in tokens.")] = None
    threads: Annotated[int | None, _daemon_flag("-t --threads", help="Threads for arithmetic.")] = None
    device: Annotated[str | None, _daemon_flag(metavar="NAME", help="auto, cpu or cuda.")] = None
    gpu_layers: Annotated[
        str | None, _daemon_flag("-ngl --gpu-layers --n-gpu-layers", help="Layers in GPU memory.")
    ] = None
    mmproj: Annotated[str | None, _daemon_flag("-mm --mmproj", metavar="PATH", help="The model's projector file.")] = (
        None
    )
    rope: RopeFlags
    sampling: SamplingFlags

    @property
    def has_model(self) -> bool:
        """Whether the chat starts a daemon of its own."""
        return self.model.names_model

    def check(self) -> None:
        """Refuse flags that do not go together."""
        self.model.check_optional()
        if self.has_model and self.url is not None:
            raise InvalidSettingError("give either --url or a model")
        if self.has_model and self.api_key is not None:
            raise InvalidSettingError("the daemon of -m or -hf has a random key: leave out --api-key")
        if self.serve_arguments() and not self.has_model:
            raise InvalidSettingError("-c, -t, --device, -ngl, --mmproj and the RoPE flags need -m or -hf")
        if self.raw_mode.prompt is not None and self.raw_mode.file is not None:
            raise InvalidSettingError("give either --prompt or --file")
        if self.raw_mode.is_on and self.system_prompt is not None:
            raise InvalidSettingError("raw mode has no system message: put it in --prompt")

    def serve_arguments(self) -> list[str]:
        """The arguments for `treadle serve` in the process of the chat's own daemon, which checks their values."""
        values = {
            "request_ctx": self.ctx_size,
            "threads": self.threads,
            "device": self.device,
            "gpu_layers": self.gpu_layers,
            "mmproj": self.mmproj,
            **asdict(self.rope),
        }
        arguments = self.model.serve_arguments()
        for name, value in values.items():
            if value is not None:
                items = value if isinstance(value, tuple) else (value,)
                arguments += [flag_for(name), *map(str, items)]
        return arguments


def unescape(text: str) -> str:
    r"""The text with \n, \r, \t and \\ replaced by the characters that they stand for."""
    return re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], text)
