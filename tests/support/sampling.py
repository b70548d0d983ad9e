"""The samplers as their definitions read: one row, the whole vocabulary, and nothing kept between tokens."""

from collections import Counter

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


def distribution(logits, settings, history, pieces, end_tokens):
    """Each token's chance of being drawn."""
    z = np.array(logits, np.float64)

    def ranked():
        return np.argsort(-z, kind="stable")

    def softmax(values):
        weights = np.exp(values - values.max())
        return weights / weights.sum()

    for token, bias in settings.logit_bias:
        z[token] += bias
    if settings.ignore_eos:
        z[list(end_tokens)] = -np.inf
    if settings.top_k > 0:
        z[ranked()[settings.top_k :]] = -np.inf
    for token, count in Counter(window(history, settings.repeat_last_n)).items():
        z[token] = z[token] / settings.repeat_penalty if z[token] > 0 else z[token] * settings.repeat_penalty
        z[token] -= count * settings.frequency_penalty + settings.presence_penalty
    for token, penalty in dry_penalties(settings, history, pieces).items():
        z[token] -= penalty
    if settings.top_p < 1:
        z[ranked()[np.searchsorted(softmax(z)[ranked()].cumsum(), settings.top_p) + 1 :]] = -np.inf
    if settings.min_p > 0:
        z[z < z.max() + np.log(settings.min_p)] = -np.inf
    if settings.temperature <= 0:
        return (np.arange(len(z)) == z.argmax()).astype(float)
    return softmax(z / settings.temperature)
