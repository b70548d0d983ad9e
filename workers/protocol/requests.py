"""A request as a worker gets it: tokens and numbers, all checked by the daemon."""

from dataclasses import dataclass
from typing import Literal

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.protocol.adapters import ScaledAdapter, adapters_key
from treadle.workers.protocol.images import ImageSpan
from treadle.workers.protocol.reasoning import REASONING_TAGS, ReasoningBudget, ReasoningStart, ReasoningTags
from treadle.workers.protocol.sampling_params import SamplingParams

MAX_LOGPROBS = 128
DEFAULT_SAMPLING = SamplingParams()

# What an input's hidden states become: all of them, their mean, the first, the last, or a reranker's one logit.
Pooling = Literal["none", "mean", "cls", "last", "rank"]


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One prompt and one answer to it. Every token id is in the vocabulary, and every number in its range."""

    id: int
    prompt: tuple[int, ...]  # not empty, and shorter than a request's context. With `max_tokens` 0 it may fill it
    max_tokens: int  # including `resume_tokens`; 0 only computes the prompt. A full context ends the answer too
    sampling: SamplingParams = DEFAULT_SAMPLING
    stops: tuple[str, ...] = ()  # stop strings, none of them empty
    logprobs: int | None = None  # how many alternatives to report beside each token's own; None reports nothing
    choice: int = 0  # which of a prompt's n answers this is; it varies the random numbers
    post_sampling: bool = False  # report logprobs of the distribution that was drawn from
    post_mask: bool = False  # report logprobs after the mask, and before biases and samplers; not with `post_sampling`
    stop_tokens: tuple[int, ...] = ()  # these end the answer as the model's own end tokens do
    adapters: tuple[ScaledAdapter, ...] = ()  # LoRA adapters, whose products are added in this order
    images: tuple[ImageSpan, ...] = ()  # the spans of `prompt`, in order. With any, no guidance and no context shift
    is_streamed: bool = True  # if false, nobody waits for the tokens between its first and its last

    # Further limits on the answer.
    min_tokens: int = 0  # among this many first tokens, none is an end token and no stop string counts
    reasoning_budget: ReasoningBudget | None = None
    min_indent: int = 0  # a line after the first that starts with fewer spaces and tabs ends the answer
    max_generation_seconds: float = 0  # this long after the first token, the next line break ends it; 0 is no limit

    # The prefix cache.
    cache_prompt: bool = True  # if false, the request neither reads the cache nor adds to it
    tenant: str = ""  # cached pages are shared only within one tenant
    cache_owner: str = ""  # stands for the tenant in pages' keys, if a restart could give its name to somebody else
    cache_salt: str = ""  # divides the tenant's cached pages further
    # Where a chat's later requests will resume, in tokens of the prompt, or 0. Windows and states are kept for these.
    system_tokens: int = 0  # the end of the system prompt
    history_tokens: int = 0  # the end of the last message, just before the generation prompt

    # Guidance and constraints.
    negative_prompt: tuple[int, ...] = ()  # guides if `cfg_scale` is not 1; both sequences must fit the pool together
    grammar: str = ""  # what the answer must match, in llguidance's form
    grammar_prefix: str = ""  # a continued message's text so far, which `grammar` must match before the answer
    grammar_triggers: tuple[str, ...] = ()  # RE2 patterns. With any, `grammar` applies only from the first match on
    allowed_mask: bytes = b""  # a bit for each allowed token, as in `SamplingBackend.mask`; empty allows all

    # Context shift.
    keep_tokens: int | None = None  # how many tokens a shift keeps; -1 is the prompt. None ends the answer instead
    discard_tokens: int = 0  # how many tokens a shift drops; 0 is half of those after `keep_tokens`

    # Text.
    shown_tokens: tuple[int, ...] = ()  # control tokens whose text is to appear in the events' text
    named_controls: tuple[int, ...] = ()  # control tokens whose text is in a stop string, DRY breaker or banned phrase
    reasoning_start: ReasoningStart = "never"  # unless "never", stop strings pass over the answer's reasoning
    reasoning_tags: ReasoningTags = REASONING_TAGS[0]

    # What to report of the prompt itself.
    pooling: Pooling | None = None  # `Finish` brings the prompt's embedding; `max_tokens` is then 0
    scores_prompt: bool = False  # report `PromptProgress` with the prompt's own logprobs; not with `pooling`
    unscored_tokens: int = 1  # how many of its first tokens get no logprob then. Only these may come from the cache
    reports_progress: bool = False  # report `PromptProgress` in any case

    # For an encoder, `prompt` is one or more inputs end to end, and `Finish` brings their embeddings end to end.
    input_lengths: tuple[int, ...] = ()
    query_lengths: tuple[int, ...] = ()  # if the inputs are pairs: how many of each one's first tokens have type 0

    # For a request that resumes after a move or a preemption: what was already reported. Only what follows is reported.
    resume_tokens: tuple[int, ...] = ()
    resume_sampler_state: float | None = None  # mirostat's or adaptive-p's state after the last of those tokens
    resume_prompt_tokens: int = 0  # the last `PromptProgress.tokens`
    resume_seconds: float = 0  # how long it had been generating

    @property
    def prompts(self) -> tuple[tuple[int, ...], ...]:
        """The prompt of each of the request's sequences. A guided request has two."""
        is_guided = self.negative_prompt and self.sampling.cfg_scale != 1
        return (self.prompt, self.negative_prompt) if is_guided else (self.prompt,)

    @property
    def full_cache_salt(self) -> str:
        """What divides the tenant's cached pages: the request's own salt, and its adapters' contents and scales."""
        return f"{adapters_key(self.adapters)};{self.cache_salt}"  # No key has a semicolon, so no salt can pose as one.

    def sequence_limits(self, request_tokens: int, pool_pages: int) -> list[int]:
        """How many tokens each sequence can grow to, on a worker with this context limit and KV pool.

        A guided request's two sequences share evenly what their prompts leave of the KV pool.
        """
        if len(self.prompts) == 1:
            return [request_tokens]
        spare_pages = pool_pages - sum(pages_for(len(prompt)) for prompt in self.prompts)
        return [min(request_tokens, len(prompt) + spare_pages // 2 * PAGE_TOKENS) for prompt in self.prompts]

    def max_new_tokens(self, limits: list[int]) -> int:
        """The most tokens that can follow the prompt without a context shift, given `sequence_limits`."""
        return min(limit - len(prompt) for prompt, limit in zip(self.prompts, limits, strict=True))
