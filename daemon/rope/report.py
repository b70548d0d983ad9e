"""The result of `treadle rope --json`, from plain values."""

from typing import Any

from treadle.daemon.rope.calculator import Subject, advise
from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.models.rope import RopeChoices, declared_by
from treadle.workers.models.spec import rope_shape

JSON_VERSION = 1


def rope_report(subject: Subject, tokens: int | None, given: RopeChoices | None = None) -> dict[str, Any]:
    """`tokens` is the context that is wanted, and `given` a setting to judge."""
    return {"version": JSON_VERSION} | advise(subject, tokens, given or RopeChoices())


def subject_of(file: ModelFile) -> Subject:
    """From the header alone, so it serves architectures that Treadle cannot run."""
    factors = any(name.startswith(("rope_freqs", "rope_factors")) for name in file.tensors)
    architecture = file.text("general.architecture")
    return Subject(declared_by(file, architecture), *rope_shape(file), factors, architecture)


def described_subject(trained_tokens: int, base: float | None = None, head_dim: int | None = None) -> Subject:
    """A model with no file."""
    return Subject(RopeChoices(freq_base=base), trained_tokens, head_dim or 128)
