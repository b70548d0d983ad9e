"""The loop of reading and answering, and the slash commands."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from treadle.daemon.terminal import settings
from treadle.daemon.terminal.client import Client, Json, RefusalError
from treadle.daemon.terminal.conversation import Conversation, Link
from treadle.daemon.terminal.keyboard import Keyboard
from treadle.daemon.terminal.screen import Screen, harmless
from treadle.daemon.terminal.transcript import Script, Transcript
from treadle.workers.protocol.errors import InputError, TreadleError

LOADING_SECONDS = 600
HELP = """\
/retry            answer the last message again
/undo             take back the last message and its answer
/clear            start again
/system [TEXT]    set the system message, or go back to the model's own
/set [NAME VALUE] change a sampler setting, such as /set temperature 0.2; with no value, reset it
/quit             leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to continue it, and start one with // for a slash."""


@dataclass(frozen=True, slots=True)
class ChatOptions:
    fields: Json
    system: str | None
    script: Script | None  # for raw mode
    single_turn: bool
    lists_tokens: bool
    shows_timings: bool | None  # None shows them on a terminal
    keeps_history: bool


class Session:
    def __init__(self, client: Client, screen: Screen, wishes: ChatOptions) -> None:
        self._screen, self._wishes = screen, wishes
        self._keyboard = Keyboard(wishes.keeps_history)
        match _props(client, screen):
            case {"default_generation_settings": {"n_ctx": int(context), "params": dict(defaults)}} as props:
                link = Link(client, screen, context, defaults, dict(wishes.fields))
            case _:
                raise TreadleError(f"{client.url} does not answer as a Treadle daemon does")
        if not (wishes.script or props.get("chat_template")):
            raise TreadleError("this model has no chat template: use --raw")
        if "negative_prompt" in link.fields and not link.is_guided:
            raise TreadleError("a negative prompt has no effect without a --cfg-scale other than 1")
        self._chat = Transcript(link, wishes.script) if wishes.script else Conversation(link, wishes.system)
        if self._keyboard.is_terminal:
            screen.note(f"{props.get('model_alias')} at {client.url}, {context:,} tokens. /help lists the commands.")

    def run(self) -> None:
        script = self._wishes.script
        try:
            if script and self._keyboard.is_terminal:
                self._screen.answer(script.prompt)
            if self._wishes.single_turn:
                self._single_turn()
                return
            if script and script.model_starts:
                self._guarded(lambda: self._say(""))
            while self._guarded(self._turn) is not False:
                pass
        finally:
            self._screen.end_line()

    def _single_turn(self) -> None:
        script = self._wishes.script
        if not self._keyboard.is_terminal:
            text = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
        else:
            text = "" if script and script.model_starts else self._read() or ""
        if not (text or (script and script.prompt)):
            raise InputError("there is no message to answer")
        self._say(text)

    def _guarded(self, step: Callable[[], bool | None]) -> bool | None:
        """On a terminal, Ctrl-C and errors end only this step. In a pipe they end the chat, so a script can tell."""
        try:
            return step()
        except (KeyboardInterrupt, TreadleError) as error:
            if not self._keyboard.is_terminal:
                raise
            self._screen.end_line()
            self._screen.note(f"error: {error}" if isinstance(error, TreadleError) else "[stopped]")
            return None

    def _turn(self) -> bool:
        """False at the end of the chat."""
        open_line, text = self._screen.open_line, self._read()
        if text is None:
            return False
        if self._keyboard.is_terminal and text.startswith("/"):  # a pipe holds only data
            if not text.startswith("//"):
                name, _, words = text.partition(" ")
                goes_on = self._command(name, words.strip())
                if goes_on and name != "/retry" and self._keyboard.edits_lines:
                    self._screen.open_line = open_line  # raw mode asks again in the same words
                return goes_on
            text = text[1:]
        if text.strip() or self._wishes.script:
            self._say(text)
        return True

    def _read(self) -> str | None:
        script, screen, prompt = self._wishes.script, self._screen, "> "
        if script and self._keyboard.edits_lines:
            # The input continues the transcript. Readline must draw the line itself, or editing would rub it out.
            *lines, prompt = (screen.open_line + harmless(script.prefix)).split("\n")
            if len(screen.open_line) < 40:
                print("\r", end="")
            else:
                *lines, prompt = ("\n" + harmless(script.prefix).removeprefix("\n")).split("\n")
            print(*(f"{line}\n" for line in lines), sep="", end="", flush=True)
            screen.open_line = ""
        while True:
            try:
                return self._keyboard.read(prompt)
            except KeyboardInterrupt:
                if not self._keyboard.is_terminal:
                    raise
                screen.note("\n[Ctrl-D or /quit leaves]")

    def _say(self, text: str) -> None:
        timings = self._chat.say(text, self._wishes.lists_tokens)
        if not self._keyboard.is_terminal:
            self._screen.end_line()
        shows_timings = self._wishes.shows_timings
        if shows_timings or (shows_timings is None and self._keyboard.is_terminal and not self._wishes.script):
            self._screen.timings(timings)

    def _command(self, name: str, words: str) -> bool:
        chat, note = self._chat, self._screen.note
        match name:
            case "/quit" | "/exit":
                return False
            case "/help" | "/?":
                note(HELP)
            case "/clear":
                chat.clear()
                note("[cleared]")
            case "/undo" | "/retry":
                if (text := chat.undo()) is None:
                    raise InputError("there is no message yet")
                self._say(text) if name == "/retry" else note("[taken back]")
            case "/system":
                if not isinstance(chat, Conversation):
                    raise InputError("raw mode has no system message")
                chat.system = words or None
            case "/set":
                setting, _, value = words.partition(" ")
                if setting:
                    settings.change(chat.link.fields, setting, value.strip())
                lines = [f"{each} {json.dumps(given, ensure_ascii=False)}" for each, given in chat.link.fields.items()]
                note("\n".join(lines) or "[every setting is the daemon's default]")
            case _:
                raise InputError(f"there is no command {name}: /help lists them")
        return True


def _props(client: Client, screen: Screen) -> Json:
    for attempt in range(LOADING_SECONDS):
        try:
            return client.ask("/props")
        except RefusalError as refusal:
            if refusal.status != 503:
                raise
            if not attempt:
                screen.note(f"Waiting: {refusal}")
            time.sleep(1)
    return client.ask("/props")
