"""What a client asks for, in the same types whichever dialect it spoke."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.daemon.adapters.library import AdapterScales
from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.fields.constraints import AnswerConstraint
from treadle.daemon.fields.images import AttachedImage
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.fields.sampling import SamplingOverrides
from treadle.daemon.generation.caller import Caller
from treadle.daemon.preprocessing.infill import InfillPrompt
from treadle.workers.protocol.requests import Pooling

NO_LIMIT = -1  # as `max_tokens`: until the context is full


@dataclass(frozen=True, slots=True)
class TextPrompts:
    """One or more plain prompts. Each must fit the context, unless there is a `memory`, which asks for truncation."""

    prompts: list[PromptParts]
    memory: str = ""  # stays in front of the one prompt, whose oldest tokens are dropped to make room
    context_tokens: int = 0  # the context to truncate to, if below the server's; 0 means the server's context


@dataclass(frozen=True, slots=True)
class StoryPrompt:
    """A prompt with KoboldCpp's meanings: it is always truncated to fit, and a negative prompt goes in front of it."""

    parts: PromptParts
    memory: str = ""
    context_tokens: int = 0
    images: tuple[AttachedImage, ...] = ()  # which go before all else


@dataclass(frozen=True, slots=True)
class TextWithImages:
    """One plain prompt, in which each image's marker stands for it."""

    text: str
    images: tuple[AttachedImage, ...]


Prompt = TextPrompts | TextWithImages | StoryPrompt | ChatPrompt | InfillPrompt


@dataclass(frozen=True, slots=True)
class CacheOptions:
    """How a request uses the prefix cache. `EngineRequest` explains the fields."""

    cache_prompt: bool = True
    cache_salt: str = ""
    slot_id: int | None = None  # llama-server's `id_slot`. It only names the request, as saved_slots.py says

    def scope(self, caller: Caller) -> str:
        """Which requests may share what the daemon remembers of this one, such as its compiled grammar."""
        return caller.cache_scope + self.cache_salt

    def text_scope(self, caller: Caller) -> str | None:
        """The same for its prompt's text, or None if that is not to be remembered."""
        return self.scope(caller) if self.cache_prompt else None


@dataclass(frozen=True, slots=True)
class AnswerLimits:
    """Limits on an answer besides `max_tokens`. `EngineRequest` explains the first three."""

    min_tokens: int = 0
    min_indent: int = 0
    max_generation_seconds: float = 0
    reasoning_tokens: int | None = None  # a chat's thinking budget
    reasoning_end_message: str = ""  # written before the closing tag, when that budget is spent


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """A request for text. Its values have the right types and ranges, but are not yet checked against the model.

    None leaves a setting to the deployment's default.
    """

    prompt: Prompt
    choices: int = 1  # answers to each prompt
    max_tokens: int | None = None
    sampling: SamplingOverrides = field(default_factory=SamplingOverrides)
    constraint: AnswerConstraint | None = None
    allowed_tokens: tuple[int, ...] = ()  # empty allows all
    stops: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    limits: AnswerLimits = field(default_factory=AnswerLimits)
    cache: CacheOptions = field(default_factory=CacheOptions)
    lora: AdapterScales = field(default_factory=dict)  # empty leaves the adapters to `model` and the defaults

    # Context shift.
    keep_tokens: int | None = None
    discard_tokens: int = 0

    # What is reported.
    stream: bool = False
    shows_control_tokens: bool = False
    shown_controls: tuple[str, ...] = ()  # the texts of the only control tokens to show, otherwise
    logprobs: int | None = None  # how many alternatives beside each token's own; None reports no logprobs
    post_sampling_logprobs: bool = False
    post_mask_logprobs: bool = False
    scores_prompt: bool = False
    reports_progress: bool = False

    genkey: str = ""  # a name by which the client's other connections can read or abort the generation

    @property
    def has_images(self) -> bool:
        return isinstance(self.prompt, ChatPrompt | StoryPrompt | TextWithImages) and bool(self.prompt.images)

    @property
    def is_slow_to_prepare(self) -> bool:
        """Whether preparing it may have to compile a grammar or decode images, which can take seconds."""
        has_tools = isinstance(self.prompt, ChatPrompt) and bool(self.prompt.tools)
        return self.has_images or has_tools or bool(self.constraint and self.constraint.source.text)


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    """A request for one embedding of each input."""

    inputs: list[PromptParts]
    pooling: Pooling | None = None
    cache: CacheOptions = field(default_factory=CacheOptions)
    may_cut: bool = False  # An input that is longer than the context loses its end, and is not refused.
    lora: AdapterScales = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RerankRequest:
    """A request for a score of each document, by how well it answers the query."""

    query: str
    documents: list[str]
    documents_field: str = "documents"  # the name by which errors call them
    cache: CacheOptions = field(default_factory=CacheOptions)
    cut_side: Literal["left", "right"] | None = None  # where a document is cut if it is too long; None refuses it
    max_document_tokens: int | None = None  # A longer document loses its end.
    lora: AdapterScales = field(default_factory=dict)
