"""The engine, and its step, which is launched (schedule, draft, forward) and later finished (sample, accept)."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

from treadle.kernels.device_sampling import STEPS_IN_FLIGHT
from treadle.kernels.lora import LoraUse
from treadle.workers.constraints.grammar_threads import GrammarThreads
from treadle.workers.engine.background_constraint import BackgroundConstraint
from treadle.workers.engine.image_encoder import ImageEncoder, images_in
from treadle.workers.engine.prompt_outputs import PromptOutputs, PromptRows
from treadle.workers.engine.request_state import RequestsByRow, RequestState
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.speculation import Speculator
from treadle.workers.engine.step_sampler import StepSampler
from treadle.workers.engine.steps import Choices, Drafts, Step, StepTime, fill_batch
from treadle.workers.kv_cache.sequences import Chunk
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.state import Constraint
from treadle.workers.text.vocabulary import Vocabulary


class Engine:
    """Runs requests on one model: `submit` them, and call `step` while any are left in `requests`.

    `request_tokens` is the most that one request may hold.

    Steps pass through a queue. On the CPU it has room for one, so a step is finished as soon as it is launched. A model
    on one GPU has two in flight: the device computes the later, while the host takes in the tokens of the earlier. A
    request that ends with those tokens has wasted its row in the later step. A model of several pipeline stages has
    one in flight for each stage, and computes a step's logits only as that is finished.
    """

    def __init__(
        self,
        model: Transformer,
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        request_tokens: int,
        speculator: Speculator,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self.image_encoder = image_encoder
        self.model = model
        self.vocabulary = vocabulary
        self.scheduler = scheduler
        self.requests: dict[int, RequestState] = {}  # those that have not ended, by id
        self.grammar_threads = GrammarThreads()
        self.is_stalled = False  # whether the last step had nothing to compute, as when every row waits for its mask
        self.finished_step: StepTime | None = None  # what the last `step` finished, if anything
        self._finished_at = 0.0
        self._request_tokens = request_tokens
        self.speculator = speculator
        self._prompt_outputs: dict[int, PromptOutputs] = {}  # by request id, until that prompt is computed
        self._has_stages = model.stage_count > 1
        # Between two devices the host carries the residual, and so it cannot get ahead of them.
        is_on_one_device = len(model.segments) == 1 and not self._has_stages
        device_sampler = model.backend.open_sampler(model.batch, model.logits) if is_on_one_device else None
        self._sampler = StepSampler(model.backend, model.logits, device_sampler)
        self._max_in_flight = STEPS_IN_FLIGHT if device_sampler else model.stage_count
        self._in_flight: deque[Step] = deque()  # oldest first

        # The counters of `WorkerStatus`.
        self.computed_tokens = 0
        self.generated_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.steps = 0
        self.slot_steps = 0

    @property
    def sampling_seconds(self) -> float:
        return self._sampler.seconds

    def submit(
        self, request: EngineRequest, constraint: Constraint | None = None, adapters: tuple[LoraUse, ...] = ()
    ) -> None:
        """Queue a request. Raises ValueError or InputError if it cannot run.

        `constraint` is its compiled grammar, and `adapters` say where its adapters lie in the model's pool.
        """
        if len(adapters) != len(request.adapters):
            raise ValueError("its adapters are not loaded")
        limits = request.sequence_limits(self._request_tokens, self.scheduler.cache.pool.total_pages)
        self._check_bounds(request, limits)
        if request.images:
            self._check_images(request)
        lengths = [
            min(limit, len(prompt) + request.max_tokens) for prompt, limit in zip(request.prompts, limits, strict=True)
        ]
        if not self.scheduler.cache.has_windows_for(lengths):
            raise InputError(
                "guidance needs room for two of this model's windows: start with a larger -np or --state-checkpoints"
            )
        background = None
        if constraint:
            background = BackgroundConstraint(constraint, self.grammar_threads, request.tenant, self.model.logits.width)
        state = RequestState(request, self.vocabulary, limits, background, self._sampler.device)
        state.slot.adapters = adapters
        self.requests[request.id] = state
        wants_prompt_outputs = request.pooling or request.scores_prompt or request.reports_progress
        if wants_prompt_outputs and not request.resume_tokens:
            self._prompt_outputs[request.id] = PromptOutputs(request, state.slot, self.model)
        self.scheduler.add(state.slot)

    def cancel(self, request_id: int) -> list[GenerationEvent]:
        """End a request and return its last event. If it has already ended, nothing happens."""
        state = self.requests.get(request_id)
        if state is None:
            return []
        event = state.finish("cancelled")
        self._free(request_id)
        return [event]

    def step(self) -> list[GenerationEvent]:
        """Launch a step if there is a token to compute, finish the oldest if it is due, and return the new events."""
        events = []
        if self._sampler.late_masks.has_ready:  # First, so that their new tokens are in this launch.
            events += self._accept(*self._sampler.choose_late())
        if self.image_encoder:
            self.image_encoder.advance(self.scheduler.running)
        chunks = self._schedule()
        if chunks:
            events += self._launch(chunks)
        self.is_stalled = not (
            self._in_flight or any(slot.sequences[0].awaited_image for slot in self.scheduler.running)
        )
        self.finished_step = None
        if len(self._in_flight) == self._max_in_flight or (self._in_flight and not chunks):
            events += self._finish(self._in_flight.popleft())
        return events

    def catch_up(self) -> None:
        """Have the model do whatever its other stages have passed on, as far as the steps in flight."""
        self.model.catch_up(len(self._in_flight))

    def _schedule(self) -> list[Chunk]:
        """Return the next step's chunks, or none if a step in flight must be finished first."""
        if self._in_flight and self._in_flight[-1].ends_overlap:
            return []
        return self.scheduler.schedule(may_preempt=not self._in_flight)

    def _launch(self, chunks: list[Chunk]) -> list[GenerationEvent]:
        """Start the forward pass and the device's sampling, and queue the step. Return the prompts' reports."""
        # Only a step with no prefill has rows to spare.
        is_decode = not self._prompt_outputs and all(chunk.token_count == 1 and chunk.is_last for chunk in chunks)
        # No step may follow one with drafts, so stages get drafts only while they have no other request to work on.
        may_draft = is_decode and not (self._has_stages and (self._in_flight or len(self.scheduler.running) > 1))
        drafts = self.speculator.draft(chunks, self.requests, self._sampler.device is not None) if may_draft else {}
        launched_at = perf_counter()
        ready = fill_batch(self.model.batch, chunks, drafts, self.requests)
        self._sampler.late_masks.start_masks(ready)
        if self.model.lora:
            adapters = [chunk.slot.adapters for chunk in chunks]
            self.model.use_adapters(adapters if any(adapters) else None)
        self.model.forward(images_in(chunks) if self.image_encoder else ())
        device_samples = self._sampler.launch(ready, drafts)
        step = Step(ready, drafts, self.model.batch.rows.count, launched_at, device_samples=device_samples)
        if may_draft:
            step.decoding_streams = len(chunks)
            step.ends_overlap = self.speculator.needs_last_tokens
        self.scheduler.cache.commit(chunks)
        self._in_flight.append(step)
        self.steps += 1
        self.slot_steps += len(self.scheduler.running)
        draft_tokens = sum(map(len, drafts.values()))
        self.drafted_tokens += draft_tokens
        self.computed_tokens += step.row_count - draft_tokens
        if self._prompt_outputs:
            step.prompt_rows = PromptRows(chunks, self._prompt_outputs)
            self.model.keep_rows(step.prompt_rows.batch_rows)
        return [] if self._has_stages else self._read_prompt_rows(step)

    def _finish(self, step: Step) -> list[GenerationEvent]:
        """Wait for a step. Give each request that has not ended meanwhile its token, and those of a matching draft."""
        self.model.finish_forward(later_steps=len(self._in_flight))
        events = self._read_prompt_rows(step)
        may_wait = not self._in_flight
        ready = step.unended
        choices = self._sampler.choose(step, ready, may_wait) if step.choices is None else step.choices
        events += self._accept(ready, choices)
        while step.drafts and (ready := self._verify_drafts(ready, choices, step.drafts)):
            choices = self._sampler.choose(step, ready, may_wait)
            events += self._accept(ready, choices)
        for slot in step.drafts:
            self.scheduler.cache.release_draft(slot)
        started_at = max(step.launched_at, self._finished_at)  # The device begins it once the step before has ended.
        self._finished_at = perf_counter()
        self.finished_step = StepTime(step.row_count, max(step.waited_seconds, self._finished_at - started_at))
        if step.decoding_streams:
            self.speculator.costs.record(step.decoding_streams, *self.finished_step)
        return events

    def call_when_mask_is_ready(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, on any thread, when a late mask is done. Until then a stalled engine may sleep."""
        self._sampler.late_masks.call_when_ready(callback)

    def _check_bounds(self, request: EngineRequest, limits: list[int]) -> None:
        """Raise ValueError for a request that would take the kernels out of bounds. The daemon should refuse it."""
        may_shift = request.keep_tokens is not None
        needed_tokens = 1 if may_shift else len(request.resume_tokens)
        if not request.prompt or request.max_new_tokens(limits) < needed_tokens:
            raise ValueError(f"the prompt is empty, or does not fit a context of {self._request_tokens} tokens")
        biased_tokens = (token for token, _ in request.sampling.logit_bias)
        forced_tokens = request.reasoning_budget.closing_tokens if request.reasoning_budget else ()
        tokens = (
            *request.prompt,
            *request.negative_prompt,
            *request.resume_tokens,
            *biased_tokens,
            *request.stop_tokens,
            *forced_tokens,
        )
        if may_shift and self.scheduler.cache.is_recurrent:
            raise ValueError("context shift cannot drop tokens from a recurrent model's state")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary.size:
            raise ValueError(f"token ids are from 0 to {self.vocabulary.size - 1}")

    def _check_images(self, request: EngineRequest) -> None:
        """As `_check_bounds`, for a request that has images."""
        if self.image_encoder is None:
            raise InputError("this worker had no room for the model's projector, so it cannot take images")
        if len(request.prompts) > 1 or request.keep_tokens is not None:
            raise ValueError("a prompt with images can have neither guidance nor context shift")
        earliest_start = 0
        for span in request.images:
            self.image_encoder.tower.check(span)
            if span.start < earliest_start or span.end >= len(request.prompt):
                raise ValueError("images must lie in order within the prompt, with a token after the last")
            earliest_start = span.end

    def _accept(self, ready: RequestsByRow, choices: Choices) -> list[GenerationEvent]:
        """Give each request its token. Then free it if it has ended, or shift its context if that is now full."""
        events = []
        cache = self.scheduler.cache
        for row, choice in choices.items():
            state = ready[row]
            if choice:
                self.generated_tokens += 1
            if event := state.accept(choice, cache):
                events.append(event)
            if state.has_ended:
                self._free(state.slot.request_id)
            elif state.shift_rules:
                self._shift_if_full(state)
        return events

    def _verify_drafts(self, ready: RequestsByRow, choices: Choices, drafts: Drafts) -> RequestsByRow:
        """Return the requests whose new token matched their next draft token, by the row of their next logits."""
        verified = {}
        for row in choices:
            state = ready[row]
            slot = state.slot
            draft = drafts.get(slot)
            if draft and not state.has_ended and state.newest_token == draft.pop(0):
                self.scheduler.cache.commit([Chunk(slot, slot.sequences[0], 1, is_last=True)])
                verified[row + 1] = state
        self.computed_tokens += len(verified)
        self.accepted_tokens += len(verified)
        return verified

    def _read_prompt_rows(self, step: Step) -> list[GenerationEvent]:
        """Read any prompt logprobs and embeddings from the model's last forward pass, before the next overwrites it."""
        prompt_rows, step.prompt_rows = step.prompt_rows, None
        if prompt_rows is None:
            return []
        if step.device_samples is None:  # The model's logits are about to be overwritten too.
            step.choices = self._sampler.choose(step, step.unended, may_wait=True)
        events = prompt_rows.read(self.model, set(self._prompt_outputs.values()))
        if not self._has_stages:  # Otherwise it has waited for the steps before it too.
            step.waited_seconds = perf_counter() - step.launched_at
        for request_id, outputs in list(self._prompt_outputs.items()):
            if outputs.is_done:
                self.requests[request_id].embedding = outputs.embedding
                del self._prompt_outputs[request_id]
        return events

    def _shift_if_full(self, state: RequestState) -> None:
        for sequence, rule in state.shift_rules.items():
            if len(sequence.tokens) >= rule.limit_tokens:
                self.speculator.forget(state.slot)
                for move in self.scheduler.shift(state.slot, sequence, rule):
                    self.model.move_kv(move)

    def _free(self, request_id: int) -> None:
        """Forget a request that has ended, and release its pages."""
        state = self.requests.pop(request_id)
        self.scheduler.remove(state.slot)
        self.speculator.forget(state.slot)
        self._prompt_outputs.pop(request_id, None)
        if state.constraint:
            state.constraint.cancel()
            self._sampler.late_masks.discard(state)
        if not self.requests:
            self._in_flight.clear()  # Nobody is left to wait for them.
