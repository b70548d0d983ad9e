"""The oracle for the sampler: each stage as its definition reads, on one row's full vocabulary.

Nothing is kept between tokens. Logits are rounded to float32 after each stage, so that ties are the same ties.
"""

from collections import Counter
from math import log, log2

import numpy as np


def window(history, last_n):
    """The last `last_n` tokens, or all of them for -1."""
    return history if last_n < 0 else history[max(0, len(history) - last_n) :]


def dry_penalties(settings, history, pieces):
    """What DRY subtracts from the next logits, by token."""
    if not settings.dry_multiplier or settings.dry_base < 1:
        return {}
    breakers = [text.encode() for text in settings.dry_sequence_breakers]
    text, unbroken = b"", 0
    for token in history:
        starts = range(len(text) + 1, len(text) + len(pieces[token]) + 1)
        text += pieces[token]
        unbroken = 0 if any(text[:end].endswith(breaker) for end in starts for breaker in breakers) else unbroken + 1
    tokens, longest = window(history, settings.dry_penalty_last_n), {}
    for end in range(len(tokens) - 1):
        length = 0
        while length <= end and length < unbroken and tokens[end - length] == tokens[-1 - length]:
            length += 1
        longest[tokens[end + 1]] = max(length, longest.get(tokens[end + 1], 0))
    return {
        token: settings.dry_multiplier * settings.dry_base ** (length - settings.dry_allowed_length)
        for token, length in longest.items()
        if length >= settings.dry_allowed_length and not any(breaker in pieces[token] for breaker in breakers)
    }


class PlainChain:
    """Runs a chain on one row as it is constructed. Each sampler is the method of its name.

    `xtc_firings` says whether XTC acts, for each time that the order names it.
    """

    def __init__(self, logits, settings, history, pieces, end_tokens, state=None, xtc_firings=()):
        self.settings = settings
        self.history = history
        self.pieces = pieces
        self.state = state
        self._firings = iter(xtc_firings)
        self.logits = np.array(logits, np.float64)
        for token, bias in settings.logit_bias:
            self.logits[token] += bias
        if settings.ignore_eos:
            self.logits[list(end_tokens)] = -np.inf
        order = [name for name in settings.samplers if name != "adaptive_p"]
        if settings.mirostat:
            order = [*(name for name in order if name in ("penalties", "dry")), "plain_temperature", "mirostat"]
        elif "adaptive_p" in settings.samplers:
            order.append("adaptive_p")
        for name in order:
            self.earlier_probabilities = self.probabilities
            getattr(self, name)()
            self.logits = self.logits.astype(np.float32).astype(np.float64)

    @property
    def probabilities(self):
        weights = np.exp(self.logits - self.logits.max())
        return weights / weights.sum()

    @property
    def ranked(self):
        return np.argsort(-self.logits, kind="stable")[: np.isfinite(self.logits).sum()]

    def state_after(self, token):
        if self.settings.mirostat:
            return self._mu() - self.settings.mirostat_eta * (
                -log2(self.probabilities[token]) - self.settings.mirostat_tau
            )
        return (
            self.settings.adaptive_decay * self._average()
            + (1 - self.settings.adaptive_decay) * self.earlier_probabilities[token]
        )

    def _keep(self, count, order=None):
        self.logits[(self.ranked if order is None else order)[max(count, 1) :]] = -np.inf

    def _entropy(self):
        p = self.probabilities[self.probabilities > 0]
        return -(p * np.log(p)).sum()

    def _mu(self):
        return 2 * self.settings.mirostat_tau if self.state is None else self.state

    def _average(self):
        return self.settings.adaptive_target if self.state is None else self.state

    def top_k(self):
        if self.settings.top_k > 0:
            self._keep(self.settings.top_k)

    def penalties(self):
        settings = self.settings
        logits = self.logits
        recent = window(self.history, settings.repeat_last_n)
        newer = {token for index, token in enumerate(recent) if 2 * index >= len(recent)}
        slope = settings.rep_pen_slope if 0 < settings.rep_pen_slope <= 1 and settings.repeat_penalty > 1 else 1
        for token, count in Counter(recent).items():
            repeat = settings.repeat_penalty if token in newer else 1 + (settings.repeat_penalty - 1) * slope
            logits[token] = np.float32(logits[token] / repeat if logits[token] > 0 else logits[token] * repeat)
            logits[token] -= count * settings.frequency_penalty + settings.presence_penalty

    def dry(self):
        for token, penalty in dry_penalties(self.settings, self.history, self.pieces).items():
            self.logits[token] -= penalty

    def top_n_sigma(self):
        if self.settings.top_n_sigma > 0:
            self.logits[
                self.logits < self.logits.max() - self.settings.top_n_sigma * self.logits[self.ranked].std()
            ] = -np.inf

    def top_a(self):
        self._keep(
            np.isfinite(self.logits[self.probabilities >= self.settings.top_a * self.probabilities.max() ** 2]).sum()
        )

    def tfs_z(self):
        if self.settings.tfs_z < 1 and len(self.ranked) > 2:
            curvatures = np.abs(np.diff(self.probabilities[self.ranked], 2))
            curvatures = (
                curvatures / curvatures.sum()
                if curvatures.sum() > 1e-6
                else np.full(len(curvatures), 1 / len(curvatures))
            )
            for index, reached in enumerate(curvatures.cumsum()):
                if reached > self.settings.tfs_z and index >= max(self.settings.min_keep, 1):
                    self._keep(index)
                    break

    def typ_p(self):
        if self.settings.typical_p < 1:
            below = self.logits[self.ranked] - self.logits.max()
            surprises = np.log(np.exp(below).sum()) - below
            order = self.ranked[np.argsort(np.abs(surprises - self._entropy()), kind="stable")]
            count = np.searchsorted(self.probabilities[order].cumsum(), self.settings.typical_p, side="right") + 1
            self._keep(max(count, self.settings.min_keep), order)

    def top_p(self):
        if self.settings.top_p < 1:
            self._keep(
                max(
                    np.searchsorted(self.probabilities[self.ranked].cumsum(), self.settings.top_p) + 1,
                    self.settings.min_keep,
                )
            )

    def min_p(self):
        if self.settings.min_p > 0:
            self._keep(max((self.logits >= self.logits.max() + log(self.settings.min_p)).sum(), self.settings.min_keep))

    def xtc(self):
        if next(self._firings, False):
            likely = self.ranked[self.probabilities[self.ranked] >= self.settings.xtc_threshold]
            if len(self.ranked) - len(likely) + 1 >= self.settings.min_keep:
                self.logits[likely[:-1]] = -np.inf

    def plain_temperature(self, temperature=None):
        temperature = self.settings.temperature if temperature is None else temperature
        if temperature <= 0:
            self._keep(1)
        else:
            self.logits = (self.logits / temperature).astype(np.float32).astype(np.float64)

    def temperature(self):
        settings = self.settings
        if settings.dynatemp_range > 0 and len(self.ranked) > 1:
            low, high = (
                max(0, settings.temperature - settings.dynatemp_range),
                settings.temperature + settings.dynatemp_range,
            )
            self.plain_temperature(
                low + (high - low) * (self._entropy() / log(len(self.ranked))) ** settings.dynatemp_exponent
            )
        else:
            self.plain_temperature()
        if settings.smoothing_factor > 0:
            alive, best, factor, curve = (
                self.ranked,
                self.logits.max(),
                settings.smoothing_factor,
                settings.smoothing_curve,
            )
            x = self.logits[alive] - best
            self.logits[alive] = best - factor * (3 - curve) / 2 * x**2 + factor * (curve - 1) / 2 * x**3

    def adaptive_p(self):
        if self.settings.adaptive_target >= 0:
            alive, aim = self.ranked, min(max(2 * self.settings.adaptive_target - self._average(), 0), 1)
            distances = np.abs(self.probabilities[alive] - aim) / 0.3
            self.logits[alive] = 5 - 10 * distances**2 / (1 + distances)

    def mirostat(self):
        if self.settings.mirostat == 2:
            self._keep((self.probabilities >= 2.0 ** -self._mu()).sum())
        elif len(best := self.logits[self.ranked[:100]]) > 1:
            steps = np.log((np.arange(1, len(best)) + 1) / np.arange(1, len(best)))
            exponent = (steps * -np.diff(best)).sum() / (steps**2).sum()
            count = ((exponent - 1) * 2 ** self._mu() / (1 - len(self.logits) ** (1 - exponent))) ** (1 / exponent)
            self._keep(int(min(count, len(self.logits))))
