"""The server's defaults for requests: its flags, laid over what the model's file recommends."""

from treadle.daemon.fields.model import BadValueError
from treadle.daemon.fields.sampler_order import SPELLINGS, names, spelt_out
from treadle.daemon.http.body import Json
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.files.gguf.sampling_defaults import SEQUENCE
from treadle.workers.protocol.errors import ModelError


def request_defaults(model: ServedModel, flags: Json) -> Json:
    """Both `flags` and the result go by the names of the request fields."""
    recommended = model.sampling_defaults
    defaults = recommended | flags
    if "samplers" in recommended and "samplers" not in flags:
        defaults["samplers"] = _sampler_order(model, recommended["samplers"])
    if "logit_bias" in recommended and "logit_bias" in flags:  # A flag replaces the file's bias token by token.
        biased = {target for target, _ in flags["logit_bias"]}
        kept = [(id, bias) for id, bias in recommended["logit_bias"] if id not in biased]
        defaults["logit_bias"] = [*kept, *flags["logit_bias"]]
    return defaults


def _sampler_order(model: ServedModel, sequence: str) -> tuple[str, ...]:
    try:
        unknown = [name for name in spelt_out(sequence) if name not in SPELLINGS]
        if not unknown:
            return names(sequence)
        fault = f"names the unknown sampler {unknown[0]!r}"
    except BadValueError as error:
        fault = str(error)
    raise ModelError(f"{model.path}: {SEQUENCE} {fault}: give --samplers in its place")
