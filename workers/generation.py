"""One request on a worker, from its arrival to its ending."""

from time import perf_counter

from treadle.workers.pages import root_key
from treadle.workers.protocol import Ending, Event, Reason, Request
from treadle.workers.sampling.row import Row
from treadle.workers.sampling.sampler import Choice
from treadle.workers.slots import Sequence, Slot
from treadle.workers.text.stream import TextStream
from treadle.workers.text.vocabulary import Vocabulary


class Generation:
    """Owns all of a request's state. Every way of ending goes through `end`, which lets out the text held back."""

    def __init__(self, request: Request, vocabulary: Vocabulary, request_tokens: int) -> None:
        self._request, self._end_tokens = request, vocabulary.end_tokens
        self._sequence = Sequence([*request.prompt, *request.resume], root_key(request.tenant))
        self.slot = Slot(request.id, (self._sequence,), request.cache_prompt)
        self.row = Row(request, vocabulary.pieces, vocabulary.end_tokens)
        self.tokens_left = min(request.max_tokens, request_tokens - len(request.prompt)) - len(request.resume)
        self._text = TextStream(vocabulary, request.stops)
        for token in request.resume:  # The client has this text, but for what the stream now holds back again.
            self._text.push(token)
        self._arrived = perf_counter()
        self._first_token: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._first_token is not None

    def accept(self, choice: Choice) -> Event:
        self._first_token = self._first_token or perf_counter()
        self.tokens_left -= 1
        self.row.advance(choice.token)
        for sequence in self.slot.sequences:
            sequence.tokens.append(choice.token)
        is_end = choice.token in self._end_tokens
        text = "" if is_end else self._text.push(choice.token)
        event = Event(self._request.id, (choice.token,), text, (choice.logprobs,) if choice.logprobs else ())
        if is_end or self._text.stopped is not None or self.tokens_left <= 0:
            return event.then(self.end("eos" if is_end else "length"))
        return event

    def end(self, reason: Reason, detail: str = "") -> Event:
        text = self._text.flush()
        if self._text.stopped is not None:
            reason, detail = "stop", self._text.stopped
        now = perf_counter()
        first_token = self._first_token or now
        cached_tokens = min(self._sequence.cached_tokens, len(self._request.prompt))
        ending = Ending(reason, detail, cached_tokens, first_token - self._arrived, now - first_token)
        return Event(self._request.id, text=text, ending=ending)
