"""Makes the report of `treadle rope --json`, for a model that is read from its file or described by numbers."""

from typing import Any

from treadle.daemon.rope.calculator import Subject, advise
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.rope import RopeChoices
from treadle.workers.models.rope_resolution import declared_by
from treadle.workers.models.spec import rope_shape

JSON_VERSION = 1
DEFAULT_HEAD_DIM = 128


def rope_report(model: Subject, tokens: int | None, given: RopeChoices | None = None) -> dict[str, Any]:
    """The calculator's report. `tokens` is the context that is wanted, and `given` a setting to judge."""
    return {"version": JSON_VERSION} | advise(model, tokens, given or RopeChoices())


def subject_of(file: ModelFile) -> Subject:
    """What a file says of RoPE. Only its header is read, so this serves architectures that Treadle cannot run."""
    has_freq_factors = any(name.startswith(("rope_freqs", "rope_factors")) for name in file.tensors)
    architecture = file.text("general.architecture")
    declared = declared_by(file, architecture)
    context_tokens, dims = rope_shape(file)
    return Subject(declared, context_tokens, dims, has_freq_factors, architecture)


def described_subject(trained_tokens: int, base: float | None = None, head_dim: int | None = None) -> Subject:
    """A model that has no file, and is known only by these numbers."""
    return Subject(RopeChoices(freq_base=base), trained_tokens, head_dim or DEFAULT_HEAD_DIM)
