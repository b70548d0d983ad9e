"""Lays a request's sampling overrides over the defaults, to give the `SamplingParams` that a worker takes."""

import logging
import secrets
from dataclasses import replace

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import MAX_NUMBER
from treadle.daemon.fields.logit_bias import BAN, MAX_BIASES, TokenBias
from treadle.daemon.fields.sampling import RANDOM_SEED, SamplingOverrides
from treadle.daemon.preprocessing.token_lists import control_ids, unknown_token_error
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.chain import describe_order, full_vocabulary_stage
from treadle.workers.sampling.stages import SAMPLERS
from treadle.workers.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_PHRASES_CHARACTERS = 1 << 17
RANDOM_SEED_BITS = 48  # few enough to come back intact from a JavaScript client


def apply_overrides(defaults: SamplingParams, overrides: SamplingOverrides, tokenizer: Tokenizer) -> SamplingParams:
    """`defaults` with the overrides in place. A bias replaces the default one for its own token only."""
    params = dict(overrides.params)
    if overrides.more_banned_strings:
        banned_strings = params.get("banned_strings", defaults.banned_strings)
        params["banned_strings"] = (*banned_strings, *overrides.more_banned_strings)
    new_banned_strings = params.get("banned_strings", ())
    if sum(map(len, new_banned_strings)) > MAX_PHRASES_CHARACTERS:
        raise FieldError("banned_strings", f"may hold at most {MAX_PHRASES_CHARACTERS} characters in all")

    biases = dict(defaults.logit_bias)
    biases |= _biases_by_token("logit_bias", overrides.logit_bias, tokenizer)
    biases |= _biases_by_token("custom_token_bans", overrides.token_bans, tokenizer)
    biases |= dict.fromkeys(control_ids(new_banned_strings, tokenizer).values(), BAN)
    sampling = replace(defaults, **params, logit_bias=tuple(biases.items()))

    banned = {token for token, bias in biases.items() if bias == BAN}
    if sampling.ignore_eos:
        banned.update(tokenizer.vocabulary.end_token_ids)
    if len(banned) == tokenizer.vocabulary.size:
        raise FieldError("logit_bias", "bans every token")
    return sampling


def without_default_top_k(sampling: SamplingParams) -> SamplingParams:
    """Switch off the built-in default top-k if top-n-sigma is on, since that measures the whole vocabulary."""
    uses_top_n_sigma = sampling.top_n_sigma > 0 and "top_n_sigma" in sampling.samplers
    return replace(sampling, top_k=0) if uses_top_n_sigma else sampling


def with_seed(sampling: SamplingParams) -> SamplingParams:
    """The parameters with a definite seed. The daemon chooses it, so that another worker can take the request over."""
    return replace(sampling, seed=secrets.randbits(RANDOM_SEED_BITS)) if sampling.seed == RANDOM_SEED else sampling


def _biases_by_token(field: str, biases: tuple[TokenBias, ...], tokenizer: Tokenizer) -> dict[int, float]:
    """The sum of the biases of each token that is named, by its id or within a text."""
    sums: dict[int, float] = {}
    for target, bias in biases:
        tokens = (
            [target] if isinstance(target, int) else tokenizer.encode(target, add_special=False, parse_special=True)
        )
        for token in tokens:
            if not 0 <= token < tokenizer.vocabulary.size:
                raise unknown_token_error(field, token, tokenizer.vocabulary)
            sums[token] = sums.get(token, 0.0) + bias
    if len(sums) > MAX_BIASES:
        raise FieldError(field, f"may name at most {MAX_BIASES} tokens")
    return {token: bias if bias == BAN else max(-MAX_NUMBER, min(bias, MAX_NUMBER)) for token, bias in sums.items()}


class SlowOrderLog:
    """Tells the operator that an order of samplers runs over the full vocabulary, once for each stage that does."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._logged_stages: set[str] = set()

    def check(self, sampling: SamplingParams) -> None:
        stage = full_vocabulary_stage(sampling, self._vocab_size)
        if stage and stage not in self._logged_stages:
            self._logged_stages.add(stage)
            log.info(
                "%s needs whole rows of logits in the order %s: a top-k of up to 1024, or min-p, before it is cheaper",
                SAMPLERS[stage].label,
                describe_order(sampling),
            )
