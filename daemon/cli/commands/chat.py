"""`treadle chat`: start a session of `terminal/`, against a running daemon or a private one."""

import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import typer

from treadle.daemon.cli import EXIT_INTERRUPTED
from treadle.daemon.cli.flags.chat import ChatFlags, unescape
from treadle.daemon.cli.flags.client_keys import DEFAULT_URL, default_daemon_key
from treadle.daemon.cli.flags.typer_options import with_flags
from treadle.daemon.preprocessing.grammar_check import check_grammar
from treadle.workers.protocol.errors import TreadleError

if TYPE_CHECKING:
    from treadle.daemon.terminal.session import ChatOptions

EXIT_BROKEN_PIPE = 141  # as a shell reports a program that SIGPIPE ended
# Two slots make the pool large enough for a negative prompt beside a full context.
SMALL_DAEMON_ARGUMENTS = ("--in-process", "--workers", "1", "--parallel", "2")


@with_flags
def chat(flags: ChatFlags) -> None:
    """Chat in the terminal, with a daemon that is running or with one of its own."""
    from treadle.daemon.terminal.client import DaemonClient
    from treadle.daemon.terminal.private_daemon import private_daemon
    from treadle.daemon.terminal.screen import ChatScreen, replace_control_codes
    from treadle.daemon.terminal.session import ChatSession

    flags.check()
    options = _chat_options(flags)
    screen = ChatScreen()
    try:
        with ExitStack() as stack:
            if flags.has_model:
                arguments = [*SMALL_DAEMON_ARGUMENTS, *flags.serve_arguments()]
                daemon = stack.enter_context(private_daemon(arguments, screen.note))
                client = DaemonClient(daemon.url, daemon.key, flags.model_name)
            elif flags.url is None:
                client = DaemonClient(DEFAULT_URL, flags.api_key or default_daemon_key(), flags.model_name)
            else:
                client = DaemonClient(flags.url, flags.api_key, flags.model_name)
            ChatSession(client, screen, options).run()
    except KeyboardInterrupt:
        raise typer.Exit(EXIT_INTERRUPTED) from None
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(EXIT_BROKEN_PIPE) from None
    except TreadleError as error:
        raise TreadleError(replace_control_codes(str(error))) from None


def _chat_options(flags: ChatFlags) -> "ChatOptions":
    from treadle.daemon.terminal.session import ChatOptions
    from treadle.daemon.terminal.settings import request_fields

    fields = request_fields(flags.sampling.request_defaults(check_grammar))
    if flags.max_tokens >= 0:
        fields["max_tokens"] = flags.max_tokens
    if "negative_prompt" in fields:
        fields["negative_prompt"] = unescape(fields["negative_prompt"])
    system_prompt = None if flags.system_prompt is None else unescape(flags.system_prompt)
    raw_mode = flags.raw_mode.options()
    return ChatOptions(
        fields, system_prompt, raw_mode, flags.single_turn, flags.verbose_prompt, flags.timings, flags.history
    )
