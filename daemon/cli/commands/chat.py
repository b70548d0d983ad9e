"""`treadle chat`. Where llama-cli has the same flag, it has the same spellings."""

import os
import re
import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags import memory as flags
from treadle.daemon.cli.flags.client_keys import DEFAULT_URL, default_daemon_key
from treadle.daemon.cli.flags.rope import with_rope_flags
from treadle.daemon.cli.flags.sampling import sampling_defaults, with_sampling_flags
from treadle.daemon.system.text_files import read_text
from treadle.workers.protocol.errors import TreadleError

RAW_PANEL, OWN_PANEL = "Raw mode", "With -m or -hf"
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
# Two slots make the pool large enough for a negative prompt beside a full context.
SMALL_DAEMON = ("--in-process", "--workers", "1", "--parallel", "2")


def _flag(*names: str, help: str, metavar: str = "TEXT", panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


def _raw(*names: str, help: str, **more: Any) -> Any:
    return _flag(*names, help=help, panel=RAW_PANEL, **more)


def _own(*names: str, help: str, metavar: str = "N") -> Any:
    return _flag(*names, help=help, metavar=metavar, panel=OWN_PANEL)


@with_sampling_flags
@with_rope_flags
def chat(
    url: Annotated[str | None, _flag("--url", metavar="URL", help=f"A daemon: {DEFAULT_URL} if left out.")] = None,
    api_key: Annotated[str | None, _flag("--api-key", metavar="KEY", help="Sent as a bearer token.")] = None,
    model: flags.Model = None,
    hf_repo: flags.HfRepo = None,
    system: Annotated[str | None, _flag("-sys", "--system-prompt", help="The system message.")] = None,
    max_tokens: Annotated[
        int, _flag("-n", "--predict", "--n-predict", metavar="N", min=-1, help="The most tokens in an answer.")
    ] = -1,
    single_turn: Annotated[
        bool, typer.Option("-st", "--single-turn", help="Answer once. All of a pipe is then one message.")
    ] = False,
    verbose_prompt: Annotated[
        bool, typer.Option("--verbose-prompt", help="List the tokens of the prompt and the negative prompt.")
    ] = False,
    timings: Annotated[
        bool | None, typer.Option(help="Show tokens and speeds after each answer.", show_default="on a terminal")
    ] = None,
    history: Annotated[bool, typer.Option(help="Keep typed lines for the next chat.")] = True,
    raw: Annotated[
        bool, typer.Option("--raw", help="Use no template. Each flag here implies it.", rich_help_panel=RAW_PANEL)
    ] = False,
    prompt: Annotated[str | None, _raw("-p", "--prompt", help="The text to start from.")] = None,
    file: Annotated[str | None, _raw("-f", "--file", metavar="PATH", help="The same, from a file.")] = None,
    in_prefix: Annotated[str | None, _raw("--in-prefix", help="Put before each input.")] = None,
    in_suffix: Annotated[str | None, _raw("--in-suffix", help="Put after it: a newline if left out.")] = None,
    reverse_prompt: Annotated[
        list[str] | None, _raw("-r", "--reverse-prompt", help="Hand back when the model writes this.")
    ] = None,
    keep: Annotated[
        int | None, _raw("--keep", metavar="N", min=-1, help="Prompt tokens to keep in a full context: -1 is all.")
    ] = None,
    ctx_size: Annotated[int | None, _own("-c", "--ctx-size", help="The context, in tokens.")] = None,
    threads: Annotated[int | None, _own("-t", "--threads", help="Threads for arithmetic.")] = None,
    device: Annotated[str | None, _own("--device", metavar="NAME", help="auto, cpu or cuda.")] = None,
    gpu_layers: Annotated[
        str | None, _own("-ngl", "--gpu-layers", "--n-gpu-layers", help="Layers in GPU memory.")
    ] = None,
    **grouped_flags: Any,
) -> None:
    """Chat in the terminal, with a daemon that is running or with one of its own."""
    from treadle.daemon.terminal import settings
    from treadle.daemon.terminal.client import Client
    from treadle.daemon.terminal.private_daemon import own_daemon
    from treadle.daemon.terminal.screen import Screen, harmless
    from treadle.daemon.terminal.session import ChatOptions, Session
    from treadle.daemon.terminal.transcript import Script

    rope = {name: value for name, value in grouped_flags.items() if name.startswith(("rope", "yarn"))}
    for_daemon = _words(
        model=model, hf_repo=hf_repo, request_ctx=ctx_size, threads=threads, device=device, gpu_layers=gpu_layers
    ) + _words(**rope)
    has_model = model is not None or hf_repo is not None
    raw = raw or bool(reverse_prompt) or (prompt, file, in_prefix, in_suffix, keep) != (None,) * 5
    for is_wrong, cause in (
        (has_model and url is not None, "give either --url or a model"),
        (has_model and api_key is not None, "the daemon of -m or -hf has a random key: leave out --api-key"),
        (for_daemon and not has_model, "-c, -t, --device, -ngl and the RoPE flags need -m or -hf"),
        (prompt is not None and file is not None, "give either --prompt or --file"),
        (raw and system is not None, "raw mode has no system message: put it in --prompt"),
    ):
        if is_wrong:
            raise typer.BadParameter(cause)

    fields = settings.from_flags(sampling_defaults(grouped_flags))
    if max_tokens >= 0:
        fields["max_tokens"] = max_tokens
    if "negative_prompt" in fields:
        fields["negative_prompt"] = _unescaped(fields["negative_prompt"])
    script = Script(
        _unescaped(prompt or "") if file is None else read_text(file).removesuffix("\n"),
        _unescaped(in_prefix or ""),
        "\n" if in_suffix is None else _unescaped(in_suffix),
        tuple(_unescaped(each) for each in reverse_prompt or () if each),
        -1 if keep is None else keep,
    )
    system = system and _unescaped(system)
    wishes = ChatOptions(fields, system, script if raw else None, single_turn, verbose_prompt, timings, history)
    screen = Screen()
    try:
        with ExitStack() as stack:
            if has_model:
                url, api_key = stack.enter_context(own_daemon([*SMALL_DAEMON, *for_daemon], screen.note))
            elif url is None:
                url, api_key = DEFAULT_URL, api_key or default_daemon_key()
            Session(Client(url, api_key), screen, wishes).run()
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except TreadleError as error:
        raise TreadleError(harmless(str(error))) from None


def _words(**given: Any) -> list[str]:
    """As flags of `treadle serve`."""
    return [
        str(word)
        for name, value in given.items()
        if value is not None
        for word in (f"--{name.replace('_', '-')}", *(value if isinstance(value, tuple) else [value]))
    ]


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda found: ESCAPES[found[1]], text)
