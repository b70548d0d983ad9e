"""What a request gets for the fields that it leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.daemon.fields.constraints import AnswerConstraint
from treadle.daemon.fields.sampling import SamplingOverrides
from treadle.workers.protocol.requests import Pooling

# Where a chat's reasoning goes in the reply. The names are llama-server's.
ReasoningFormat = Literal["auto", "none", "deepseek", "deepseek-legacy"]


@dataclass(frozen=True, slots=True)
class RequestDefaults:
    """The operator's defaults for requests. None leaves the choice to the model's file, or to the dialect."""

    sampling: SamplingOverrides = field(default_factory=SamplingOverrides)
    constraint: AnswerConstraint | None = None
    max_tokens: int | None = None
    keep_tokens: int = 0  # the prompt's first tokens that a context shift keeps; -1 is all
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_format: ReasoningFormat = "auto"
    reasoning_tokens: int | None = None  # a chat's thinking budget
    reasoning_end_message: str = ""
    is_infill_suffix_first: bool = False
    serves_embeddings: bool = False  # even if the model's file names no pooling
    pooling: Pooling | None = None
