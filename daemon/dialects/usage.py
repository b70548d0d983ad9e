"""Formats what an answer cost: OpenAI's `usage`, and llama-server's `timings` and `prompt_progress`."""

from time import perf_counter

from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.generation.caller import cached_prompt_tokens
from treadle.daemon.generation.request_group import Answer
from treadle.workers.protocol.events import GenerationEvent, PromptProgress
from treadle.workers.protocol.requests import EngineRequest


class ProgressFields(RequestFields):
    """llama-server's fields that add progress and timings to a stream."""

    return_progress: Flag = False
    timings_per_token: Flag = False

    @property
    def needs_progress(self) -> bool:
        """Whether a stream needs the worker to report its prompt's progress."""
        return self.return_progress or self.timings_per_token


def usage(answers: list[Answer]) -> Json:
    """OpenAI's `usage`. A prompt counts once for all its choices."""
    prompt_tokens = sum(len(answer.request.prompt) for answer in answers if answer.request.choice == 0)
    cached_tokens = cached_prompt_tokens((answer.request, answer.finish) for answer in answers)
    completion_tokens = sum(len(answer.event.tokens) for answer in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def timings(answer: Answer) -> Json:
    """llama-server's `timings` of a finished answer."""
    finish = answer.finish
    prompt = PromptProgress(len(answer.request.prompt), finish.cached_tokens, finish.prompt_seconds)
    return _timings(prompt, len(answer.event.tokens), finish.generation_seconds)


class StreamProgress:
    """The JSON members that `ProgressFields` add to one request's stream.

    Give each event to `progress_members`, and then to `timing_members`.
    """

    def __init__(self, request: EngineRequest, fields: ProgressFields) -> None:
        self._prompt_tokens = len(request.prompt)
        self._shows_progress = fields.return_progress
        self.shows_timings = fields.timings_per_token
        self._progress = PromptProgress(0, 0, 0.0)
        self._generated_tokens = 0
        self._first_token_at: float | None = None

    def progress_members(self, event: GenerationEvent) -> Json:
        """The members of a chunk of its own, if the prompt has advanced and the client asked to know."""
        progress = event.progress
        if not progress or progress.tokens <= self._progress.tokens:
            return {}
        self._progress = progress
        if not self._shows_progress:
            return {}
        prompt_progress = {
            "total": self._prompt_tokens,
            "cache": progress.cached_tokens,
            "processed": progress.tokens,
            "time_ms": round(1000 * progress.seconds),
        }
        return {"prompt_progress": prompt_progress} | self.timing_members(GenerationEvent(event.request_id))

    def timing_members(self, event: GenerationEvent) -> Json:
        """The timings so far. Tokens are timed as they reach the daemon, so that workers need not time each one."""
        if not self.shows_timings:
            return {}
        now = perf_counter()
        self._generated_tokens += len(event.tokens)
        if event.tokens and self._first_token_at is None:
            self._first_token_at = now
        seconds = 0.0 if self._first_token_at is None else now - self._first_token_at
        return {"timings": _timings(self._progress, self._generated_tokens, seconds)}


def _timings(prompt: PromptProgress, generated_tokens: int, generation_seconds: float) -> Json:
    computed_tokens = prompt.tokens - prompt.cached_tokens
    return {
        "cache_n": prompt.cached_tokens,
        **_rates("prompt", computed_tokens, computed_tokens, prompt.seconds),
        # The first token comes out of the prompt's last step, and so out of the prompt's time.
        **_rates("predicted", generated_tokens, generated_tokens - 1, generation_seconds),
    }


def _rates(phase: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    is_measurable = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if is_measurable else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if is_measurable else 0.0,
    }
