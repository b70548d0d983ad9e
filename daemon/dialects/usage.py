"""What an answer takes, as OpenAI's `usage` and llama-server's `timings` and `prompt_progress`."""

from time import perf_counter

from treadle.daemon.fields.model import Field, flag
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.workers.protocol.events import GenerationEvent, PromptProgress
from treadle.workers.protocol.requests import EngineRequest

PACE_FIELDS = (Field("return_progress", flag, False), Field("timings_per_token", flag, False))


def usage(answers: list[Answer]) -> Json:
    """A prompt counts once for all its choices, and what any of them had to compute was not cached."""
    prompt_tokens, cached = 0, []
    for each in answers:
        if each.request.choice == 0:
            prompt_tokens += len(each.request.prompt)
            cached.append(each.finish.cached_tokens)
        cached[-1] = min(cached[-1], each.finish.cached_tokens)
    completion_tokens = sum(len(each.event.tokens) for each in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(cached)},
    }


def timings(answer: Answer) -> Json:
    ending = answer.finish
    prompt = PromptProgress(len(answer.request.prompt), ending.cached_tokens, ending.prompt_seconds)
    return _timings(prompt, len(answer.event.tokens), ending.generation_seconds)


def wants_progress(values: Json) -> bool:
    """For `EngineRequest.reports_progress`, which `Pace` needs."""
    return bool(values["stream"] and (values["return_progress"] or values["timings_per_token"]))


class Pace:
    """The members that `PACE_FIELDS` add to one request's stream. Each event goes to `progress`, then to `timings`."""

    def __init__(self, request: EngineRequest, values: Json) -> None:
        self._total = len(request.prompt)
        self._shows_progress, self._shows_timings = values["return_progress"], values["timings_per_token"]
        self._prompt = PromptProgress(0, 0, 0.0)
        self._predicted = 0
        self._first_token: float | None = None

    def progress(self, event: GenerationEvent) -> Json:
        """For an event of its own, if there are any."""
        if not (prompt := event.progress) or prompt.tokens <= self._prompt.tokens:
            return {}
        self._prompt = prompt
        if not self._shows_progress:
            return {}
        milliseconds = round(1000 * prompt.seconds)
        done = {
            "total": self._total,
            "cache": prompt.cached_tokens,
            "processed": prompt.tokens,
            "time_ms": milliseconds,
        }
        return {"prompt_progress": done} | self.timings(GenerationEvent(event.request_id))

    def timings(self, event: GenerationEvent) -> Json:
        """Generation is timed as it reaches the daemon, so that workers need not time each token."""
        if not self._shows_timings:
            return {}
        now = perf_counter()
        self._predicted += len(event.tokens)
        if event.tokens and self._first_token is None:
            self._first_token = now
        return {"timings": _timings(self._prompt, self._predicted, now - (self._first_token or now))}


def _timings(prompt: PromptProgress, predicted: int, seconds: float) -> Json:
    computed = prompt.tokens - prompt.cached_tokens
    return {
        "cache_n": prompt.cached_tokens,
        **_rates("prompt", computed, computed, prompt.seconds),
        # The first token comes out of the prompt's last step, and so out of the prompt's time.
        **_rates("predicted", predicted, predicted - 1, seconds),
    }


def _rates(phase: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    measurable = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if measurable else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if measurable else 0.0,
    }
