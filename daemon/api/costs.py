"""What an answer took, as OpenAI's `usage` and llama-server's `timings`."""

from treadle.daemon.api.body import Json
from treadle.daemon.api.generation import Answer


def usage(answers: list[Answer]) -> Json:
    """The choices share one prompt, and what any of them had to compute was not cached."""
    prompt_tokens, completion_tokens = len(answers[0].request.prompt), sum(len(each.event.tokens) for each in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": min(each.ending.cached_tokens for each in answers)},
    }


def timings(answer: Answer) -> Json:
    ending, predicted = answer.ending, len(answer.event.tokens)
    cached = ending.cached_tokens
    computed = len(answer.request.prompt) - cached
    return {
        "cache_n": cached,
        **_rates("prompt", computed, computed, ending.prompt_seconds),
        # The first token comes out of the prompt's last step, and so out of the prompt's time.
        **_rates("predicted", predicted, predicted - 1, ending.generation_seconds),
    }


def _rates(phase: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    measurable = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if measurable else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if measurable else 0.0,
    }
