"""Reasons not to take a run's figures at face value."""

from collections.abc import Iterator

from treadle.daemon.loadtest.figures import completed, is_unreachable
from treadle.daemon.loadtest.run import Run
from treadle.daemon.loadtest.settings import Json

BUSY_SHARE, LATE_MS = 0.85, 20
LUMP_TOKENS, CACHED_SHARE = 32, 0.9


def doubts(run: Run, figures: Json) -> Iterator[str]:
    done, harness = completed(run.samples), figures["harness"]
    of = f"of {len(done):,} answers"
    if (harness["cpu_share"] or 0) > BUSY_SHARE:
        yield f"The harness is the bottleneck: it used {harness['cpu_share']:.0%} of a core."
    elif harness["lag_ms"] and harness["lag_ms"]["p99"] > LATE_MS:
        yield (
            f"The harness may be the bottleneck: it woke {harness['lag_ms']['p99']:,.0f} ms late at p99, which is "
            "in these times. Give it a core of its own."
        )
    if "harness" in figures["errors_by_cause"]:
        yield "The harness is the bottleneck: it ran out of open files or ports."
    if is_unreachable(figures):
        yield "The server took no connection, so it has most likely stopped, and this run says nothing of its speed."
    if run.load.rate and figures["total_ms"] and not figures["interrupted"]:
        sending_seconds = run.samples[-1].due - run.samples[0].due
        if 0 < sending_seconds < figures["total_ms"]["p50"] / 1000:
            yield (
                f"All requests were sent within {sending_seconds:.2g} s, which is less than one takes, so this does "
                "not show that the server keeps up with the rate. Give it a longer --duration."
            )
    if count := figures["without_usage"]:
        yield f"{count:,} {of} had no usage, so their tokens are not counted and they have no per-token time."
    if count := figures["wrong_length"]:
        yield f"{count:,} {of} were not of the length asked for, so this is not the load that was meant."
    counted = [sample for sample in done if sample.output_tokens is not None]
    # One more, since text that was held back may come out by itself at the end.
    if count := sum(len(sample.gaps) > (sample.output_tokens or 0) for sample in counted):
        yield f"{count:,} {of} came in more pieces than their usage has tokens, so usage is likely wrong."
    if off := [each for each in done if each.prompt_excess]:
        got, wanted = off[0].prompt_tokens, off[0].wanted_prompt
        yield f"{len(off):,} prompts were not of the length asked for: one had {got:,} tokens for {wanted:,}."
    lumps = sum(each.is_timed and not each.gaps and (each.output_tokens or 0) >= LUMP_TOKENS for each in counted)
    if lumps > len(done) / 2:
        yield f"{lumps:,} {of} came in one piece, as from a proxy that buffers, so per-token times mean little."
    fresh = [each for each in counted if each.is_fresh]
    cached, whole = sum(each.cached_tokens or 0 for each in fresh), sum(each.prompt_tokens or 0 for each in fresh)
    if whole and cached > CACHED_SHARE * whole:
        yield f"{cached / whole:.0%} of the prompts' tokens came from the server's cache, as when a run is repeated."
    if count := figures["cancelled"]:
        yield f"{count:,} requests were cut off and are left out, so rates read low and the slowest may be missing."
