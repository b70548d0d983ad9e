"""The engine, and its step: schedule, draft, forward, commit, sample, accept."""

from collections.abc import Callable
from time import perf_counter

from treadle.workers.constraints.grammar_threads import GrammarThreads
from treadle.workers.engine.background_constraint import BackgroundConstraint
from treadle.workers.engine.late_masks import LateMasks
from treadle.workers.engine.prompt_outputs import PromptOutputs, collect_prompt_outputs
from treadle.workers.engine.request_state import RequestsByRow, RequestState
from treadle.workers.engine.scheduler import Chunk, Scheduler
from treadle.workers.engine.sequences import Slot
from treadle.workers.engine.speculation import MAX_DRAFT_TOKENS, limit_slowdown, min_acceptance_chance
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import Constraint, SampledToken
from treadle.workers.text.vocabulary import Vocabulary

Drafts = dict[Slot, list[int]]  # the draft tokens that are still to be verified


class Engine:
    """Runs requests on one model: `submit` them, and call `step` while any are left in `requests`.

    `request_tokens` is the most that one request may hold. `speculation_budget` is how many extra rows a decode step
    can carry at almost no cost; 0 turns speculation off.
    """

    def __init__(
        self,
        model: Transformer,
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        request_tokens: int,
        speculation_budget: float = 0,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.scheduler = scheduler
        self.requests: dict[int, RequestState] = {}  # those that have not ended, by id
        self.grammar_threads = GrammarThreads()
        self.is_stalled = False  # whether the last step had nothing to compute, as when every row waits for its mask
        self._request_tokens = request_tokens
        self._speculation_budget = speculation_budget
        self._prompt_outputs: dict[int, PromptOutputs] = {}  # by request id, until that prompt is computed
        self._sampler = Sampler(model.backend, model.logits)
        self._late_masks = LateMasks(model.backend, model.logits)

        # The counters of `WorkerStatus`.
        self.computed_tokens = 0
        self.generated_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.steps = 0
        self.slot_steps = 0
        self.sampling_seconds = 0.0  # On a GPU this includes the wait for the forward pass.

    def submit(self, request: EngineRequest, constraint: Constraint | None = None) -> None:
        """Queue a request. `constraint` is its compiled grammar. Raises ValueError if it cannot be run."""
        limits = request.sequence_limits(self._request_tokens, self.scheduler.pool.total_pages)
        self._check_bounds(request, limits)
        background = None
        if constraint:
            background = BackgroundConstraint(constraint, self.grammar_threads, request.tenant, self.model.logits.width)
        state = RequestState(request, self.vocabulary, limits, background)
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
        """Run one forward pass, if any token is to be computed, and return the requests' new events."""
        events = []
        if ready := self._late_masks.restore():  # First, so that their new tokens are in this forward pass.
            events += self._accept(ready, self._sample(ready))
        chunks = self.scheduler.schedule()
        self.is_stalled = not chunks
        if self.is_stalled:
            return events
        drafts = self._draft(chunks)
        ready = self._late_masks.set_aside(self._forward(chunks, drafts))
        self.scheduler.commit(chunks)
        choices = self._sample(ready)
        if self._prompt_outputs:
            events += self._collect_prompt_outputs(chunks)
        events += self._accept(ready, choices)
        if drafts:
            while ready := self._late_masks.set_aside(self._verify_drafts(ready, drafts)):
                events += self._accept(ready, self._sample(ready))
            for slot in drafts:
                self.scheduler.release_draft_pages(slot)
        return events

    def call_when_mask_is_ready(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, on any thread, when a late mask is done. Until then a stalled engine may sleep."""
        self._late_masks.call_when_ready(callback)

    def _check_bounds(self, request: EngineRequest, limits: list[int]) -> None:
        """Raise ValueError for a request that would take the kernels out of bounds. The daemon should refuse it."""
        may_shift = request.keep_tokens is not None
        needed_tokens = 1 if may_shift else len(request.resume_tokens)
        if not request.prompt or request.max_new_tokens(limits) < needed_tokens:
            raise ValueError(f"the prompt is empty, or does not fit a context of {self._request_tokens} tokens")
        biased_tokens = (token for token, _ in request.sampling.logit_bias)
        tokens = (*request.prompt, *request.negative_prompt, *request.resume_tokens, *biased_tokens)
        if min(tokens) < 0 or max(tokens) >= self.vocabulary.size:
            raise ValueError(f"token ids are from 0 to {self.vocabulary.size - 1}")

    def _draft(self, chunks: list[Chunk]) -> Drafts:
        """Draft tokens for speculation. Only a step of a few decoding streams and no prefill has rows to spare."""
        if not self._speculation_budget or self._prompt_outputs:
            return {}
        min_chance = min_acceptance_chance(len(chunks), self._speculation_budget)
        if min_chance >= 1 or not all(chunk.token_count == 1 and chunk.is_last for chunk in chunks):
            return {}
        logit_rows_per_chunk = self.model.batch.outputs.capacity // max(1, len(chunks))
        max_tokens = min(MAX_DRAFT_TOKENS, logit_rows_per_chunk - 1)
        proposals = [self.requests[chunk.slot.request_id].draft(max_tokens, min_chance) for chunk in chunks]
        limit_slowdown(proposals, self._speculation_budget)
        drafts = {}
        for chunk, draft in zip(chunks, proposals, strict=True):
            if draft and self.scheduler.reserve_draft_pages(chunk.slot, len(draft)):
                drafts[chunk.slot] = draft
                self.drafted_tokens += len(draft)
        return drafts

    def _forward(self, chunks: list[Chunk], drafts: Drafts) -> RequestsByRow:
        """Run the model on the chunks and their drafts, and return the requests that got logits.

        A request's row of logits is followed by its negative prompt's row, or by a row for each of its draft tokens.
        """
        batch = self.model.batch
        batch.clear()
        ready = {}
        next_row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            start = sequence.computed_tokens
            draft = drafts.get(chunk.slot, [])
            logit_rows = (1 if chunk.is_last else 0) + len(draft)
            batch.add(sequence.tokens[start : start + chunk.token_count] + draft, start, sequence.pages, logit_rows)
            if chunk.is_last and sequence is chunk.slot.sequences[0]:
                ready[next_row] = self.requests[chunk.slot.request_id]
            next_row += logit_rows
            self.computed_tokens += chunk.token_count
        self._late_masks.start_masks(ready)
        self.model.forward()
        self.steps += 1
        self.slot_steps += len(self.scheduler.running)
        return ready

    def _sample(self, ready: RequestsByRow) -> dict[int, SampledToken]:
        """Return the token chosen from each row. A row that allows no token is left out."""
        start = perf_counter()
        sampling_states = {row: state.sampling_state for row, state in ready.items() if state.tokens_left > 0}
        choices = self._sampler.sample(sampling_states)
        self.sampling_seconds += perf_counter() - start
        self.generated_tokens += len(choices)
        return choices

    def _accept(self, ready: RequestsByRow, choices: dict[int, SampledToken]) -> list[GenerationEvent]:
        """Give each request its token, free those that end with it, and shift the contexts that are now full."""
        events = []
        for row, state in ready.items():
            if event := state.accept(choices.get(row), self.scheduler):
                events.append(event)
        for event in events:
            if event.finish:
                self._free(event.request_id)
        for state in ready.values():
            if state.shift_rules and state.slot.request_id in self.requests:
                self._shift_if_full(state)
        return events

    def _verify_drafts(self, ready: RequestsByRow, drafts: Drafts) -> RequestsByRow:
        """Return the requests whose new token matched their next draft token, by the row of their next logits."""
        verified = {}
        for row, state in ready.items():
            slot = state.slot
            draft = drafts.get(slot)
            if not draft or slot.request_id not in self.requests:
                continue
            draft_token = draft.pop(0)
            if state.newest_token == draft_token:
                self.scheduler.commit([Chunk(slot, slot.sequences[0], 1, is_last=True)])
                verified[row + 1] = state
        self.computed_tokens += len(verified)
        self.accepted_tokens += len(verified)
        return verified

    def _collect_prompt_outputs(self, chunks: list[Chunk]) -> list[GenerationEvent]:
        """Read prompt logprobs and embeddings from this step's rows. It overwrites the logits, so sample first."""
        events = collect_prompt_outputs(self.model, chunks, self._prompt_outputs)
        for request_id, outputs in list(self._prompt_outputs.items()):
            if outputs.is_done:
                self.requests[request_id].embedding = outputs.embedding
                del self._prompt_outputs[request_id]
        return events

    def _shift_if_full(self, state: RequestState) -> None:
        for sequence, rule in state.shift_rules.items():
            if len(sequence.tokens) >= rule.limit_tokens:
                state.drafter.reset_index()
                if move := self.scheduler.shift(state.slot, sequence, rule):
                    self.model.move_kv(move)

    def _free(self, request_id: int) -> None:
        """Forget a request that has ended, and release its pages."""
        state = self.requests.pop(request_id)
        self.scheduler.remove(state.slot)
        self._prompt_outputs.pop(request_id, None)
        if state.constraint:
            state.constraint.cancel()
            self._late_masks.discard(state)
