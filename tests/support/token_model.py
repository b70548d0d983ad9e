"""A model with no weights, whose cache holds the tokens themselves. It runs the real engine in a moment.

Each row reads its whole context back through each group's page table, and its recurrent state is a hash of the tokens.
If those disagree, the cache has served it something wrong. With `overlaps` it acts as a GPU whose work runs as late as
it can: only when the host waits for it.
"""

from collections import deque
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from zlib import crc32

import numpy as np

from treadle.kernels.batch import NO_SLOT, PAGE_TOKENS, ForwardBatch, pages_for
from treadle.kernels.device_sampling import STEPS_IN_FLIGHT
from treadle.kernels.reference import ReferenceBackend
from treadle.workers.drafts.costs import StepCosts
from treadle.workers.drafts.ngrams import NgramDrafter
from treadle.workers.engine.engine import Engine
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.speculation import Speculator
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary([b"", *(bytes([letter]) for letter in b"abcdefg")], eos_id=0, end_token_ids=frozenset({0}))
_NOISE = np.random.default_rng(0).random((4096, VOCABULARY.size), np.float32)
_NOISE[:, 0] -= 0.35  # so that an answer seldom ends


class TokenModel(ReferenceBackend):
    """A `Transformer`, its backend, and a `DeviceSampler` that can only be greedy."""

    stage_count = 1

    def __init__(self, batch, pages, windows, state_slots, overlaps):
        self.batch = batch
        self.backend = self
        self.lora = None
        self.segments = [self]
        self.logits = self.buffer(batch.outputs, VOCABULARY.size)
        self._windows = [0, *(window for window, _ in windows)]
        self._cells = [np.full((count, PAGE_TOKENS), -1, np.int32) for count in (pages, *(n for _, n in windows))]
        self._states = [None] * state_slots
        self._overlaps = overlaps
        self._queue = deque()
        self._sampled = np.zeros((STEPS_IN_FLIGHT, batch.outputs.capacity), np.int32)
        self._kept_logits = [self.buffer(batch.outputs, VOCABULARY.size) for _ in range(STEPS_IN_FLIGHT)]
        self._launches = 0

    def keep_rows(self, rows):
        pass

    def finish_forward(self, later_steps):
        pass

    def catch_up(self, steps):
        pass

    def forward(self, images=()):
        batch = self.batch
        sequences = batch.sequences.count
        names = "tokens", "positions", "query_starts", "source_slots", "target_slots", "page_tables"
        inputs = SimpleNamespace(**{name: getattr(batch, name).copy() for name in names})
        self._enqueue(partial(self._forward, inputs, sequences, batch.output_rows[: batch.outputs.count].tolist()))

    def move_kv(self, move):
        self._enqueue(partial(self._move, deepcopy(move)))

    def open_sampler(self, batch, logits):
        return self if self._overlaps else None

    @property
    def spare_logits(self):
        return self._kept_logits[self._launches % STEPS_IN_FLIGHT]

    def beside_steps(self):
        return nullcontext()

    def prepare(self, chain):
        assert (chain.top_k, chain.stages, chain.penalises_first) == (1, (), False)
        return np.array([chain.biases.get(token, 0) for token in range(VOCABULARY.size)], np.float32).tobytes()

    def launch(self, draws, kept_rows):
        kept = self.spare_logits
        turn = self._launches % STEPS_IN_FLIGHT
        self._launches += 1
        tokens = []

        def sample():
            kept.data[kept_rows] = self.logits.data[kept_rows]
            for row, biases, _, _ in draws:
                self._sampled[turn, row] = (self.logits.data[row] + np.frombuffer(biases, np.float32)).argmax()
            tokens.extend(self._sampled[turn].tolist())

        def wait():
            while not tokens:
                self._queue.popleft()()
            return tokens

        self._enqueue(sample)
        return SimpleNamespace(logits=kept, first_reference=-1 - turn * self._sampled.shape[1], wait=wait)

    def _enqueue(self, work):
        if self._overlaps:
            self._queue.append(work)
        else:
            work()

    def _forward(self, inputs, sequences, output_rows):
        targets = [slot for slot in inputs.target_slots[: inputs.query_starts[sequences]].tolist() if slot != NO_SLOT]
        assert len(set(targets)) == len(targets)
        for index in range(sequences):
            rows = range(*inputs.query_starts[index : index + 2])
            start = int(inputs.positions[rows.start])
            tokens = [token if token >= 0 else self._sampled.flat[-1 - token] for token in inputs.tokens[rows]]
            context = self._attend(inputs.page_tables[:, index], start, tokens)
            source = inputs.source_slots[index]
            assert source not in set(targets) - set(inputs.target_slots[rows].tolist())
            state = crc32(context[:start])
            assert not self._states or state == (0 if source == NO_SLOT else self._states[source])
            for position, row in enumerate(rows, start):
                state = crc32(context[position : position + 1], state)
                if inputs.target_slots[row] != NO_SLOT:
                    self._states[inputs.target_slots[row]] = state
                if row in output_rows:  # The last token mostly decides, so that drafts are often right.
                    logits = _NOISE[context[position]] + 0.6 * _NOISE[state % len(_NOISE)]
                    self.logits.data[output_rows.index(row)] = logits

    def _attend(self, tables, start, tokens):
        """Store a sequence's new tokens in every group, and return its whole context."""
        end = start + len(tokens)
        pages, offsets = np.divmod(np.arange(end), PAGE_TOKENS)
        for cells, table in zip(self._cells, tables, strict=True):
            cells[table[pages[start:]], offsets[start:]] = tokens
        context = self._cells[0][tables[0][pages], offsets]
        for window, cells, table in zip(self._windows[1:], self._cells[1:], tables[1:], strict=True):
            seen = slice(max(0, start - window + 1), end)
            assert (cells[table[pages[seen]], offsets[seen]] == context[seen]).all()
        return context

    def _move(self, move):
        cells = self._cells[move.group]
        for target, source in enumerate(move.source_positions, move.first_target_position):
            token = cells[move.source_pages[source // PAGE_TOKENS], source % PAGE_TOKENS]
            cells[move.target_pages[target // PAGE_TOKENS], target % PAGE_TOKENS] = token


def token_engine(
    pages, windows=(), state_slots=0, *, slots=4, request_tokens=256, batch_tokens=64, overlaps=False, speculation=0
):
    """An engine on a `TokenModel`. The first three arguments are those of `KvCacheManager`."""
    sequences = max(16, 2 * slots)
    batch = ForwardBatch(batch_tokens + sequences, sequences, pages_for(request_tokens), sequences, 1 + len(windows))
    scheduler = Scheduler(KvCacheManager(pages, windows, state_slots), slots, batch_tokens, batch_tokens)
    model = TokenModel(batch, pages, windows, state_slots, overlaps)
    costs = StepCosts(speculation, sequences)
    speculator = Speculator([NgramDrafter(costs)] if speculation else [], scheduler.cache, costs)
    return Engine(model, VOCABULARY, scheduler, request_tokens, speculator)
