"""The engine of an encoder. A request brings many inputs, and a step packs whole inputs from any requests."""

from collections import deque
from collections.abc import Iterable
from itertools import accumulate, pairwise
from time import perf_counter

from treadle.workers.engine.steps import StepTime
from treadle.workers.models.encoder import Encoder, EncoderInput
from treadle.workers.protocol.events import Finish, FinishReason, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest


class EncoderRequest:
    """A request's inputs that have yet to be put in a step, and the embeddings of the others."""

    def __init__(self, request: EngineRequest) -> None:
        assert request.pooling
        bounds = pairwise(accumulate(request.input_lengths, initial=0))
        query_lengths = request.query_lengths or (0,) * len(request.input_lengths)
        self.id = request.id
        self.waiting = deque(
            EncoderInput(request.prompt[start:end], request.pooling, query_tokens)
            for (start, end), query_tokens in zip(bounds, query_lengths, strict=True)
        )
        self.waiting_tokens = len(request.prompt)
        self.taken_tokens = 0
        self.embeddings: list[bytes] = []
        self._arrived_at = perf_counter()

    def take_input(self) -> EncoderInput:
        taken = self.waiting.popleft()
        self.waiting_tokens -= len(taken.tokens)
        self.taken_tokens += len(taken.tokens)
        return taken

    def finish(self, reason: FinishReason) -> GenerationEvent:
        finish = Finish(
            reason,
            prompt_seconds=perf_counter() - self._arrived_at,
            embedding=b"" if reason == "cancelled" else b"".join(self.embeddings),
            prefilled_tokens=self.taken_tokens,
        )
        return GenerationEvent(self.id, finish=finish)


ScheduledInput = tuple[EncoderRequest, EncoderInput]


class InputScheduler:
    """Chooses each step's inputs, up to `batch_tokens` and `max_inputs`. An input that is longer has a step to itself.

    The requests with the least left go first, so that a large call holds up no small one. A step that completes a
    request takes no other that it cannot complete too, which would only make the first wait. But once the oldest
    request has been left out of a step, it goes first in the next, with up to half of that step, so that none starves.
    """

    def __init__(self, batch_tokens: int, max_inputs: int) -> None:
        self._batch_tokens = batch_tokens
        self._max_inputs = max_inputs
        self._was_oldest_left_out = False

    def schedule(self, requests: list[EncoderRequest]) -> list[ScheduledInput]:
        """Take inputs from `requests`, which are listed oldest first."""
        oldest = requests[0]
        step: list[ScheduledInput] = []
        if self._was_oldest_left_out:
            self._fill(step, [oldest], self._batch_tokens // 2)
        self._fill(step, sorted(requests, key=lambda request: request.waiting_tokens), self._batch_tokens)
        self._was_oldest_left_out = all(request is not oldest for request, _ in step)
        return step

    def _fill(self, step: list[ScheduledInput], requests: Iterable[EncoderRequest], max_tokens: int) -> None:
        spare_tokens = max_tokens - sum(len(item.tokens) for _, item in step)
        for request in requests:
            completes_one = step and not step[-1][0].waiting
            if completes_one and request.waiting_tokens > spare_tokens:
                return
            while request.waiting and len(step) < self._max_inputs:
                spare_after = spare_tokens - len(request.waiting[0].tokens)
                if step and spare_after < 0:
                    break
                step.append((request, request.take_input()))
                spare_tokens = spare_after


class EncoderEngine:
    """Runs requests on an encoder: `submit` them, and call `step` while any are left in `requests`."""

    def __init__(self, model: Encoder) -> None:
        self.model = model
        self.requests: dict[int, EncoderRequest] = {}  # those that have not ended, by id, oldest first
        self.finished_step: StepTime | None = None
        self._scheduler = InputScheduler(model.sizes.batch_tokens, model.batch.sequences.capacity)

        # The counters of `WorkerStatus`.
        self.computed_tokens = 0
        self.steps = 0
        self.slot_steps = 0

    def submit(self, request: EngineRequest) -> None:
        """Queue a request. Raises ValueError if it cannot run."""
        self._check_bounds(request)
        self.requests[request.id] = EncoderRequest(request)

    def cancel(self, request_id: int) -> list[GenerationEvent]:
        """End a request and return its last event. If it has already ended, nothing happens."""
        request = self.requests.pop(request_id, None)
        return [request.finish("cancelled")] if request else []

    def step(self) -> list[GenerationEvent]:
        """Encode some inputs, and return the events of the requests that are now complete."""
        started_at = perf_counter()
        step = self._scheduler.schedule(list(self.requests.values()))
        for (request, _), embedding in zip(step, self.model.encode([item for _, item in step]), strict=True):
            request.embeddings.append(embedding.astype("<f4", copy=False).tobytes())
        advanced = dict.fromkeys(request for request, _ in step)
        self.finished_step = StepTime(self.model.batch.rows.count, perf_counter() - started_at)
        self.computed_tokens += self.finished_step.rows
        self.steps += 1
        self.slot_steps += len(advanced)
        return [self.requests.pop(request.id).finish("length") for request in advanced if not request.waiting]

    def _check_bounds(self, request: EngineRequest) -> None:
        """Raise ValueError for a request that would take the kernels out of bounds. The daemon should refuse it."""
        spec, max_tokens = self.model.spec, self.model.sizes.request_tokens
        lengths = request.input_lengths
        if not request.pooling or (request.pooling == "rank" and not spec.can_rank):
            raise ValueError(f"this encoder cannot give the pooling {request.pooling}")
        if not lengths or sum(lengths) != len(request.prompt) or min(lengths) < 1 or max(lengths) > max_tokens:
            raise ValueError(f"an input is empty, or does not fit a context of {max_tokens} tokens")
        if min(request.prompt) < 0 or max(request.prompt) >= spec.vocab_size:
            raise ValueError(f"token ids are from 0 to {spec.vocab_size - 1}")
        if request.query_lengths and (spec.token_type_count < 2 or min(request.query_lengths) < 0):
            raise ValueError("this encoder has no second type of token")
