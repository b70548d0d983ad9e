"""Raw mode: a chat that is one growing list of tokens, with no template."""

from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from treadle.daemon.terminal.client import Json
from treadle.daemon.terminal.environment import ChatEnvironment
from treadle.workers.protocol.errors import InputError, TreadleError

MAX_TRUNCATIONS = 16  # in one answer, so that a model which never ends is ended after about eight contexts


@dataclass(frozen=True, slots=True)
class RawModeOptions:
    """The flags of raw mode, which are llama-cli's."""

    prompt: str = ""  # the opening text
    prefix: str = ""  # before each input
    suffix: str = "\n"  # after each input
    reverse_prompts: tuple[str, ...] = ()  # stop strings, which hand the turn back to the user
    keep_tokens: int = -1  # how many of the prompt's tokens stay when the context fills; -1 is all of them

    @property
    def model_starts(self) -> bool:
        """Whether the model writes first.

        It does not if the prompt is empty or ends in a reverse prompt, or if inputs have a prefix.
        """
        return bool(self.prompt) and not self.prefix and not self.prompt.rstrip(" ").endswith(self.reverse_prompts)


class _UndoPoint(NamedTuple):
    """A transcript as it was before an input, and that input."""

    opening: list[int]
    dialogue: list[int]
    input_text: str


class Transcript:
    """The tokens so far, which are sent whole to /completion for each answer.

    The opening is the tokens of the prompt, and the dialogue is the inputs and answers after it. Both lists are
    replaced and never changed in place, so undo points can share them.
    """

    def __init__(self, environment: ChatEnvironment, options: RawModeOptions) -> None:
        self.environment = environment
        self._options = options
        self._whole_opening = environment.client.tokenize(options.prompt, add_special=True)
        bos_tokens = len(environment.client.tokenize("", add_special=True))
        self._keep_tokens = len(self._whole_opening)  # at the start, which truncation never drops
        if options.keep_tokens >= 0:
            self._keep_tokens = min(self._keep_tokens, bos_tokens + options.keep_tokens)
        self._opening = self._whole_opening  # what truncation has left of the prompt
        self._dialogue: list[int] = []  # the inputs and answers that follow it
        self._undo_points: list[_UndoPoint] = []

    def clear(self) -> None:
        self._opening = self._whole_opening
        self._dialogue = []
        self._undo_points = []

    def undo(self) -> str | None:
        """Takes back the last input and its answer. Returns the input, or None if there is none."""
        if not self._undo_points:
            return None
        point = self._undo_points.pop()
        self._restore(point)
        return point.input_text

    def send(self, text: str, lists_tokens: bool) -> Json:
        """Streams the answer to an input, and returns its timings. An empty input just lets the model go on."""
        context_tokens = self.environment.context_tokens
        self._undo_points.append(_UndoPoint(self._opening, self._dialogue, text))
        added = self._tokenize_input(text) if text else []
        if self._keep_tokens + len(added) >= context_tokens:
            raise InputError(
                f"{self._keep_tokens} kept tokens and an input of {len(added)} leave no room for an answer in a "
                f"context of {context_tokens}: lower --keep, or shorten them"
            )
        self._dialogue = self._dialogue + added
        self._truncate(spared_tokens=len(added))
        dialogue_before_answer = self._dialogue
        try:
            if lists_tokens:
                self._list_tokens()
            if text:
                self.environment.screen.show_answer(self._options.suffix.removeprefix("\n"))
            return self._stream_answer()
        except TreadleError:
            if self._dialogue is dialogue_before_answer:  # no answer came: take the input out, but keep it for /retry
                self._restore(self._undo_points[-1])
            raise

    def _restore(self, point: _UndoPoint) -> None:
        self._opening = point.opening
        self._dialogue = point.dialogue

    def _tokenize_input(self, text: str) -> list[int]:
        """Tokenizes an input between its prefix and suffix.

        A control token that the input spells stays plain text. If it spells none, the three texts are tokenized
        together, so that tokens can span the joins as usual.
        """
        tokenize = self.environment.client.tokenize
        options = self._options
        as_plain_text = tokenize(text, parse_special=False)
        if as_plain_text == tokenize(text):
            return tokenize(options.prefix + text + options.suffix)
        return tokenize(options.prefix) + as_plain_text + tokenize(options.suffix)

    def _truncate(self, spared_tokens: int) -> None:
        """Makes room for an answer, if there is too little.

        Of the tokens between the kept ones and the last `spared_tokens`, it drops the older half, or more if need be.
        """
        keep = self._keep_tokens
        length = len(self._opening) + len(self._dialogue)
        excess = length - self.environment.max_prompt_tokens
        if excess <= 0:
            return
        droppable = length - keep - spared_tokens
        dropped = min(droppable, max(droppable // 2, excess))
        dropped_from_opening = min(dropped, len(self._opening) - keep)
        self._opening = self._opening[:keep] + self._opening[keep + dropped_from_opening :]
        self._dialogue = self._dialogue[dropped - dropped_from_opening :]
        if dropped:
            self.environment.screen.note(f"[the context is full: leaving out {dropped:,} earlier tokens]")

    def _stream_answer(self) -> Json:
        """Streams one answer, with another request each time the context fills. Returns the last request's timings."""
        tokens_left = self.environment.max_tokens  # -1 is no limit
        can_make_room = self._keep_tokens < self.environment.max_prompt_tokens
        for _ in range(MAX_TRUNCATIONS):
            last_event = self._stream_completion(tokens_left)
            if tokens_left > 0:
                tokens_left -= last_event["tokens_predicted"]
            filled_context = last_event["stop_type"] == "limit" and tokens_left != 0
            if not (filled_context and can_make_room):
                break
            self._truncate(spared_tokens=0)
        return dict(last_event["timings"])

    def _stream_completion(self, max_tokens: int) -> Json:
        """Shows one request's text, and adds its tokens to the dialogue however it ends. Returns its last event."""
        environment = self.environment
        body = environment.fields | self._prompts() | {"stop": self._options.reverse_prompts, "max_tokens": max_tokens}
        answer: list[int] = []
        try:
            with closing(environment.client.stream("/completion", body)) as events:
                for event in events:
                    answer += event["tokens"]
                    environment.screen.show_answer(event["content"])
                    if event["stop"]:
                        if event["stopping_word"]:
                            self._show_reverse_prompt(event["stopping_word"], answer)
                        return event
        finally:
            if answer:
                self._dialogue = self._dialogue + answer
        raise TreadleError("the daemon broke off the answer")

    def _show_reverse_prompt(self, reverse_prompt: str, answer: list[int]) -> None:
        """Shows the stop string that the daemon held back, with the rest of its last token, which the model sees."""
        _, matched, after = self.environment.client.detokenize(answer).rpartition(reverse_prompt)
        self.environment.screen.show_answer(matched + after)

    def _prompts(self) -> Json:
        """A request's prompt fields. The negative prompt takes the opening's place, and the dialogue follows both."""
        prompts: Json = {"prompt": self._opening + self._dialogue}
        negative_prompt = self.environment.fields.get("negative_prompt")
        if negative_prompt and self.environment.uses_guidance:
            prompts["negative_prompt"] = negative_prompt + self.environment.client.detokenize(self._dialogue)
        return prompts

    def _list_tokens(self) -> None:
        prompts = self._prompts()
        self.environment.list_tokens("prompt", prompts["prompt"])
        if "negative_prompt" in prompts:
            self.environment.list_tokens("negative prompt", prompts["negative_prompt"], add_special=True)
