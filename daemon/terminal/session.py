"""The terminal chat's loop of reading and answering, and its slash commands."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.daemon.terminal import settings
from treadle.daemon.terminal.client import DaemonClient, DaemonStatusError, Json
from treadle.daemon.terminal.conversation import Conversation
from treadle.daemon.terminal.environment import ChatEnvironment
from treadle.daemon.terminal.keyboard import Keyboard
from treadle.daemon.terminal.screen import ChatScreen, replace_control_codes
from treadle.daemon.terminal.transcript import RawModeOptions, Transcript
from treadle.workers.protocol.errors import InputError, TreadleError

MAX_LOADING_SECONDS = 600
MAX_REDRAWN_CHARACTERS = 40  # a longer line may have wrapped, and then a carriage return cannot reach its start
HELP = """\
/retry            answer the last message again
/undo             take back the last message and its answer
/clear            start again
/image PATH       attach an image to the next message
/system [TEXT]    set the system message, or go back to the model's own
/set [NAME VALUE] change a sampler setting, such as /set temperature 0.2; with no value, reset it
/quit             leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to continue it, and start one with // for a slash."""


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """The flags of `treadle chat`."""

    fields: Json  # the request fields that go with every request
    system: str | None
    raw_mode: RawModeOptions | None  # None unless the chat is in raw mode
    single_turn: bool
    lists_tokens: bool
    shows_timings: bool | None  # None shows them on a terminal
    keeps_history: bool


class ChatSession:
    """One run of `treadle chat`. The constructor waits until the daemon has loaded its model."""

    def __init__(self, client: DaemonClient, screen: ChatScreen, options: ChatOptions) -> None:
        self._screen = screen
        self._options = options
        self._keyboard = Keyboard(options.keeps_history)
        self._has_ended = False
        props = _wait_for_props(client, screen)
        match props:
            case {"default_generation_settings": {"n_ctx": int(context_tokens), "params": dict(defaults)}}:
                environment = ChatEnvironment(client, screen, context_tokens, defaults, dict(options.fields))
            case _:
                raise TreadleError(f"{client.url} does not answer as a Treadle daemon does")
        if not (options.raw_mode or props.get("chat_template")):
            raise TreadleError("this model has no chat template: use --raw")
        if "negative_prompt" in environment.fields and not environment.uses_guidance:
            raise TreadleError("a negative prompt has no effect without a --cfg-scale other than 1")
        self._chat: Transcript | Conversation
        if options.raw_mode:
            self._chat = Transcript(environment, options.raw_mode)
        else:
            self._chat = Conversation(environment, options.system)
        if self._keyboard.is_terminal:
            model = props.get("model_alias")
            screen.note(f"{model} at {client.url}, {context_tokens:,} tokens. /help lists the commands.")

    def run(self) -> None:
        """Chats until the input ends or the user leaves."""
        raw_mode = self._options.raw_mode
        try:
            if raw_mode and self._keyboard.is_terminal:
                self._screen.show_answer(raw_mode.prompt)
            if self._options.single_turn:
                self._answer_once()
                return
            if raw_mode and raw_mode.model_starts:
                with self._surviving_errors():
                    self._send("")
            while not self._has_ended:
                with self._surviving_errors():
                    self._take_turn()
        finally:
            self._screen.end_line()

    def _answer_once(self) -> None:
        raw_mode = self._options.raw_mode
        if not self._keyboard.is_terminal:
            text = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
        elif raw_mode and raw_mode.model_starts:
            text = ""
        else:
            text = self._read_message() or ""
        if not (text or (raw_mode and raw_mode.prompt)):
            raise InputError("there is no message to answer")
        self._send(text)

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """On a terminal, Ctrl-C and errors end only this block. In a pipe they end the chat, so a script can tell."""
        try:
            yield
        except (KeyboardInterrupt, TreadleError) as error:
            if not self._keyboard.is_terminal:
                raise
            self._screen.end_line()
            self._screen.note(f"error: {error}" if isinstance(error, TreadleError) else "[stopped]")

    def _take_turn(self) -> None:
        """Reads one message or command, and acts on it."""
        open_line = self._screen.open_line
        text = self._read_message()
        if text is None:
            self._has_ended = True
            return
        if self._keyboard.is_terminal and text.startswith("/"):  # piped input has no commands
            if not text.startswith("//"):
                command, _, argument = text.partition(" ")
                self._run_command(command, argument.strip())
                if not self._has_ended and command != "/retry" and self._keyboard.edits_lines:
                    self._screen.open_line = open_line  # so that raw mode shows the same input prompt again
                return
            text = text.removeprefix("/")
        if text.strip() or self._options.raw_mode:
            self._send(text)

    def _read_message(self) -> str | None:
        """The next message, or None at the end. On a terminal, Ctrl-C only discards what has been typed."""
        raw_mode = self._options.raw_mode
        prompt = self._begin_raw_input(raw_mode) if raw_mode and self._keyboard.edits_lines else "> "
        while True:
            try:
                return self._keyboard.read(prompt)
            except KeyboardInterrupt:
                if not self._keyboard.is_terminal:
                    raise
                self._screen.note("\n[Ctrl-D or /quit leaves]")

    def _begin_raw_input(self, raw_mode: RawModeOptions) -> str:
        """Prints an input's prefix up to its last line, and returns that line as the prompt for readline.

        In raw mode the input continues the transcript. Readline must draw that line, or editing would erase it.
        """
        open_line = self._screen.open_line
        prefix = replace_control_codes(raw_mode.prefix)
        if len(open_line) < MAX_REDRAWN_CHARACTERS:
            print("\r", end="")
            text = open_line + prefix
        else:
            text = "\n" + prefix.removeprefix("\n")
        whole_lines, newline, last_line = text.rpartition("\n")
        print(whole_lines + newline, end="", flush=True)
        self._screen.open_line = ""
        return last_line

    def _send(self, text: str) -> None:
        timings = self._chat.send(text, self._options.lists_tokens)
        if not self._keyboard.is_terminal:
            self._screen.end_line()
        shows_timings = self._options.shows_timings
        if shows_timings is None:
            shows_timings = self._keyboard.is_terminal and not self._options.raw_mode
        if shows_timings:
            self._screen.show_timings(timings)

    def _run_command(self, command: str, argument: str) -> None:
        match command:
            case "/quit" | "/exit":
                self._has_ended = True
            case "/help" | "/?":
                self._screen.note(HELP)
            case "/clear":
                self._chat.clear()
                self._screen.note("[cleared]")
            case "/undo":
                self._undo()
                if isinstance(self._chat, Conversation):
                    self._chat.images = []
                self._screen.note("[taken back]")
            case "/retry":
                self._send(self._undo())
            case "/system":
                if not isinstance(self._chat, Conversation):
                    raise InputError("raw mode has no system message")
                self._chat.system = argument or None
            case "/image":
                if not (isinstance(self._chat, Conversation) and argument):
                    raise InputError("/image takes the path of a file, and raw mode takes no images")
                self._chat.attach(argument)
                self._screen.note("[attached to the next message]")
            case "/set":
                self._set_field(argument)
            case _:
                raise InputError(f"there is no command {command}: /help lists them")

    def _undo(self) -> str:
        text = self._chat.undo()
        if text is None:
            raise InputError("there is no message yet")
        return text

    def _set_field(self, argument: str) -> None:
        """Changes the field that `/set` names, if it names one, and lists all that are set."""
        fields = self._chat.environment.fields
        changed_name, _, words = argument.partition(" ")
        if changed_name:
            settings.set_field(fields, changed_name, words.strip())
        lines = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()]
        self._screen.note("\n".join(lines) or "[every setting is the daemon's default]")


def _wait_for_props(client: DaemonClient, screen: ChatScreen) -> Json:
    """The reply of /props. While the daemon answers 503, as it does when loading, it is asked again every second."""
    for attempt in range(MAX_LOADING_SECONDS):
        try:
            return client.request_json("/props")
        except DaemonStatusError as error:
            if error.status != 503:
                raise
            if attempt == 0:
                screen.note(f"Waiting: {error}")
            time.sleep(1)
    return client.request_json("/props")
