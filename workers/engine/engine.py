"""One step: schedule, forward, sample, commit."""

from time import perf_counter

from treadle.workers.engine.prompt_outputs import PromptOutputs, read_prompts
from treadle.workers.engine.request_state import RequestState
from treadle.workers.engine.scheduler import Chunk, Scheduler
from treadle.workers.engine.sequences import Slot
from treadle.workers.engine.speculation import MAX_DRAFT_TOKENS, least_chance, shorten
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import Choice, Constraint
from treadle.workers.text.vocabulary import Vocabulary

Drafts = dict[Slot, list[int]]
Ready = dict[int, RequestState]  # by their row of the logits


class Engine:
    """Runs requests on one model. It has no thread and no I/O of its own."""

    def __init__(
        self,
        model: Transformer,
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        request_tokens: int,
        free_rows: float = 0,
    ) -> None:
        """Reading the weights takes as long as `free_rows` more rows would. With none, it does not speculate."""
        self.model, self.scheduler = model, scheduler
        self.generations: dict[int, RequestState] = {}
        self.computed_tokens = self.generated_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.steps = self.slot_steps = 0
        self.sampling_seconds = 0.0  # On a GPU this includes the wait for the forward pass.
        self.vocabulary, self._request_tokens = vocabulary, request_tokens
        self._free_rows = free_rows
        self._readings: dict[int, PromptOutputs] = {}
        self._sampler = Sampler(model.backend, model.logits)

    def submit(self, request: EngineRequest, constraint: Constraint | None = None) -> None:
        """Raises ValueError for what the door should have refused, which would take the kernels out of bounds."""
        limits = request.sequence_limits(self._request_tokens, self.scheduler.pool.total)
        room = request.max_new_tokens(limits)
        if not request.prompt or room < (len(request.resume_tokens) if request.keep_tokens is None else 1):
            raise ValueError(f"the prompt is empty, or does not fit a context of {self._request_tokens} tokens")
        biased = (token for token, _ in request.sampling.logit_bias)
        named = (*request.prompt, *request.negative_prompt, *request.resume_tokens, *biased)
        if min(named) < 0 or max(named) >= self.vocabulary.size:
            raise ValueError(f"token ids are from 0 to {self.vocabulary.size - 1}")
        generation = RequestState(request, self.vocabulary, limits, constraint)
        self.generations[request.id] = generation
        if (request.pooling or request.scores_prompt or request.reports_progress) and not request.resume_tokens:
            self._readings[request.id] = PromptOutputs(request, generation.slot, self.model)
        self.scheduler.add(generation.slot)

    def cancel(self, request_id: int) -> list[GenerationEvent]:
        generation = self.generations.get(request_id)
        return self._free_ended([generation.end("cancelled")] if generation else [])

    def step(self) -> list[GenerationEvent]:
        chunks = self.scheduler.schedule()
        drafts = self._draft(chunks)
        ready = self._forward(chunks, drafts)
        self.scheduler.commit(chunks)
        choices = self._sample(ready)
        events = self._read(chunks) if self._readings else []
        events += self._accept(ready, choices)
        while drafts and (ready := self._confirm(ready, drafts)):
            events += self._accept(ready, self._sample(ready))
        for slot in drafts:
            self.scheduler.trim(slot)
        return events

    def _draft(self, chunks: list[Chunk]) -> Drafts:
        """Only a step of a few streams and no prompt has rows to spare."""
        if not self._free_rows or (least := least_chance(len(chunks), self._free_rows)) >= 1:
            return {}
        if self._readings or not all(chunk.count == 1 and chunk.is_last for chunk in chunks):
            return {}
        drafts, most = {}, min(MAX_DRAFT_TOKENS, self.model.batch.outputs.capacity // max(1, len(chunks)) - 1)
        guesses = [self.generations[chunk.slot.request_id].draft(most, least) for chunk in chunks]
        shorten(guesses, self._free_rows)
        for chunk, draft in zip(chunks, guesses, strict=True):
            if draft and self.scheduler.reserve(chunk.sequence, len(draft)):
                drafts[chunk.slot] = draft
                self.drafted_tokens += len(draft)
        return drafts

    def _forward(self, chunks: list[Chunk], drafts: Drafts) -> Ready:
        batch, ready, outputs = self.model.batch, {}, 0
        batch.clear()
        for chunk in chunks:
            sequence, start, draft = chunk.sequence, chunk.sequence.computed, drafts.get(chunk.slot, [])
            tokens = sequence.tokens[start : start + chunk.count] + draft
            batch.add(tokens, start, sequence.pages, outputs=chunk.is_last + len(draft))
            if chunk.is_last and sequence is chunk.slot.sequences[0]:
                ready[outputs] = self.generations[chunk.slot.request_id]
            outputs += chunk.is_last + len(draft)
            self.computed_tokens += chunk.count
        self.model.forward()
        self.steps, self.slot_steps = self.steps + 1, self.slot_steps + len(self.scheduler.running)
        return ready

    def _sample(self, ready: Ready) -> dict[int, Choice]:
        start = perf_counter()
        choices = self._sampler.sample({index: each.row for index, each in ready.items() if each.tokens_left > 0})
        self.sampling_seconds += perf_counter() - start
        self.generated_tokens += len(choices)
        return choices

    def _accept(self, ready: Ready, choices: dict[int, Choice]) -> list[GenerationEvent]:
        events = (generation.accept(choices.get(index), self.scheduler) for index, generation in ready.items())
        reported = self._free_ended([event for event in events if event])
        for generation in ready.values():
            if generation.shifts and generation.slot.request_id in self.generations:
                self._shift(generation)
        return reported

    def _confirm(self, ready: Ready, drafts: Drafts) -> Ready:
        """Those whose new token was the next of their draft, and whose next logits are therefore there already."""
        confirmed = {}
        for index, generation in ready.items():
            slot, draft = generation.slot, drafts.get(generation.slot)
            if draft and slot.request_id in self.generations and generation.newest_token == draft.pop(0):
                self.scheduler.commit([Chunk(slot, slot.sequences[0], 1, True)])
                confirmed[index + 1] = generation
        self.computed_tokens += len(confirmed)
        self.accepted_tokens += len(confirmed)
        return confirmed

    def _read(self, chunks: list[Chunk]) -> list[GenerationEvent]:
        events = read_prompts(self.model, chunks, self._readings)
        for request_id in [id for id, reading in self._readings.items() if reading.is_done]:
            self.generations[request_id].embedding = self._readings.pop(request_id).embedding
        return events

    def _shift(self, generation: RequestState) -> None:
        for sequence, shift in generation.shifts.items():
            if len(sequence.tokens) >= shift.limit:
                generation.drafter.forget()
                if move := self.scheduler.shift(generation.slot, sequence, shift):
                    self.model.move(move)

    def _free_ended(self, events: list[GenerationEvent]) -> list[GenerationEvent]:
        for event in events:
            if event.finish:
                self.scheduler.remove(self.generations.pop(event.request_id).slot)
                self._readings.pop(event.request_id, None)
        return events
