"""Reads the user's messages: from a terminal, with line editing and history, or from a pipe."""

import os
import sys
from contextlib import suppress
from pathlib import Path

HISTORY_LINES = 1000


def history_path() -> Path:
    """The file that keeps typed lines from one chat to the next."""
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state_home / "treadle" / "chat_history"


class Keyboard:
    """The chat's stdin."""

    def __init__(self, keeps_history: bool) -> None:
        self.is_terminal = sys.stdin.isatty()
        self.edits_lines = self.is_terminal and sys.stdout.isatty()  # `input` uses readline only if both are terminals
        self._history_file: Path | None = None
        if self.edits_lines:
            with suppress(ImportError, OSError, RuntimeError):  # a chat without history is better than none
                self._start_readline(keeps_history)

    def read(self, prompt: str) -> str | None:
        """The next message, or None at the end. On a terminal, a backslash at the end of a line continues it."""
        if not self.is_terminal:
            line = sys.stdin.readline()
            return line.rstrip("\r\n").removeprefix("\ufeff") if line else None
        earlier_lines: list[str] = []
        try:
            line = self._read_line(prompt)
            while line.endswith("\\"):
                earlier_lines.append(line.removesuffix("\\"))
                line = self._read_line(". ")
        except EOFError:
            print(file=sys.stderr)
            return None
        return "\n".join([*earlier_lines, line])

    def _read_line(self, prompt: str) -> str:
        if not self.edits_lines:
            print(prompt, end="", file=sys.stderr, flush=True)
            return input()
        line = input(prompt)
        if self._history_file and line.strip():
            import readline

            # Each line is added at once, since this chat may be killed and another may be adding its own.
            with suppress(OSError, AttributeError):  # an old libedit cannot append
                readline.append_history_file(1, self._history_file)
        return line

    def _start_readline(self, keeps_history: bool) -> None:
        """Turns on line editing, and loads the history, which only its owner may read."""
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        if keeps_history:
            path = history_path()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.chmod(0o600)  # if it was there already
            readline.set_history_length(HISTORY_LINES)
            self._history_file = path
            readline.read_history_file(path)
