"""The samplers as their definitions read: one row, the whole vocabulary, and nothing kept between tokens.

Logits are rounded to float32 after each stage that changes them, so that ties are the same ties.
"""

from collections import Counter
from math import log, log2

import numpy as np


def window(history, last_n):
    return history if last_n < 0 else history[max(0, len(history) - last_n) :]


def dry_penalties(settings, history, pieces):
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
    """Each method is a sampler. `xtc_strikes` says whether XTC's coin comes up, for each of its turns."""

    def __init__(self, logits, settings, history, pieces, end_tokens, state=None, xtc_strikes=()):
        self.s, self.history, self.pieces, self.state = settings, history, pieces, state
        self._strikes = iter(xtc_strikes)
        self.z = np.array(logits, np.float64)
        for token, bias in settings.logit_bias:
            self.z[token] += bias
        if settings.ignore_eos:
            self.z[list(end_tokens)] = -np.inf
        order = [name for name in settings.samplers if name != "adaptive_p"]
        if settings.mirostat:
            order = [*(name for name in order if name in ("penalties", "dry")), "plain_temperature", "mirostat"]
        elif "adaptive_p" in settings.samplers:
            order.append("adaptive_p")
        for name in order:
            self.earlier_chances = self.chances
            getattr(self, name)()
            self.z = self.z.astype(np.float32).astype(np.float64)

    @property
    def chances(self):
        weights = np.exp(self.z - self.z.max())
        return weights / weights.sum()

    @property
    def ranked(self):
        return np.argsort(-self.z, kind="stable")[: np.isfinite(self.z).sum()]

    def state_after(self, token):
        if self.s.mirostat:
            return self._mu() - self.s.mirostat_eta * (-log2(self.chances[token]) - self.s.mirostat_tau)
        return self.s.adaptive_decay * self._average() + (1 - self.s.adaptive_decay) * self.earlier_chances[token]

    def _keep(self, count, order=None):
        self.z[(self.ranked if order is None else order)[max(count, 1) :]] = -np.inf

    def _entropy(self):
        p = self.chances[self.chances > 0]
        return -(p * np.log(p)).sum()

    def _mu(self):
        return 2 * self.s.mirostat_tau if self.state is None else self.state

    def _average(self):
        return self.s.adaptive_target if self.state is None else self.state

    def top_k(self):
        if self.s.top_k > 0:
            self._keep(self.s.top_k)

    def penalties(self):
        s, z, recent = self.s, self.z, window(self.history, self.s.repeat_last_n)
        newer = {token for index, token in enumerate(recent) if 2 * index >= len(recent)}
        slope = s.rep_pen_slope if 0 < s.rep_pen_slope <= 1 and s.repeat_penalty > 1 else 1
        for token, count in Counter(recent).items():
            repeat = s.repeat_penalty if token in newer else 1 + (s.repeat_penalty - 1) * slope
            z[token] = np.float32(z[token] / repeat if z[token] > 0 else z[token] * repeat)
            z[token] -= count * s.frequency_penalty + s.presence_penalty

    def dry(self):
        for token, penalty in dry_penalties(self.s, self.history, self.pieces).items():
            self.z[token] -= penalty

    def top_n_sigma(self):
        if self.s.top_n_sigma > 0:
            self.z[self.z < self.z.max() - self.s.top_n_sigma * self.z[self.ranked].std()] = -np.inf

    def top_a(self):
        self._keep(np.isfinite(self.z[self.chances >= self.s.top_a * self.chances.max() ** 2]).sum())

    def tfs_z(self):
        if self.s.tfs_z < 1 and len(self.ranked) > 2:
            bends = np.abs(np.diff(self.chances[self.ranked], 2))
            bends = bends / bends.sum() if bends.sum() > 1e-6 else np.full(len(bends), 1 / len(bends))
            for index, reached in enumerate(bends.cumsum()):
                if reached > self.s.tfs_z and index >= max(self.s.min_keep, 1):
                    self._keep(index)
                    break

    def typ_p(self):
        if self.s.typical_p < 1:
            below = self.z[self.ranked] - self.z.max()
            surprises = np.log(np.exp(below).sum()) - below
            order = self.ranked[np.argsort(np.abs(surprises - self._entropy()), kind="stable")]
            count = np.searchsorted(self.chances[order].cumsum(), self.s.typical_p, side="right") + 1
            self._keep(max(count, self.s.min_keep), order)

    def top_p(self):
        if self.s.top_p < 1:
            self._keep(max(np.searchsorted(self.chances[self.ranked].cumsum(), self.s.top_p) + 1, self.s.min_keep))

    def min_p(self):
        if self.s.min_p > 0:
            self._keep(max((self.z >= self.z.max() + log(self.s.min_p)).sum(), self.s.min_keep))

    def xtc(self):
        if next(self._strikes, False):
            likely = self.ranked[self.chances[self.ranked] >= self.s.xtc_threshold]
            if len(self.ranked) - len(likely) + 1 >= self.s.min_keep:
                self.z[likely[:-1]] = -np.inf

    def plain_temperature(self, temperature=None):
        temperature = self.s.temperature if temperature is None else temperature
        if temperature <= 0:
            self._keep(1)
        else:
            self.z = (self.z / temperature).astype(np.float32).astype(np.float64)

    def temperature(self):
        s = self.s
        if s.dynatemp_range > 0 and len(self.ranked) > 1:
            low, high = max(0, s.temperature - s.dynatemp_range), s.temperature + s.dynatemp_range
            self.plain_temperature(
                low + (high - low) * (self._entropy() / log(len(self.ranked))) ** s.dynatemp_exponent
            )
        else:
            self.plain_temperature()
        if s.smoothing_factor > 0:
            alive, best, factor, curve = self.ranked, self.z.max(), s.smoothing_factor, s.smoothing_curve
            x = self.z[alive] - best
            self.z[alive] = best - factor * (3 - curve) / 2 * x**2 + factor * (curve - 1) / 2 * x**3

    def adaptive_p(self):
        if self.s.adaptive_target >= 0:
            alive, aim = self.ranked, min(max(2 * self.s.adaptive_target - self._average(), 0), 1)
            distances = np.abs(self.chances[alive] - aim) / 0.3
            self.z[alive] = 5 - 10 * distances**2 / (1 + distances)

    def mirostat(self):
        if self.s.mirostat == 2:
            self._keep((self.chances >= 2.0 ** -self._mu()).sum())
        elif len(best := self.z[self.ranked[:100]]) > 1:
            steps = np.log((np.arange(1, len(best)) + 1) / np.arange(1, len(best)))
            exponent = (steps * -np.diff(best)).sum() / (steps**2).sum()
            count = ((exponent - 1) * 2 ** self._mu() / (1 - len(self.z) ** (1 - exponent))) ** (1 / exponent)
            self._keep(int(min(count, len(self.z))))
