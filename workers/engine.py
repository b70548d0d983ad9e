"""One step: schedule, forward, sample, commit."""

from treadle.workers.generation import Generation
from treadle.workers.model.transformer import Transformer
from treadle.workers.protocol import Event, Request
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.scheduler import Scheduler
from treadle.workers.text.vocabulary import Vocabulary

_NOTHING_TO_CHOOSE = "no token can be chosen: all are banned, or the model's logits are not finite"


class Engine:
    """Runs requests on one model. It has no thread and no I/O of its own."""

    def __init__(self, model: Transformer, vocabulary: Vocabulary, scheduler: Scheduler, request_tokens: int) -> None:
        self.model, self.scheduler = model, scheduler
        self.generations: dict[int, Generation] = {}
        self.computed_tokens = self.generated_tokens = 0
        self._vocabulary, self._request_tokens = vocabulary, request_tokens
        self._sampler = Sampler(model.backend, model.logits)

    def submit(self, request: Request) -> None:
        """Raises ValueError for what the door should have refused, which would take the kernels out of bounds."""
        tokens = (*request.prompt, *request.resume)
        if not request.prompt or len(tokens) > self._request_tokens:
            raise ValueError(f"a prompt has from 1 to {self._request_tokens} tokens, not {len(tokens)}")
        named = (*tokens, *(token for token, _ in request.sampling.logit_bias))
        if min(named) < 0 or max(named) >= self._vocabulary.size:
            raise ValueError(f"token ids are from 0 to {self._vocabulary.size - 1}")
        generation = self.generations[request.id] = Generation(request, self._vocabulary, self._request_tokens)
        self.scheduler.add(generation.slot)

    def cancel(self, request_id: int) -> list[Event]:
        generation = self.generations.get(request_id)
        return self._free_ended([generation.end("cancelled")] if generation else [])

    def step(self) -> list[Event]:
        chunks, batch = self.scheduler.schedule(), self.model.batch
        batch.clear()
        for chunk in chunks:
            sequence, start = chunk.sequence, chunk.sequence.computed
            batch.add(sequence.tokens[start : start + chunk.count], start, sequence.pages, outputs=chunk.is_last)
        self.model.forward()
        self.scheduler.commit(chunks)

        ready = [self.generations[chunk.slot.request_id] for chunk in chunks if chunk.is_last]
        choices = self._sampler.sample({index: each.row for index, each in enumerate(ready) if each.tokens_left > 0})
        self.computed_tokens += batch.rows.count
        self.generated_tokens += len(choices)
        events = []
        for index, generation in enumerate(ready):
            if index in choices:
                events.append(generation.accept(choices[index]))
            elif generation.tokens_left > 0:
                events.append(generation.end("error", _NOTHING_TO_CHOOSE))
            else:
                events.append(generation.end("length"))
        return self._free_ended(events)

    def _free_ended(self, events: list[Event]) -> list[Event]:
        for event in events:
            if event.ending:
                self.scheduler.remove(self.generations.pop(event.request_id).slot)
        return events
