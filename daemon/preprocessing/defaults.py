"""Lays the operator's defaults for requests over those that the model's file recommends."""

from dataclasses import replace

from treadle.daemon.fields.logit_bias import TokenBias
from treadle.daemon.fields.sampler_order import read_sampler_names, unknown_samplers
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.settings.request_defaults import RequestDefaults
from treadle.workers.files.gguf.sampling_defaults import SAMPLER_ORDER_KEY
from treadle.workers.protocol.errors import ModelError


def with_model_defaults(flags: RequestDefaults, model: ServedModel) -> RequestDefaults:
    """`flags`, and the file's recommendation for whatever they leave open. Biases are replaced token by token."""
    _check_pooling(flags, model)
    params = dict(model.sampling_defaults)
    max_tokens = params.pop("max_tokens", None)
    biased_by_flags = {bias.target for bias in flags.sampling.logit_bias}
    biases = [TokenBias(token, bias) for token, bias in params.pop("logit_bias", ()) if token not in biased_by_flags]
    if "samplers" in params and "samplers" not in flags.sampling.params:
        params["samplers"] = _sampler_order(model, params["samplers"])
    params.update(flags.sampling.params)

    sampling = replace(flags.sampling, params=params, logit_bias=(*biases, *flags.sampling.logit_bias))
    return replace(flags, sampling=sampling, max_tokens=max_tokens if flags.max_tokens is None else flags.max_tokens)


def _check_pooling(flags: RequestDefaults, model: ServedModel) -> None:
    if flags.pooling == "rank" and not model.rerank_format:
        raise ModelError(f"{model.path}: --reranking needs a cross-encoder with its rank head, or Qwen3-Reranker")
    if flags.pooling == "cls" and not model.spec.is_encoder:
        raise ModelError(f"{model.path}: --pooling cls needs an encoder, since a decoder's first token sees no other")


def _sampler_order(model: ServedModel, sequence: str) -> tuple[str, ...]:
    try:
        if unknown := unknown_samplers(sequence):
            raise ValueError(f"names the unknown sampler {unknown[0]!r}")
        return read_sampler_names(sequence)
    except ValueError as error:
        raise ModelError(f"{model.path}: {SAMPLER_ORDER_KEY} {error}: give --samplers in its place") from None
