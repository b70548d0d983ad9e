"""Reasons not to take a run's figures at face value."""

from collections.abc import Iterator

from treadle.daemon.loadtest.driver import BenchResult
from treadle.daemon.loadtest.figures import is_unreachable
from treadle.daemon.loadtest.run import LoadRun
from treadle.daemon.loadtest.settings import Json

MAX_HARNESS_CPU_SHARE = 0.85
MAX_HARNESS_LAG_MS = 20
MIN_BUFFERED_TOKENS = 32  # an answer this long that comes in one piece was most likely buffered
MAX_CACHED_SHARE = 0.9  # of the tokens of prompts that are meant to be new


def run_warnings(run: LoadRun, figures: Json) -> Iterator[str]:
    """The warnings about a run, as sentences. `figures` is the run as the report has it."""
    completed = [result for result in run.results if result.outcome == "completed"]
    yield from _about_the_harness(figures)
    if is_unreachable(figures):
        yield "The server took no connection, so it has most likely stopped, and this run says nothing of its speed."
    yield from _about_the_duration(run, figures)
    yield from _about_the_answers(completed, figures)
    yield from _about_the_cache(completed)
    if count := figures["cancelled"]:
        yield f"{count:,} requests were cut off and are left out, so rates read low and the slowest may be missing."


def _about_the_harness(figures: Json) -> Iterator[str]:
    cpu_share = figures["harness"]["cpu_share"] or 0
    lag_ms = figures["harness"]["lag_ms"]
    if cpu_share > MAX_HARNESS_CPU_SHARE:
        yield f"The harness is the bottleneck: it used {cpu_share:.0%} of a core."
    elif lag_ms and lag_ms["p99"] > MAX_HARNESS_LAG_MS:
        yield (
            f"The harness may be the bottleneck: it woke {lag_ms['p99']:,.0f} ms late at p99, which is "
            "in these times. Give it a core of its own."
        )
    if "harness" in figures["errors_by_cause"]:
        yield "The harness is the bottleneck: it ran out of open files or ports."


def _about_the_duration(run: LoadRun, figures: Json) -> Iterator[str]:
    if not run.load.rate or not figures["total_ms"] or figures["interrupted"]:
        return
    sending_seconds = run.results[-1].due_at - run.results[0].due_at
    if 0 < sending_seconds < figures["total_ms"]["p50"] / 1000:
        yield (
            f"All requests were sent within {sending_seconds:.2g} s, which is less than one takes, so this does "
            "not show that the server keeps up with the rate. Give it a longer --duration."
        )


def _about_the_answers(completed: list[BenchResult], figures: Json) -> Iterator[str]:
    of_all = f"of {len(completed):,} answers"
    if count := figures["without_usage"]:
        yield f"{count:,} {of_all} had no usage, so their tokens are not counted and they have no per-token time."
    if count := figures["wrong_length"]:
        yield f"{count:,} {of_all} were not of the length asked for, so this is not the load that was meant."
    if count := sum(1 for result in completed if _has_more_chunks_than_tokens(result)):
        yield f"{count:,} {of_all} came in more pieces than their usage has tokens, so usage is likely wrong."
    if wrong_prompts := [result for result in completed if result.excess_prompt_tokens]:
        example = wrong_prompts[0]
        yield (
            f"{len(wrong_prompts):,} prompts were not of the length asked for: "
            f"one had {example.prompt_tokens:,} tokens for {example.expected_prompt_tokens:,}."
        )
    buffered = sum(1 for result in completed if _looks_buffered(result))
    if buffered > len(completed) / 2:
        yield f"{buffered:,} {of_all} came in one piece, as from a proxy that buffers, so per-token times mean little."


def _about_the_cache(completed: list[BenchResult]) -> Iterator[str]:
    meant_new = [result for result in completed if result.expects_cache_miss and result.output_tokens is not None]
    cached_tokens = sum(result.cached_tokens or 0 for result in meant_new)
    prompt_tokens = sum(result.prompt_tokens or 0 for result in meant_new)
    if prompt_tokens and cached_tokens > MAX_CACHED_SHARE * prompt_tokens:
        share = cached_tokens / prompt_tokens
        yield f"{share:.0%} of the prompts' tokens came from the server's cache, as when a run is repeated."


def _has_more_chunks_than_tokens(result: BenchResult) -> bool:
    """Whether an answer came in too many chunks. One extra is allowed, for held-back text that comes at the end."""
    chunks = len(result.gap_seconds) + 1
    return result.output_tokens is not None and chunks > result.output_tokens + 1


def _looks_buffered(result: BenchResult) -> bool:
    return result.is_timed and not result.gap_seconds and (result.output_tokens or 0) >= MIN_BUFFERED_TOKENS
