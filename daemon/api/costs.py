"""What an answer took, as OpenAI's `usage` and llama-server's `timings`."""

from treadle.daemon.api.body import Json
from treadle.workers.protocol import Ending, Event, Request


def usage(request: Request, answer: Event, ending: Ending) -> Json:
    return {
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(answer.tokens),
        "total_tokens": len(request.prompt) + len(answer.tokens),
        "prompt_tokens_details": {"cached_tokens": _cached_tokens(request, ending)},
    }


def timings(request: Request, answer: Event, ending: Ending) -> Json:
    cached = _cached_tokens(request, ending)
    computed = len(request.prompt) - cached
    return {
        "cache_n": cached,
        **_rates("prompt", computed, computed, ending.prompt_seconds),
        # The first token comes out of the prompt's last step, and so out of the prompt's time.
        **_rates("predicted", len(answer.tokens), len(answer.tokens) - 1, ending.generation_seconds),
    }


def _cached_tokens(request: Request, ending: Ending) -> int:
    return min(ending.cached_tokens, len(request.prompt))


def _rates(phase: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    measurable = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if measurable else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if measurable else 0.0,
    }
