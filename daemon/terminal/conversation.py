"""A chat through the model's template."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import dropwhile

from treadle.daemon.terminal.client import Client, Json
from treadle.daemon.terminal.screen import Screen
from treadle.workers.protocol.errors import TreadleError


@dataclass(slots=True)
class Link:
    """What either kind of chat works with."""

    client: Client
    screen: Screen
    context_tokens: int
    defaults: Json  # the daemon's
    fields: Json  # ours, which replace those

    @property
    def is_guided(self) -> bool:
        return bool((self.defaults | self.fields).get("cfg_scale", 1) != 1)

    @property
    def max_tokens(self) -> int:
        """Ours, or else the daemon's `--predict`. -1 is no limit."""
        ours: int = self.fields.get("max_tokens", -1)
        return ours if ours >= 0 else int(self.defaults.get("max_tokens", -1))

    @property
    def most_prompt_tokens(self) -> int:
        """A prompt is cut down when it leaves less than an eighth of the context, or than a smaller `max_tokens`."""
        wanted, share = self.max_tokens, max(1, self.context_tokens // 8)
        return self.context_tokens - (min(share, wanted) if wanted > 0 else share)

    def list_tokens(self, title: str, prompt: str | list[int], add_special: bool = False) -> None:
        body = {"content": prompt, "with_pieces": True, "add_special": add_special}
        self.screen.tokens(title, self.client.ask("/tokenize", body)["tokens"])


@dataclass(slots=True)
class Conversation:
    link: Link
    system: str | None
    turns: list[Json] = field(default_factory=list)  # the user's and the assistant's by turns
    unanswered: str | None = None  # the last message, if it never joined the turns

    def clear(self) -> None:
        self.turns, self.unanswered = [], None

    def undo(self) -> str | None:
        """Take back the last message and its answer, and return the message."""
        if self.unanswered is not None or not self.turns:
            text, self.unanswered = self.unanswered, None
            return text
        message, self.turns = self.turns[-2], self.turns[:-2]
        return str(message["content"])

    def say(self, text: str, lists_tokens: bool) -> Json:
        """Stream the answer, and return its timings. However it ends, the part that was shown is remembered."""
        link, screen = self.link, self.link.screen
        self.unanswered = text
        turns = self._fitting([*self.turns, {"role": "user", "content": text}])
        messages = self._messages(turns)
        if lists_tokens:
            self._list_tokens(messages)
        body = link.fields | {"messages": messages, "stream_options": {"include_usage": True}}
        answer, reason, timings = "", None, None
        try:
            with closing(link.client.stream("/v1/chat/completions", body)) as events:
                for event in events:
                    timings = event.get("timings", timings)
                    for choice in event["choices"]:
                        reason = choice["finish_reason"] or reason
                        piece = choice["delta"].get("content") or ""
                        answer += piece
                        screen.thought(choice["delta"].get("reasoning_content") or "")
                        screen.answer(piece)
        finally:
            if answer or reason:
                self.turns, self.unanswered = [*turns, {"role": "assistant", "content": answer}], None
        if timings is None:
            raise TreadleError("the daemon broke off the answer")
        screen.end_line()
        if reason == "length" and timings["predicted_n"] != link.max_tokens:
            screen.note("[the context is full]")
        return dict(timings)

    def _messages(self, turns: list[Json]) -> list[Json]:
        return turns if self.system is None else [{"role": "system", "content": self.system}, *turns]

    def _prompt(self, messages: list[Json]) -> str:
        return str(self.link.client.ask("/apply-template", {"messages": messages})["prompt"])

    def _fitting(self, turns: list[Json]) -> list[Json]:
        """The older half goes at a time, since each cut costs the cache."""
        link, kept = self.link, turns
        while len(kept) > 1 and len(link.client.tokenize(self._prompt(self._messages(kept)))) > link.most_prompt_tokens:
            kept = kept[max(2, len(kept) // 4 * 2) :]
        if len(kept) < len(turns):
            link.screen.note(f"[the context is full: leaving out the oldest {len(turns) - len(kept)} messages]")
        return kept

    def _list_tokens(self, messages: list[Json]) -> None:
        link = self.link
        link.list_tokens("prompt", self._prompt(messages))
        if link.is_guided and "negative_prompt" in link.fields:
            others = dropwhile(lambda message: message["role"] == "system", messages)
            negative = [{"role": "system", "content": link.fields["negative_prompt"]}, *others]
            link.list_tokens("negative prompt", self._prompt(negative))
        written = "\n".join([link.fields.get("negative_prompt", ""), *(message["content"] for message in messages)])
        if link.client.tokenize(written) != link.client.tokenize(written, parse_special=False):
            link.screen.note("[a message spells a control token: it is listed as one, but the model gets it as text]")
