"""Raw mode: one growing list of tokens, with no template."""

from contextlib import closing
from dataclasses import dataclass

from treadle.daemon.terminal.client import Json
from treadle.daemon.terminal.conversation import Link
from treadle.workers.protocol.errors import InputError, TreadleError

MAX_CUTS = 16  # in one answer, so that a model which never ends is ended after about eight contexts


@dataclass(frozen=True, slots=True)
class Script:
    prompt: str = ""
    prefix: str = ""  # before each input
    suffix: str = "\n"  # after it
    reverse_prompts: tuple[str, ...] = ()
    keep_tokens: int = -1  # of the prompt, when the context fills; -1 is all of it

    @property
    def model_starts(self) -> bool:
        """Unless the prompt has already handed over, or inputs bring their own opening."""
        return bool(self.prompt) and not self.prefix and not self.prompt.rstrip(" ").endswith(self.reverse_prompts)


class Transcript:
    def __init__(self, link: Link, script: Script) -> None:
        self.link = link
        self._script = script
        self._opening = link.client.tokenize(script.prompt, add_special=True)
        bos = len(link.client.tokenize("", add_special=True))
        self._keep = len(self._opening) if script.keep_tokens < 0 else min(bos + script.keep_tokens, len(self._opening))
        self._head, self._rest = self._opening, list[int]()  # what is left of the prompt, and all that followed it
        self._before: list[tuple[list[int], list[int], str]] = []  # those two before each input, and the input

    def clear(self) -> None:
        self._head, self._rest, self._before = self._opening, [], []

    def undo(self) -> str | None:
        if not self._before:
            return None
        self._head, self._rest, text = self._before.pop()
        return text

    def say(self, text: str, lists_tokens: bool) -> Json:
        """An empty input adds nothing, and lets the model go on."""
        self._before.append((self._head, self._rest, text))
        added = self._input_tokens(text) if text else []
        if self._keep + len(added) >= self.link.context_tokens:
            raise InputError(
                f"{self._keep} kept tokens and an input of {len(added)} leave no room for an answer in a context of "
                f"{self.link.context_tokens}: lower --keep, or shorten them"
            )
        self._rest = self._rest + added
        self._make_room(len(added))
        asked = self._rest
        try:
            if lists_tokens:
                self._list_tokens()
            if text:
                self.link.screen.answer(self._script.suffix.removeprefix("\n"))
            return self._answer()
        except TreadleError:
            if self._rest is asked:  # nothing came, so the input waits for a retry outside the transcript
                self._head, self._rest, _ = self._before[-1]
            raise

    def _input_tokens(self, text: str) -> list[int]:
        """Tokenised with its prefix and suffix, so that they join as usual, unless it spells a control token."""
        tokenize, script = self.link.client.tokenize, self._script
        if (plain := tokenize(text, parse_special=False)) == tokenize(text):
            return tokenize(script.prefix + text + script.suffix)
        return tokenize(script.prefix) + plain + tokenize(script.suffix)

    def _make_room(self, spared: int) -> None:
        """Drop half of what lies between the kept tokens and the last `spared`, until an answer has room."""
        length = len(self._head) + len(self._rest)
        if length <= self.link.most_prompt_tokens:
            return
        loose = length - self._keep - spared
        dropped = min(loose, max(loose // 2, length - self.link.most_prompt_tokens))
        from_head = min(dropped, len(self._head) - self._keep)
        self._head = self._head[: self._keep] + self._head[self._keep + from_head :]
        self._rest = self._rest[dropped - from_head :]
        if dropped:
            self.link.screen.note(f"[the context is full: leaving out {dropped:,} earlier tokens]")

    def _answer(self) -> Json:
        left = self.link.max_tokens
        for _ in range(MAX_CUTS):
            last = self._stream(left)
            left -= last["tokens_predicted"] * (left > 0)
            if last["stop_type"] != "limit" or not left or self._keep >= self.link.most_prompt_tokens:
                break
            self._make_room(0)
        return dict(last["timings"])

    def _stream(self, max_tokens: int) -> Json:
        link, answer = self.link, list[int]()
        body = link.fields | self._prompts() | {"stop": self._script.reverse_prompts, "max_tokens": max_tokens}
        try:
            with closing(link.client.stream("/completion", body)) as events:
                for event in events:
                    answer += event["tokens"]
                    link.screen.answer(event["content"])
                    if event["stop"]:
                        if word := event["stopping_word"]:  # its last token may hold more, which the model will see
                            link.screen.answer("".join(link.client.detokenize(answer).rpartition(word)[1:]))
                        return event
        finally:
            if answer:
                self._rest = self._rest + answer
        raise TreadleError("the daemon broke off the answer")

    def _prompts(self) -> Json:
        """The negative prompt takes the place of the opening prompt, and all the rest follows both."""
        prompts: Json = {"prompt": self._head + self._rest}
        if self.link.is_guided and (negative := self.link.fields.get("negative_prompt")):
            prompts["negative_prompt"] = negative + self.link.client.detokenize(self._rest)
        return prompts

    def _list_tokens(self) -> None:
        prompts = self._prompts()
        self.link.list_tokens("prompt", prompts["prompt"])
        if "negative_prompt" in prompts:
            self.link.list_tokens("negative prompt", prompts["negative_prompt"], add_special=True)
