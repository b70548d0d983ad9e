"""Makes the report of `treadle rope --json`, for a model that is read from its file or described by numbers."""

from typing import Any

from treadle.daemon.rope.calculator import RopeModelInfo, advise
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.architectures import ARCHITECTURES
from treadle.workers.models.rope import RopeOptions
from treadle.workers.models.rope_resolution import read_rope_options
from treadle.workers.models.spec import rope_shape
from treadle.workers.protocol.errors import ModelError

JSON_VERSION = 1
DEFAULT_HEAD_DIM = 128


def rope_report(model: RopeModelInfo, tokens: int | None, given: RopeOptions | None = None) -> dict[str, Any]:
    """The calculator's report. `tokens` is the context that is wanted, and `given` a setting to judge."""
    return {"version": JSON_VERSION} | advise(model, tokens, given or RopeOptions())


def rope_info_from_file(file: ModelFile) -> RopeModelInfo:
    """What a file says of RoPE. Only its header is read, so this serves architectures that Treadle cannot run."""
    has_freq_factors = any(name.startswith(("rope_freqs", "rope_factors")) for name in file.tensors)
    architecture = file.text("general.architecture")
    if architecture in ARCHITECTURES and not ARCHITECTURES[architecture].has_rope:
        raise ModelError(f"{file.path}: a {architecture} model has learned positions, and no RoPE")
    declared = read_rope_options(file, architecture)
    context_tokens, dims = rope_shape(file)
    return RopeModelInfo(declared, context_tokens, dims, has_freq_factors, architecture)


def rope_info_from_numbers(
    trained_tokens: int, base: float | None = None, head_dim: int | None = None
) -> RopeModelInfo:
    """A model that has no file, and is known only by these numbers."""
    return RopeModelInfo(RopeOptions(freq_base=base), trained_tokens, head_dim or DEFAULT_HEAD_DIM)
