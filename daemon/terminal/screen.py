"""All that the chat writes: answers on stdout, and the rest on stderr. None of it can carry a control code."""

import io
import os
import sys
from typing import Any

# Tabs and newlines pass, and carriage returns are dropped. Other C0 codes become their pictures, such as ␛, so that
# they can be seen but do nothing.
_CONTROL_REPLACEMENTS = (
    {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\t\n"}
    | dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}")
    | {ord("\r"): ""}
)
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"


def replace_control_codes(text: str) -> str:
    """Replaces the control codes by which a model or a server could command the terminal."""
    return text.translate(_CONTROL_REPLACEMENTS)


class ChatScreen:
    """Writes the chat's output, and keeps track of unfinished lines so that stdout and stderr do not run together."""

    def __init__(self) -> None:
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        self.open_line = ""  # what stdout has had since its last newline
        self._dims_stderr = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._is_in_reasoning = False

    def show_answer(self, text: str) -> None:
        """Adds a piece of the answer to stdout."""
        text = replace_control_codes(text)
        if not text:
            return
        self._end_reasoning()
        self.open_line = (self.open_line + text).rpartition("\n")[2]
        print(text, end="", flush=True)

    def show_reasoning(self, text: str) -> None:
        """Adds a piece of the model's reasoning to stderr."""
        if text:
            self._is_in_reasoning = True
            self._write_stderr(text, end="")

    def end_line(self) -> None:
        """Ends any unfinished line, of reasoning or of an answer."""
        self._end_reasoning()
        if self.open_line:
            self.show_answer("\n")

    def note(self, text: str) -> None:
        """Prints the chat's own words on stderr, on a line of their own."""
        self._end_reasoning()
        if self.open_line and sys.stdout.isatty():
            text = "\n" + text
        self._write_stderr(text, end="\n")

    def show_timings(self, timings: dict[str, Any]) -> None:
        """Notes an answer's token counts and speeds, from llama-server's `timings`."""
        self.note(
            f"[prompt: {timings['prompt_n']:,} tokens at {timings['prompt_per_second']:,.1f}/s, "
            f"{timings['cache_n']:,} cached | "
            f"answer: {timings['predicted_n']:,} tokens at {timings['predicted_per_second']:,.1f}/s]"
        )

    def show_tokens(self, title: str, tokens: list[dict[str, Any]]) -> None:
        """Lists tokens as /tokenize gives them `with_pieces`, where a piece that is not UTF-8 is a list of bytes."""
        lines = [f"{title}: {len(tokens)} tokens"]
        for token in tokens:
            piece = token["piece"] if isinstance(token["piece"], str) else bytes(token["piece"])
            lines.append(f"{token['id']:>7} {piece!r}")
        self.note("\n".join(lines))

    def _end_reasoning(self) -> None:
        if self._is_in_reasoning:
            self._is_in_reasoning = False
            print(file=sys.stderr, flush=True)

    def _write_stderr(self, text: str, end: str) -> None:
        text = replace_control_codes(text)
        print(f"{_DIM}{text}{_RESET}" if self._dims_stderr else text, end=end, file=sys.stderr, flush=True)
