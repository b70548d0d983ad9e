"""A chat through the model's chat template."""

import base64
from contextlib import closing
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from treadle.daemon.fields.images import MAX_IMAGE_BYTES
from treadle.daemon.terminal.client import Json
from treadle.daemon.terminal.environment import ChatEnvironment
from treadle.workers.protocol.errors import InputError, TreadleError


@dataclass(slots=True)
class Conversation:
    """The messages so far, which are sent whole to /v1/chat/completions for each answer."""

    environment: ChatEnvironment
    system: str | None
    turns: list[Json] = field(default_factory=list)  # the user's and the assistant's messages, alternating
    unanswered: str | None = None  # the last message, if it got no answer and so never joined the turns
    images: list[str] = field(default_factory=list)  # for the next message, in base64

    def attach(self, name: str) -> None:
        """Reads an image's file, to go with the next message. The daemon is asked at once whether it can take it."""
        path = Path(name.strip("'\"")).expanduser()  # A terminal quotes the name of a file that is dropped on it.
        try:
            with path.open("rb") as file:
                image = base64.b64encode(file.read(MAX_IMAGE_BYTES + 1)).decode()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        self._count_prompt_tokens([{"role": "user", "content": "", "images": [image]}])
        self.images.append(image)

    def clear(self) -> None:
        self.images = []
        self.turns = []
        self.unanswered = None

    def undo(self) -> str | None:
        """Takes back the last message and its answer. Returns the message, or None if there is none."""
        if self.unanswered is not None:
            text = self.unanswered
            self.unanswered = None
            return text
        if not self.turns:
            return None
        *self.turns, message, _answer = self.turns
        self.images = message.get("images", [])
        return str(message["content"])

    def send(self, text: str, lists_tokens: bool) -> Json:
        """Streams the answer to a message, and returns its timings. An answer that is cut off is kept as shown."""
        environment = self.environment
        screen = environment.screen
        self.unanswered = text
        message: Json = {"role": "user", "content": text, **({"images": self.images} if self.images else {})}
        turns = self._fit_to_context([*self.turns, message])
        messages = self._with_system(turns)
        if lists_tokens:
            self._list_tokens(messages)
        body = environment.fields | {"messages": messages, "stream_options": {"include_usage": True}}
        answer = ""
        finish_reason = None
        timings = None
        try:
            with closing(environment.client.stream("/v1/chat/completions", body)) as events:
                for event in events:
                    timings = event.get("timings", timings)
                    for choice in event["choices"]:
                        finish_reason = choice["finish_reason"] or finish_reason
                        piece = choice["delta"].get("content") or ""
                        answer += piece
                        screen.show_reasoning(choice["delta"].get("reasoning_content") or "")
                        screen.show_answer(piece)
        finally:
            if answer or finish_reason:
                self.turns = [*turns, {"role": "assistant", "content": answer}]
                self.unanswered = None
                self.images = []
        if timings is None:
            raise TreadleError("the daemon broke off the answer")
        screen.end_line()
        if finish_reason == "length" and timings["predicted_n"] != environment.max_tokens:
            screen.note("[the context is full]")
        return dict(timings)

    def _with_system(self, turns: list[Json]) -> list[Json]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    def _apply_template(self, messages: list[Json]) -> str:
        return str(self.environment.client.request_json("/apply-template", {"messages": messages})["prompt"])

    def _count_prompt_tokens(self, turns: list[Json]) -> int:
        if any("images" in turn for turn in turns):
            body = {"messages": self._with_system(turns)}
            return int(self.environment.client.request_json("/v1/chat/completions/input_tokens", body)["input_tokens"])
        prompt = self._apply_template(self._with_system(turns))
        return len(self.environment.client.tokenize(prompt))

    def _fit_to_context(self, turns: list[Json]) -> list[Json]:
        """Drops old turns until the prompt fits. Half are dropped at a time, since each cut loses the prefix cache."""
        kept = turns
        while len(kept) > 1 and self._count_prompt_tokens(kept) > self.environment.max_prompt_tokens:
            dropped_pairs = max(1, len(kept) // 4)
            kept = kept[2 * dropped_pairs :]
        if dropped := len(turns) - len(kept):
            self.environment.screen.note(f"[the context is full: leaving out the oldest {dropped} messages]")
        return kept

    def _list_tokens(self, messages: list[Json]) -> None:
        """Shows the tokens of the prompt, and of the negative prompt, which takes the system message's place."""
        environment = self.environment
        environment.list_tokens("prompt", self._apply_template(messages))
        negative_prompt = environment.fields.get("negative_prompt", "")
        if environment.uses_guidance and "negative_prompt" in environment.fields:
            turns = dropwhile(lambda message: message["role"] == "system", messages)
            negative_messages = [{"role": "system", "content": negative_prompt}, *turns]
            environment.list_tokens("negative prompt", self._apply_template(negative_messages))
        all_text = "\n".join([negative_prompt, *(message["content"] for message in messages)])
        if environment.client.tokenize(all_text) != environment.client.tokenize(all_text, parse_special=False):
            environment.screen.note(
                "[a message spells a control token: it is listed as one, but the model gets it as text]"
            )
