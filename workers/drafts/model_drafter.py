"""The drafter that runs a draft model or an MTP head, for as many tokens as pay.

Each step is first planned, for drafts of one length and of the requests' mean acceptance. The best such plan has some
rate, in tokens for a unit of cost, and that is the price of time: a pass, a row or a catch-up is paid for only if it is
expected to bring more tokens than its cost would at that rate. So each draft ends where its model becomes unsure.
"""

from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from treadle.workers.drafts.acceptance import Acceptance
from treadle.workers.drafts.costs import PassCosts, StepCosts, spare_cost
from treadle.workers.drafts.draft_runner import DraftRunner
from treadle.workers.drafts.drafter import MAX_DRAFT_TOKENS, Draft
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.sequences import Slot
from treadle.workers.sampling.draft_sampler import DraftToken, sample_draft_tokens

MIN_SPEEDUP = 1.05  # that a plan must promise, since its costs are only estimates
# An answer is expected to go on for as long again as it has, and at least this long. A catch-up must pay within that.
MIN_EXPECTED_TOKENS = 128


class _Plan(NamedTuple):
    rate: float  # tokens for a unit of cost, over all the streams
    speedup: float  # over a step with no drafts
    gain_tokens: float  # what a stream's draft brings, less the price of its rows and of its share of the passes


@dataclass(slots=True)
class _Stream:
    """What is kept for one request from step to step."""

    acceptance: Acceptance
    drawn: list[DraftToken] = field(default_factory=list)  # in its last draft, with any that was not worth a row
    drawn_position: int = 0  # of the first of those


class ModelDrafter:
    """A `Drafter` that drafts for all its requests together, with one pass for each token of the longest draft."""

    def __init__(self, runner: DraftRunner, cache: KvCacheManager, steps: StepCosts, passes: PassCosts) -> None:
        self._runner = runner
        self._cache = cache
        self._steps = steps
        self.passes = passes
        self._streams: dict[Slot, _Stream] = {}
        self._usual_acceptance = Acceptance()  # of all requests. A new one starts from it

    def may_pay(self, streams: int) -> bool:
        return 2 * streams <= self._steps.max_rows

    def propose(self, drafts: list[Draft], is_overlapped: bool) -> bool:
        able = [draft for draft in drafts if self._can_draft(draft)]
        if not able:
            return False
        for draft in able:
            self._learn_from_last_draft(draft.slot)
        plan = self._plan(able, len(drafts))
        chosen = []
        if plan.speedup >= MIN_SPEEDUP:
            chosen = [draft for draft in able if self._is_worth_it(draft, plan, len(drafts))]
        if not chosen:
            self._forget_a_little(able)
        elif not any(draft.slot.sequences[0].unseen_tokens for draft in chosen):
            self._draft(chosen, drafts, plan.rate)
        return bool(chosen)

    def forget(self, slot: Slot) -> None:
        self._streams.pop(slot, None)
        self._runner.forget(slot)

    def _can_draft(self, draft: Draft) -> bool:
        """An MTP head needs a hidden state, and so a computed token. No draft model sees images."""
        sequence = draft.slot.sequences[0]
        if sequence.images:
            return False
        return draft.max_tokens > 0 and 0 < sequence.computed_tokens < self._runner.model.spec.context_tokens

    def _learn_from_last_draft(self, slot: Slot) -> None:
        """Compare the tokens that were last drawn with those that the request got, up to the first that differs."""
        if slot not in self._streams:
            self._streams[slot] = _Stream(self._usual_acceptance.copy())
        stream = self._streams[slot]
        if not stream.drawn:
            return
        real_tokens = slot.sequences[0].tokens[stream.drawn_position : stream.drawn_position + len(stream.drawn)]
        for drawn, token in zip(stream.drawn, real_tokens, strict=False):
            for acceptance in (stream.acceptance, self._usual_acceptance):
                acceptance.record(drawn.margin, drawn.token == token)
            if drawn.token != token:
                break
        stream.drawn = []

    def _plan(self, able: list[Draft], streams: int) -> _Plan:
        """Find the length of draft that gives the most tokens for their cost, if each of `able` had that length."""
        count = len(able)
        chance = sum(self._streams[draft.slot].acceptance.mean for draft in able) / count
        plain_cost = self._steps.step_cost(streams)
        plain_rate = streams / plain_cost
        pass_cost = self.passes.pass_cost(count)
        best = _Plan(plain_rate, 1, 0)
        accepted_tokens = 0.0
        for length in range(1, max(draft.max_tokens for draft in able) + 1):
            if count * chance**length < best.rate * pass_cost:  # Even with free rows, no longer draft is better.
                break
            accepted_tokens += chance**length
            cost = self._steps.step_cost(streams + count * length) + length * pass_cost
            rate = (streams + count * accepted_tokens) / cost
            if rate > best.rate:
                best = _Plan(rate, rate / plain_rate, accepted_tokens - (cost - plain_cost) * plain_rate / count)
        return best

    def _is_worth_it(self, draft: Draft, plan: _Plan, streams: int) -> bool:
        """Whether a draft from the model beats the one that the request has, and pays for the catch-up."""
        plain_rate = plan.rate / plan.speedup
        if draft.tokens:
            rows_cost = len(draft.tokens) * self._steps.row_cost(streams, len(draft.tokens))
            if draft.expected_tokens - rows_cost * plain_rate >= plan.gain_tokens:
                return False
        if self._streams[draft.slot].acceptance.mean < plan.rate * self._steps.row_cost(streams, streams):
            return False
        expected_tokens = min(draft.tokens_left, max(MIN_EXPECTED_TOKENS, draft.sampling_state.generated_tokens))
        saved_cost = expected_tokens * (1 / plain_rate - 1 / plan.rate)
        return self._runner.missing_rows(draft.slot) * self.passes.catch_up_token_cost <= saved_cost

    def _forget_a_little(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            self._streams[draft.slot].acceptance.forget_a_little()
        self._usual_acceptance.forget_a_little()
        self._steps.forget_a_little()
        self.passes.forget_a_little()

    def _draft(self, chosen: list[Draft], drafts: list[Draft], rate: float) -> None:
        """Draft for `chosen`, a token in each pass. `drafts` has all of the step's, and `rate` is the price of time."""
        by_slot = {draft.slot: draft for draft in chosen}
        started_at = perf_counter()
        growing = [by_slot[slot] for slot in self._runner.catch_up(list(by_slot))]
        is_timed = self._runner.model.batch.rows.count <= len(growing) * (MAX_DRAFT_TOKENS + 1)
        for draft in growing:
            draft.tokens = []
            self._streams[draft.slot].drawn_position = len(draft.slot.sequences[0].tokens)
        chances = dict.fromkeys(by_slot, 1.0)  # that all of each draft so far is right
        plain_cost = self._steps.step_cost(len(drafts))
        passes_cost = 0.0
        while growing:
            sampled = self._sample(growing)
            if is_timed:
                self.passes.record(len(growing), perf_counter() - started_at)
            started_at, is_timed = perf_counter(), True
            passes_cost += self.passes.pass_cost(len(growing))
            rows = len(drafts) + sum(len(draft.tokens) for draft in drafts)
            row_price = rate * self._steps.row_cost(rows, len(growing))
            for draft, drawn in zip(growing, sampled, strict=True):
                chances[draft.slot] = self._append(draft, drawn, chances[draft.slot], row_price)

            rows = len(drafts) + sum(len(draft.tokens) for draft in drafts)
            growing = self._worth_another_pass(growing, chances, rows, rate)
            added_cost = passes_cost + self._steps.step_cost(rows) - plain_cost
            if not growing or added_cost > spare_cost(plain_cost, min(len(draft.tokens) for draft in drafts)):
                return
            self._runner.extend({draft.slot: draft.tokens[-1] for draft in growing})

    def _sample(self, growing: list[Draft]) -> list[DraftToken]:
        model = self._runner.model
        states = [draft.sampling_state for draft in growing]
        return sample_draft_tokens(model.backend, model.logits, states, ahead_tokens=len(growing[0].tokens))

    def _append(self, draft: Draft, drawn: DraftToken, chance: float, row_price: float) -> float:
        """Add a token to a draft if it is worth a row. Return the draft's new chance, or 0 if the draft has ended."""
        stream = self._streams[draft.slot]
        stream.drawn.append(drawn)
        chance *= stream.acceptance.chance(drawn.margin)
        if drawn.token < 0 or chance < row_price:
            return 0
        if self._cache.reserve_draft(draft.slot, len(draft.tokens) + 1) <= len(draft.tokens):
            return 0
        draft.tokens.append(drawn.token)
        return chance if len(draft.tokens) < draft.max_tokens else 0

    def _worth_another_pass(
        self, growing: list[Draft], chances: dict[Slot, float], rows: int, rate: float
    ) -> list[Draft]:
        """Return the drafts whose next token should be worth its row, if together they would pay for the pass."""
        row_price = rate * self._steps.row_cost(rows, len(growing))
        gains = [chances[draft.slot] * self._streams[draft.slot].acceptance.mean - row_price for draft in growing]
        gaining = [draft for draft, gain in zip(growing, gains, strict=True) if gain > 0]
        total_gain = sum(gain for gain in gains if gain > 0)
        return gaining if total_gain > rate * self.passes.pass_cost(len(gaining)) else []
